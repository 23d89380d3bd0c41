"""What a format's writer gets, and what it must do.

A writer is a class that `table.py` names. It lays out bytes and nothing else. In order, `save`

1. calls `prepare` with the caller's own object, which may be a `Checkpoint` or anything else;
2. makes a `TensorToWrite` of each tensor, settles casts and ties, and refuses those for whose type `holds` is false;
3. makes one instance for each file from its `Contents`. **The constructor makes every other check**, since no
   byte has been written yet. It raises `TypeError` or `ValueError`. An instance must pickle, for `executor=`;
4. calls `write` of each instance, perhaps in another process. `safetensors/writer.py` is a short example;
5. for shards, calls `index` and writes what it gives as `<name>.index.json`.

A header that holds checksums is written last with `output.patch` if `output.can_patch`. If not, it takes a first
pass with `stream(..., rehearsal=True)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import msgspec

from lazyckpt._formats.writing.stream import TensorStream
from lazyckpt._formats.writing.tensor import TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.output import OutputFile


class Contents(msgspec.Struct):
    """What goes into one file or folder."""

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
    #: Whether it takes `Contents.tree`, and itself refuses the leaves that it cannot hold. Tied tensors are then
    #: all there, with equal `identity`. Other writers get tensors alone, and `save` refuses any other leaf.
    nested: ClassVar[bool] = False
    #: Whether `max_shard_size` applies. A shard is always flat.
    shardable: ClassVar[bool] = False
    #: Whether it has a place for `metadata`. If not, `save` refuses any.
    takes_metadata: ClassVar[bool] = False
    #: Whether it writes sparse, quantized and meta tensors as they are. If not, `save` warns that the first two
    #: are expanded, and refuses the last.
    keeps_encodings: ClassVar[bool] = False

    def __init__(self, contents: Contents) -> None:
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
    def index(cls, whole: Contents, weight_map: dict[str, str], stem: str, max_shard_size: int) -> dict[str, Any]:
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
        """Which of an existing folder's files provably make up its checkpoint. All others survive a save."""

    @abstractmethod
    def write(self, folder: Location, stream: TensorStream) -> None:
        """The file that makes the folder a checkpoint goes last: in an object store, each shows once it is put."""
