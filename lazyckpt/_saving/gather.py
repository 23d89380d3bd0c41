"""From the caller's object to what a writer gets: names, casts, ties and shards."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._errors import blame
from lazyckpt._formats.writing import Contents, Writer
from lazyckpt._formats.writing.tensor import TensorToWrite, is_tensor
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._index.encodings import Meta, Quantized
from lazyckpt._index.sparse import Sparse
from lazyckpt._limits import Limits
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import children, name_leaves, path_below
from lazyckpt._tree.values import SCALARS, Opaque, is_row

_UNLIMITED = Limits(max_depth=None, max_tensors=None)


class _Leaf:
    """Holds a tensor's place until its name is known."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensor: TensorToWrite | None = None


def other_leaves(root: Any, scalars: bool = True) -> Iterator[tuple[str, Any]]:
    """Each `Opaque` and each leaf that is no tensor, with its path. A container that recurs is looked into once."""
    seen: dict[int, Any] = {}
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([("", root)]))]
    while stack:
        path, remaining = stack[-1]
        for label, node in remaining:
            if type(node) in SCALARS:
                if scalars:
                    yield path_below(path, label), node
            elif is_row(node) and not (scalars and node):
                continue
            elif id(node) not in seen and not is_tensor(node) and not isinstance(node, TensorToWrite | Checkpoint):
                if isinstance(node, Opaque) or (items := children(node)) is None:
                    yield path_below(path, label), node
                else:
                    seen[id(node)] = node
                    stack.append((path_below(path, label), iter(items)))
                    break
        else:
            stack.pop()


def gather(obj: Any, writer: type[Writer], format: str, nested: bool, dtype: Any, tied: str) -> Contents:
    """All that is to be written, checked against what the format holds."""
    for name, leaf in other_leaves(obj, scalars=not nested):
        if isinstance(leaf, Opaque):
            raise TypeError(f"{name!r} is {leaf!r}, which stands for code and is never written; leave it out")
        if not nested:
            holder = "a shard" if writer.nested else format
            raise TypeError(f"{name!r} is of type {type(leaf).__name__}, and {holder} holds only tensors; leave it out")

    def mark(leaf: Any) -> Any:
        return _Leaf(leaf) if is_tensor(leaf) and not (nested and isinstance(leaf, np.generic)) else leaf

    if isinstance(obj, Checkpoint):
        marked: Any = OrderedDict((name, _Leaf(tensor)) for name, tensor in obj.items())
    else:
        marked = Rebuilder(mark, keys=nested)(obj)
    tensors = {}
    for name, leaf in name_leaves(marked, _UNLIMITED, leaf=_Leaf).items():
        # In a structure, one object under two names stays one object.
        tensor = (nested and leaf.tensor) or _outgoing(name, leaf.value, writer, format, dtype)
        tensors[name] = leaf.tensor = tensor

    def unmark(leaf: Any) -> Any:
        if not isinstance(leaf, _Leaf):
            return leaf
        return leaf.tensor or _outgoing("(unnamed)", leaf.value, writer, format, None)

    if nested:
        return Contents(tensors, {}, Rebuilder(unmark, keys=True)(marked))
    if tied == "drop":
        firsts: dict[Any, str] = {}
        tensors = {name: each for name, each in tensors.items() if firsts.setdefault(each.identity, name) == name}
    return Contents(tensors, {}, tensors)


def _outgoing(name: str, value: Any, writer: type[Writer], format: str, dtype: Any) -> TensorToWrite:
    tensor = TensorToWrite(name, value)
    encoding = tensor.encoding
    if callable(dtype) and not isinstance(dtype, type):
        if (chosen := dtype(name, value)) is not None:
            tensor.cast_to(parse_dtype(chosen))
    elif dtype is not None:
        stays_quantized = writer.keeps_encodings and isinstance(encoding, Quantized)
        if tensor.dtype.is_float and tensor.dtype.itemsize >= 2 and not stays_quantized:
            tensor.cast_to(parse_dtype(dtype))
    if tensor.view and encoding and not (writer.keeps_encodings and isinstance(encoding, Meta)):
        with blame(tensor.view.record.file, name):
            encoding.check_readable()
    if not writer.holds(tensor.dtype):
        raise TypeError(f"tensor {name!r} is {tensor.dtype.name}, which {format} cannot hold; cast it or leave it out")
    return tensor


def is_kept(tensor: TensorToWrite) -> bool:
    """Whether a writer that keeps encodings writes this sparse or quantized tensor as one."""
    if isinstance(tensor.encoding, Sparse):
        return tensor.view is not None and tensor.view.is_whole
    if isinstance(tensor.encoding, Quantized) and tensor.view is not None:
        has_its_axis = tensor.encoding.axis is None or tensor.encoding.axis in tensor.view.axes
        is_sliceable = tensor.encoding.parts[0].encoding is None  # and not several codes to a byte
        return not tensor.is_cast and has_its_axis and (is_sliceable or tensor.view.is_whole)
    return False


def expansions(contents: Contents, writer: type[Writer]) -> Iterator[str]:
    """A warning for each sparse or quantized tensor that is written as a plain one."""
    for name, tensor in contents.tensors.items():
        encoding = tensor.encoding
        if encoding is None or (writer.keeps_encodings and is_kept(tensor)):
            continue
        if isinstance(encoding, Sparse):
            yield f"tensor {name!r} is sparse, and is written dense"
        elif encoding.stored_as and _is_quantized(encoding.stored_as):
            yield f"tensor {name!r} is quantized as {encoding.stored_as}, and is written as {tensor.dtype.name}"


def _is_quantized(stored_as: str) -> bool:
    try:
        parse_dtype(stored_as)
    except ValueError:
        return True
    return False


def split(whole: Contents, max_shard_size: int) -> list[Contents]:
    """Shards in the tensors' order. A tensor that exceeds the size has one to itself."""
    groups: list[dict[str, TensorToWrite]] = [{}]
    size = 0
    for name, tensor in whole.tensors.items():
        if groups[-1] and size + tensor.nbytes > max_shard_size:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return [whole]
    return [Contents(group, whole.metadata, group, (n, len(groups))) for n, group in enumerate(groups)]
