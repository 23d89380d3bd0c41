"""The one definition of a container and of a tensor. Every walk of a nested structure is built on it."""

import argparse
import dataclasses
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from lazyckpt._tree.values import CONFIGS, FROZEN_DICT, Opaque, PickledCall, unwrapped

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCES = (list, tuple, deque, set, frozenset)
NAMESPACES = (argparse.Namespace, SimpleNamespace)

_SPELLED_KEYS = SCALARS - {str, bytes, int}
#: StyleGAN pickles an object as one call, whose argument holds the source of its class, and its `state`.
_REBUILT_FROM_SOURCE = "persistence._reconstruct_persistent_obj"
_TENSOR_MAKERS = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
_MODULE_GROUPS = ("_parameters", "_buffers", "_modules")


class TensorLeaf:
    """The base of lazyckpt's own tensors: a record in an index, a lazy tensor, and a tensor to write."""

    __slots__ = ()

    def _held(self) -> Iterable[Any]:
        """The structures within it that a search for nodes should enter."""
        return ()


def tensor_types() -> tuple[type, ...]:
    """The types that count as tensors. A framework that is not imported yet has made none, and is left out."""
    types: list[type] = [TensorLeaf, np.ndarray]
    for module, name in (("torch", "Tensor"), ("jax", "Array")):
        if found := getattr(sys.modules.get(module), name, None):
            types.append(found)
    return tuple(types)


def is_tensor(value: Any) -> bool:
    return isinstance(value, tensor_types())


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def holds_only_scalars(node: Any) -> bool:
    """Whether the node is a plain list, tuple or set that no walk need enter."""
    return type(node) in (list, tuple, set) and SCALARS.issuperset(map(type, node))


def keyed_items(node: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or the attributes of a namespace or dataclass. `None` for anything else."""
    if isinstance(node, (dict, Mapping)):  # dict is the quick test
        return node
    if isinstance(node, NAMESPACES):
        return vars(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def children(node: Any) -> Iterable[tuple[str, Any]] | None:
    """The items of a container under the labels that names are made of, or `None` for a leaf."""
    if isinstance(node, SEQUENCES):
        return zip(map(str, range(len(node))), node)
    if isinstance(node, Opaque):
        if node.name in CONFIGS and (content := node._collection()) is not None:
            return ((label, unwrapped(item)) for label, item in children(content) or ())
        state = _state_of(node)
        if _is_module(state):
            return _module_children(state)
        return _object_children(node) if state is node.state else labelled(state)
    items = keyed_items(node)
    return None if items is None else labelled(items)


def contents(node: Any) -> Iterable[Any]:
    """The nodes within a node, including those that give no name: keys, and the attributes of a dict or tensor."""
    if isinstance(node, SEQUENCES):
        return node
    if isinstance(node, Opaque):
        return (*node._contents().values(), node.state)
    if isinstance(node, TensorLeaf):
        return node._held()
    if is_torch_tensor(node):
        return vars(node).values()
    items = keyed_items(node)
    if items is None:
        return ()
    attributes = getattr(node, "__dict__", {}) if isinstance(node, dict) else {}
    return (*items, *items.values(), *attributes.values())


def breadth(node: Any) -> int:
    """How many items `children` looks at, found without looking at them. 0 for a leaf."""
    if isinstance(node, SEQUENCES):
        return len(node)
    if not isinstance(node, Opaque):
        return len(keyed_items(node) or ())
    state = _state_of(node)
    if node.name in CONFIGS:
        in_state = [state, node._collection()]
    elif _is_module(state):
        in_state = [_module_group(state.get(group)) for group in _MODULE_GROUPS]
    else:
        in_state = list(state) if _has_slots(state) else [state]
    parts = (*node._contents().values(), *in_state)
    return 2 + sum(breadth(part) for part in parts if not isinstance(part, Opaque))


def named_groups(node: Opaque) -> list[Any]:
    """The containers whose labels are directly below an object's name, or by which it is indexed."""
    state = _state_of(node)
    if _is_module(state):
        return [_module_group(state[group]) for group in _MODULE_GROUPS]
    if node.name in CONFIGS:
        return [node._collection()]
    in_state = state if _has_slots(state) else [None if isinstance(state, Opaque) else state]
    return [node._listitems or node.args, node._kwargs, node._dictitems, *in_state]


def is_module(node: Opaque) -> bool:
    """Whether the object stands for a `torch.nn.Module`."""
    return _is_module(_state_of(node))


def is_wrapper_tensor(node: Any) -> bool:
    """Whether the node stands for a tensor subclass that keeps its values in other tensors, as torchao's do."""
    origin = node._origin if type(node) is Opaque else None
    return isinstance(origin, PickledCall) and origin.callee.name.startswith(_TENSOR_MAKERS)


def labelled(mapping: Mapping[Any, Any]) -> Iterable[tuple[str, Any]]:
    """A mapping's items with text for keys. A key with no text, such as a parameter, is labelled by its position."""
    if set(map(type, mapping)) <= {str}:
        return mapping.items()
    return ((_spelled(key) if _can_spell(key) else str(n), value) for n, (key, value) in enumerate(mapping.items()))


def _can_spell(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_can_spell, key))
    if isinstance(key, int):
        return key.bit_length() <= 1024
    return isinstance(key, str | bytes) or type(key) in _SPELLED_KEYS or hasattr(key, "is_integer")


def _spelled(key: Any) -> str:
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)


def _state_of(node: Opaque) -> Any:
    """An object's state, or the dict among its arguments that serves as its state."""
    if node.state is None and len(node.args) == 1 and isinstance(argument := node.args[0], dict):
        if node.name == FROZEN_DICT:
            return argument
        if node.name.endswith(_REBUILT_FROM_SOURCE) and isinstance(argument.get("state"), dict):
            return argument["state"]
    return node.state


def _is_module(state: Any) -> bool:
    if not isinstance(state, dict) or "_modules" not in state:
        return False
    return all(_module_group(state.get(group)) is not None for group in _MODULE_GROUPS)


def _module_group(items: Any) -> dict[Any, Any] | None:
    """A module's parameters, buffers or submodules, which may be in a foreign subclass of dict."""
    if isinstance(items, Opaque):
        return items.dictitems
    return items if isinstance(items, dict) else None


def _has_slots(state: Any) -> bool:
    """Whether a state is pickle's pair of an instance's dict and its slots."""
    return type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state)


def _module_children(state: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """A module's parameters, buffers and submodules, in the order of `state_dict()`."""
    transient = state.get("_non_persistent_buffers_set")
    for group in _MODULE_GROUPS:
        for label, item in labelled(_module_group(state[group]) or {}):
            if item is not None and not (group == "_buffers" and type(transient) is set and label in transient):
                yield label, item


def _object_children(node: Opaque) -> Iterable[tuple[str, Any]]:
    if node.args or node._listitems:
        yield from children([*node.args, *(node._listitems or ())]) or ()
    for mapping in filter(None, (node._kwargs, node._dictitems)):
        yield from labelled(mapping)
    state = node.state
    if _has_slots(state):
        for mapping in filter(None, state):
            yield from labelled(mapping)
    elif state is not None and state is not node._dictitems:
        items = None if isinstance(state, Opaque) else children(state)
        yield from (("state", state),) if items is None else items
