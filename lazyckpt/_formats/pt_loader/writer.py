"""pt-loader's YAML: the digests of the source and of each tensor, the saved structure, and the classes it names."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from lazyckpt._formats.containers.yaml.writer import Yaml
from lazyckpt._formats.safetensors import dtype_code
from lazyckpt._formats.writing import OutputContents, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Shape, c_strides
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import underlying
from lazyckpt._tree.nodes import children, is_tensor
from lazyckpt._tree.unfolding import Unfolding
from lazyckpt._tree.values import Opaque

_MAX_DEPTH = 50  # a level may take two in YAML, and pt-loader's parser stops at 128
#: The globals that every state dict names, which pt-loader does not list.
_ROUTINE = re.compile(r"torch\._utils\._rebuild_(tensor|parameter)(_v\d)?|torch\.\w+Storage|collections\.OrderedDict")


class Manifest:
    """Made before any byte is written, so the constructor checks, and reads what it needs of the sources.

    `tree` is the structure that was passed, and `describe` describes a tensor in it. `globals` are the checkpoint's,
    or `None` if it was no checkpoint. `hash_files` gives the SHA-256 of each file.
    """

    def __init__(
        self,
        contents: OutputContents,
        tree: Any,
        globals: tuple[str, ...] | None,
        describe: Callable[[Any], TensorToWrite],
        hash_files: Callable[[list[Source]], list[str]],
    ) -> None:
        self._nbytes = contents.nbytes
        self._yaml = Yaml()
        self._entries = {name: _entry(name, tensor) for name, tensor in sorted(contents.tensors.items())}
        picture = _Picture(describe)
        self._picture = picture.of(tree)
        self._objects = list(picture.classes)
        others = (name for name in globals or () if name not in picture.classes and not _ROUTINE.fullmatch(name))
        self._calls = list(map(_encodable, others))
        records = [tensor.record for tensor in contents.tensors.values() if tensor.record]
        files = dict.fromkeys(underlying(source) for record in records for source in record.sources())
        # A structure in memory has sources too, for its sparse tensors, and those are no files.
        hashed = [file for file in files if file.location or globals is not None]
        self._files = [{"file": _encodable(file.name), "sha256": sha} for file, sha in zip(hashed, hash_files(hashed))]
        self._source = self._files[0] if len(self._files) == 1 else {"file": "", "sha256": ""}

    def metadata(self) -> dict[str, str]:
        """The pairs that tie a safetensors file to its manifest."""
        return {"converter": "lazyckpt", "format_version": "1", "source_sha256": self._source["sha256"]}

    def render(self, entry: str, digests: Mapping[str, str]) -> bytes:
        """`entry` is the only file, or the shard index. `digests` has the SHA-256 of each tensor as written."""
        document = {
            "format_version": 1,
            "source_file": self._source["file"],
            "source_sha256": self._source["sha256"],
            "safetensors_file": entry,
            "safetensors_files": {},
            "created_at_unix": int(time.time()),
            "tensor_count": len(self._entries),
            "total_tensor_bytes": self._nbytes,
            **({"sources": self._files} if len(self._files) > 1 else {}),
            "metadata": self._picture,
            "security": {"objects": self._objects, "calls": self._calls},
            "tensors": [{**listed, "sha256": digests[name]} for name, listed in self._entries.items()],
        }
        return self._yaml.dump(document)


def _spelled(dtype: DType, shape: Shape) -> dict[str, Any]:
    code, shape = dtype_code(dtype, shape) or (dtype.name, shape)
    return {"dtype": code, "shape": list(shape)}


def _entry(name: str, tensor: TensorToWrite) -> dict[str, Any]:
    if not tensor.dtype.in_torch:
        raise TypeError(f"tensor {name!r} is {tensor.dtype.name}, which a manifest cannot list")
    if _encodable(name) != name:
        raise ValueError(f"the name {name!r} is not valid Unicode, so a manifest cannot list it")
    return {"name": str(name), **_spelled(tensor.dtype, tensor.shape)}


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class _Picture:
    """A structure as plain values, in pt-loader's notation."""

    def __init__(self, describe: Callable[[Any], TensorToWrite]) -> None:
        self._describe = describe
        self.classes: dict[str, None] = {}
        self._storages: dict[Any, str] = {}
        self._walk = Unfolding(_MAX_DEPTH)

    def of(self, node: Any) -> Any:
        self._walk.count(node)
        if isinstance(node, np.generic) and node.dtype.kind in "biuf" and node.itemsize <= 8:
            node = node.item()
        if node is None or isinstance(node, bool):
            return node
        if isinstance(node, int):
            return int(node) if -(2**63) <= node < 2**64 else hex(node)
        if isinstance(node, float):
            return float(node)
        if isinstance(node, bytes | bytearray):
            return "0x" + node.hex()
        if is_tensor(node):
            return self._tensor(node)
        items = children(node)
        if items is None:
            return _encodable(str(node))
        if not self._walk.can_enter(node):
            return "..."
        with self._walk.within(node):
            if isinstance(node, Opaque):
                return self._object(node)
            if isinstance(node, Collection) and not isinstance(node, Mapping):
                return [self.of(item) for _, item in items]
            return {self.of(label): self.of(item) for label, item in items}

    def _object(self, node: Opaque) -> Any:
        name = self.of(node.name)
        if not node._called:
            return name
        self.classes[name] = None
        picture = {"$type": "object", "$class": name}
        parts = {"$args": node.args, "$kwargs": node.kwargs, "$items": node.dictitems or node.listitems}
        picture |= {key: self.of(part) for key, part in parts.items() if part}
        if isinstance(node.state, dict) and isinstance(state := self.of(node.state), dict):
            return picture | {key: value for key, value in state.items() if key not in picture}
        return picture if node.state is None else picture | {"$state": self.of(node.state)}

    def _tensor(self, value: Any) -> dict[str, Any]:
        tensor = self._describe(value)
        storage, offset, strides = tensor.identity, 0, c_strides(tensor.shape, 1)
        if tensor.view and tensor.view.is_whole:
            record, size = tensor.view.record, tensor.dtype.itemsize
            if record.blob and size and record.offset % size == 0:
                storage, offset = record.blob, record.offset // size
                strides = tuple(stride // size for stride in record.byte_strides)
        return {
            "$type": "tensor_ref",
            **_spelled(tensor.dtype, tensor.shape),
            "storage_key": self._storages.setdefault(storage, str(len(self._storages))),
            "offset_elems": offset,
            "stride": list(strides),
        }
