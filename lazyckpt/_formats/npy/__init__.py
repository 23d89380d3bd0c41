"""numpy's file of one array: a header that is a Python literal, then the elements."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import enforce
from lazyckpt._base.sizes import KIB
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import DTYPES, DType, from_numpy
from lazyckpt._index.records import Blob, Index, Record, Shape, c_strides, checked_shape
from lazyckpt._storage.source import cut_short

MAGIC = b"\x93NUMPY"
_MAX_NESTING = 48

_TOKEN = re.compile(r"""u?'(?:[^'\\\n]|\\.)*+'|u?"(?:[^"\\\n]|\\.)*+"|\w+|\S""")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_WORDS = {"True": True, "False": False, "None": None}
# numpy's own parser of type codes takes much else, and some of it, such as M8[s/0], has crashed it.
_TYPE_CODE = re.compile(r"[<>|=]?(?:[biufcSUV]\d{1,10}|[?bBhHiIqQefdFD]|O[48]?|[mM]8(?:\[(?:[1-9]\d{0,8})?\w\w?\])?)")


class ArrayHeader(NamedTuple):
    dtype: DType | None  # None for Python objects, which are stored as a pickle
    shape: Shape
    fortran: bool
    size: int

    @property
    def end(self) -> int:
        """Where the elements stop."""
        return self.size + (math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0)

    def record(self, blob: Blob) -> Record:
        assert self.dtype is not None
        if self.end > blob.size:
            raise cut_short(self.end, blob.size)
        backwards = self.fortran and sum(length > 1 for length in self.shape) > 1 and 0 not in self.shape
        strides = c_strides(self.shape[::-1], self.dtype.itemsize)[::-1] if backwards else None
        return Record(self.dtype, self.shape, blob, self.size, strides, kind="numpy")


def header_size(head: bytes) -> int:
    """From the first 12 bytes of a file."""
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
        self._limits = probe.limits
        self._budget = 256 * KIB + probe.source.size
        self._known: dict[bytes, ArrayHeader] = {}

    def parse(self, head: bytes) -> ArrayHeader:
        size = header_size(head)
        if len(head) < size:
            raise cut_short(size, len(head))
        data = head[:size]
        if data not in self._known:
            text = data[_text_start(head) :].rstrip()
            self._budget -= len(text)
            if self._budget < 0:
                raise LimitError("the arrays' headers unpack to more than the whole file holds")
            try:
                tokens = iter(_TOKEN.findall(text.decode("utf-8" if head[6] == 3 else "latin-1")))
                fields = self._literal(next(tokens), tokens, 1)
                if next(tokens, None) is not None:
                    raise ValueError
            except (ValueError, SyntaxError, StopIteration, TypeError):
                raise FormatError(f"the npy header is damaged: {text[:100]!r}") from None
            self._known[data] = _interpret(fields, size)
        return self._known[data]

    def _literal(self, token: str, tokens: Iterator[str], depth: int) -> Any:
        """The value that starts with `token`.

        `ast.literal_eval` is not used, because of what a hostile header would cost. On a list of 100,000 empty lists
        its peak memory is 480 times the text's size, against 30 here, and it takes 8 times as long. On a usual
        header it takes 14 µs against 7. It also refuses the `3L` that Python 2 wrote.
        """
        if token not in _CLOSERS:
            return _atom(token)
        enforce(self._limits, "max_depth", depth, "the depth of nesting")
        if depth > _MAX_NESTING:
            raise ValueError
        items, closer, after = [], _CLOSERS[token], ","
        while after == "," and (first := next(tokens)) != closer:
            item = self._literal(first, tokens, depth + 1)
            if token == "{":
                if next(tokens) != ":":
                    raise ValueError
                item = item, self._literal(next(tokens), tokens, depth + 1)
            items.append(item)
            if (after := next(tokens)) not in (",", closer):
                raise ValueError
        if token == "(":
            return items[0] if len(items) == 1 and after == closer else tuple(items)
        return dict(items) if token == "{" else items


def _atom(token: str) -> Any:
    if len(token) > 1 and token[-1] in "'\"":
        if "\\" not in token:
            return token.removeprefix("u")[1:-1]
        if not set(re.findall(r"(?s)\\(.)", token)) <= set("\\'\"abfnrtvxuUN0123"):
            raise ValueError  # `repr` writes no other escape, and Python would warn of it
        return ast.literal_eval(token)
    return _WORDS[token] if token in _WORDS else int(token.removesuffix("L"))  # Python 2 wrote longs so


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
