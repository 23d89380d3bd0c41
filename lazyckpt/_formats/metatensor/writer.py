"""The layout of metatensor's files, as its native reader wants them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._formats.containers.zip.writer import ZipWriter
from lazyckpt._formats.metatensor import are_labels, assemble
from lazyckpt._formats.npy import writer as npy
from lazyckpt._formats.npz import writer as npz
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index
from lazyckpt._storage.output import OutputFile
from lazyckpt._tree.nodes import is_tensor

_BLOCK_KEYS = {"values", "samples", "components", "properties", "gradients"}


class Metatensor(FileWriter):
    nested = True
    takes_metadata = True

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return npy.numpy_holds(dtype) and (dtype.in_torch or are_labels(dtype.storage_dtype, (0,)))

    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        if opened:
            return obj, (opened.metadata if opened.format == "metatensor" and "keys" in obj else {}) | metadata
        tree = _as_tree(obj)
        if isinstance(tree, Mapping) and isinstance(tree.get("info"), Mapping):
            return {key: tree[key] for key in tree if key != "info"}, {**tree["info"], **metadata}
        return tree, metadata

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        members = dict(_members(contents.tree))
        self._is_zip = list(members) != [""]
        if self._is_zip:
            try:
                tree = assemble(members, Limits(max_depth=None), strict=True)
            except FormatError as error:
                raise ValueError(f"this is not a TensorMap or TensorBlock: {error}") from None
            _check_alike(tree["blocks"] if "keys" in tree else [tree])
            members = dict(_members(tree))  # in the present layout, whichever it came in
        elif not are_labels(members[""].dtype.storage_dtype, members[""].shape):
            raise ValueError("a lone array in a metatensor file must be Labels: one axis of int32 fields")
        self._members = {name: (_header(tensor), tensor) for name, tensor in members.items()}
        npz.check_names(self._members)
        info = contents.metadata
        if info and "keys" not in members:
            raise ValueError("only a TensorMap has a place for metadata")
        if not all(isinstance(each, str) for pair in info.items() for each in pair):
            raise TypeError("a TensorMap's info must map strings to strings")
        self._info = json.dumps(info, indent=2).encode() if info else b""

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        if not self._is_zip:
            header, labels = self._members[""]
            stream.write(output, header, [labels])
            return
        archive = ZipWriter(output)
        npz.add_members(archive, self._members, stream)
        if self._info:
            archive.add("info.json", self._info)
        archive.close()


def _as_tree(obj: Any) -> Any:
    """metatensor's own objects, or those of its TorchScript twin, in the form of `Checkpoint.tree`."""
    if is_tensor(obj):
        return obj
    if isinstance(obj, Mapping):
        return {key: _as_tree(item) for key, item in obj.items()}
    if isinstance(obj, list | tuple):
        return list(map(_as_tree, obj))
    if hasattr(obj, "blocks") and hasattr(obj, "keys"):
        info = obj.info() if hasattr(obj, "info") else {}
        return {"keys": _as_tree(obj.keys), "blocks": _as_tree(obj.blocks()), "info": info}
    if hasattr(obj, "samples") and hasattr(obj, "gradients"):
        parts = {key: getattr(obj, key) for key in ("values", "samples", "components", "properties")}
        return _as_tree({**parts, "gradients": dict(obj.gradients())})
    if hasattr(obj, "names") and hasattr(obj, "values"):
        values = np.ascontiguousarray(obj.values.cpu() if hasattr(obj.values, "cpu") else obj.values, np.int32)
        return np.ndarray(len(values), [(name, "i4") for name in obj.names], values.tobytes())
    return obj


def _members(tree: Any) -> Iterator[tuple[str, TensorToWrite]]:
    if isinstance(tree, TensorToWrite):
        yield "", tree
    elif isinstance(tree, Mapping) and all(isinstance(item, TensorToWrite) for item in tree.values()):
        yield from ((str(name), item) for name, item in tree.items())  # named as members already
    elif isinstance(tree, Mapping) and tree.keys() == {"keys", "blocks"} and isinstance(tree["blocks"], list):
        yield "keys", _tensor(tree["keys"], "keys")
        for n, block in enumerate(tree["blocks"]):
            yield from _block_members(block, f"blocks/{n}/", is_gradient=False)
    else:
        yield from _block_members(tree, "", is_gradient=False)


def _block_members(block: Any, prefix: str, is_gradient: bool) -> Iterator[tuple[str, TensorToWrite]]:
    is_block = isinstance(block, Mapping) and block.keys() <= _BLOCK_KEYS
    components, gradients = (block.get("components", []), block.get("gradients", {})) if is_block else (0, 0)
    if not isinstance(components, list) or not isinstance(gradients, Mapping):
        raise TypeError(
            f"{prefix[:-1] or 'this'} is not a block, which has values, samples, a list of components, properties and "
            "a dict of gradients, and nothing else; a TensorMap has keys and a list of blocks"
        )
    parts = {key: block.get(key) for key in ("values", "samples")}
    parts |= {f"components/{n}": labels for n, labels in enumerate(components)}
    if not is_gradient:
        parts["properties"] = block.get("properties")
    yield from ((prefix + key, _tensor(part, prefix + key)) for key, part in parts.items())
    for parameter, gradient in gradients.items():
        if not isinstance(parameter, str) or not parameter or "/" in parameter:
            raise ValueError(f"metatensor could not load a gradient that is called {parameter!r}; rename it")
        yield from _block_members(gradient, f"{prefix}gradients/{parameter}/", is_gradient=True)


def _tensor(leaf: Any, name: str) -> TensorToWrite:
    if not isinstance(leaf, TensorToWrite):
        raise TypeError(f"{name!r} is {'missing' if leaf is None else 'not a tensor'}")
    return leaf


def _check_alike(blocks: list[dict[str, Any]]) -> None:
    signatures = [_signature(block, block["values"].dtype) for block in blocks]
    for n, signature in enumerate(signatures):
        if signature != signatures[0]:
            raise ValueError(f"block {n} differs from block 0 in its dtype, its labels' names or its gradients")


def _signature(block: dict[str, Any], dtype: DType) -> Any:
    """The properties that all the blocks of a map must share."""
    values, gradients = block["values"], block["gradients"]
    if values.dtype != dtype or not dtype.in_torch:
        raise TypeError(
            f"tensor {values.name!r} is {values.dtype.name}; a block and its gradients have one numeric type"
        )
    for gradient in gradients.values():
        if gradient["samples"].dtype.storage_dtype.names[:1] != ("sample",):
            raise ValueError(f"the first dimension of {gradient['samples'].name!r} must be called 'sample'")
    names = [
        labels.dtype.storage_dtype.names for labels in (block["samples"], *block["components"], block["properties"])
    ]
    return dtype, names, {parameter: _signature(gradient, dtype) for parameter, gradient in gradients.items()}


def _header(tensor: TensorToWrite) -> bytes:
    for name in tensor.dtype.storage_dtype.names or ():
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"tensor {tensor.name!r}: the name of a dimension is an ASCII identifier, unlike {name!r}")
    described = npy.descr(tensor)
    # The native reader refuses the '|' with which numpy marks a type of one byte.
    return npy.header(described.replace("|", "<") if isinstance(described, str) else described, tensor.shape)
