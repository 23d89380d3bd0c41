"""The files of Flax's `serialization.to_bytes`: a tree in MessagePack, with each array in an extension type.

The format has no index, so opening hops from one array's header to the next.
"""

import math
import re
from typing import Any

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import enforce
from lazyckpt._formats.fields import Fields
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import concatenated
from lazyckpt._index.encodings.unreadable import unreadable
from lazyckpt._index.records import Blob, Index, Record, checked_shape, strided
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.values import Opaque

# There is no magic number. It is a map whose first key is text, or a lone array.
_START = re.compile(
    rb"(?s)([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]|(\xc7.|\xc8..|\xc9....)\x01\x93"
)
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types
_CHUNKED = "__msgpack_chunked_array__"
_VALUE_BYTES = 64  # what a value takes in memory, which counts toward the size of the index

# MessagePack's types by their first byte. `struct`'s code is that of the number, or of the length that comes first.
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq"))
_WITH_LENGTH = {
    **{first: ("bytes", code) for first, code in zip(range(0xC4, 0xC7), "BHI")},
    **{first: ("extension", code) for first, code in zip(range(0xC7, 0xCA), "BHI")},
    **{first: ("text", code) for first, code in zip(range(0xD9, 0xDC), "BHI")},
    **{first: ("list", code) for first, code in zip(range(0xDC, 0xDE), "HI")},
    **{first: ("map", code) for first, code in zip(range(0xDE, 0xE0), "HI")},
}
_OF_FIXED_LENGTH = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
}


def matches(probe: Probe) -> bool:
    return _START.match(probe.head) is not None


def read_index(probe: Probe) -> Index:
    reader = _MsgpackReader(probe)
    try:
        tree = reader.value(1)
    except RecursionError:
        raise LimitError("the tree is nested too deeply for Python's recursion limit") from None
    if extra := probe.source.size - reader.fields.position:
        raise FormatError(f"it starts as Flax's MessagePack, but {extra:,} bytes follow the end of the tree")
    return Index("flax-msgpack", name_leaves(tree, probe.limits), tree=tree)


class _MsgpackReader:
    def __init__(self, probe: Probe) -> None:
        self.fields = Fields(probe, big_endian=True)
        self._limits = probe.limits
        self._budget = Budget(probe.limits)

    def value(self, depth: int) -> Any:
        self._budget.hold(_VALUE_BYTES)
        kind, length = self._header()
        if kind == "plain":
            return length
        if kind == "text":
            return self.fields.text(length)
        if kind == "bytes":
            return self.fields.take(length)
        enforce(self._limits, "max_depth", depth, "the depth of nesting")
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        return self._map(length, depth) if kind == "map" else self._extension(length, depth)

    def _header(self) -> tuple[str, Any]:
        """The kind of the next value, and its length. For one that is "plain", the value itself."""
        (first,) = self.fields.take(1)
        if first in _OF_FIXED_LENGTH:
            return _OF_FIXED_LENGTH[first]
        if first in _WITH_LENGTH:
            kind, code = _WITH_LENGTH[first]
            return kind, self.fields.numbers(code)[0]
        if first in _NUMBERS:
            return "plain", self.fields.numbers(_NUMBERS[first])[0]
        if first in _CONSTANTS:
            return "plain", _CONSTANTS[first]
        if first == 0xC1:
            raise FormatError(f"byte {self.fields.position - 1:,} is not MessagePack")
        return "plain", first if first < 0x80 else first - 256

    def _map(self, length: int, depth: int) -> Any:
        items: dict[Any, Any] = {}
        for _ in range(length):
            key = self.value(depth + 1)
            if type(key) not in (str, bytes, int) or key in items:
                raise FormatError(f"the key before byte {self.fields.position:,} is repeated, or is not text")
            items[key] = self.value(depth + 1)
        return _joined(items) if _CHUNKED in items else items

    def _extension(self, length: int, depth: int) -> Any:
        (code,) = self.fields.numbers("b")
        end = self.fields.position + length
        if code in (_ARRAY, _SCALAR):
            value: Any = self._array(depth)
        elif code == _COMPLEX:
            match self.value(depth + 1):
                case [float(real), float(imaginary)]:
                    value = complex(real, imaginary)
                case _:
                    raise FormatError(f"the complex number before byte {end:,} is damaged")
        else:
            value = Opaque("msgpack.ExtType", (code, self.fields.take(length)))
        if self.fields.position != end:
            raise FormatError(f"the value before byte {end:,} does not have the length that it claims")
        return value

    def _array(self, depth: int) -> Record:
        """Read an array, which is a list of its shape, the name of its type, and its bytes."""
        start = self.fields.position
        match self._header(), self.value(depth + 1), self.value(depth + 1), self._header():
            case ("list", 3), sizes, str(name), ("bytes", size):
                blob = Blob(self.fields.probe.source, self.fields.position, size)
            case _:
                raise FormatError(f"the header of the array at byte {start:,} is damaged")
        self.fields.skip(size)
        if name not in DTYPES:
            return unreadable(f"its type, {name[:40]}, is not read", checked_shape(sizes), blob, name[:40])
        record = strided(DTYPES[name], sizes, blob)
        if record.nbytes != size:
            raise FormatError(f"the array at byte {start:,} has {size:,} bytes, and its shape needs {record.nbytes:,}")
        record.kind = "numpy"
        return record


def _joined(items: dict[Any, Any]) -> Record:
    """Join an array of over 1 GiB, which is saved flat and in chunks. Lists are maps from "0", "1" and so on."""
    try:
        sizes, chunks = ([items[key][str(n)] for n in range(len(items[key]))] for key in ("shape", "chunks"))
        shape = checked_shape(sizes)
        if all(type(chunk) is Record for chunk in chunks):
            whole = concatenated(chunks)
            if whole.shape == (math.prod(shape),):
                return reshaped(whole, shape)
    except (KeyError, TypeError, ValueError):
        pass
    raise FormatError("the chunks of an array do not add up to its shape")
