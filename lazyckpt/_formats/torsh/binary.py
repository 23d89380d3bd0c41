"""ToRSh's binary form: bincode's encoding of the records, with each tensor's data amid its fields."""

import math
import re
from collections.abc import Iterator
from typing import Any

from lazyckpt._errors import CheckpointError, FormatError, blame
from lazyckpt._formats.fields import Fields
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.records import MAX_RANK, Blob, Index, Record, Shape, checked_shape
from lazyckpt._limits import enforce
from lazyckpt._sizes import KIB

#: The text fields of the metadata record, in order. A list of tags follows them.
TEXT_FIELDS = ("architecture", "version", "created_at", "framework_version")
#: The byte that announces a count of each width.
WIDTHS = {251: 2, 252: 4, 253: 8}
F32 = b"\x03f32"

_DATE = re.compile(rb"[\x14-\x28]\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d")  # with the byte that gives its length
_SEARCHED = 64 * KIB  # of the file's end, for metadata that follows a config
_MAX_DATES = 8
_LONGEST_FIRST_NAME = 4 * KIB  # telling a foreign file must not take a large read


def matches(probe: Probe) -> bool:
    """There is no magic, so the first parameter must make sense. With none, the creation time must be there."""
    head = probe.head
    if head[:1] == b"\0":
        return len(head) == probe.source.size and _DATE.search(head) is not None
    fields = Fields(probe)
    try:
        _count(fields)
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
    start, remark = fields.position, None
    if _count(fields):
        fields.position = start
        metadata = _after_config(fields)
        if "created_at" not in metadata:
            remark = "no metadata follows the config; the file may be cut short"
    else:
        metadata = {**{field: _text(fields) for field in TEXT_FIELDS}, "tags": _texts(fields), "config": {}}
        if fields.position < source.size:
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


def _texts(fields: Fields) -> list[str]:
    count = _count(fields)
    fields.expect(count)
    return [_text(fields) for _ in range(count)]


def _shape(fields: Fields) -> Shape:
    """The fields between a parameter's name and its data."""
    rank = _count(fields)
    if rank > MAX_RANK:
        raise FormatError(f"it has {rank:,} axes, and an array can have {MAX_RANK}")
    shape = checked_shape([_count(fields) for _ in range(rank)], FLOAT32.itemsize)
    if fields.take(len(F32)) != F32:
        raise FormatError("its dtype is not f32, which is all that ToRSh saves")
    if (count := _count(fields)) != math.prod(shape):
        raise FormatError(f"it has {count:,} values for the shape {shape}")
    return shape


def _after_config(fields: Fields) -> dict[str, Any]:
    """A config's values have no type tags, so neither they nor its length can be known.

    The metadata is found from its date: onwards it must end with the file, and backwards there must be only one
    way to read the two texts before it.
    """
    start, size = fields.position, fields.probe.source.size
    rest = fields.take(size - start)
    for date in list(_DATE.finditer(rest, max(0, len(rest) - _SEARCHED)))[: -_MAX_DATES - 1 : -1]:
        fields.position = start + date.start()
        try:
            after = {"created_at": _text(fields), "framework_version": _text(fields), "tags": _texts(fields)}
        except FormatError:
            continue
        if fields.position != size:
            continue
        readings = [
            {"architecture": architecture, "version": version, **after, "config_hex": rest[:first].hex()}
            for second, version in _texts_ending(rest, date.start())
            for first, architecture in _texts_ending(rest, second)
            if first >= 3  # the least that a config takes
        ]
        return readings[0] if len(readings) == 1 else after
    return {}


def _texts_ending(data: bytes, end: int) -> Iterator[tuple[int, str]]:
    """Each short, printable text that could end here, and where its count would be."""
    for length in range(min(end, min(WIDTHS))):
        if data[end - length - 1] == length:
            text = data[end - length : end].decode(errors="surrogateescape")
            if text.isprintable():
                yield end - length - 1, text
