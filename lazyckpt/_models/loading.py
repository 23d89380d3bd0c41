"""`load_into`: match, check, and only then write."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import _IncompatibleKeys

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._errors import CheckpointError
from lazyckpt._models.matching import Matcher, tie
from lazyckpt._models.state import state_dict
from lazyckpt._models.writing import ModuleFiller, read_kept, slots

_SHOWN = 10


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]
    #: The parameters and buffers that still have no values, those outside the state dict included.
    still_meta: list[str]


class MismatchError(CheckpointError, RuntimeError):
    """The checkpoint does not fit the module. `load_state_dict` raises a `RuntimeError` for that."""


def load_into(
    tensors: dict[str, LazyTensor], tree: Any, module: Any, strict: bool, device: Any, dtype: Any, progress: bool
) -> LoadResult:
    if not isinstance(module, Module):
        raise TypeError(f"load_into fills a torch.nn.Module, not a {type(module).__name__}; see materialize(into=...)")
    filler = ModuleFiller(module, device, dtype)
    matcher = Matcher(filler.write)
    with _copying_not_swapping():
        paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
        matcher.match(module, *state_dict(tensors, tree, paths))
        writes = list(matcher.writes.values())
        ties = {slot.name: (tie(slot.tensor), slot.tensor) for slot in slots(module)}
        filled = {tie(tensor) for tensor in (*matcher.written, *(write.target for write in writes))}
        missing = [name for name in matcher.missing if name not in ties or ties[name][0] not in filled]
        problems = list(matcher.errors[:_SHOWN])
        if strict:
            # Post hooks may excuse names, so they are asked before the load is refused.
            left = _after_hooks(matcher, missing) if missing or matcher.unexpected else _IncompatibleKeys([], [])
            placed = {tie(write.target) for write in writes if filler.device_for(write).type != "meta"}
            empty = [n for n, (key, t) in ties.items() if isinstance(t, Parameter) and t.is_meta and key not in placed]
            problems += _name_problems(left, empty, tensors)
        if problems:
            raise MismatchError("\n  ".join([f"it does not fit this {type(module).__name__}:", *problems]))
        filler.write(writes, progress)
        read_kept(matcher.finished)
        for set_extra_state in matcher.extra_states:
            set_extra_state()
        left = _after_hooks(matcher, missing)
    return LoadResult(*left, [slot.name for slot in slots(module) if slot.tensor.is_meta])


@contextmanager
def _copying_not_swapping() -> Iterator[None]:
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        if swapping:
            torch.__future__.set_swap_module_params_on_conversion(True)


def _after_hooks(matcher: Matcher, missing: list[str]) -> _IncompatibleKeys:
    keys = _IncompatibleKeys(list(missing), list(matcher.unexpected))
    for module in matcher.finished:
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)
    return keys


def _name_problems(keys: _IncompatibleKeys, empty: list[str], tensors: dict[str, LazyTensor]) -> list[str]:
    missing = set(keys.missing_keys)
    lists = {
        "missing from the checkpoint": keys.missing_keys,
        "not in the module": keys.unexpected_keys,
        "would be left on the meta device": [name for name in empty if name not in missing],
    }
    problems = [f"{what}: {_some(names)}" for what, names in lists.items() if names]
    prefixes = Counter(
        name[:end]
        for name in (tensors if missing else ())
        for end, character in enumerate(name)
        if character == "." and name[end + 1 :] in missing
    )
    if prefixes and 2 * max(prefixes.values()) > len(missing):
        return [*problems, f"try under({prefixes.most_common(1)[0][0]!r}) first"]
    return problems and [*problems, "strict=False loads what does fit"]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more
