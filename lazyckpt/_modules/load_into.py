"""`load_into`: match, check, and only then write."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import _IncompatibleKeys

from lazyckpt._base.errors import CheckpointError
from lazyckpt._base.gc import collector_paused
from lazyckpt._base.messages import listed
from lazyckpt._modules.matching import Matcher, Write, tie
from lazyckpt._modules.state import state_dict
from lazyckpt._modules.writing import ModuleFiller, Slot, slots
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.nodes import is_wrapper_tensor
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import other_leaves

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group

_SHOWN = 10


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]
    #: The parameters and buffers that still have no values, those outside the state dict included.
    still_meta: list[str]


class MismatchError(CheckpointError, RuntimeError):
    """The checkpoint does not fit the module. `load_state_dict` raises a `RuntimeError` for that."""


def load_into(
    tensors: Mapping[str, LazyTensor],
    saved_tree: Any,
    lazy_tree: Callable[[], Any],
    module: Any,
    strict: bool,
    device: Any,
    dtype: Any,
    progress: bool,
    group: "Group | None",
) -> LoadResult:
    if not isinstance(module, Module):
        raise TypeError(f"load_into fills a torch.nn.Module, not a {type(module).__name__}; see materialize(into=...)")
    filler = ModuleFiller(module, device, dtype, group)
    return load_through(
        partial(filler.write, progress=progress), filler, tensors, saved_tree, lazy_tree, module, strict
    )


def load_through(
    write: Callable[[list[Write]], dict[int, torch.Tensor]],
    filler: ModuleFiller,
    tensors: Mapping[str, LazyTensor],
    saved_tree: Any,
    lazy_tree: Callable[[], Any],
    module: Module,
    strict: bool,
) -> LoadResult:
    """`write` takes the writes that could wait for the checks. `filler` makes any that a module's own code needs."""
    matcher = Matcher(filler.write)
    with _copying_not_swapping():
        with collector_paused():
            matcher.match(module, *state_dict(tensors, saved_tree, lazy_tree, module))
            writes, missing = list(matcher.writes.values()), _unfilled(module, matcher)
            on_meta = slots(module, only_meta=True)
            problems = list(matcher.errors[:_SHOWN])
            if strict:
                left = _IncompatibleKeys(list(missing), list(matcher.unexpected))
                if missing or matcher.unexpected:  # post hooks may excuse names, so they are asked first
                    matcher.run_post_hooks(left)
                if mismatched := _name_problems(left, _left_empty(on_meta, writes, filler)):
                    problems += [*mismatched, *_advice(module, set(left.missing_keys), tensors)]
        if problems:
            problems = _naming_wrappers(problems, module, saved_tree)
            raise MismatchError("\n  ".join([f"it does not fit this {type(module).__name__}:", *problems]))
        new = write(writes)
        matcher.settle()
        left = matcher.run_post_hooks(_IncompatibleKeys(list(missing), list(matcher.unexpected)))
    if matcher.given_stand_ins or matcher.finished:  # a module's own code may have replaced any tensor
        on_meta, new = slots(module, only_meta=True), {}
    return LoadResult(*left, [slot.name for slot in on_meta if id(slot.tensor) not in new])


def _unfilled(module: Module, matcher: Matcher) -> list[str]:
    """The missing names, less those that are tied to a tensor which is filled."""
    if not matcher.missing:
        return []
    tensors = {slot.name: slot.tensor for slot in slots(module)}
    filled = {tie(tensor) for tensor in (*matcher.written, *(write.target for write in matcher.writes.values()))}
    return [name for name in matcher.missing if name not in tensors or tie(tensors[name]) not in filled]


def _left_empty(on_meta: list[Slot], writes: list[Write], filler: ModuleFiller) -> list[str]:
    """The names of the parameters that the writes would leave on the meta device."""
    meta = torch.device("meta")
    placed = {id(w.target): w.target for w in writes if filler.device_for(w) != meta} if on_meta else {}
    others = [slot for slot in on_meta if id(slot.tensor) not in placed and isinstance(slot.tensor, Parameter)]
    ties = set(map(tie, placed.values())) if others else set()
    return [slot.name for slot in others if tie(slot.tensor) not in ties]


@contextmanager
def _copying_not_swapping() -> Iterator[None]:
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        if swapping:
            torch.__future__.set_swap_module_params_on_conversion(True)


def _name_problems(keys: _IncompatibleKeys, empty: list[str]) -> list[str]:
    missing = set(keys.missing_keys)
    lists = {
        "missing from the checkpoint": keys.missing_keys,
        "not in the module": keys.unexpected_keys,
        "would be left on the meta device": [name for name in empty if name not in missing],
    }
    return [f"{what}: {some(names)}" for what, names in lists.items() if names]


def _advice(module: Module, missing: set[str], names: Collection[str]) -> Iterator[str]:
    """Suggest remedies. Those that fill the module come first, since `strict=False` may leave random weights."""
    if any(each.__module__ == "transformers.modeling_utils" for each in type(module).__mro__):
        call = f"lazyckpt.transformers.from_pretrained({type(module).__name__}, source)"
        yield f"transformers renames and fuses weights as it loads them, so try {call}"
    extra, found = commonest_prefix(names, missing)
    lacking, lacked_by = commonest_prefix(missing, names)
    if 2 * found > len(missing):
        yield f"try under({extra!r}) first"
    elif 2 * lacked_by > len(missing):
        yield f"the module's names start with {lacking!r}, so try rename(lambda name: {lacking + '.'!r} + name) first"
    yield "strict=False loads what does fit, and leaves the rest as it is"


def commonest_prefix(names: Iterable[str], rests: Container[str]) -> tuple[str, int]:
    """The prefix, of whole components, whose removal turns the most names into one of `rests`; and how many."""
    prefixes = Counter(
        name[:end]
        for name in names
        for end, character in enumerate(name)
        if character == "." and name[end + 1 :] in rests
    )
    return prefixes.most_common(1)[0] if prefixes else ("", 0)


def _naming_wrappers(problems: list[str], module: Module, saved_tree: Any) -> list[str]:
    """Name the class of each wrapper tensor, such as torchao's, which torch's message only calls an `Opaque`."""
    wanted = {slot.name for slot in slots(module)}
    by_class: dict[str, list[str]] = {}
    for name, leaf in other_leaves(saved_tree, scalars=False):
        if name in wanted and is_wrapper_tensor(leaf):
            by_class.setdefault(leaf.name, []).append(name)
    named = [
        f"saved as {kind}, whose values only that class can compute from the parts that are listed: {some(names)}"
        for kind, names in by_class.items()
    ]
    return named + [problem for problem in problems if not (named and repr(Opaque) in problem)]


def some(names: list[str]) -> str:
    return listed([repr(name) for name in names], _SHOWN)
