"""The contract of a format's writer, which gets a description of each tensor and a stream of their bytes.

A writer is a class that `registry.py` names. It lays out bytes and nothing else. In order, `save`

1. calls `prepare` with the caller's own object, which may be a `Checkpoint` or anything else;
2. makes a `TensorToWrite` of each tensor, settles casts and ties, and refuses those for whose type `holds` is false;
3. makes one instance for each file from its `OutputContents`. **The constructor makes every other check**, since no
   byte has been written yet. It raises `TypeError` or `ValueError`. An instance must pickle, for `executor=`;
4. calls `write` of each instance, perhaps in another process. `safetensors/writer.py` is a short example;
5. for shards, calls `index` and writes what it gives as `<name>.index.json`.

A header that holds checksums is written last with `output.patch` if `output.can_patch`. If not, it takes a first
pass with `stream(..., rehearsal=True)`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, ClassVar

import msgspec
import numpy as np

from lazyckpt._index.casts import check_castable
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index, Record, Shape
from lazyckpt._index.view import View
from lazyckpt._storage.location import Location
from lazyckpt._storage.output import OutputFile
from lazyckpt._tree.nodes import TensorLeaf


class TensorToWrite(TensorLeaf, ABC):
    """A tensor's description. `shape`, `dtype` and `nbytes` are as it will be written."""

    name: str
    shape: Shape
    dtype: DType
    source_dtype: DType  # before any cast
    view: View | None  # how the values are stored, unless they are dense and in memory
    is_parameter: bool
    requires_grad: bool

    @property
    @abstractmethod
    def identity(self) -> Any:
        """Equal for tied tensors: the same elements in the same arrangement, written as the same type."""

    @property
    @abstractmethod
    def attributes(self) -> Any:
        """The Python attributes that were set on the tensor, if any."""

    @abstractmethod
    def part(self, view: View) -> "TensorToWrite":
        """Describe one part of its encoding, such as the indices of a sparse tensor."""

    @abstractmethod
    def read(self) -> np.ndarray:
        """Read all the values of a tensor that has a `view`, for a format that cannot stream them."""

    @abstractmethod
    def own_bytes(self) -> memoryview | None:
        """The tensor's memory, if it is on the host and holds exactly the bytes to be written."""

    def cast_to(self, dtype: DType) -> None:
        if dtype.name != self.source_dtype.name:
            try:
                check_castable(self.source_dtype, dtype)
            except TypeError as error:
                raise TypeError(f"tensor {self.name!r}: {error}") from None
        self.dtype = dtype

    @property
    def is_cast(self) -> bool:
        return self.dtype.name != self.source_dtype.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_type(self) -> np.dtype:
        """The numpy type of its elements in the new file."""
        return self.dtype.storage_dtype.newbyteorder("<")

    @property
    def record(self) -> Record | None:
        return None if self.view is None else self.view.record

    @property
    def can_stay_encoded(self) -> bool:
        """Whether a writer that keeps encodings can write it as the sparse or quantized tensor that it is."""
        if self.view is None:
            return False
        if quantized := self.view.record.quantized:
            has_its_axis = quantized.axis is None or quantized.axis in self.view.axes
            return not self.is_cast and has_its_axis and (self.view.is_whole or not quantized.packed_bits)
        return bool(self.view.record.sparse) and self.view.is_whole

    def __repr__(self) -> str:
        return f"TensorToWrite({self.name!r}, shape={self.shape}, dtype={self.dtype.name})"


class TensorStream(ABC):
    """`stream(tensors)` yields each tensor with an iterator of its bytes. One stream serves one file."""

    @abstractmethod
    def __call__(
        self, tensors: Iterable[TensorToWrite], rehearsal: bool = False
    ) -> Iterator[tuple[TensorToWrite, Iterator[memoryview]]]:
        """Pass all of a file's tensors in one call, in the order of writing: that is what lets it read ahead.

        A chunk holds whole elements, little-endian and in C order, and its memory is not reused while anything
        refers to it. So pass it to `write_borrowed`, and do not keep it. An empty tensor has no chunks. A rehearsal
        does not count as progress.
        """

    @abstractmethod
    def write(self, output: OutputFile, header: bytes, tensors: Iterable[TensorToWrite]) -> None:
        """Write a file that is a header and then its tensors, with nothing between them.

        Where it can, the destination's server copies them from their source.
        """

    @abstractmethod
    def arrange(self, output: OutputFile, tensors: list[TensorToWrite]) -> list[TensorToWrite]:
        """The order in which `write` moves the fewest bytes, for a format that allows any. Usually the one given."""

    @abstractmethod
    def finish_checks(self) -> None:
        """Compare the remaining checksums of the sources. `save` does, after a writer that need not do it sooner."""


class OutputContents(msgspec.Struct):
    """The tensors and metadata of one file or folder."""

    tensors: dict[str, TensorToWrite]  # in the caller's order
    metadata: dict[str, Any]
    #: For a `nested` writer, the structure with a `TensorToWrite` for each tensor. For others, `tensors`.
    tree: Any
    #: Which shard this is, counting from 0, and of how many. `None` for a checkpoint in one file.
    shard: tuple[int, int] | None = None
    #: Whether the tree may hold `Opaque`s and other objects, which a torch file is to get back as they were.
    keep_objects: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Writer(ABC):
    #: Whether it takes `OutputContents.tree`, and itself refuses the leaves that it cannot hold. Tied tensors are then
    #: all there, with equal `identity`. Other writers get tensors alone, and `save` refuses any other leaf.
    nested: ClassVar[bool] = False
    #: Whether `max_shard_size` applies. A shard is always flat.
    shardable: ClassVar[bool] = False
    #: Whether it has a place for `metadata`. If not, `save` refuses any.
    takes_metadata: ClassVar[bool] = False
    #: Whether it writes sparse, quantized and meta tensors as they are. If not, `save` warns that the first two
    #: are expanded, and refuses the last.
    keeps_encodings: ClassVar[bool] = False

    def __init__(self, contents: OutputContents) -> None:
        self.contents = contents

    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        """The structure and metadata to write, given the caller's. `opened` is the index, if `obj` is a checkpoint."""
        return obj, metadata

    @classmethod
    @abstractmethod
    def holds(cls, dtype: DType) -> bool:
        """Whether the format has this element type."""

    @classmethod
    def index(cls, whole: OutputContents, weight_map: dict[str, str], stem: str, max_shard_size: int) -> dict[str, Any]:
        """The JSON of the shard index. Files must be named from `weight_map` alone: their names can be temporary."""
        return {"metadata": {**whole.metadata, "total_size": whole.nbytes}, "weight_map": weight_map}


class FileWriter(Writer):
    def expected_size(self) -> int:
        """Roughly the size of the file, from which the parts of an upload take theirs."""
        return self.contents.nbytes

    @abstractmethod
    def write(self, output: OutputFile, stream: TensorStream) -> None: ...


class FolderWriter(Writer):
    @classmethod
    @abstractmethod
    def own_files(cls, files: Collection[str], read: Callable[[str], bytes]) -> set[str]:
        """The files of an existing folder that provably make up its checkpoint. All others survive a save."""

    @abstractmethod
    def write(self, folder: Location, stream: TensorStream) -> None:
        """Write last the file that makes the folder a checkpoint: an object store shows each file at once."""
