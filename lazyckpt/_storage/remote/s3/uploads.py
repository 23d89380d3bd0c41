"""Making one S3 object, from bytes or from another object. The parts of a large one go concurrently."""

from collections.abc import Callable, Mapping
from typing import Any

from lazyckpt._base.threads import run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.upload import Upload, part_size

_CONCURRENT_COPIES = 8


class MultipartUpload(Upload):
    """Use it once, through `writing` or `copy_from`. `call(method, **parameters)` asks S3 about the object."""

    max_parts = 10_000

    def __init__(self, call: Callable[..., Any], expected_size: int, checksum_algorithm: str | None) -> None:
        super().__init__(expected_size)
        self._call = call
        self._receipt_fields = ["ETag", f"Checksum{checksum_algorithm}"] if checksum_algorithm else ["ETag"]
        self._id: str | None = None  # set once the object turns out to need parts

    def copy_from(self, source: Mapping[str, str]) -> None:
        """The server copies; no byte comes here. The expected size must be that of the source."""
        size = self._expected_size
        step = max(tuning.copied_part, part_size(size, 1))
        if size <= step:
            self._call("copy_object", CopySource=source)
            return

        def copy_part(start: int) -> dict[str, Any]:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            part = {"UploadId": self._id, "PartNumber": start // step + 1}
            return self._call("upload_part_copy", CopySource=source, CopySourceRange=span, **part)["CopyPartResult"]

        with self._aborted_on_error():
            self._begin()
            self._complete(run_parallel(copy_part, range(0, size, step), _CONCURRENT_COPIES))

    def _put_whole(self, data: bytes) -> None:
        self._call("put_object", Body=data)

    def _begin(self) -> None:
        self._id = self._call("create_multipart_upload")["UploadId"]

    def _put_part(self, number: int, offset: int, data: bytes, is_last: bool) -> dict[str, Any]:
        return self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data)

    def _complete(self, receipts: list[dict[str, Any]]) -> None:
        parts = [
            {"PartNumber": number, **{field: receipt[field] for field in self._receipt_fields}}
            for number, receipt in enumerate(receipts, 1)
        ]
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def _abort(self) -> None:
        if self._id:
            self._call("abort_multipart_upload", UploadId=self._id)
