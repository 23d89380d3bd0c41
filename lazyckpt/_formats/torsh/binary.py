"""ToRSh's binary form: bincode's encoding of the records, with each tensor's data amid its fields."""

import math
from contextlib import suppress
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.limits import enforce
from lazyckpt._base.sizes import KIB
from lazyckpt._formats.fields import Fields, checked_rank
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.records import Blob, Index, Record, Shape, checked_shape

#: The text fields of the metadata record, in order. A list of tags follows them.
TEXT_FIELDS = ("architecture", "version", "created_at", "framework_version")
#: The byte that announces a count of each width.
WIDTHS = {251: 2, 252: 4, 253: 8}
F32 = b"\x03f32"

_SEARCHED = 64 * KIB  # of the file's end, for metadata that follows a config
_MAX_READINGS = 64  # a real file has one or two, and a hostile one could have thousands
_MIN_CONFIG = 3  # bytes: the number of pairs, an empty key and a value
_LONGEST_FIRST_NAME = 4 * KIB  # telling a foreign file must not take a large read


def matches(probe: Probe) -> bool:
    """Whether the first parameter makes sense, or the metadata if there is none. The format has no magic number."""
    fields = Fields(probe)
    try:
        if not _count(fields):
            return len(probe.head) == probe.source.size and _is_plausible(_config_and_metadata(fields))
        length = _count(fields)
        if length > _LONGEST_FIRST_NAME:
            return False
        fields.text(length)
        _shape(fields)
    except CheckpointError:
        return False
    return True


def read_index(probe: Probe) -> Index:
    fields, source = Fields(probe), probe.source
    count = _count(fields)
    fields.expect(8 * count)
    enforce(probe.limits, "max_tensors", count, "the number of tensors")
    data = Blob(source, 0, source.size)
    records: dict[str, Record] = {}
    for _ in range(count):
        name = _text(fields)
        with blame(None, name):
            if name in records:
                raise FormatError("the file has it twice")
            record = records[name] = Record(FLOAT32, _shape(fields), data, fields.position)
            fields.skip(record.nbytes)
            if (flag := fields.unsigned(1)) > 1:
                raise FormatError("its data is not followed by a true or false for requires_grad")
            record.requires_grad = bool(flag)
    metadata, remark = _config_and_metadata(fields), None
    if not metadata:
        remark = "no metadata can be told apart from the config; the file may be cut short"
    elif fields.position < source.size:
        remark = f"{source.size - fields.position:,} bytes follow the metadata"
    fields.expect(0)
    return Index("torsh", records, metadata, remarks=(f"{source.name}: {remark}",) if remark else ())


def _count(fields: Fields) -> int:
    first = fields.unsigned(1)
    if first > max(WIDTHS):
        raise FormatError(f"byte {fields.position - 1:,} does not begin a count")
    return fields.unsigned(WIDTHS[first]) if first in WIDTHS else first


def _text(fields: Fields) -> str:
    return fields.text(_count(fields))


def _shape(fields: Fields) -> Shape:
    """The fields between a parameter's name and its data."""
    rank = checked_rank(_count(fields))
    shape = checked_shape([_count(fields) for _ in range(rank)], FLOAT32.itemsize)
    if fields.take(len(F32)) != F32:
        raise FormatError("its dtype is not f32, which is all that ToRSh saves")
    if (count := _count(fields)) != math.prod(shape):
        raise FormatError(f"it has {count:,} values for the shape {shape}")
    return shape


def _metadata(fields: Fields) -> dict[str, Any]:
    texts = {field: _text(fields) for field in TEXT_FIELDS}
    tag_count = _count(fields)
    fields.expect(tag_count)
    return {**texts, "tags": [_text(fields) for _ in range(tag_count)]}


def _is_plausible(metadata: dict[str, Any]) -> bool:
    """Whether metadata has ToRSh's creation time and is printable, as text that swallowed a count seldom is."""
    return bool(metadata.get("created_at")) and all(metadata.get(field, "").isprintable() for field in TEXT_FIELDS)


def _config_and_metadata(fields: Fields) -> dict[str, Any]:
    """Read the config and the metadata, which follow the parameters.

    A config's values have no type tags, so neither they nor its length can be known. The metadata after one is
    found by its layout alone, and only what is the same in every possible reading is given.
    """
    start = fields.position
    if not _count(fields):
        return {**_metadata(fields), "config": {}}
    fields.position = start
    rest = fields.take(fields.probe.source.size - start)
    starts = _metadata_starts(rest)
    readings = {}
    for at in starts if len(starts) <= _MAX_READINGS else ():
        fields.position = start + at
        with suppress(FormatError):
            if _is_plausible(metadata := _metadata(fields)):
                readings[at] = metadata
    fields.position = start + len(rest)
    if len(readings) == 1:
        at, metadata = readings.popitem()
        return {**metadata, "config_hex": rest[:at].hex()}
    endings = [{key: each[key] for key in ("created_at", "framework_version", "tags")} for each in readings.values()]
    return endings[0] if endings and all(ending == endings[0] for ending in endings) else {}


def _metadata_starts(data: bytes) -> list[int]:
    """Each position from which the text fields and the list of tags would end exactly where `data` does."""
    texts_to_end = {len(data): 0}  # positions from which nothing but so many texts follows
    texts_to_tags: dict[int, set[int]] = {}  # those from which so many texts lead to a list of tags that ends it
    starts = []
    for at in reversed(range(max(_MIN_CONFIG, len(data) - _SEARCHED), len(data))):
        if data[at] > max(WIDTHS):
            continue
        after = at + 1 + WIDTHS.get(data[at], 0)
        count = int.from_bytes(data[at + 1 : after], "little") if data[at] in WIDTHS else data[at]
        if after + count in texts_to_end:
            texts_to_end[at] = texts_to_end[after + count] + 1
        distances = {distance + 1 for distance in texts_to_tags.get(after + count, ()) if distance < len(TEXT_FIELDS)}
        if texts_to_end.get(after) == count:
            distances.add(0)
        if distances:
            texts_to_tags[at] = distances
        if len(TEXT_FIELDS) in distances:
            starts.append(at)
    return starts
