"""The directory of a zip file.

`zipfile` is three times slower at this, and reads a local header for each member that it opens. Here a
member's data offset is worked out from the directory, and confirmed when the member is first read.
"""

import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from lazyckpt._base.errors import FormatError, IntegrityError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.ranges import read_ranges
from lazyckpt._index.records import Blob, Checksum, ChecksummedBlob, Guess, byte_record
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.codecs import CODECS
from lazyckpt._storage.streams.inflate import inflated

_END = struct.Struct("<4s6xH2IH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28x3Q")
_ENTRY = struct.Struct("<I4x2H4x3I3H8xI")
_LOCAL = struct.Struct("<4s22x2H")
_ENTRY_MAGIC = 0x02014B50
_OVERFLOW = 0xFFFFFFFF
_LONGEST_FIELD = 0xFFFF  # of a comment or an extra field
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_STORED, _DEFLATED = 0, 8
_DEFLATE_TABLES = 512  # bytes that may come before a deflated block's first output


class Member(Blob):
    """A member's stored bytes. `offset` is -1 until its local header has been seen."""

    name: bytes
    header: int
    limit: int  # where the next member, or the directory, starts
    flags: int
    method: int
    crc: int
    decoded_size: int

    def guess(self) -> Guess | None:
        if self.offset >= 0:
            return None
        local_header = _LOCAL.size + len(self.name)
        wide = max(self.header, self.size) >= _OVERFLOW
        descriptor = (24 if wide else 16) if self.flags & _HAS_DESCRIPTOR and self.size else 0
        earliest = self.header + local_header
        likely = self.limit - descriptor - self.size
        # An extra field is under 64 KiB: a larger gap is dead space after the data.
        return Guess(likely if 0 <= likely - earliest <= _LONGEST_FIELD else earliest, self.header, local_header)

    def settle(self, local_header: bytes) -> None:
        magic, name_size, extra_size = _LOCAL.unpack_from(local_header)
        offset = self.header + _LOCAL.size + name_size + extra_size
        named = name_size == len(self.name) and local_header[_LOCAL.size :].replace(b"\\", b"/") == self.name
        if magic != b"PK\x03\x04" or not named or offset + self.size > self.limit:
            raise FormatError(f"the header of the zip member {self.text!r} disagrees with the directory")
        self.offset = offset

    def position(self) -> int:
        return self.header

    def checksums(self) -> tuple[Checksum, ...]:
        return _crc(self, self.crc) if self.method == _STORED else ()

    def check(self, size: int, crc: int) -> None:
        """Compare the size and CRC of what was decoded with the directory's."""
        if size != self.decoded_size or self.crc not in (0, crc):
            raise _DamagedIndex(f"the zip member {self.text!r} does not match its CRC; it is damaged")

    @property
    def text(self) -> str:
        try:
            return self.name.decode()
        except UnicodeDecodeError:
            return self.name.decode("cp437")


def _crc(blob: Blob, crc: int) -> tuple[Checksum, ...]:
    # torch writes 0 when it is told not to compute one.
    return (Checksum("crc32", f"{crc:08x}", byte_record(blob, 0, blob.size)),) if crc or not blob.size else ()


class Archive:
    def __init__(
        self, source: Source, read: Callable[[int, int], bytes], tail: Callable[[int], bytes], limits: Limits
    ) -> None:
        self._source = source
        self._read = read
        self._limits = limits
        self._inflated: dict[Member, Blob] = {}
        start, size = self._find_directory(tail)
        try:
            #: By name. Of two with one name the later counts, as when a tool appends an update.
            self.members = _parse_directory(read(start, size), source, start)
        except struct.error:
            raise FormatError("the zip directory is damaged") from None

    def content(self, member: Member) -> Blob:
        """A member's decoded bytes. Nothing is read."""
        if member.method == _STORED and member.size == member.decoded_size:
            return member
        if member.flags & _ENCRYPTED:  # which adds to its size
            raise FormatError(f"the zip member {member.text!r} is encrypted")
        if member.method == _STORED:
            raise FormatError(f"the zip directory gives two sizes for {member.text!r}")
        if member.method != _DEFLATED:
            raise FormatError(
                f"the zip member {member.text!r} is compressed with method {member.method}; "
                "zip it again with deflate or with no compression"
            )
        if member not in self._inflated:
            source = inflated(self._source, member.locate, member.size, member.decoded_size, member.crc)
            self._inflated[member] = ChecksummedBlob(
                source, 0, source.size, _crc(Blob(source, 0, source.size), member.crc)
            )
        return self._inflated[member]

    def read(self, members: Sequence[Member]) -> list[bytes]:
        """Read and check whole members that belong to the index. Neighbours share a request."""
        total = sum(max(member.size, member.decoded_size) for member in members)
        enforce(self._limits, "max_index_bytes", total, "the size of the index")
        ranges = {}
        for member in members:
            furthest = member.header + _LOCAL.size + len(member.name) + _LONGEST_FIELD + member.size
            ranges[member] = member.header, min(member.limit, furthest)
        found = read_ranges(self._read, ranges, self._extract)
        return [found[member] for member in members]

    def _extract(self, member: Member, fetched: memoryview) -> bytes:
        stored = _stored_in(fetched, member)
        data = bytes(stored) if self.content(member) is member else _inflate(member, stored, member.decoded_size + 1)
        member.check(len(data), zlib.crc32(data))
        return data

    def heads(self, sizes: Mapping[Member, int]) -> dict[Member, bytes]:
        """The first decoded bytes of members. Those that lie close share a request, and requests go concurrently."""
        ranges = {}
        for member, size in sizes.items():
            guess = member.guess()
            start = guess.offset if guess else member.offset
            stored = size if self.content(member) is member else size + _DEFLATE_TABLES
            ranges[member] = member.header, start + min(member.size, stored)
        costs = self._source.costs
        return read_ranges(
            self._read,
            ranges,
            lambda member, fetched: self._head(member, sizes[member], fetched),
            gap=costs.header_gap,
            longest=min(costs.piece, self._limits.max_index_bytes or costs.piece),
            workers=1 if costs.sequential else costs.workers,
        )

    def _head(self, member: Member, size: int, fetched: memoryview) -> bytes:
        """A member's first decoded bytes. `fetched` starts at its header, and more is read if that falls short."""
        size, content = min(size, member.decoded_size), self.content(member)
        data = _stored_in(fetched, member)
        if content is member:
            head = bytes(data[:size])
        else:
            head = _inflate(member, data[: size + _DEFLATE_TABLES], size) if size else b""
        if len(head) < size:
            head = bytes(content.source.read(content.offset, size))
            if content is not member:
                content.source.release()
        return head

    def _find_directory(self, tail: Callable[[int], bytes]) -> tuple[int, int]:
        for wanted in (_END.size + _LOCATOR.size + _END64.size, _LONGEST_FIELD + _END.size + _LOCATOR.size):
            data = tail(wanted)
            at = data.rfind(b"PK\x05\x06", 0, len(data) - _END.size + 4)
            if at >= _LOCATOR.size or (at >= 0 and len(data) == self._source.size):
                break
        else:
            raise FormatError(
                "truncated: it starts as a zip file, but the directory at its end is missing; download or copy it again"
            )
        end = self._source.size - len(data) + at
        _, _, size, start, _ = _END.unpack_from(data, at)
        if at >= _LOCATOR.size and data.startswith(b"PK\x06\x07", at - _LOCATOR.size):
            _, record = _LOCATOR.unpack_from(data, at - _LOCATOR.size)
            if record + _END64.size > end:
                raise FormatError("the zip64 end record lies outside the file; bytes are missing from it")
            magic, _, size, start = _END64.unpack(self._read(record, _END64.size))
            if magic != b"PK\x06\x06":
                raise FormatError("the zip64 end record is damaged")
        if start + size > end:
            raise FormatError("the zip directory lies outside the file; bytes are missing from it")
        return start, size


def _stored_in(fetched: memoryview, member: Member) -> memoryview:
    """The part of a member's stored bytes that a read from its header has fetched."""
    if guess := member.guess():
        member.settle(bytes(fetched[: guess.local_header_size]))
    return fetched[member.offset - member.header :][: member.size]


def _inflate(member: Member, stored: memoryview, max_bytes: int) -> bytes:
    try:
        return CODECS["deflate"].decompressor().decompress(stored, max_bytes)
    except zlib.error as error:
        raise FormatError(f"the zip member {member.text!r} is damaged ({error})") from None


class _DamagedIndex(FormatError, IntegrityError):
    """An index that fails its checksum: callers may catch it as either kind of error."""


def _parse_directory(data: bytes, source: Source, end: int) -> dict[bytes, Member]:
    members = []
    unpack, at, stop = _ENTRY.unpack_from, 0, len(data)
    while at < stop:
        magic, flags, method, crc, size, decoded, name_size, extra_size, comment_size, header = unpack(data, at)
        if magic != _ENTRY_MAGIC:
            raise FormatError("the zip directory is damaged")
        extra = at + _ENTRY.size + name_size
        if extra_size and _OVERFLOW in (decoded, size, header):
            decoded, size, header = _widen(data[extra : extra + extra_size], [decoded, size, header])
        name = data[at + _ENTRY.size : extra]
        members.append(Member(source, -1, size, name, header, 0, flags, method, crc, decoded))
        at = extra + extra_size + comment_size
    if b"\\" in b"".join([member.name for member in members]):  # as some Windows tools write them
        for member in members:
            member.name = member.name.replace(b"\\", b"/")
    for member in sorted(members, key=attrgetter("header"), reverse=True):
        member.limit, end = end, member.header
        if end + _LOCAL.size + len(member.name) + member.size > member.limit:
            raise FormatError(f"the zip member {member.text!r} runs into the next, or past the end")
    return {member.name: member for member in members}


def _widen(extra: bytes, fields: list[int]) -> list[int]:
    """Replace the fields that overflowed 32 bits by their values in the zip64 extra field."""
    at = 0
    while at + 4 <= len(extra):
        tag, size = struct.unpack_from("<2H", extra, at)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{fields.count(_OVERFLOW)}Q", extra, at + 4))
            return [next(wide) if field == _OVERFLOW else field for field in fields]
        at += 4 + size
    return fields
