"""Uploads to the shaped endpoint, which takes them at the rate at which it serves reads."""

import io
import time

from tests.endpoint import STEP, Exchange

DISCARDING = "discarding"  # the bucket that keeps only the size of an object, so that the server costs little


class Sink(Exchange):
    def receive(self, length: int) -> bytes | range:
        if not (self.command == "PUT" and self.path.startswith(f"/{DISCARDING}/")):
            return self._decoded(super().receive(length))
        began, scrap, count = time.monotonic(), memoryview(bytearray(STEP)), 0
        while count < length:
            if not (more := self.rfile.readinto(scrap[: length - count])):
                raise ConnectionError
            count += more
            self.keep_rate(began, count)
        return range(int(self.headers.get("x-amz-decoded-content-length", length)))

    def _decoded(self, body: bytes) -> bytes:
        if "aws-chunked" not in self.headers.get("Content-Encoding", ""):
            return body
        stream, chunks = io.BytesIO(body), []
        while size := int(stream.readline().partition(b";")[0], 16):
            chunks.append(stream.read(size))
            stream.readline()
        return b"".join(chunks)

    def is_damaged(self) -> bool:
        return isinstance(self.body, bytes) and super().is_damaged()

    def write(self, parts: list) -> str:
        return super().write([b"%d" % sum(map(len, parts))] if self.key.startswith(f"{DISCARDING}/") else parts)
