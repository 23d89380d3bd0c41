"""ToRSh's JSON form. Its numbers are text, so opening reads them all."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock
from lazyckpt._formats import text
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.records import Blob, Index, Record, checked_shape
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import Derived

_OPENING = re.compile(r'\s*\{\s*"parameters"\s*:\s*\{')
_HINT = re.compile(r'"(parameters|config|framework_version|created_at)"\s*:')
_decode_numbers = msgspec.json.Decoder(list[float | None]).decode


class _JsonTensor(msgspec.Struct):
    shape: list[int]
    dtype: str
    data: msgspec.Raw
    requires_grad: bool = False


class _JsonModel(msgspec.Struct):
    parameters: dict[str, _JsonTensor]
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


def matches(probe: Probe) -> bool:
    head = text.decode_text(probe.head, "ignore")
    if not text.is_json_object(probe.head) or '"weight_map"' in head or not _HINT.search(head):
        return False
    if _OPENING.match(head):
        return True
    try:  # another program may have put the keys in another order
        keys = _parse(probe.read(0, probe.source.size), dict[str, msgspec.Raw])
    except FormatError:
        return False
    return "parameters" in keys and "weight_map" not in keys


def read_index(probe: Probe) -> Index:
    source = probe.source
    state = _parse(probe.read(0, source.size))
    enforce(probe.limits, "max_tensors", len(state.parameters), "the number of tensors")
    arrays = _arrays(state)
    values = _ParsedNumbers(source, arrays)
    data = Blob(values, 0, values.size)
    records, remarks, offset = {}, [], 0
    for (name, tensor), array in zip(state.parameters.items(), arrays):
        records[name] = Record(FLOAT32, tuple(tensor.shape), data, offset, requires_grad=tensor.requires_grad)
        offset += array.nbytes
        if nulls := np.count_nonzero(np.isnan(array)):
            remarks.append(f"{source.name}: tensor {name!r} has {nulls:,} nulls, for NaN or infinity; they read as NaN")
    metadata = text.within_depth({**(state.metadata or {}), "config": state.config or {}}, probe.limits)
    return Index("torsh", records, metadata, remarks=tuple(remarks))


def _parse(data: bytes, schema: Any = _JsonModel) -> Any:
    """Parse with msgspec, which can leave the long lists of numbers as text."""
    content = text.decode_text(data)
    try:
        return msgspec.json.decode(content, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        cause, _, byte = str(error).rpartition(" (byte ")
        if not byte[:-1].isdecimal():
            raise FormatError(f"not a valid ToRSh JSON file: {error}") from None
        position = len(content.encode()[: int(byte[:-1])].decode(errors="ignore"))
        raise text.invalid_json("ToRSh JSON file", cause, content, position) from None


def _arrays(state: _JsonModel) -> list[np.ndarray]:
    arrays = []
    for name, tensor in state.parameters.items():
        with blame(None, name):
            if tensor.dtype != "f32":
                raise FormatError(f"its dtype is {tensor.dtype[:40]!r}, and ToRSh saves only f32")
            shape = checked_shape(tensor.shape, FLOAT32.itemsize)
            arrays.append(array := _numbers(bytes(tensor.data)))
            if len(array) != math.prod(shape):
                raise FormatError(f"it has {len(array):,} values for the shape {shape}")
    return arrays


def _numbers(data: bytes) -> np.ndarray:
    """A JSON list, a piece at a time, since Python's floats take many times the memory of the result."""
    if not data.startswith(b"["):
        raise FormatError("its data is not a list")
    pieces, start = [], 1
    while start < len(data):
        end = data.find(b",", start + MIB) % len(data)  # else the closing bracket
        piece = data[start:end]
        try:
            pieces.append(_rounded(np.array(_decode_numbers(b"[%b]" % piece), np.float64), piece))
        except msgspec.DecodeError:
            raise FormatError("its data is not a flat list of numbers") from None
        start = end + 1
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _rounded(doubles: np.ndarray, piece: bytes) -> np.ndarray:
    """Round to float32. Where a decimal was rounded to a double halfway between two of those, its digits decide."""
    with np.errstate(over="ignore", under="ignore"):
        singles = doubles.astype(np.float32)
        others = np.nextafter(singles, np.where(doubles > singles, np.float32("inf"), np.float32("-inf")))
    if np.isinf(singles).any():
        raise FormatError("it has a number that is too large for float32")
    ties = np.flatnonzero((singles.astype(np.float64) + others) / 2 == doubles)
    decimals = piece.split(b",") if len(ties) else []
    for n in ties:
        exact, tie = Decimal(decimals[n].decode()), Decimal.from_float(doubles[n])
        if exact != tie:
            singles[n] = (max if exact > tie else min)(singles[n], others[n])
    return singles


class _ParsedNumbers(Derived):
    """All the numbers as little-endian bytes. A pickled copy parses the file again."""

    def __init__(self, file: Source, arrays: list[np.ndarray]) -> None:
        super().__init__(file, sum(array.nbytes for array in arrays), workers=1, piece=8 * MIB)
        self._state = _packed(arrays)
        self._lock = Lock()

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            data = self._state
            if data is None:
                data = self._state = _packed(_arrays(_parse(bytes(self._outer.read(0, self._outer.size)))))
        for buffer in buffers:
            buffer[:] = data[offset : offset + len(buffer)]
            offset += len(buffer)


def _packed(arrays: list[np.ndarray]) -> memoryview:
    return np.concatenate([np.empty(0, np.float32), *arrays], dtype=FLOAT32.stored).view(np.uint8).data
