"""Making one S3 object, from bytes and from other objects. The parts of a large one go concurrently."""

import base64
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from zlib_ng import zlib_ng

from lazyckpt._base.errors import CheckpointError
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.remote.files import RemoteFile
from lazyckpt._storage.retry import log
from lazyckpt._storage.source import Source
from lazyckpt._storage.upload import Buffers, SourceRange, Upload, content_md5, part_size

if TYPE_CHECKING:
    from lazyckpt._storage.remote.s3.backend import S3Backend

_CONCURRENT_COPIES = 8


def checksum(body: Buffers, config: Any) -> tuple[str, str, str]:
    """The parameter of botocore, the header and the value by which the server verifies a body.

    MD5 is many times slower than CRC-32, and is for stores that know no other.
    """
    if config.request_checksum_calculation == "when_required":
        return "ContentMD5", "Content-MD5", content_md5(body)
    crc = 0
    for buffer in body:
        crc = zlib_ng.crc32(buffer, crc)
    return "ChecksumCRC32", "x-amz-checksum-crc32", base64.b64encode(crc.to_bytes(4)).decode()


class MultipartUpload(Upload):
    """Use it once, through `writing` or `copy_object`."""

    max_parts = 10_000

    def __init__(self, backend: "S3Backend", path: str, expected_size: int) -> None:
        super().__init__(expected_size, backend.open_state)
        self._backend = backend
        self._call = partial(backend.call, path)
        self._id: str | None = None  # set once the object turns out to need parts
        self._copied: set[Source] = set()

    def copy_object(self, size: int, source: Mapping[str, Any]) -> None:
        """Have the server copy a whole object. s3fs would neither abort a failed copy nor pass on a customer's key."""
        step = part_size(size, 1, max(tuning.copied_part, tuning.upload_part))
        if size <= step:
            self._call("copy_object", **source)
            return

        def copy_part(start: int) -> dict[str, Any]:
            with self._slots.one():
                return self._copy_range(start // step + 1, source, start, min(start + step, size))

        with self._aborted_on_error():
            self._begin()
            self._complete(run_parallel(copy_part, range(0, size, step), _CONCURRENT_COPIES))

    def can_copy(self, source: Source) -> bool:
        return self._backend.copies_parts and self._backend.copy_source(source) is not None

    def _copy_range(self, number: int, source: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
        span: dict[str, Any] = {**source, "CopySourceRange": f"bytes={start}-{stop - 1}"}
        return self._call("upload_part_copy", UploadId=self._id, PartNumber=number, **span).get("CopyPartResult", {})

    def _copy_part(self, number: int, stored: SourceRange) -> dict[str, Any] | None:
        if not self._backend.copies_parts or not (source := self._backend.copy_source(stored.source)):
            return None
        try:
            receipt = self._copy_range(number, source, stored.offset, stored.offset + stored.length)
            if receipt.keys() >= set(self._receipt_fields):
                self._copied.add(stored.source)
                return receipt
            cause = "its reply names no part"
        except (OSError, CheckpointError) as error:  # if the source has changed, reading it says so
            cause = str(error)
        log.debug("%s: sending the bytes, since the server did not copy them: %s", self._backend.name(""), cause)
        self._backend.copies_parts = False
        return None

    @property
    def _receipt_fields(self) -> list[str]:
        algorithm = self._backend.extras.get("ChecksumAlgorithm")
        return ["ETag", f"Checksum{algorithm}"] if algorithm else ["ETag"]

    def _put_whole(self, body: Buffers) -> None:
        self._call("put_object", data=body)

    def _begin(self) -> None:
        self._id = self._call("create_multipart_upload")["UploadId"]

    def _put_part(self, number: int, offset: int, body: Buffers, is_last: bool) -> dict[str, Any]:
        return self._call("upload_part", data=body, UploadId=self._id, PartNumber=number)

    def _complete(self, receipts: list[dict[str, Any]]) -> None:
        for source in self._copied:  # some stores ignore the condition of a copy
            assert isinstance(source, RemoteFile)
            source.confirm()
        parts = [
            {"PartNumber": number, **{field: receipt[field] for field in self._receipt_fields}}
            for number, receipt in enumerate(receipts, 1)
        ]
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def _abort(self) -> None:
        if self._id:
            self._call("abort_multipart_upload", UploadId=self._id)
