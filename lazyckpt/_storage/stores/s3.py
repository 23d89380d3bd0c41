"""A prefix in an S3 bucket. s3fs has the credentials and makes the calls; the parts go up side by side."""

import io
import posixpath
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lazyckpt._errors import blame
from lazyckpt._sizes import GIB, MIB
from lazyckpt._storage import faults
from lazyckpt._storage.base import OpenState
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.s3 import session as s3_session
from lazyckpt._storage.stores.base import Store
from lazyckpt._threads import Background, run_parallel

_TIMEOUT = 120  # seconds; a server is silent while it joins or copies parts
_ADVICE = "use credentials that may list, read, write and delete under the destination"
_MAX_PARTS = 10_000
_PLANNED_PARTS = 9_000  # the rest are for a file that outgrows its estimate
_SMALLEST_PART, _LARGEST_PART = 8 * MIB, 5 * GIB
_IN_FLIGHT = 40 * MIB
_COPIED_PART = 256 * MIB


def part_size(expected_size: int, number: int) -> int:
    """The size of a part, counting from 1. Parts are equal, as some stores insist, while the estimate holds."""
    planned = max(_SMALLEST_PART, -(-expected_size // (_PLANNED_PARTS * MIB)) * MIB)
    return min(_LARGEST_PART, planned << max(0, -(-(number - _PLANNED_PARTS) // 100)))


class _Upload:
    """A multipart upload, which is begun when its first part is."""

    def __init__(self, store: "S3Store", name: str) -> None:
        self._store = store
        self._name = name
        self.id: str | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        return self._store.call(method, self._name, **({"UploadId": self.id} if self.id else {}), **arguments)

    def begin(self) -> None:
        self.id = self.id or self.call("create_multipart_upload")["UploadId"]

    def complete(self, replies: list[dict[str, Any]]) -> None:
        parts = [{"PartNumber": number, "ETag": reply["ETag"]} for number, reply in enumerate(replies, 1)]
        if algorithm := self._store.options.get("s3_additional_kwargs", {}).get("ChecksumAlgorithm"):
            for part, reply in zip(parts, replies):
                part[f"Checksum{algorithm}"] = reply[f"Checksum{algorithm}"]
        self.call("complete_multipart_upload", MultipartUpload={"Parts": parts})


class _UploadOutput(OutputFile):
    def __init__(self, upload: _Upload, expected_size: int) -> None:
        self._upload = upload
        self._expected_size = expected_size
        self._part = io.BytesIO()  # it gives up its bytes without a copy, and botocore copies all but bytes
        self._count = 0
        self._sending: deque[Background[dict[str, Any]]] = deque()
        self._replies: list[dict[str, Any]] = []

    def _append(self, data: memoryview) -> None:
        while data:
            room = part_size(self._expected_size, self._count + 1) - self._part.tell()
            if not room:
                self._send()
                continue
            self._part.write(data[:room])
            data = data[room:]

    def _send(self) -> None:
        if self._count == _MAX_PARTS:
            raise OSError("the file is too large for one S3 object; set a maximum shard size")
        self._upload.begin()
        while len(self._sending) >= max(2, _IN_FLIGHT // self._part.tell()):
            self._collect()
        self._count += 1
        send = partial(self._upload.call, "upload_part", PartNumber=self._count, Body=self._part.getvalue())
        self._sending.append(Background(send))
        self._part = io.BytesIO()

    def _collect(self) -> None:
        self._replies.append(self._sending[0].result())
        self._sending.popleft()

    def finish(self) -> None:
        if not self._count:
            self._upload.call("put_object", Body=self._part.getvalue())
            return
        self._send()
        while self._sending:
            self._collect()
        self._upload.complete(self._replies)

    def stop(self) -> None:
        """End the parts in flight, since one that arrives after an abort may be kept and billed."""
        for task in self._sending:
            task.cancel()


class S3Store(Store):
    def __init__(self, folder: str, options: Mapping[str, Any]) -> None:
        self._folder = folder
        self._bucket, _, self._prefix = folder.partition("://")[2].partition("/")
        self.options = dict(options)
        if not self._bucket:
            raise ValueError(f"{folder}: write the destination like s3://bucket/key")

    def url(self, name: str) -> str:
        return self._folder + name

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def call(self, method: str, name: str, **arguments: Any) -> Any:
        """A call about one object, repeated while it fails in a way that may pass."""
        config = {"read_timeout": _TIMEOUT, **(self.options.get("config_kwargs") or {})}
        where = {"Bucket": self._bucket} if "Prefix" in arguments else self._object(name)

        def attempt() -> Any:
            try:
                session = s3_session.session_for({**self.options, "config_kwargs": config}, None)
                return session.call(method, **where, **arguments)
            except Exception as error:
                failure = s3_session.translated(error, self.url(name))
                if isinstance(failure, PermissionError) and failure.strerror:
                    failure.strerror = failure.strerror.replace(s3_session.ADVICE, _ADVICE)
                raise failure from None

        with blame(self.url(name)):
            return faults.retried(self.url(name), attempt)

    def _pages(self, name: str, **query: str) -> Iterator[dict[str, Any]]:
        while True:
            yield (page := self.call("list_objects_v2", name, Prefix=self._prefix + name, **query))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def listing(self) -> dict[str, bool]:
        found: dict[str, bool] = {}
        for page in self._pages("", Delimiter="/"):
            for folder in page.get("CommonPrefixes", ()):
                found.setdefault(posixpath.basename(folder["Prefix"][:-1]), True)
            found |= {posixpath.basename(file["Key"]): False for file in page.get("Contents", ())}
        return found

    def read(self, name: str, most: int) -> bytes:
        source: Any = resolve(self.url(name), OpenState(False, self.options)).open()  # type: ignore[union-attr]
        return bytes(source.read(0, min(most, source.size)))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", name)

    def remove_folder(self, name: str) -> None:
        keys = [file["Key"] for page in self._pages(name + "/") for file in page.get("Contents", ())]
        run_parallel(self.remove, [key[len(self._prefix) :] for key in keys], 16)

    @contextmanager
    def _upload(self, name: str) -> Iterator[_Upload]:
        upload = _Upload(self, name)
        try:
            yield upload
        except BaseException:
            if upload.id:
                with suppress(Exception):  # the first error is the one to report
                    upload.call("abort_multipart_upload")
            raise

    @contextmanager
    def create(self, name: str, expected_size: int) -> Iterator[OutputFile]:
        with self._upload(name) as upload:
            output = _UploadOutput(upload, expected_size)
            try:
                yield output
                output.finish()
            finally:
                output.stop()

    def duplicate(self, source: str, name: str) -> None:
        """The server copies; no byte comes here."""
        origin = self._object(source)
        size = self.call("head_object", source)["ContentLength"]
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
