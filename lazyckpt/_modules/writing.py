"""Filling a module's tensors, and making new ones for those on the meta device."""

from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import _global_parameter_registration_hooks

from lazyckpt._base.gc import collector_paused
from lazyckpt._distributed import execute_in
from lazyckpt._engine.memory import SMALL, check_memory
from lazyckpt._frameworks.overlaps import overwriting
from lazyckpt._frameworks.placement import device_of
from lazyckpt._frameworks.registry import rows_by, tasks_into
from lazyckpt._frameworks.torch.dtensors import is_distributed, local_part
from lazyckpt._frameworks.torch.tensors import about_to_be_filled, is_ordinary, parse_device
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._modules.matching import Write, tie
from lazyckpt._tensor.tensor import LazyTensor, view_of

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group


class Slot(NamedTuple):
    """A place where a module holds a tensor."""

    name: str
    module: Module
    attribute: str
    tensor: torch.Tensor


def slots(root: Module, only_meta: bool = False) -> list[Slot]:
    """The module's parameters and buffers, in the order of `named_modules`, which is several times as slow."""

    # `found` is passed, since a function that calls itself keeps what it closes over until the collector runs.
    def visit(module: Module, prefix: str, found: list[Slot]) -> list[Slot]:
        for group in (module._parameters, module._buffers):
            for attribute, tensor in group.items():
                if tensor is not None and (tensor.is_meta or not only_meta):
                    found.append(Slot(prefix + attribute, module, attribute, tensor))
        for name, child in module._modules.items():
            if child is not None:
                visit(child, f"{prefix}{name}.", found)
        return found

    return visit(root, "", [])


class ModuleFiller:
    def __init__(self, root: Module, device: Any, dtype: Any, group: "Group | None" = None) -> None:
        self._root = root
        self._group = group
        self._device = device
        self._rule = None if dtype is None else CastRule(dtype)
        self._devices: dict[Any, torch.device] = {}

    def device_for(self, write: Write) -> torch.device:
        """The device that the tensor will be on."""
        target: Any = write.target
        if not target.is_meta:
            return target.device
        device = None if self._device is None else device_of(write.name, self._device)
        if device is None and type(target) is not Parameter and is_distributed(target):
            device = target.device_mesh.device_type
        if device not in self._devices:
            self._devices[device] = parse_device(device)
        return self._devices[device]

    def dtype_for(self, write: Write) -> torch.dtype:
        own = write.target.dtype
        if self._rule is None:
            return own
        chosen = self._rule.target(write.name, write.source, DTYPES.get(str(own).removeprefix("torch.")))
        return getattr(torch, chosen.name) if chosen else own

    def write(self, writes: list[Write], progress: bool = False) -> dict[int, torch.Tensor]:
        """Fill the targets. Returns new tensors by the id of the meta ones, which they replace once all are filled."""
        with collector_paused():
            ties = {id(write.target): tie(write.target) for write in writes if write.target.is_meta}
            made = self._allocate({ties[id(write.target)]: write for write in writes if id(write.target) in ties})
            pairs = [(write, write.target) for write in writes if id(write.target) not in ties] + list(made.values())
        has_values = not all(isinstance(write.source, LazyTensor) for write, _ in pairs)
        one_by_one = has_values and overwriting([out for _, out in pairs])
        for part in [[pair] for pair in pairs] if one_by_one else [pairs]:
            _fill(part, progress, self._group)
        new: dict[int, torch.Tensor] = {}
        with collector_paused():
            for _, module, attribute, old in slots(self._root, only_meta=True) if made else ():
                if id(old) not in new and (pair := made.get(ties.get(id(old)) or tie(old))):
                    new[id(old)] = with_class_of(old, pair[1])
                if id(old) in new:
                    put(module, attribute, new[id(old)])
        return new

    def _allocate(self, last: dict[Any, Write]) -> dict[Any, tuple[Write, torch.Tensor]]:
        """Memory for the last write to each group of tied meta tensors, unless it is to stay on that device."""
        keys, writes = list(last), list(last.values())
        devices, dtypes = list(map(self.device_for, writes)), list(map(self.dtype_for, writes))
        # The tie of an ordinary tensor ends with its layout. Any other is a kind by itself.
        kinds = list(rows_by((key[2:] if type(key) is tuple else key for key in keys), devices, dtypes))
        on_host = [(rows[0], len(rows)) for rows in kinds if devices[rows[0]].type == "cpu"]
        check_memory(sum(_local(writes[row].target).numel() * dtypes[row].itemsize * count for row, count in on_host))
        made = {}
        for rows in kinds:
            old, device, dtype = writes[rows[0]].target.detach(), devices[rows[0]], dtypes[rows[0]]
            if device.type == "meta":
                continue
            first = torch.empty_like(old, device=device, dtype=dtype)
            is_large = first.numel() * dtype.itemsize >= SMALL
            for row, tensor in zip(rows, [first, *map(torch.empty_like, repeat(first, len(rows) - 1))]):
                made[keys[row]] = writes[row], tensor
                if is_large:
                    about_to_be_filled(_local(tensor))
        return made


def _fill(pairs: list[tuple[Write, torch.Tensor]], progress: bool, group: "Group | None") -> None:
    with collector_paused():
        tasks = tasks_into((view_of(w.source), out) for w, out in pairs if isinstance(w.source, LazyTensor))
    execute_in(group, tasks, (view_of(w.source) for w, _ in pairs if isinstance(w.source, LazyTensor)), progress)
    for write, out in pairs:
        if not isinstance(write.source, LazyTensor):
            _copy(write, out)


def put(module: Module, attribute: str, tensor: torch.Tensor) -> None:
    kind = type(module)
    is_watched = kind.__setattr__ is not Module.__setattr__ or kind.register_parameter is not Module.register_parameter
    if attribute in module._buffers:
        module._buffers[attribute] = tensor
    elif is_watched or _global_parameter_registration_hooks:  # recurrent modules keep a list of their weights
        setattr(module, attribute, tensor)
    else:
        module._parameters[attribute] = tensor  # type: ignore[assignment]


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def _copy(write: Write, out: torch.Tensor) -> None:
    """Copy values that a hook has made into their target."""
    values = write.source
    if is_distributed(out) and not is_distributed(values):
        out, key = local_part(out, write.name)
        if key is None:
            return
        for step in key:
            values = values[step]
    with torch.no_grad():
        out.copy_(values.to_dense() if out.layout == torch.strided and values.layout != torch.strided else values)


def with_class_of(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values with the class, the attributes and the need for gradients that `old` has."""
    needs_grad = old.requires_grad and (values.is_floating_point() or values.is_complex())
    if is_ordinary(old):
        new = torch.Tensor._make_subclass(type(old), values, needs_grad)
    else:
        new = Parameter(values, needs_grad) if isinstance(old, Parameter) else values.requires_grad_(needs_grad)
    if vars(old):
        vars(new).update({**vars(old), **vars(new)})
    return new
