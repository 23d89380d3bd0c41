"""Making one object of Google Cloud Storage. Each request carries a CRC-32C, which the server verifies."""

import base64
import re
import secrets
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

import google_crc32c
import msgspec
import numpy as np

from lazyckpt._base.errors import blame
from lazyckpt._base.sizes import KIB
from lazyckpt._storage import retry
from lazyckpt._storage.remote.gcs.replies import BINARY, object_in
from lazyckpt._storage.remote.http.rest import Answer
from lazyckpt._storage.retry import RemoteError, TransientError, Unsupported
from lazyckpt._storage.upload import Buffers, Upload

if TYPE_CHECKING:
    from lazyckpt._storage.remote.gcs.backend import GcsBackend

_INCOMPLETE = 308  # the status of a resumable upload that wants more
_QUANTUM = 256 * KIB  # every request of a resumable upload but the last must send a multiple of this
_MARK = "lazyckpt-upload"  # the key in an object's metadata that tells which multipart upload made it


def _crc32c(body: Buffers, crc: int = 0) -> int:
    for buffer in body:
        crc = google_crc32c.extend(crc, np.frombuffer(buffer, np.uint8))  # type: ignore[no-untyped-call, unused-ignore]
    return crc


def _hash_header(crc: int) -> dict[str, str]:
    return {"X-Goog-Hash": f"crc32c={base64.b64encode(crc.to_bytes(4)).decode()}"}


class GcsUpload(Upload):
    """A multipart upload of the XML API, whose parts go concurrently.

    Emulators and narrow roles allow none. They get a resumable upload, whose parts go in order.
    """

    max_parts = 10_000

    def __init__(self, backend: "GcsBackend", path: str, expected_size: int) -> None:
        super().__init__(expected_size, backend.open_state)
        self._backend = backend
        self._path = path
        self._parts: _Multipart | _Resumable | None = None

    def _put_whole(self, body: Buffers) -> None:
        url = self._backend.url(None, service="/upload", uploadType="media", name=self._path)
        headers = {"Content-Type": BINARY, **_hash_header(_crc32c(body))}
        _check_size(
            self._backend, self._path, self._backend.call(self._path, "POST", url, headers, body), self.position
        )

    def _begin(self) -> None:
        try:
            self._parts = _Multipart(self._backend, self._path)
        except (Unsupported, PermissionError, FileNotFoundError) as error:
            retry.log.debug("%s: sending parts in order: %s", self._backend.name(self._path), error)
            self._parts, self.in_order = _Resumable(self._backend, self._path), True

    def _put_part(self, number: int, offset: int, body: Buffers, is_last: bool) -> Answer:
        assert self._parts
        return self._parts.put(number, offset, body, is_last)

    def _complete(self, receipts: list[Answer]) -> None:
        assert self._parts
        self._parts.complete(receipts, self.position)

    def _abort(self) -> None:
        if self._parts:
            self._backend.call(self._path, "DELETE", self._parts.url, {"Content-Length": "0"}, also=499)


class _Multipart:
    def __init__(self, backend: "GcsBackend", path: str) -> None:
        self._backend, self._path = backend, path
        self._mark = secrets.token_hex(8)
        headers = {"Content-Type": BINARY, f"X-Goog-Meta-{_MARK}": self._mark}
        answer = backend.call(path, "POST", backend.xml_url(path, uploads=""), headers)
        if not (found := re.search(rb"<UploadId>([^<]+)<", answer.body)):
            raise Unsupported("the server's reply names no upload")
        self.url = backend.xml_url(path, uploadId=found[1].decode())

    def put(self, number: int, offset: int, body: Buffers, is_last: bool) -> Answer:
        def attempt() -> Answer:
            headers = _hash_header(_crc32c(body))
            return self._backend.ask(self._path, "PUT", f"{self.url}&partNumber={number}", headers, body)

        return retry.retried(self._backend.name(self._path), attempt)

    def complete(self, receipts: list[Answer], size: int) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(answer.headers.get('etag', ''))}</ETag></Part>"
            for number, answer in enumerate(receipts, 1)
        )
        document = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        try:
            self._backend.call(self._path, "POST", self.url, {"Content-Type": "application/xml"}, [document])
        except FileNotFoundError:  # as after an attempt that succeeded, and whose reply was lost
            found = object_in(self._backend.call(self._path, "GET", self._backend.url(self._path)))
            if found.metadata.get(_MARK) != self._mark:
                raise


class _Resumable:
    """The last part tells the size, and with that the object appears."""

    def __init__(self, backend: "GcsBackend", path: str) -> None:
        self._backend, self._path = backend, path
        self._crc = 0  # of the parts so far
        url = backend.url(None, service="/upload", uploadType="resumable", name=path)
        headers = {"Content-Type": "application/json", "X-Upload-Content-Type": BINARY}
        answer = backend.call(path, "POST", url, headers, [msgspec.json.encode({"name": path})])
        self.url: str = answer.headers.get("location", "")

    def put(self, number: int, offset: int, body: Buffers, is_last: bool) -> Answer:
        data, self._crc = memoryview(b"".join(body)), _crc32c(body, self._crc)
        stop, kept = offset + len(data), offset
        total = str(stop) if is_last else "*"
        about: Mapping[str, str] = {"Content-Type": BINARY, **(_hash_header(self._crc) if is_last else {})}

        def attempt() -> Answer:
            """The server may keep less than it was sent, and skips the bytes that it has already."""
            nonlocal kept
            while True:
                start = kept - kept % _QUANTUM
                headers = {"Content-Range": f"bytes {start}-{stop - 1}/{total}", **about}
                answer = send(headers, [data[start - offset :]], also=_INCOMPLETE)
                if answer.status != _INCOMPLETE:
                    return answer
                last = re.fullmatch(r"bytes=0-([0-9]+)", answer.headers.get("range", ""))
                now = int(last[1]) + 1 if last else 0
                if now == stop and not is_last:
                    return answer
                if not kept < now < stop:
                    raise TransientError(f"the server has {now:,} bytes of the {stop:,} that were sent")
                kept = now

        send = partial(self._backend.ask, self._path, "PUT", self.url)
        return retry.retried(self._backend.name(self._path), attempt)

    def complete(self, receipts: list[Answer], size: int) -> None:
        _check_size(self._backend, self._path, receipts[-1], size)


def _check_size(backend: "GcsBackend", path: str, answer: Answer, sent: int) -> None:
    with blame(backend.name(path)):
        if (size := object_in(answer).size) != sent:
            raise RemoteError(f"the server kept {size:,} bytes of the {sent:,} that were sent")
