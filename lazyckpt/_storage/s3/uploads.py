"""Making one S3 object, from bytes or from another object. The parts of a large one go side by side."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lazyckpt._sizes import GIB, MIB
from lazyckpt._storage.output import OutputFile
from lazyckpt._threads import Background, run_parallel

_MAX_PARTS = 10_000  # S3's limit
_PLANNED_PARTS = 9_000  # the rest are for a file that outgrows its estimate
_PARTS_PER_DOUBLING = 100  # how fast those grow
_SMALLEST_PART, _LARGEST_PART = 8 * MIB, 5 * GIB
_IN_FLIGHT = 40 * MIB  # bounds the memory of an upload
_COPIED_PART = 256 * MIB
_COPIES_AT_ONCE = 8


def part_size(expected_size: int, number: int) -> int:
    """The size of a part, counting from 1. Parts are equal, as some stores insist, while the estimate holds."""
    planned = max(_SMALLEST_PART, math.ceil(expected_size / (_PLANNED_PARTS * MIB)) * MIB)
    doublings = max(0, math.ceil((number - _PLANNED_PARTS) / _PARTS_PER_DOUBLING))
    return min(_LARGEST_PART, planned << doublings)


class Upload(OutputFile):
    """Use it once, through `writing` or `copy_from`. `call(method, **parameters)` asks S3 about the object."""

    def __init__(self, call: Callable[..., Any], expected_size: int, checksum_algorithm: str | None) -> None:
        self._call = call
        self._expected_size = expected_size
        self._receipt_fields = ["ETag", f"Checksum{checksum_algorithm}"] if checksum_algorithm else ["ETag"]
        self._id: str | None = None  # set once the object turns out to need parts
        self._part = io.BytesIO()  # it gives up its bytes without a copy, and botocore copies all but bytes
        self._count = 0
        self._sending: deque[Background[dict[str, Any]]] = deque()
        self._receipts: list[dict[str, Any]] = []

    @contextmanager
    def writing(self) -> Iterator[OutputFile]:
        with self._aborted_on_error():
            yield self
            if not self._count:
                self._call("put_object", Body=self._part.getvalue())
                return
            self._send_part()
            self._complete(self._receipts + [task.result() for task in self._sending])

    def copy_from(self, source: Mapping[str, str]) -> None:
        """The server copies; no byte comes here. The expected size must be that of the source."""
        size = self._expected_size
        step = max(_COPIED_PART, part_size(size, 1))
        if size <= step:
            self._call("copy_object", CopySource=source)
            return

        def copy_part(start: int) -> dict[str, Any]:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            part = {"UploadId": self._id, "PartNumber": start // step + 1}
            return self._call("upload_part_copy", CopySource=source, CopySourceRange=span, **part)["CopyPartResult"]

        with self._aborted_on_error():
            self._begin()
            self._complete(run_parallel(copy_part, range(0, size, step), _COPIES_AT_ONCE))

    def _append(self, data: memoryview) -> None:
        while data:
            room = part_size(self._expected_size, self._count + 1) - self._part.tell()
            if not room:
                self._send_part()
                continue
            self._part.write(data[:room])
            data = data[room:]

    def _begin(self) -> None:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]

    def _send_part(self) -> None:
        if self._count == _MAX_PARTS:
            raise OSError("the file is too large for one S3 object; set a maximum shard size")
        self._begin()
        while len(self._sending) >= max(2, _IN_FLIGHT // self._part.tell()):
            self._receipts.append(self._sending[0].result())
            self._sending.popleft()
        self._count += 1
        send = partial(self._call, "upload_part", UploadId=self._id, PartNumber=self._count, Body=self._part.getvalue())
        self._sending.append(Background(send))
        self._part = io.BytesIO()

    def _complete(self, receipts: list[dict[str, Any]]) -> None:
        parts = [
            {"PartNumber": number, **{field: receipt[field] for field in self._receipt_fields}}
            for number, receipt in enumerate(receipts, 1)
        ]
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    @contextmanager
    def _aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for task in self._sending:
                task.cancel()  # first, since a part that arrives after an abort may be kept and billed
            if self._id:
                with suppress(Exception):  # the first error is the one to report
                    self._call("abort_multipart_upload", UploadId=self._id)
            raise
