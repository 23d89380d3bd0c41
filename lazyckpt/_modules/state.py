"""A checkpoint as the state dict that modules and their hooks expect, with nothing read."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from lazyckpt._frameworks.registry import get_framework
from lazyckpt._frameworks.torch.tensors import has_own_form
from lazyckpt._index.records import Record
from lazyckpt._modules.unread import Unread
from lazyckpt._tensor.tensor import LazyTensor, record_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.nodes import children
from lazyckpt._tree.walk import walk


def is_dense_in_torch(record: Record) -> bool:
    return record.dtype.in_torch and hasattr(torch, record.dtype.name) and not has_own_form(record)


def stand_in(lazy: LazyTensor) -> Any:
    """The value that a module's own code is given for a lazy tensor."""
    record = record_of(lazy)
    if is_dense_in_torch(record):
        return Unread.read_on_use(lazy)
    # Modules ask sparse and quantized tensors for what no stand-in has.
    return lazy.torch() if record.dtype.in_torch and has_own_form(record) else lazy


def as_unread(tensors: Mapping[str, LazyTensor], wrap: Callable[[LazyTensor], Any] = Unread) -> dict[str, Any]:
    """A state dict for a library's loading code, whose shape operations, copies and casts read nothing."""
    return {
        name: wrap(lazy) if is_dense_in_torch(record_of(lazy)) else stand_in(lazy) for name, lazy in tensors.items()
    }


def state_dict(
    tensors: Mapping[str, LazyTensor], saved_tree: Any, lazy_tree: Callable[[], Any], root: Module
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The values by key, and each module's metadata by its path. Tensors under a key of their own stay lazy.

    A flat list of tensors lacks extra state, and values such as the tuples of quantized modules. The saved
    tree has them.
    """
    is_flat = saved_tree is None or (isinstance(saved_tree, dict) and set(map(type, saved_tree.values())) <= {Record})
    tree = saved_tree if is_flat else lazy_tree()
    modules: Container[str] = () if is_flat else {path for path, _ in root.named_modules(remove_duplicate=False)}
    state: dict[str, Any] = dict(tensors.items())
    metadata: dict[str, dict[str, Any]] = {}
    wholes: set[str] = set()

    def is_group(key: str, node: Any) -> bool:
        holds_keys = isinstance(node, Mapping) or (key in modules and children(node) is not None)
        return holds_keys and key.rpartition(".")[2] != "_extra_state"

    def note_metadata(prefix: str, group: Any) -> None:
        versions = getattr(group, "_metadata", None)
        for path, entry in versions.items() if isinstance(versions, dict) else ():
            if isinstance(entry, dict):
                # An earlier `load_state_dict(assign=True)` leaves this behind.
                kept = {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
                metadata[f"{prefix}{path}".removesuffix(".")] = kept

    note_metadata("", tree)
    for key, item in () if is_flat else walk(tree, is_group, every_path=True):
        if isinstance(item, LazyTensor):
            continue
        if is_group(key, item):
            note_metadata(key + ".", item)
        elif key not in state:
            state[key] = item
            wholes.add(key)
    for name in tensors if wholes else ():
        if any(name[:end] in wholes for end, character in enumerate(name) if character == "."):
            del state[name]
    plain = get_framework("torch").plain
    rebuild = Rebuilder(lambda leaf: stand_in(leaf) if isinstance(leaf, LazyTensor) else plain(leaf))
    state.update({key: rebuild(state[key]) for key in wholes if key in state})
    return state, metadata


def read_kept(module: Module) -> None:
    """Replace by real tensors any stand-ins that hooks have stored in the module."""
    for holder in (module._parameters, module._buffers, vars(module)):
        for name, value in holder.items():
            if isinstance(value, Unread):
                is_parameter = holder is module._parameters
                holder[name] = Parameter(value.read(), value.requires_grad) if is_parameter else value.read()  # type: ignore[assignment]
