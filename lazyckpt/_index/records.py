"""The table that a format builds: where each tensor's bytes are, and how to read them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import msgspec
import numpy as np

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._index.dtypes import BYTE, DType
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._tree.nodes import TensorLeaf

Shape = tuple[int, ...]
#: The positions wanted along one axis, in the order wanted. An array may repeat them.
AxisIndex = range | np.ndarray
#: An index for each axis. The elements wanted are their outer product.
Box = tuple[AxisIndex, ...]

MAX_RANK = 64  # numpy's


class Guess(msgspec.Struct, frozen=True, gc=False):
    """A likely offset, and the few bytes that settle it. They are fetched along with the data."""

    offset: int
    local_header_offset: int
    local_header_size: int


class Checksum(msgspec.Struct, frozen=True):
    """A digest that a file records for some of its bytes."""

    algorithm: Literal["crc32", "sha256"]
    digest: str  # in lower-case hex
    covers: "Record"  # its elements as stored, in C order


class Blob(msgspec.Struct, eq=False, gc=False):
    """A run of bytes in a source."""

    source: Source
    offset: int
    size: int

    def guess(self) -> Guess | None:
        """`None` once `offset` is certain."""
        return None

    def settle(self, local_header: bytes) -> None:
        """Make `offset` certain, given the bytes that `guess` named, or raise."""

    def position(self) -> int:
        """A key that is unique within the source, and the same before and after `settle`."""
        return self.offset

    def checksums(self) -> tuple[Checksum, ...]:
        return ()

    def locate(self, read: Callable[[int, int], bytes | bytearray] | None = None) -> int:
        """Return the confirmed offset. `read` replaces the source's, for a caller that may have the local header."""
        if guess := self.guess():
            self.settle(bytes((read or self.source.read)(guess.local_header_offset, guess.local_header_size)))
        return self.offset


class ChecksummedBlob(Blob):
    """A blob whose checksums are known from the start."""

    digests: tuple[Checksum, ...]

    def checksums(self) -> tuple[Checksum, ...]:
        return self.digests


class Record(msgspec.Struct, TensorLeaf, eq=False, gc=False):
    """A tensor: elements at fixed strides in a blob, or else the output of an encoding."""

    dtype: DType
    shape: Shape
    blob: Blob | None = None
    offset: int = 0  # in bytes, within the blob
    strides: Shape | None = None  # in bytes; None for C order
    device: str = "cpu"
    requires_grad: bool = False
    kind: Literal["tensor", "parameter", "storage", "numpy"] = "tensor"
    encoding: "Encoding | None" = None
    attributes: Any = None  # the Python state that was saved with it
    subclass: str | None = None  # the name of its class, if it was saved as a subclass of torch's tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return tuple(map(range, self.shape))

    @property
    def byte_strides(self) -> Shape:
        return c_strides(self.shape, self.dtype.itemsize) if self.strides is None else self.strides

    @property
    def stored_as(self) -> str:
        """The element type in the file."""
        return (self.encoding and self.encoding.stored_as) or self.dtype.name

    @property
    def sparse(self) -> Any:
        """The encoding if it is a `Sparse`, one of torch's sparse layouts, and else `None`."""
        return self.encoding if self.encoding and self.encoding.is_sparse else None

    @property
    def quantized(self) -> Any:
        """The encoding if it is a `Quantized`, one of torch's quantized types, and else `None`."""
        return self.encoding if self.encoding and self.encoding.is_quantized else None

    @property
    def is_meta(self) -> bool:
        return self.encoding is not None and self.encoding.is_meta

    @property
    def has_values(self) -> bool:
        return self.encoding is None or self.encoding.has_values

    def ordered_encodings(self) -> "set[Encoding]":
        """Its own encoding and those below it, as far as they must be read in order."""
        if (encoding := self.encoding) is None:
            return set()
        below = (part.ordered_encodings() for part in encoding.parts if part.encoding)
        return ({encoding} if encoding.in_order else set()).union(*below)

    def check_readable(self, name: str | None = None) -> None:
        """Raise if there are no values to be had. `name` is for the message."""
        if self.encoding:
            with blame(self.file, name):
                self.encoding.check_readable()

    def restrided(self, shape: Shape, strides: Sequence[int], skipped: int = 0) -> "Record":
        """Some of a strided record's elements in another arrangement. The strides and `skipped` count bytes."""
        dense = c_strides(shape, self.dtype.itemsize)
        used = tuple(stride if length > 1 else usual for length, stride, usual in zip(shape, strides, dense))
        return Record(self.dtype, shape, self.blob, self.offset + skipped, None if used == dense else used, self.device)

    def _held(self) -> tuple[Any]:
        return (self.attributes,)

    def sources(self) -> Iterator[Source]:
        if self.blob is not None:
            yield self.blob.source
        for part in self.encoding.parts if self.encoding else ():
            yield from part.sources()

    def checksums(self) -> tuple[Checksum, ...]:
        """The checksums of this tensor's bytes. A checksum may cover other tensors too."""
        if self.encoding:
            return self.encoding.checksums()
        return self.blob.checksums() if self.blob else ()

    @property
    def file(self) -> str | None:
        return next((source.name for source in self.sources()), None)


#: Reads boxes of records in one plan, into new arrays of their storage dtypes.
Fetch = Callable[[Sequence[tuple[Record, Box]]], list[np.ndarray]]


class Encoding(ABC):
    """How a tensor's values follow from other records."""

    #: The records that hold the stored bytes.
    parts: tuple[Record, ...]
    #: The stored element type, where it is not the record's.
    stored_as: str | None = None
    #: Whether a part of a box costs only its share, so that large reads may be cut up.
    divisible = True
    #: Whether that is so only for parts that are read one after another, in C order.
    in_order = False
    #: Whether reading all of it compares it with a checksum.
    checks_itself = False
    #: Whether the planner sees through it, so that its parts' reads join the plan of whatever is read with it.
    is_transparent = False
    #: False for a tensor that can only be listed. `is_meta` if that is because torch saved none.
    has_values = True
    is_meta = False
    #: Whether every process that has an equal one gets the same values, so that one rank may decode it for all.
    is_same_everywhere = True
    #: Whether torch has a kind of tensor that keeps this encoding.
    is_sparse = False
    is_quantized = False

    @abstractmethod
    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        """The values in a box, which is never empty, in the storage dtype of the record's type."""

    def batch_size(self, usual: int) -> int:
        """How many elements to decode at once, if it is divisible, for a reader that would take `usual`."""
        return usual

    def check_readable(self) -> None:  # noqa: B027
        """Raise if there are no values to be had."""

    def checksums(self) -> tuple[Checksum, ...]:
        return tuple(checksum for part in self.parts for checksum in part.checksums())

    def stored(self) -> tuple[Record, ...]:
        """The parts that `raw()` gives. One part of the tensor's own shape can be sliced."""
        return self.parts


class Deferred(Protocol):
    """A group of records, such as a shard's, whose index is read when first needed."""

    location: Location

    def record(self, name: str) -> Record: ...

    def prepare(self) -> "Index":
        """Read the group's index, the first time only, and return it."""


class Pending(msgspec.Struct, frozen=True, gc=False):
    """A name whose record is not known yet."""

    group: Deferred
    name: str


class Index(msgspec.Struct):
    """The result of opening a checkpoint: its records, structure and metadata."""

    format: str
    records: Mapping[str, Record | Pending]
    metadata: dict[str, Any] = {}
    tree: Any = msgspec.UNSET  # the saved structure with records for leaves, unless it is flat
    globals: tuple[str, ...] = ()
    checksums: tuple[Checksum, ...] = ()  # those that belong to no one tensor
    remarks: tuple[str, ...] = ()  # flaws that do not stop it from opening, for `verify` to report
    folder: Location | None = None  # for a checkpoint in an archive, the folder there that has the model's other files
    shards: tuple["Index", ...] = ()  # the format and metadata of each file, if it was opened as a list of them
    components: Mapping[str, "Index"] = {}  # the format, metadata and folder of each model of a pipeline, by its name


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


def checked_shape(shape: Any, itemsize: int = 1, what: str = "shape") -> Shape:
    """Sizes from a file, as a tuple that numpy and torch can both hold."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_RANK:
        raise FormatError(f"a tensor's {what} is not a list of up to {MAX_RANK} sizes")
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise FormatError(f"a tensor's {what} holds something other than sizes")
    if what == "shape" and math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise FormatError(f"the shape {tuple(shape)} overflows")
    return tuple(shape)


def strided(dtype: DType, shape: Any, blob: Blob, offset: Any = 0, strides: Any = None) -> Record:
    """A record from a file's word, checked to stay within its blob. Offset and strides count elements."""
    size = dtype.itemsize
    shape = checked_shape(shape, size)
    (offset,) = checked_shape((offset,), what="offset")
    dense = c_strides(shape, 1)
    strides = dense if strides is None else checked_shape(strides, what="stride")
    if len(strides) != len(shape):
        raise FormatError(f"the strides {strides} do not fit the shape {shape}")
    if 0 in shape:
        return Record(dtype, shape, blob)
    end = (offset + sum((length - 1) * stride for length, stride in zip(shape, strides)) + 1) * size
    if end > blob.size:
        raise FormatError(f"a tensor of shape {shape} needs {end:,} bytes of a storage that has {blob.size:,}")
    # The stride of an axis of length 1 is never used, and may be anything.
    strides = tuple(stride if length > 1 else usual for length, stride, usual in zip(shape, strides, dense))
    return Record(dtype, shape, blob, offset * size, None if strides == dense else tuple(s * size for s in strides))


def byte_record(blob: Blob, offset: int, size: int) -> Record:
    return strided(BYTE, (size,), blob, offset)


def positions(index: AxisIndex) -> np.ndarray:
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def as_numpy_index(box: Sequence[AxisIndex | slice]) -> tuple[Any, ...]:
    """The numpy index that selects a box. It gives a view, never a scalar, unless an axis is indexed by an array.

    A slice may stand for a range if both its ends are in bounds. torch takes the result too, if no range runs backward.
    """
    ranges = [range(each.start, each.stop, each.step or 1) if isinstance(each, slice) else each for each in box]
    if sum(isinstance(each, np.ndarray) for each in ranges) > 1:
        return np.ix_(*map(positions, ranges))
    return (*(_as_slice(each) if isinstance(each, range) else each for each in ranges), ...)


def _as_slice(index: range) -> slice:
    return slice(index.start, index.stop if index.stop >= 0 else None, index.step) if index else slice(0)
