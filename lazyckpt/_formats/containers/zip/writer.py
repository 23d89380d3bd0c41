"""A zip that streams: members are stored, aligned, and never gone back to."""

import struct
from collections.abc import Iterable

from zlib_ng import zlib_ng

from lazyckpt._storage.output import Bytes, OutputFile

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_UTF8, _DESCRIPTOR = 0x800, 0x8
_DATE = 0x21  # 1 January 1980, so that equal contents give equal files
_FULL = 0xFFFFFFFF  # in a 32-bit field, sends the reader to the zip64 one
_ZIP64_FROM = _FULL
_ALIGNMENT = 64  # so that a member's tensor can be mapped


def check_member_name(name: str) -> None:
    """Refuse a name that a zip cannot hold, or that would leave the folder that the zip is unpacked in."""
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or name[1:2] == ":" or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of a zip member, since it leaves its folder; rename it")
    if len(name.encode(errors="replace")) > 0xFFFF or name.encode(errors="replace").decode() != name:
        raise ValueError(f"{name[:100]!r} is too long for a zip member, or is not Unicode; rename it")


class ZipWriter:
    """Add members, then `close`. Each member's data starts at a multiple of `_ALIGNMENT` in the file."""

    def __init__(self, output: OutputFile) -> None:
        self._output = output
        self._directory = bytearray()
        self._count = 0

    def add(self, name: str, data: Bytes) -> None:
        self.add_chunks(name, len(data), [bytes(data)], zlib_ng.crc32(data))

    def add_chunks(self, name: str, size: int, chunks: Iterable[Bytes], crc: int | None = None) -> None:
        """A member of `size` bytes. Without `crc`, its checksum follows in a data descriptor, as in torch's files.

        The chunks are lent to the output, so their memory must not be reused.
        """
        crc = crc if size else 0
        output, encoded, offset = self._output, name.encode(), self._output.position
        flags = _UTF8 | (_DESCRIPTOR if crc is None else 0)
        large, far = size >= _ZIP64_FROM, offset >= _ZIP64_FROM
        version, short_size = 45 if large or far else 20, _FULL if large else size
        wide = [size, size] if large else []
        extra = _zip64_field(wide)
        padding = -(offset + _LOCAL.size + len(encoded) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        fields = (version, flags, 0, 0, _DATE, crc or 0, short_size, short_size, len(encoded), len(extra))
        output.write(_LOCAL.pack(b"PK\3\4", *fields) + encoded + extra)
        start, running = output.position, 0
        for chunk in chunks:
            running = zlib_ng.crc32(chunk, running) if crc is None else crc
            output.write_borrowed(chunk)
        if output.position - start != size:
            raise ValueError(f"the member {name!r} was to have {size:,} bytes, and got {output.position - start:,}")
        if crc is None:
            output.write(struct.pack("<4sIQQ" if large or far else "<4sIII", b"PK\7\10", running, size, size))
        extra = _zip64_field([*wide, offset] if far else wide)
        described = (version, flags, 0, 0, _DATE, running, short_size, short_size, len(encoded), len(extra))
        self._directory += _CENTRAL.pack(b"PK\1\2", version, *described, 0, 0, 0, 0, _FULL if far else offset)
        self._directory += encoded + extra
        self._count += 1

    def close(self) -> None:
        """Write the directory."""
        output, count, size, start = self._output, self._count, len(self._directory), self._output.position
        output.write(self._directory)
        if count >= 0xFFFF or start + size >= _ZIP64_FROM:
            output.write(struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, start))
            output.write(struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1))
        count = min(count, 0xFFFF)
        output.write(struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, count, count, min(size, _FULL), min(start, _FULL), 0))


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""
