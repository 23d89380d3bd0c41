"""A zarr 3 folder. The zarr package makes every document and chunk, in memory, and the folder is given them."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from lazyckpt._base.errors import require
from lazyckpt._base.prefetch import Window
from lazyckpt._base.sizes import MIB
from lazyckpt._formats.writing import FolderWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._formats.zarr.completeness import ALL_CHUNKS, MEMBERS, without_notes
from lazyckpt._formats.zarr.ownership import own_files
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index, Shape
from lazyckpt._storage.location import Location
from lazyckpt._tree.nodes import children
from lazyckpt._tree.walk import walk

_CHUNK = MIB  # what the smallest slice costs
_CHUNK_ELEMENTS = 1 << 19
_CHUNKS_IN_FILE = 8
_MAX_TASKS = 4
_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class Zarr(FolderWriter):
    takes_metadata = True
    own_files = staticmethod(own_files)

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return not dtype.is_packed and (dtype.in_torch or dtype.storage_dtype.kind in "mMSUV")

    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        """Record which dots in the names separate groups, since the names alone do not tell."""
        require("zarr", "zarr")
        # Of a checkpoint in another format, the names are kept whole.
        groups = _groups(obj if opened is None else opened.tree if opened.format == "zarr" else None)
        return obj, {"attributes": metadata, "groups": groups}

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        #: Each array's path, which is empty or ends with a slash.
        self._paths = {name: _path(name, contents.metadata["groups"]) for name in contents.tensors}
        groups = {path[:at] for path in self._paths.values() for at in _starts(path)} or {""} - {*self._paths.values()}
        _check_distinct(self._paths, groups)
        nodes = groups | set(self._paths.values())
        try:
            given = json.loads(json.dumps(contents.metadata["attributes"]))
        except (TypeError, ValueError) as error:
            raise TypeError(f"zarr's attributes must be JSON: {error}") from None
        attributes: dict[str, Any] = {"": {}}
        for key, value in given.items():
            if key.startswith("/") and key[1:] + "/" in nodes and isinstance(value, dict) and value:
                attributes[key[1:] + "/"] = value
            else:
                attributes[""][key] = value
        layouts: dict[Any, dict[str, Any]] = {}
        self._documents = {path: {"zarr_format": 3, "node_type": "group"} for path in groups}
        for name, tensor in contents.tensors.items():
            if (tensor.shape, tensor.dtype) not in layouts:
                layouts[tensor.shape, tensor.dtype] = _array_document(tensor)
            self._documents[self._paths[name]] = layouts[tensor.shape, tensor.dtype]
        members: dict[str, list[str]] = {path: [] for path in groups}
        for path in sorted(nodes - {""}):
            start = _starts(path)[-1]
            members[path[:start]].append(path[start:-1])
        for path, document in self._documents.items():
            note = {MEMBERS: members[path]} if path in groups else {ALL_CHUNKS: True}
            self._documents[path] = {**document, "attributes": without_notes(attributes.get(path, {})) | note}

    def write(self, folder: Location, stream: TensorStream) -> None:
        def document(path: str) -> Callable[[], None]:
            return partial(folder.put, path + "zarr.json", json.dumps(self._documents[path], indent=2).encode())

        # Other readers take an absent chunk for fill values, so no array is described before all of it is there.
        _run(self._chunk_tasks(folder, stream))
        _run(document(path) for path in self._documents if path)
        document("")()

    def _chunk_tasks(self, folder: Location, stream: TensorStream) -> Iterator[Callable[[], None]]:
        for (tensor, chunks), path in zip(stream(self.contents.tensors.values()), self._paths.values()):
            _register(tensor.dtype)
            document, left = self._documents[path], memoryview(b"")
            for block in _files(tensor):
                shape = tuple(part.stop - part.start for part in block)
                data, filled = np.empty(math.prod(shape) * tensor.dtype.itemsize, np.uint8), 0
                while filled < len(data):
                    left = left or next(chunks)
                    taken, left = left[: len(data) - filled], left[len(data) - filled :]
                    data[filled : filled + len(taken)] = taken
                    filled += len(taken)
                storage_dtype = tensor.dtype.storage_dtype
                values = np.ndarray(shape, storage_dtype.newbyteorder("<"), data).astype(storage_dtype, copy=False)
                yield partial(_put_block, folder, path, document, block, values.view(tensor.dtype.numpy))


def _run(tasks: Iterator[Callable[[], None]]) -> None:
    """Run a few tasks at a time. Each is made only when there is room, since it holds its data."""
    running: Window[None] = Window(_MAX_TASKS)
    try:
        for task in tasks:
            running.start(task, 1)
            if not running.has_room(1):
                running.take()
        running.drain()
    finally:
        running.cancel()


def _groups(tree: Any) -> set[str]:
    """The prefixes of names that stand for containers."""
    nodes = walk(tree, lambda path, node: True, every_path=True)
    return {f"{path}." for path, node in nodes if children(node) is not None}


def _path(name: str, groups: set[str]) -> str:
    path = "".join("/" if char == "." and name[: at + 1] in groups else char for at, char in enumerate(name))
    for part in path.split("/") if name else ():
        encoded = part.encode(errors="replace")
        if not part.strip(".") or "\\" in part or "\0" in part or part[1:2] == ":":
            raise ValueError(f"{name!r} cannot be the name of a zarr array, since it may leave its folder; rename it")
        if part in _DOCUMENTS or len(encoded) > 255 or encoded.decode() != part:
            raise ValueError(f"{name[:300]!r} cannot be the name of a zarr array or of its folder; rename it")
    return path and path + "/"


def _starts(path: str) -> list[int]:
    """Where each component starts: cut there, a path gives the groups above it."""
    return [0, *(at + 1 for at, char in enumerate(path[:-1]) if char == "/")] if path else []


def _check_distinct(paths: dict[str, str], groups: set[str]) -> None:
    fold = str.casefold if sys.platform in ("darwin", "win32") else str  # whose filesystems ignore case
    taken = set(map(fold, groups))
    for name, path in paths.items():
        if fold(path) in taken:
            raise ValueError(f"tensor {name!r} would have the same folder as another array or group; rename it")
        taken.add(fold(path))


def _register(dtype: DType) -> None:
    if dtype.in_ml_dtypes:
        from lazyckpt._formats.zarr import types

        types.register()


def _grid(tensor: TensorToWrite) -> tuple[Shape, Shape]:
    """The shapes of a chunk and of a file of chunks. Each is one run of the tensor in C order."""
    shape = tuple(max(1, length) for length in tensor.shape)
    max_elements = max(1, min(_CHUNK_ELEMENTS, _CHUNK // max(1, tensor.dtype.itemsize)))
    if math.prod(shape) <= max_elements:
        return shape, shape
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max_elements)
    before, length, after = (1,) * axis, shape[axis], shape[axis + 1 :]
    count = -(-length // (max_elements // math.prod(after)))
    step = -(-length // count)  # even, since the last chunk is padded
    return (*before, step, *after), (*before, step * min(count, _CHUNKS_IN_FILE), *after)


def _files(tensor: TensorToWrite) -> Iterator[tuple[slice, ...]]:
    _, steps = _grid(tensor)
    for place in np.ndindex(*(-(-length // step) for length, step in zip(tensor.shape, steps))):
        yield tuple(slice(n * step, min(end, (n + 1) * step)) for n, step, end in zip(place, steps, tensor.shape))


def _array_document(tensor: TensorToWrite) -> dict[str, Any]:
    import zarr
    from zarr.codecs import ZstdCodec

    _register(tensor.dtype)
    chunk, file = _grid(tensor)
    stored: dict[str, Any] = {}
    try:
        array = zarr.create_array(
            zarr.storage.MemoryStore(stored),
            shape=tensor.shape,
            dtype=tensor.dtype.numpy,
            chunks=chunk,
            shards=None if file == chunk else file,
            compressors=ZstdCodec(level=1, checksum=True),
            zarr_format=3,
        )
        if array.dtype != tensor.dtype.numpy:
            raise TypeError(f"it would become {array.dtype}")
    except (TypeError, ValueError) as error:
        raise TypeError(f"tensor {tensor.name!r} is {tensor.dtype.name}, which zarr cannot hold: {error}") from None
    return json.loads(stored["zarr.json"].to_bytes())


def _put_block(folder: Location, path: str, document: Any, block: tuple[slice, ...], values: np.ndarray) -> None:
    import zarr

    stored: dict[str, Any] = {}
    place = zarr.storage.StorePath(zarr.storage.MemoryStore(stored))
    # A chunk that only compares equal to the fill value, as one of -0.0 does, must be written too.
    array = zarr.Array(zarr.AsyncArray(document, place, {"write_empty_chunks": True}))
    array.set_basic_selection(block, values)
    for key, buffer in stored.items():
        folder.put(path + key, buffer.as_numpy_array().data)
