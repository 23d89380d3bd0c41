"""What a format's writer gets, and what it must do.

A writer is a class that a row of `table.py` names. It lays out bytes and nothing else: `save` names the tensors,
settles casts and ties, cuts shards, reads ahead, and replaces the destination safely. In order, `save`

1. calls `prepare(obj, metadata)` with the caller's own object, which may be a `Checkpoint` or anything else;
2. makes an `TensorToWrite` (see `tensors.py`) of each tensor, and refuses those for whose type `holds` is false;
3. makes one instance for each file from its `Contents`. **The constructor makes every other check**, since no
   byte has been written yet. It raises `TypeError` or `ValueError`. An instance must pickle, for `executor=`;
4. calls `write` of each instance, perhaps in another process;
5. for shards, calls `index` and writes what it gives as `<name>.index.json`.

A file of tensors end to end is as little as this:

    class Raw(FileWriter):
        def write(self, sink, feed):
            sink.write(self.header)
            for tensor, chunks in feed(self.contents.tensors.values()):
                for chunk in chunks:
                    sink.write(chunk)

`TensorStream` (in `stream.py`) gives chunks of whole elements, little-endian and in C order. A header that holds checksums
is written last with `output.patch` if `output.can_patch`; if not, it takes a first pass with `stream(..., rehearsal=True)`.
`ZipWriter` (in `zip.py`) streams aligned members into a sink. A format that is a folder extends `FolderWriter`.

With `manifest=True`, `save` uses the class `Manifest` of `manifest.py`, which is a `ManifestWriter`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Protocol

import msgspec

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._formats.writing.stream import TensorStream
from lazyckpt._formats.writing.tensor import TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._storage.base import Source
from lazyckpt._storage.output import Bytes, OutputFile


class Contents(msgspec.Struct):
    """What goes into one file or folder."""

    tensors: dict[str, TensorToWrite]  # in the caller's order
    metadata: dict[str, Any]
    #: For a `nested` writer, the structure with `TensorToWrite` leaves, and all other leaves as they were. Else `tensors`.
    tree: Any
    #: Which shard this is, counting from 0, and of how many. `None` for a checkpoint in one file.
    shard: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Folder(Protocol):
    def put(self, path: str, data: Bytes) -> None:
        """Write a whole file at a relative path with slashes. It blocks, and any thread may call it."""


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
    def prepare(cls, obj: Any, metadata: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The structure and metadata to write, given those that the caller passed."""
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
    def write(self, folder: Folder, stream: TensorStream) -> None:
        """The file that makes the folder a checkpoint goes last: in an object store, each shows once it is put."""


class Origin(msgspec.Struct):
    """What a manifest is about."""

    format: str  # the name of the row in `table.py`
    contents: Contents  # of all the files together
    #: The structure of the checkpoint that was passed, with `LazyTensor` leaves; else the object that was passed.
    tree: Any
    checkpoint: Checkpoint | None  # if one was passed
    sources: list[Source]  # the files that the tensors come from, in order of first use
    globals: tuple[str, ...]


class ManifestWriter(ABC):
    """Made before any byte is written, so the constructor checks, and reads what it needs of the sources."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def metadata(self) -> dict[str, str]:
        """Pairs to add to the metadata of the checkpoint, where its format has a place for them."""
        return {}

    @abstractmethod
    def render(self, entry: str, weight_map: Mapping[str, str], digests: Mapping[str, str]) -> bytes:
        """The content of `<stem>.yaml`.

        `entry` is the name of the file that opens the checkpoint: the only one, or the shard index. By each tensor's
        name, `weight_map` gives its file's name, and `digests` the SHA-256 in hex of its values as written.
        """
