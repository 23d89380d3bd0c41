"""Putting placeholders in a module, and having a `Lender` run it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch.nn import Module, Parameter

from lazyckpt._base.sizes import format_size
from lazyckpt._base.warnings import warn
from lazyckpt._frameworks.numpy import needs_cast
from lazyckpt._frameworks.placement import device_of
from lazyckpt._frameworks.torch.tensors import is_ordinary, parse_device
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._modules.load_into import MismatchError, load_through, some
from lazyckpt._modules.matching import Write, tie
from lazyckpt._modules.offload.lending import Lender, held_in
from lazyckpt._modules.offload.placeholder import Placeholder
from lazyckpt._modules.offload.readonly import uncompiled
from lazyckpt._modules.offload.sharing import SharedBudget
from lazyckpt._modules.offload.weights import Weight
from lazyckpt._modules.writing import ModuleFiller, put, slots, with_class_of
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of


def offload(
    tensors: Mapping[str, LazyTensor],
    saved_tree: Any,
    lazy_tree: Callable[[], Any],
    module: Any,
    budget: int | SharedBudget,
    strict: bool,
    device: Any,
    dtype: Any,
) -> "Offloaded":
    if not isinstance(module, Module):
        raise TypeError(f"offload takes a torch.nn.Module, not a {type(module).__name__}")
    if any(isinstance(vars(each).get("forward"), _Forward) for each in module.modules()):
        raise ValueError(f"this {type(module).__name__} is offloaded already, in whole or in part; call remove() first")
    nbytes = budget.nbytes if isinstance(budget, SharedBudget) else budget
    filler, offloaded = ModuleFiller(module, device, dtype), Offloaded(module)

    def write(writes: list[Write]) -> dict[int, torch.Tensor]:
        last = {tie(write.target): write for write in writes}
        weights = _weights(module, last, filler, device)
        _check_complete(module, writes)
        trained = [weights.pop(key) for key in _trained(weights, nbytes)]
        offloaded._install(list(weights.values()), budget, sum(weight.nbytes for weight in trained))
        new = filler.write([write for key, write in last.items() if key not in weights])
        if device is not None:
            _move_the_rest(module, device)
        return new

    try:
        load_through(write, filler, tensors, saved_tree, lazy_tree, module, strict)
    except BaseException:
        offloaded.remove()
        raise
    return offloaded


def _weights(root: Module, last: dict[Any, Write], filler: ModuleFiller, device: Any) -> dict[Any, Weight]:
    """The weights by their ties, in the module's order. Values that a hook made, and the like, are left out."""
    weights: dict[Any, Weight] = {}
    for slot in slots(root):
        write = last.get(key := tie(slot.tensor))
        if write is None or not _can_wait(write):
            continue
        if key not in weights:
            place = filler.device_for(write) if device is None else parse_device(device_of(write.name, device))
            if place.type == "meta":
                raise ValueError("device= is where the module runs, and so cannot be 'meta'")
            view, dtype = view_of(write.source), filler.dtype_for(write)
            view.check_readable()
            needs_cast(view, parse_dtype(dtype))  # raises for a cast that cannot be made
            template = with_class_of(slot.tensor, torch.empty(slot.tensor.shape, dtype=dtype, device="meta"))
            place = torch.empty(0, device=place).device if place.index is None else place
            weights[key] = Weight(slot.name, view, place, template.requires_grad_(False), [])
            weights[key].was_trainable = slot.tensor.requires_grad and dtype.is_floating_point
        weights[key].slots.append(slot)
    return weights


def _trained(weights: dict[Any, Weight], budget: int) -> list[Any]:
    """The keys of the parameters that the caller has singled out for training, by freezing most of the others."""
    parameters = {key: each for key, each in weights.items() if isinstance(each.template, Parameter)}
    keys = [key for key, each in parameters.items() if each.was_trainable]
    size = sum(weights[key].nbytes for key in keys)
    if 2 * size >= sum(each.nbytes for each in parameters.values() if each.template.is_floating_point()):
        return []
    if 2 * size > budget:
        warn(
            f"the parameters that require gradients, such as {weights[keys[0]].name!r}, take {format_size(size)}, and "
            f"so are frozen like the rest; to train them, pass max_memory={2 * size} or more"
        )
        return []
    return keys


def _can_wait(write: Write) -> bool:
    return isinstance(write.source, LazyTensor) and is_ordinary(write.target) and not record_of(write.source).sparse


def _check_complete(root: Module, writes: list[Write]) -> None:
    written = {tie(write.target) for write in writes}
    if empty := [slot.name for slot in slots(root, only_meta=True) if tie(slot.tensor) not in written]:
        raise MismatchError(
            f"it has no values for {some(empty)}, which this {type(root).__name__} has on the meta device; give them "
            "values first, or build the module under accelerate.init_empty_weights(), which keeps buffers real"
        )


def _move_the_rest(root: Module, device: Any) -> None:
    moved: dict[int, torch.Tensor] = {}
    for name, module, attribute, tensor in slots(root):
        if not isinstance(tensor, Placeholder) and tensor.device != (place := parse_device(device_of(name, device))):
            if id(tensor) not in moved:
                moved[id(tensor)] = with_class_of(tensor, tensor.detach().to(place))
            put(module, attribute, moved[id(tensor)])


class Offloaded:
    """The handle that `Checkpoint.offload` returns. Leaving its `with` block calls `remove`."""

    def __init__(self, root: Module) -> None:
        self._root = root
        self._weights: list[Weight] = []
        self._forwards: list[_Forward] = []
        self._lender: Lender | None = None

    def _install(self, weights: list[Weight], budget: int | SharedBudget, reserved: int) -> None:
        self._lender = Lender(self._root, weights, budget, reserved)
        self._weights = weights
        for weight in weights:
            weight.placeholder = Placeholder(weight)
            # Real tensors are let go of, or the budget would mean nothing.
            if not all(slot.tensor.is_meta for slot in weight.slots):
                on_meta = with_class_of(weight.slots[0].tensor, weight.template.detach())
                weight.slots = [slot._replace(tensor=on_meta) for slot in weight.slots]
            for slot in weight.slots:
                put(slot.module, slot.attribute, weight.placeholder)
        holders = {slot.module for weight in weights for slot in weight.slots}
        for module in self._root.modules():
            if not holders.isdisjoint(module.modules()):
                self._forwards.append(_Forward(self._lender, module))

    def remove(self) -> None:
        """Stop reading, and free the weights. They are left on the meta device, for `load_into` or `offload`."""
        if self._lender is not None:
            self._lender.close()
        for weight in self._weights:
            for slot in weight.slots:
                if any(held_in(slot) is ours for ours in (weight.placeholder, weight.values)):
                    put(slot.module, slot.attribute, slot.tensor)
            for each in (weight, *weight.blocks):
                each.values = None
        for forward in self._forwards:
            forward.remove()
        self._lender, self._weights, self._forwards = None, [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Forward:
    """Takes the place of one module's `forward`. torch's hooks would not do: Ctrl-C skips those that clean up."""

    def __init__(self, lender: Lender, module: Module) -> None:
        self._forward = module.forward
        functools.update_wrapper(self, self._forward, updated=())  # libraries look at its signature
        self._lender, self._module = lender, module
        self._replaced = vars(module).get("forward")
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(Lender.run_module)(self._lender, self._module, self._forward, args, kwargs)

    def remove(self) -> None:
        """If something else has wrapped it since, it stays, and only passes calls on."""
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._replaced is not None:
                vars(self._module)["forward"] = self._replaced

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("an offloaded module cannot be copied or pickled; call remove() first")
