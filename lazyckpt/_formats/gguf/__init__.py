"""llama.cpp's GGUF: typed metadata, a directory, and then the tensors. A model may be split over several files."""

import bisect
import math
import re
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.fields import Fields, read_metadata
from lazyckpt._formats.gguf import tensor_scales, types
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._index.records import MAX_RANK, Blob, Index, Record, checked_shape
from lazyckpt._storage.source import Source, cut_short

_VALUE_TYPES = dict(enumerate(["B", "b", "H", "h", "I", "i", "f", "?", "text", "array", "Q", "q", "d"]))
_MIN_ENTRY = 24  # bytes that a tensor takes in the directory
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_PART = re.compile(r"([^/\\]*)-(\d{5})-of-(\d{5})(\.gguf)\Z", re.IGNORECASE)


def matches(probe: Probe) -> bool:
    return probe.head.startswith(b"GGUF")


def read_index(probe: Probe) -> Index:
    big_endian = probe.head[4:6] == b"\0\0"  # the version is a small number
    header = Fields(probe, big_endian=big_endian)
    _, version = header.numbers("I", 2)
    if version not in (2, 3):
        raise FormatError(f"it is version {version} of GGUF, and only 2 and 3 are read")
    tensors, pairs = header.numbers("Q", 2)
    header.expect(_MIN_ENTRY * tensors)
    enforce(probe.limits, "max_tensors", tensors, "the number of tensors")
    metadata = read_metadata(header, pairs, _VALUE_TYPES, text_or_bytes)  # a token need not be UTF-8
    directory = {}
    for _ in range(tensors):
        name = header.strings(1)[0].decode(errors="backslashreplace")
        (rank,) = header.numbers("I")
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
    return _index(_records(directory, probe.source, start, big_endian), metadata, probe.source)


def _index(records: dict[str, Any], metadata: dict[str, Any], source: Source) -> Index:
    """Make the index, with NVFP4's scales and with the true shapes, which ComfyUI's converter notes in the metadata."""
    remarks = []
    for name, stored in records.items():
        if (noted := metadata.get(_TRUE_SHAPE + name)) is None:
            continue
        try:
            shape = checked_shape(noted, 4)
        except FormatError:
            shape = None
        if shape is not None and math.prod(shape) == math.prod(stored.shape):
            records[name] = types.in_shape(stored, shape)
        else:
            remarks.append(
                f"{source.name}: the metadata's {_TRUE_SHAPE}{name} does not fit the tensor, "
                f"which keeps its stored shape {stored.shape}"
            )
    return Index("gguf", tensor_scales.applied(records), metadata, remarks=tuple(remarks))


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
    """Whether a file's name marks it as the continuation of another."""
    return bool((found := _PART.search(source.name)) and int(found[2]) > 1)


def join_parts(source: Source, index: Index, limits: Limits) -> Index:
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
    siblings = Siblings(source, limits, "gguf")
    names = (f"{found[1]}-{other + 1:05}-of-{count:05}{found[4]}" for other in range(count) if other != number)
    parts = run_parallel(Sibling.prepare, list(map(siblings.find, names)), CONCURRENT_FILES)
    siblings.pin()
    parts.insert(int(found[2]) - 1, index)
    records = {name: record for part in parts for name, record in part.records.items()}
    total = sum(len(part.records) for part in parts)
    for n, part in enumerate(parts):
        says = [part.metadata.get(key) for key in ("split.no", "split.count", "split.tensors.count")]
        if says != [n, count, total] or len(records) != total:
            raise FormatError(f"the {count} files beside it are not the parts of one model")
    return _index(records, parts[0].metadata, source)
