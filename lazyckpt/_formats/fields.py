"""Reading a binary index field by field, when its length is not known beforehand."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import enforce
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import MAX_RANK
from lazyckpt._storage.source import cut_short
from lazyckpt._storage.streams.cursor import Cursor

# The smallest sizes of a key with its value and of an array. A count is checked against them before anything is made.
_MIN_PAIR, _MIN_ARRAY = 13, 12
LONGEST_VARINT = 10  # bytes, for 64 bits


class Fields:
    """Decodes the numbers and texts of a binary index from a `Cursor`'s buffer."""

    def __init__(self, probe: Probe, start: int = 0, head: bytes | None = None, big_endian: bool = False) -> None:
        """`head` is the bytes at `start`, and is needed unless that is the start of the file."""
        self.probe = probe
        self.position = self._skipped = start
        self._order = ">" if big_endian else "<"
        self._held, self._start = probe.head if head is None else head, start
        self._cursor = Cursor(probe.source, start, probe.source.size, head=self._held)

    def expect(self, length: int) -> None:
        """Fail now if the index cannot have this many more bytes."""
        end, size = self.position + length, self.probe.source.size
        if end > size:
            raise cut_short(end, size)
        enforce(self.probe.limits, "max_index_bytes", end - self._skipped, "the size of the index")

    def take(self, length: int) -> bytes:
        at = self.position - self._start
        if at < 0 or at + length > len(self._held):
            self.expect(length)
            self._held, self._start = self._cursor.cover(self.position, length)
            at = self.position - self._start
        self.position += length
        return self._held[at : at + length]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        """Read numbers of the type that `struct` calls `code`, in the file's byte order."""
        data = self.take(count * struct.calcsize(self._order + code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def strings(self, count: int) -> list[bytes]:
        """Read strings that each follow their length, which has 8 bytes."""
        self.expect(8 * count)
        unpack = struct.Struct(self._order + "Q").unpack_from
        found: list[bytes] = []
        while len(found) < count:
            found.append(self.take(*self.numbers("Q")))
            # A vocabulary has hundreds of thousands, so the buffered ones are taken without a call each.
            data, at = self._held, self.position - self._start
            for _ in range(count - len(found)):
                if at + 8 > len(data) or (end := at + 8 + unpack(data, at)[0]) > len(data):
                    break
                found.append(data[at + 8 : end])
                at = end
            self.position = self._start + at
        return found

    def unsigned(self, width: int) -> int:
        """A little-endian number of so many bytes."""
        return int.from_bytes(self.take(width), "little")

    def varint(self) -> int:
        """A number in groups of 7 bits, the lowest first, as in protocol buffers."""
        at = self.position - self._start
        if 0 <= at < len(self._held) and self._held[at] < 0x80:
            self.position += 1
            return self._held[at]
        value = 0
        for place in range(LONGEST_VARINT):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value
        raise FormatError(f"the number before byte {self.position:,} has no end")

    def text(self, length: int) -> str:
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the text at byte {self.position - length:,} is not UTF-8") from None

    def skip(self, length: int) -> None:
        """Pass over bytes that are not part of the index."""
        self.position += length
        self._skipped += length
        if self.position > self.probe.source.size:
            raise cut_short(self.position, self.probe.source.size)
        if length > self.probe.source.costs.gap:
            self._cursor.reset_read_ahead()  # or the next request would be mostly tensor data


def checked_rank(rank: int) -> int:
    """Refuse a rank that no array can have, before that many sizes are read."""
    if rank > MAX_RANK:
        raise FormatError(f"a tensor has {rank:,} axes, and an array can have {MAX_RANK}")
    return rank


def read_metadata(
    fields: Fields, count: int, types: Mapping[int, str], decode: Callable[[bytes], Any]
) -> dict[str, Any]:
    """Pairs of a key and a typed value, as GGUF and MEGA both lay them out.

    `types` gives for each type's number "text", "array" or a code of `struct`. `decode` is applied to each text.
    """

    def values(number: int, count: int, depth: int) -> list[Any]:
        enforce(fields.probe.limits, "max_depth", depth, "the depth of nesting")
        if number not in types:
            raise FormatError(f"a metadata value has the unknown type {number}")
        if types[number] == "text":
            return list(map(decode, fields.strings(count)))
        if types[number] != "array":
            return list(fields.numbers(types[number], count))
        fields.expect(_MIN_ARRAY * count)
        return [values(fields.numbers("I")[0], fields.numbers("Q")[0], depth + 1) for _ in range(count)]

    fields.expect(_MIN_PAIR * count)
    metadata: dict[str, Any] = {}
    for _ in range(count):
        try:
            key = decode(*fields.strings(1))
            if isinstance(key, bytes):
                key = key.decode(errors="backslashreplace")
            if key in metadata:
                raise FormatError(f"the metadata has the key {key[:100]!r} twice")
            (metadata[key],) = values(fields.numbers("I")[0], 1, 1)
        except UnicodeDecodeError:
            raise FormatError(f"a text before byte {fields.position:,} is not UTF-8") from None
        except RecursionError:
            raise LimitError("the metadata is nested too deeply for Python's recursion limit") from None
    return metadata
