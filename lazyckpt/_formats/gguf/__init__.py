"""llama.cpp's GGUF: typed metadata, a directory, and then the tensors. A model may be split over several files."""

import bisect
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

from lazyckpt._errors import FormatError, LimitError, blame
from lazyckpt._formats.fields import Fields
from lazyckpt._formats.gguf import types
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._index.records import MAX_RANK, Blob, Index, Record, checked_shape
from lazyckpt._limits import Limits, enforce
from lazyckpt._storage.base import Source, cut_short

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART = re.compile(r"([^/\\]*)-(\d{5})-of-(\d{5})(\.gguf)\Z", re.IGNORECASE)


def matches(probe: Probe) -> bool:
    return probe.head.startswith(b"GGUF")


class _Header(Fields):
    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.big_endian = probe.head[4:6] == b"\0\0"
        self._order = ">" if self.big_endian else "<"

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(self._order + code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def strings(self, count: int) -> list[str | bytes]:
        """Bytes stand for those that are not UTF-8, as a vocabulary's tokens may not be."""
        self.expect(8 * count)
        unpack = struct.Struct(self._order + "Q").unpack_from
        found: list[Any] = []
        while len(found) < count:
            found.append(self.take(*self.numbers("Q")))
            # A vocabulary has hundreds of thousands, so those at hand are taken without a call each.
            data, at = self._window, self.position - self._start
            for _ in range(count - len(found)):
                if at + 8 > len(data) or (end := at + 8 + unpack(data, at)[0]) > len(data):
                    break
                found.append(data[at + 8 : end])
                at = end
            self.position = self._start + at
        return list(map(text_or_bytes, found))

    def name(self) -> str:
        (name,) = self.strings(1)
        return name if isinstance(name, str) else name.decode(errors="backslashreplace")

    def values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY:
            raise FormatError(f"a metadata value has the unknown type {kind}")
        enforce(self.probe.limits, "max_depth", depth + 1, "the depth of nesting")
        self.expect(12 * count)
        return [self.values(self.numbers("I")[0], self.numbers("Q")[0], depth + 1) for _ in range(count)]


def read_index(probe: Probe) -> Index:
    header = _Header(probe)
    _, version = header.numbers("I", 2)
    if version not in (2, 3):
        raise FormatError(f"it is version {version} of GGUF, and only 2 and 3 are read")
    tensors, pairs = header.numbers("Q", 2)
    header.expect(24 * tensors + 13 * pairs)
    enforce(probe.limits, "max_tensors", tensors, "the number of tensors")
    metadata = _read_metadata(header, pairs)
    directory = {}
    for _ in range(tensors):
        name, (rank,) = header.name(), header.numbers("I")
        with blame(None, name):
            if name in directory:
                raise FormatError("the directory lists it twice")
            if rank >= MAX_RANK:
                raise FormatError(f"it claims {rank:,} axes")
            shape = checked_shape(header.numbers("Q", rank)[::-1], 4)
        directory[name] = (shape, *header.numbers("I"), *header.numbers("Q"))
    enforce(probe.limits, "max_index_bytes", header.position, "the size of the index")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise FormatError("general.alignment is not a power of two")
    start = header.position + -header.position % alignment
    return Index("gguf", _records(directory, probe.source, start, header.big_endian), metadata)


def _read_metadata(header: _Header, pairs: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(pairs):
        key = header.name()
        if key in metadata:
            raise FormatError(f"the metadata has the key {key[:100]!r} twice")
        try:
            (metadata[key],) = header.values(header.numbers("I")[0], 1, 1)
        except RecursionError:
            raise LimitError("the metadata is nested too deeply for Python's recursion limit") from None
    return metadata


def _records(directory: dict[str, Any], source: Source, start: int, big_endian: bool) -> dict[str, Record]:
    starts = sorted({start + offset for _, _, offset in directory.values()} | {source.size})
    records, needed = {}, 0
    for name, (shape, code, offset) in directory.items():
        with blame(None, name):
            size = types.stored_size(code, shape)
            if size is None:  # all that can be told is that it stops before the next
                following = bisect.bisect_right(starts, start + offset)
                size = starts[following] - start - offset if following < len(starts) else 1
            records[name] = types.record(code, shape, Blob(source, start + offset, size), big_endian)
        needed = max(needed, start + offset + size if size else 0)
    if needed > source.size:
        raise cut_short(needed, source.size)
    return records


def is_later_part(source: Source) -> bool:
    """Whether its name marks it as the continuation of another file."""
    return bool((found := _PART.search(source.name)) and int(found[2]) > 1)


def join_parts(
    source: Source, index: Index, limits: Limits, read_all: Callable[[Sequence[Sibling]], list[Index]]
) -> Index:
    """The whole model, of which `index` may be any one part."""
    count, number = index.metadata.get("split.count"), index.metadata.get("split.no")
    if type(count) is not int or count < 2:
        return index
    found = _PART.search(source.name)
    if source.location is None or not found or (int(found[2]) - 1, int(found[3])) != (number, count):
        raise FormatError(
            f"it is one of the {count} parts of a split model, and the others can only be found beside a file "
            f"named like model-00001-of-{count:05}.gguf; pass a list of the parts that you want"
        )
    siblings = Siblings(source.location, limits)
    names = (f"{found[1]}-{other + 1:05}-of-{count:05}{found[4]}" for other in range(count) if other != number)
    parts = read_all(list(map(siblings.find, names)))
    parts.insert(int(found[2]) - 1, index)
    records = {name: record for part in parts for name, record in part.records.items()}
    total = sum(len(part.records) for part in parts)
    for n, part in enumerate(parts):
        says = [part.metadata.get(key) for key in ("split.no", "split.count", "split.tensors.count")]
        if says != [n, count, total] or len(records) != total:
            raise FormatError(f"the {count} files beside it are not the parts of one model")
    return Index("gguf", records, parts[0].metadata)
