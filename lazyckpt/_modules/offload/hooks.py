"""Putting placeholders in a module, and its weights in their places while it runs."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch.nn import Module

from lazyckpt._frameworks.numpy import needs_cast
from lazyckpt._frameworks.placement import device_of
from lazyckpt._frameworks.torch.tensors import is_ordinary, parse_device
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._modules.load_into import MismatchError, load_through, some
from lazyckpt._modules.matching import Write, tie
from lazyckpt._modules.offload.experts import find_experts
from lazyckpt._modules.offload.parts import PartReader, share_for
from lazyckpt._modules.offload.placeholder import Placeholder, refusal
from lazyckpt._modules.offload.weights import Weight, choose_resident
from lazyckpt._modules.offload.window import WeightWindow
from lazyckpt._modules.writing import ModuleFiller, Slot, put, slots, with_class_of
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves


def offload(
    tensors: Mapping[str, LazyTensor],
    saved_tree: Any,
    lazy_tree: Callable[[], Any],
    module: Any,
    budget: int,
    strict: bool,
    device: Any,
    dtype: Any,
) -> "Offloaded":
    if not isinstance(module, Module):
        raise TypeError(f"offload takes a torch.nn.Module, not a {type(module).__name__}")
    if any(isinstance(vars(each).get("forward"), _Forward) for each in module.modules()):
        raise ValueError(f"this {type(module).__name__} is offloaded already, in whole or in part; call remove() first")
    filler, offloaded = ModuleFiller(module, device, dtype), Offloaded(module)

    def write(writes: list[Write]) -> dict[int, torch.Tensor]:
        weights, at_once = _weights(module, writes, filler, device)
        _check_complete(module, writes)
        offloaded._install(weights, budget)
        new = filler.write(at_once)
        if device is not None:
            _move_the_rest(module, device)
        return new

    try:
        load_through(write, filler, tensors, saved_tree, lazy_tree, module, strict)
    except BaseException:
        offloaded.remove()
        raise
    return offloaded


def _weights(root: Module, writes: list[Write], filler: ModuleFiller, device: Any) -> tuple[list[Weight], list[Write]]:
    """The weights, in the module's order, and the writes that cannot be put off, such as of values that a hook made."""
    last = {tie(write.target): write for write in writes}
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
            weights[key] = Weight(slot.name, view, torch.empty(0, device=place).device, template, [])
        weights[key].slots.append(slot)
    return list(weights.values()), [write for key, write in last.items() if key not in weights]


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
        self._window: WeightWindow | None = None
        self._reader: PartReader | None = None
        self._lock = threading.RLock()  # passes take turns, since the budget is for one
        self._is_running = False

    def _install(self, weights: list[Weight], budget: int) -> None:
        own: dict[Module, list[Weight]] = {}
        for weight in weights:
            for module in dict.fromkeys(slot.module for slot in weight.slots):
                own.setdefault(module, []).append(weight)
        whole, share = weights, 0
        if sum(weight.nbytes for weight in weights) > budget and (reader := find_experts(own)):
            in_parts = {weight for each in reader.weights.values() for weight in each}
            whole = [weight for weight in weights if weight not in in_parts]
            own = {module: [weight for weight in mine if weight not in in_parts] for module, mine in own.items()}
            share = share_for(reader, budget, sum(weight.nbytes for weight in whole))
            reader.start(share)
            self._reader = reader
        self._window = WeightWindow(whole, choose_resident(self._root, own, whole, budget - share))
        self._weights = weights
        for weight in weights:
            weight.placeholder = Placeholder(weight, self._run_function)
            # Real tensors are let go of, or the budget would mean nothing.
            weight.slots = [
                slot if slot.tensor.is_meta else slot._replace(tensor=weight.template) for slot in weight.slots
            ]
            for slot in weight.slots:
                put(slot.module, slot.attribute, weight.placeholder)
        for module in self._root.modules():
            if not own.keys().isdisjoint(module.modules()):
                self._forwards.append(_Forward(self, module, own.get(module, [])))

    def remove(self) -> None:
        """Stop reading, and free the weights. They are left on the meta device, for `load_into` or `offload`."""
        with self._lock:
            if self._window is not None:
                self._window.close()
            if self._reader is not None:
                self._reader.close()
            for weight in self._weights:
                for slot in weight.slots:
                    if any(_held_in(slot) is ours for ours in (weight.placeholder, weight.values)):
                        put(slot.module, slot.attribute, slot.tensor)
                weight.values = None
            for forward in self._forwards:
                forward.remove()
            self._window, self._reader, self._weights, self._forwards = None, None, [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _run_function(self, weights: Sequence[Weight], inputs: Any, call: Callable[[], Any]) -> Any:
        """For a torch function that is given placeholders: a module uses weights that are not its own."""
        if self._window is None:
            raise RuntimeError(f"{weights[0].name!r} has no values, since its module is no longer offloaded")
        needs_grad = torch.is_grad_enabled() and _any_needs_grad(inputs)
        return self._run(weights, call, needs_grad, is_module=False)

    def _run_module(self, module: Module, weights: Sequence[Weight], inputs: Any, call: Callable[[], Any]) -> Any:
        if self._window is None:
            return call()
        needs_grad = torch.is_grad_enabled() and _any_needs_grad((inputs, list(module.parameters())))
        return self._run(weights, call, needs_grad, is_module=True)

    def _run(self, weights: Sequence[Weight], call: Callable[[], Any], needs_grad: bool, is_module: bool) -> Any:
        """Autograd records nothing, since its graph would keep every weight in memory."""
        with self._lock, torch.no_grad():
            was_running = self._is_running
            try:
                self._is_running = True
                if self._window is not None and not was_running:
                    self._window.start_pass()
                result = (
                    call() if self._window is None or not weights else _with(self._window, weights, call, is_module)
                )
            finally:
                self._is_running = was_running
        return Rebuilder(_refusing_backward)(result) if needs_grad else result


def _with(window: WeightWindow, weights: Sequence[Weight], call: Callable[[], Any], is_module: bool) -> Any:
    """The call's result, with the weights in memory and in their slots."""
    with window.using(weights, linger=not is_module):
        held = {weight: weight.values for weight in weights if weight.values is not None}
        versions = {weight: values._version for weight, values in held.items() if not weight.is_resident}
        placed = [(weight, slot) for weight in weights for slot in weight.slots if _held_in(slot) is weight.placeholder]
        classes = {weight: type(held[weight]) for weight, _ in placed if not weight.is_resident}
        try:
            for weight, own in classes.items():
                held[weight].__class__ = _counting_changes(own)
            for weight, slot in placed:
                put(slot.module, slot.attribute, held[weight].requires_grad_(weight.placeholder.requires_grad))
            result = call()
        finally:
            for weight, slot in placed:
                if not weight.is_resident and _held_in(slot) is held[weight]:
                    put(slot.module, slot.attribute, weight.placeholder)
            for weight, own in classes.items():
                held[weight].__class__ = own
            changed = [weight for weight, version in versions.items() if held[weight]._version != version]
            for weight in changed:
                weight.values = None
            held.clear()  # before the window reads more into their room
    if changed:
        raise refusal(changed[0], "cannot be changed in place: the change would be lost")
    return result


@functools.cache
def _counting_changes(own: type[torch.Tensor]) -> type[torch.Tensor]:
    """The same class, but a change through `.data` counts in the tensor's version, as any other does."""

    def set_data(self: torch.Tensor, values: torch.Tensor) -> None:
        if _layout(values) != _layout(self):  # `weight.data = weight.data.to(device)` changes nothing
            torch.autograd.graph.increment_version(self)  # the pass ends in an error, so it need not be made

    members: dict[str, Any] = {"__slots__": (), "data": property(torch.Tensor.detach, set_data)}
    if own is torch.Tensor:  # or the results of its operations would have the new class too
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(own.__name__, (own,), members)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _held_in(slot: Slot) -> Any:
    """The slot's current tensor. A module may have put one of its own there, which is then left alone."""
    groups = (slot.module._parameters, slot.module._buffers)
    return next((group[slot.attribute] for group in groups if slot.attribute in group), slot)


class _Forward:
    """Takes the place of one module's `forward`. torch's hooks would not do: Ctrl-C skips those that clean up."""

    def __init__(self, offloaded: Offloaded, module: Module, weights: list[Weight]) -> None:
        self._forward = module.forward
        functools.update_wrapper(self, self._forward, updated=())  # libraries look at its signature
        self._offloaded, self._module, self._weights = offloaded, module, weights
        self._replaced = vars(module).get("forward")
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._forward, *args, **kwargs)
        if (reader := self._offloaded._reader) is not None and self._module in reader.weights:
            call = functools.partial(reader.run, self._module, self._forward, args, kwargs)
        return self._offloaded._run_module(self._module, self._weights, (args, kwargs), call)

    def remove(self) -> None:
        """If something else has wrapped it since, it stays, and only passes calls on."""
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._replaced is not None:
                vars(self._module)["forward"] = self._replaced

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("an offloaded module cannot be copied or pickled; call remove() first")


def _any_needs_grad(structure: Any) -> bool:
    return any(tensor.requires_grad for tensor in copy_with_leaves(structure, torch.Tensor)[1])


class _NoBackward(torch.autograd.Function):
    """The tensor comes in a list, so that autograd takes the result for a new one, which may be changed in place."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError("an offloaded module is for inference, and has no backward pass; train with load_into")


def _refusing_backward(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
        return leaf
    return _NoBackward.apply(torch.empty(0, requires_grad=True), [leaf])  # type: ignore[no-untyped-call]
