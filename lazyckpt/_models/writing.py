"""Filling a module's tensors, and making new ones for those on the meta device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from lazyckpt._api.tensor import LazyTensor, view_of
from lazyckpt._engine.memory import check_memory
from lazyckpt._frameworks.base import carry_out
from lazyckpt._frameworks.placement import device_of
from lazyckpt._frameworks.table import orders_into
from lazyckpt._frameworks.torch import about_to_be_filled, is_ordinary, parse_device
from lazyckpt._frameworks.torch_shards import is_distributed, local_part
from lazyckpt._index.casts import CastRule
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._models.matching import Write, own_tensors, tie
from lazyckpt._models.state import LazyProxy


class Slot(NamedTuple):
    """A place where a module holds a tensor."""

    name: str
    module: Module
    attribute: str
    tensor: torch.Tensor


def slots(root: Module) -> Iterator[Slot]:
    for path, module in root.named_modules(remove_duplicate=False):
        for attribute, tensor in own_tensors(module):
            yield Slot(f"{path}.{attribute}" if path else attribute, module, attribute, tensor)


class ModuleFiller:
    def __init__(self, root: Module, device: Any, dtype: Any) -> None:
        self._root = root
        self._device = device
        self._rule = CastRule(dtype)
        self._devices: dict[Any, torch.device] = {}

    def device_for(self, write: Write) -> torch.device:
        """Where the tensor will be."""
        target: Any = write.target
        if not target.is_meta:
            return target.device
        device = device_of(write.name, self._device)
        if device is None and is_distributed(target):
            device = target.device_mesh.device_type
        if device not in self._devices:
            self._devices[device] = parse_device(device)
        return self._devices[device]

    def _dtype_for(self, write: Write) -> torch.dtype:
        own = write.target.dtype
        chosen = self._rule.target(write.name, write.source, DTYPES.get(str(own).removeprefix("torch.")))
        return getattr(torch, chosen.name) if chosen else own

    def write(self, writes: list[Write], progress: bool = False) -> dict[int, torch.Tensor]:
        """Gives the new tensors by the id of the meta ones. The module takes them only once all are filled."""
        last = {tie(write.target): write for write in writes}  # as with one copy after another
        last = {key: write for key, write in last.items() if self.device_for(write).type != "meta"}
        made = self._allocate({key: write for key, write in last.items() if write.target.is_meta})
        pairs = [(write, made.get(key, write.target)) for key, write in last.items()]
        carry_out(
            orders_into((view_of(w.source), out) for w, out in pairs if isinstance(w.source, LazyTensor)), progress
        )
        for write, out in pairs:
            if not isinstance(write.source, LazyTensor):
                _copy(write, out)
        new: dict[int, torch.Tensor] = {}
        for slot, key in [(slot, tie(slot.tensor)) for slot in slots(self._root)] if made else ():
            if key in made:
                if id(slot.tensor) not in new:
                    new[id(slot.tensor)] = _like(slot.tensor, made[key])
                if slot.attribute in slot.module._buffers:
                    slot.module._buffers[slot.attribute] = new[id(slot.tensor)]
                else:  # by `setattr`, since recurrent modules keep a list of their weights
                    setattr(slot.module, slot.attribute, new[id(slot.tensor)])
        return new

    def _allocate(self, writes: dict[Any, Write]) -> dict[Any, torch.Tensor]:
        plans = {key: (w.target.detach(), self.device_for(w), self._dtype_for(w)) for key, w in writes.items()}
        check_memory(sum(_local(old).numel() * dtype.itemsize for old, at, dtype in plans.values() if at.type == "cpu"))
        made = {key: torch.empty_like(old, device=device, dtype=dtype) for key, (old, device, dtype) in plans.items()}
        for tensor in made.values():
            about_to_be_filled(_local(tensor))
        return made


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def _copy(write: Write, out: torch.Tensor) -> None:
    """For values that a hook has made."""
    values = write.source
    if is_distributed(out) and not is_distributed(values):
        out, key = local_part(out, write.name)
        if key is None:
            return
        for step in key:
            values = values[step]
    with torch.no_grad():
        out.copy_(values.to_dense() if out.layout == torch.strided and values.layout != torch.strided else values)


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values with the class, the attributes and the need for gradients that `old` has."""
    needs_grad = old.requires_grad and (values.is_floating_point() or values.is_complex())
    if is_ordinary(old):
        new = torch.Tensor._make_subclass(type(old), values, needs_grad)
    else:
        new = Parameter(values, needs_grad) if isinstance(old, Parameter) else values.requires_grad_(needs_grad)
    vars(new).update({**vars(old), **vars(new)})
    return new


def read_kept(modules: list[Module]) -> None:
    """Hooks may have stored stand-ins in their modules. Put real tensors there."""
    for module in modules:
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, value in holder.items():
                if isinstance(value, LazyProxy):
                    is_parameter = holder is module._parameters
                    holder[name] = Parameter(value.read(), value.requires_grad) if is_parameter else value.read()  # type: ignore[assignment]
