"""The wire format of protocol buffers, walked in place so that long fields are skipped and not read."""

from collections.abc import Iterator

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._base.sizes import MIB
from lazyckpt._formats.fields import LONGEST_VARINT, Fields

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED64: 8, FIXED32: 4}


def message(fields: Fields, length: int) -> Iterator[tuple[int, int, int]]:
    """The number, the wire type and the value of each field in the next bytes.

    For all but a varint the value is the length of the content, which comes next. What is left unread of it is skipped.
    """
    end = fields.position + length
    while fields.position < end:
        number, kind = divmod(fields.varint(), 8)
        if not number or kind not in (VARINT, SIZED, *_WIDTHS):
            raise FormatError(f"the field that starts before byte {fields.position:,} is damaged")
        value = _WIDTHS[kind] if kind in _WIDTHS else fields.varint()
        stop = fields.position if kind == VARINT else fields.position + value
        if stop > end:
            fields.skip(stop - fields.position)  # raises if the file was cut short
            raise FormatError(f"the field that ends at byte {stop:,} is longer than its message")
        yield number, kind, value
        if stop > fields.position:
            fields.skip(stop - fields.position)


def pair(fields: Fields, length: int) -> tuple[str, str]:
    """A message of a key and a value."""
    texts = {number: fields.text(size) for number, kind, size in message(fields, length) if kind == SIZED}
    return texts.get(1, ""), texts.get(2, "")


def encode_varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])


def decode_varints(data: np.ndarray, out: np.ndarray) -> None:
    """Fill an array of unsigned integers with the low bits of the varints that the bytes hold."""
    done = 0
    while len(data):
        block = data[:MIB]  # which bounds the temporaries
        stops = np.flatnonzero(block < 0x80) + 1
        lengths = np.diff(stops, prepend=0)
        if not len(stops) or lengths.max() > LONGEST_VARINT or done + len(stops) > len(out):
            break
        values = np.zeros(len(stops), np.uint64)
        for place in range(lengths.max()):
            longer = lengths > place
            values[longer] |= (block[(stops - lengths)[longer] + place] & 0x7F).astype(np.uint64) << 7 * place
        out[done : done + len(values)] = values
        done, data = done + len(values), data[stops[-1] :]
    if len(data) or done != len(out):
        raise FormatError(f"its data is not the {len(out):,} numbers that its shape needs")
