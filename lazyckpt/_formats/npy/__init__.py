"""numpy's file of one array: a header that is a Python literal, then the elements."""

import ast
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import enforce
from lazyckpt._base.sizes import KIB
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import DTYPES, DType, from_numpy
from lazyckpt._index.records import Blob, Index, Record, Shape, c_strides, checked_shape
from lazyckpt._storage.source import cut_short

MAGIC = b"\x93NUMPY"
# Enough for over 10,000 fields; numpy's cap is 10,000 bytes. Python's parser takes up to 500 times the text's size.
_MAX_HEADER = 256 * KIB

# Only what `repr` writes in a header. Python's parser would warn of other escapes, and of some other words.
_STRING = "|".join(rf"""u?{quote}(?:[^{quote}\\\n]|\\[\\'"abfnrtvxuUN0-3])*+{quote}""" for quote in "'\"")
_LITERAL = re.compile(rf"(?:[\s()\[\]{{}}:,]++|{_STRING}|(?:\d++L?|True|False|None)\b)*+")
_LONG_SUFFIX = re.compile(rf"({_STRING})|L")  # Python 2 wrote 3L
# numpy's own parser of type codes takes much else, and some of it, such as M8[s/0], has crashed it.
_TYPE_CODE = re.compile(r"[<>|=]?(?:[biufcSUV]\d{1,10}|[?bBhHiIqQefdFD]|O[48]?|[mM]8(?:\[(?:[1-9]\d{0,8})?\w\w?\])?)")


class ArrayHeader(NamedTuple):
    dtype: DType | None  # None for Python objects, which are stored as a pickle
    shape: Shape
    fortran: bool
    size: int

    @property
    def end(self) -> int:
        """The offset at which the elements end."""
        return self.size + (math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0)

    def record(self, blob: Blob) -> Record:
        assert self.dtype is not None
        if self.end > blob.size:
            raise cut_short(self.end, blob.size)
        backwards = self.fortran and sum(length > 1 for length in self.shape) > 1 and 0 not in self.shape
        strides = c_strides(self.shape[::-1], self.dtype.itemsize)[::-1] if backwards else None
        return Record(self.dtype, self.shape, blob, self.size, strides, kind="numpy")


def header_size(head: bytes) -> int:
    """The size of a header, from the first 12 bytes of its file."""
    if len(head) < 12:
        raise cut_short(12, len(head))
    if not head.startswith(MAGIC):
        raise FormatError(f"not an npy file; it starts with {head[:8]!r}")
    if head[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise FormatError(f"version {head[6]}.{head[7]} of the npy format is not known")
    start = _text_start(head)
    return start + int.from_bytes(head[8:start], "little")


def _text_start(head: bytes) -> int:
    return 10 if head[6] == 1 else 12


class HeaderParser:
    """Parses the headers of one file. Compression could make the work out of all proportion to its size."""

    def __init__(self, probe: Probe) -> None:
        cause = "the arrays' headers unpack to more than the whole file holds"
        self._budget = Budget(probe.limits, free=256 * KIB + probe.source.size, cause=cause)
        self._known: dict[bytes, ArrayHeader] = {}

    def parse(self, head: bytes) -> ArrayHeader:
        size = header_size(head)
        if len(head) < size:
            raise cut_short(size, len(head))
        data = head[:size]
        if data not in self._known:
            text = data[_text_start(head) :].rstrip()
            self._budget.spend(len(text))
            if len(text) > _MAX_HEADER:
                raise LimitError(f"the npy header unpacks to {len(text):,} bytes; at most {_MAX_HEADER:,} are read")
            fields = _literal(text, "utf-8" if head[6] == 3 else "latin-1")
            enforce(self._budget.limits, "max_depth", _depth(fields), "the depth of nesting")
            self._known[data] = _interpret(fields, size)
        return self._known[data]


def _literal(data: bytes, encoding: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if _LITERAL.fullmatch(text := data.decode(encoding)):
            return ast.literal_eval(_LONG_SUFFIX.sub(r"\1", text) if "L" in text else text)
    raise FormatError(f"the npy header is damaged: {data[:100]!r}")


def _depth(value: Any) -> int:
    items = value.values() if type(value) is dict else value
    return 1 + max(map(_depth, items), default=0) if type(value) in (dict, list, tuple) else 0


def _interpret(fields: Any, size: int) -> ArrayHeader:
    if type(fields) is not dict or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise FormatError("the npy header does not have just descr, fortran_order and shape")
    if type(fields["fortran_order"]) is not bool:
        raise FormatError("the npy header's fortran_order is neither True nor False")
    dtype = _element_type(fields["descr"])
    shape = checked_shape(fields["shape"], max(1, dtype.itemsize) if dtype else 1)
    if dtype and not dtype.itemsize and 0 not in shape:
        raise FormatError(f"the elements of type {dtype.name} have no size")
    return ArrayHeader(dtype, shape, fields["fortran_order"], size)


def _element_type(descr: Any) -> DType | None:
    if descr in ("<f1", "|f1"):  # what numpy writes for this type of ml_dtypes, and for no other
        return DTYPES["float8_e5m2"]
    if type(descr) is str and descr in DTYPES:
        return DTYPES[descr]
    try:
        _check_codes(descr)
        dtype = np.lib.format.descr_to_dtype(descr)
        if dtype.subdtype or dtype.itemsize < 0:
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise FormatError(f"{str(descr)[:100]!r} is not a numpy dtype") from None
    return None if dtype.hasobject else from_numpy(dtype)


def _check_codes(descr: Any) -> None:
    if type(descr) is list:
        for _, inner, *shape in descr:
            _check_codes(inner)
            for lengths in shape:
                checked_shape(lengths if type(lengths) is tuple else (lengths,))
    elif not _TYPE_CODE.fullmatch(descr):
        raise ValueError


def surplus(header: ArrayHeader, blob: Blob, what: str) -> tuple[str, ...]:
    return (f"{blob.size - header.end:,} bytes follow {what}",) if blob.size > header.end else ()


def matches(probe: Probe) -> bool:
    return probe.head.startswith(MAGIC)


def read_header(probe: Probe) -> ArrayHeader:
    return HeaderParser(probe).parse(probe.read(0, max(12, header_size(probe.head))))


def _index_of_objects(probe: Probe, header: ArrayHeader) -> Index:
    from lazyckpt._formats.containers.pickle import indexing
    from lazyckpt._formats.npy.objects import read_objects

    cursor, vocabulary = indexing.begin(probe)
    cursor.skip(0, header.size)
    tree = read_objects(cursor, header.shape, vocabulary)
    index = indexing.index_of("npy", tree, vocabulary, remarks=indexing.leftover(cursor))
    if not index.records:
        raise FormatError("it is an array of Python objects, and none of them is or holds a tensor")
    return index


def read_index(probe: Probe) -> Index:
    header = read_header(probe)
    if header.dtype is None:
        return _index_of_objects(probe, header)
    blob = Blob(probe.source, 0, probe.source.size)
    record = header.record(blob)
    return Index("npy", {"": record}, tree=record, remarks=surplus(header, blob, "the array"))
