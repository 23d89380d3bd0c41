"""A prefix in an S3 bucket. s3fs has the credentials and makes the calls; the parts go up side by side."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lazyckpt._sizes import GIB, MIB
from lazyckpt._threads import Background, run_parallel
from lazyckpt._writers.base import Sink
from lazyckpt._writers.stores.remote import RemoteStore

_MAX_PARTS = 10_000
_PLANNED_PARTS = 9_000  # the rest are for a file that outgrows its estimate
_SMALLEST_PART, _LARGEST_PART = 8 * MIB, 5 * GIB
_IN_FLIGHT = 64 * MIB
_COPIED_PART = 256 * MIB


def part_size(expected_size: int, number: int) -> int:
    """The size of a part, counting from 1. Parts are equal, as some stores insist, while the estimate holds."""
    planned = max(_SMALLEST_PART, -(-expected_size // (_PLANNED_PARTS * MIB)) * MIB)
    return min(_LARGEST_PART, planned << max(0, -(-(number - _PLANNED_PARTS) // 100)))


class _Upload:
    """A multipart upload, which is begun when its first part is."""

    def __init__(self, fs: Any, path: str) -> None:
        self._fs = fs
        bucket, key, _ = fs.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}
        self.id: str | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        upload = {"UploadId": self.id} if self.id else {}
        return self._fs.call_s3(method, **self._object, **upload, **arguments)

    def begin(self) -> None:
        self.id = self.id or self.call("create_multipart_upload")["UploadId"]

    def complete(self, replies: list[dict[str, Any]]) -> None:
        parts = [{"PartNumber": number, "ETag": reply["ETag"]} for number, reply in enumerate(replies, 1)]
        if algorithm := self._fs.s3_additional_kwargs.get("ChecksumAlgorithm"):
            for part, reply in zip(parts, replies):
                part[f"Checksum{algorithm}"] = reply[f"Checksum{algorithm}"]
        self.call("complete_multipart_upload", MultipartUpload={"Parts": parts})


class _UploadSink(Sink):
    def __init__(self, upload: _Upload, expected_size: int) -> None:
        self._upload = upload
        self._expected_size = expected_size
        self._part = bytearray()
        self._count = 0
        self._sending: deque[Background[dict[str, Any]]] = deque()
        self._replies: list[dict[str, Any]] = []

    def _append(self, data: memoryview) -> None:
        while data:
            room = part_size(self._expected_size, self._count + 1) - len(self._part)
            if not room:
                self._send()
                continue
            self._part += data[:room]
            data = data[room:]

    def _send(self) -> None:
        if self._count == _MAX_PARTS:
            raise OSError("the file is too large for one S3 object; set a maximum shard size")
        self._upload.begin()
        while len(self._sending) >= max(2, _IN_FLIGHT // len(self._part)):
            self._collect()
        self._count += 1
        send = partial(self._upload.call, "upload_part", PartNumber=self._count, Body=self._part)
        self._sending.append(Background(send))
        self._part = bytearray()

    def _collect(self) -> None:
        self._replies.append(self._sending[0].result())
        self._sending.popleft()

    def finish(self) -> None:
        if not self._count:
            self._upload.call("put_object", Body=self._part)
            return
        self._send()
        while self._sending:
            self._collect()
        self._upload.complete(self._replies)

    def stop(self) -> None:
        """Wait for the parts in flight, since one that arrives after an abort may be kept and billed."""
        for task in self._sending:
            task.cancel()


class S3Store(RemoteStore):
    replaces_atomically = True

    @contextmanager
    def _upload(self, name: str) -> Iterator[_Upload]:
        upload = _Upload(self.fs, self.path(name))
        try:
            yield upload
        except BaseException:
            if upload.id:
                with suppress(Exception):  # the first error is the one to report
                    upload.call("abort_multipart_upload")
            raise
        finally:
            self.fs.invalidate_cache(self.path(name))

    @contextmanager
    def create(self, name: str, expected_size: int) -> Iterator[Sink]:
        with self._upload(name) as upload:
            sink = _UploadSink(upload, expected_size)
            try:
                yield sink
                sink.finish()
            finally:
                sink.stop()

    def duplicate(self, source: str, name: str) -> None:
        """The server copies; no byte comes here."""
        bucket, key, _ = self.fs.split_path(self.path(source))
        origin = {"Bucket": bucket, "Key": key}
        size = self.fs.call_s3("head_object", **origin)["ContentLength"]
        step = max(_COPIED_PART, part_size(size, 1))
        with self._upload(name) as upload:
            if size <= step:
                upload.call("copy_object", CopySource=origin)
                return

            def copy(start: int) -> dict[str, Any]:
                span = f"bytes={start}-{min(start + step, size) - 1}"
                part = {"PartNumber": start // step + 1, "CopySource": origin, "CopySourceRange": span}
                return upload.call("upload_part_copy", **part)["CopyPartResult"]

            upload.begin()
            upload.complete(run_parallel(copy, range(0, size, step), 8))
