"""From the caller's object to what a writer gets: names, casts, ties and shards."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyckpt._base.prefetch import batched
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._formats.writing import OutputContents, Writer
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._index.dtypes import DTYPES, DType
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import tensor_types
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import other_leaves


def collect(
    obj: Any, writer: type[Writer], format: str, nested: bool, rule: CastRule, tied: str, keep_objects: bool = False
) -> OutputContents:
    """Describe the tensors of `obj`, and check them against what the format holds."""
    # A numpy scalar is plain data in a structure, and a tensor where there are only tensors.
    kinds = tensor_types() if nested else (*tensor_types(), np.generic)
    obj = OrderedDict(obj.items()) if isinstance(obj, Checkpoint) else Rebuilder(lambda leaf: leaf)(obj)
    for name, leaf in other_leaves(obj, scalars=not nested):
        if isinstance(leaf, Opaque) and not keep_objects:
            raise TypeError(f"{name!r} is {leaf!r}, which stands for code; leave it out, or see keep_objects")
        if callable(getattr(type(leaf), "state_dict", None)):
            what = f"{name!r} is" if name else "this is"
            raise TypeError(
                f"{what} a live {type(leaf).__name__}, which cannot be saved; pass its state_dict() instead"
            )
        if not nested and not isinstance(leaf, kinds):
            holder = "a shard" if writer.nested else format
            raise TypeError(f"{name!r} is of type {type(leaf).__name__}, and {holder} holds only tensors; leave it out")

    tensors: dict[str, GivenTensor] = {}
    made: dict[int, GivenTensor] = {}  # in a structure, one object under two names stays one object
    for name, value in name_leaves(obj, leaf=kinds).items():
        if not nested or id(value) not in made:
            made[id(value)] = GivenTensor(name, value)
        tensors[name] = made[id(value)]
    rule.look_at((name, _type_to_cast(tensor, writer)) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.name == name:
            _settle(tensor, writer, format, rule, keep_objects)

    def replaced(leaf: Any) -> Any:
        if not isinstance(leaf, kinds):
            return leaf
        return made.get(id(leaf)) or _settle(
            GivenTensor("(unnamed)", leaf), writer, format, CastRule(None), keep_objects
        )

    if nested:
        return OutputContents(dict(tensors), {}, Rebuilder(replaced, keys=True)(obj), keep_objects=keep_objects)
    if tied == "drop":
        firsts: dict[Any, str] = {}
        tensors = {name: each for name, each in tensors.items() if firsts.setdefault(each.identity, name) == name}
    return OutputContents(dict(tensors), {}, tensors)


def _type_to_cast(tensor: GivenTensor, writer: type[Writer]) -> DType | None:
    stays_quantized = writer.keeps_encodings and tensor.record and tensor.record.quantized
    return None if stays_quantized else tensor.source_dtype


def _settle(tensor: GivenTensor, writer: type[Writer], format: str, rule: CastRule, keep_objects: bool) -> GivenTensor:
    """Choose the tensor's type, and check that it can be written."""
    name, record = tensor.name, tensor.record
    if target := rule.target(name, tensor.value, _type_to_cast(tensor, writer)):
        tensor.cast_to(target)
    if record and not (writer.keeps_encodings and record.is_meta):
        record.check_readable(name)
    if not writer.holds(tensor.dtype) and not keep_objects:  # which writes numpy arrays of any type
        raise TypeError(f"tensor {name!r} is {tensor.dtype.name}, which {format} cannot hold; cast it or leave it out")
    return tensor


def expansions(contents: OutputContents, writer: type[Writer]) -> Iterator[str]:
    """A warning for each sparse or quantized tensor that is written as a plain one."""
    for name, tensor in contents.tensors.items():
        record = tensor.record
        if record is None or record.encoding is None or (writer.keeps_encodings and tensor.can_stay_encoded):
            continue
        if record.sparse:
            yield f"tensor {name!r} is sparse, and is written dense"
        elif record.encoding.stored_as and record.stored_as not in DTYPES:
            yield f"tensor {name!r} is quantized as {record.stored_as}, and is written as {tensor.dtype.name}"


def split(whole: OutputContents, max_shard_size: int) -> list[OutputContents]:
    """Shards in the tensors' order. A tensor that exceeds the size has one to itself."""
    groups = list(map(dict, batched(whole.tensors.items(), lambda item: item[1].nbytes, max_shard_size)))
    if len(groups) < 2:
        return [whole]
    return [OutputContents(group, whole.metadata, group, (n, len(groups))) for n, group in enumerate(groups)]
