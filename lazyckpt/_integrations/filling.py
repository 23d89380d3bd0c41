"""Reading or offloading the unread tensors that a library's loading code has put in a model."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from lazyckpt._frameworks.registry import get_framework
from lazyckpt._modules.offload.hooks import offload
from lazyckpt._modules.offload.sharing import SharedBudget
from lazyckpt._modules.unread import Unread
from lazyckpt._tensor import materialize
from lazyckpt._tensor.tensor import view_of


class _Holder(NamedTuple):
    """An attribute of a module that holds an unread tensor."""

    name: str
    module: Module
    attribute: str
    tensor: Unread


def _holders(model: Module) -> Iterator[_Holder]:
    for path, module in model.named_modules(remove_duplicate=False):
        for group in (module._parameters, module._buffers, vars(module)):
            for attribute, tensor in group.items():
                if isinstance(tensor, Unread):
                    yield _Holder(f"{path}.{attribute}".removeprefix("."), module, attribute, tensor)


def _replace(holders: list[_Holder], values: dict[int, torch.Tensor]) -> None:
    """Put values in place of unread tensors. `values` is keyed by the old tensor's id, so ties are kept."""
    new: dict[int, torch.Tensor] = {}
    for _, module, attribute, old in holders:
        if id(old) not in new:
            tensor = values[id(old)]
            new[id(old)] = tensor = Parameter(tensor, old.requires_grad) if isinstance(old, Parameter) else tensor
            vars(tensor).update(old.foreign_attributes())
        setattr(module, attribute, new[id(old)])


def _read(holders: list[_Holder], progress: bool, copy: bool = True) -> None:
    tensors = {id(holder.tensor): holder.tensor for holder in holders}
    values = {key: tensor.read() for key, tensor in tensors.items() if tensor.is_read}
    unread = [tensor for key, tensor in tensors.items() if key not in values]
    devices = {tensor.device for tensor in unread}
    frameworks = {device: get_framework("torch", str(device), resizable=True) for device in devices}
    wanted = materialize.ReadSpec(
        [view_of(tensor.lazy) for tensor in unread],
        [tensor.cast for tensor in unread],
        [frameworks[tensor.device] for tensor in unread],
    )
    values.update(zip(map(id, unread), materialize.read(wanted, progress, ties=False, copy=copy)))
    _replace(holders, values)


def read_all(model: Module, progress: bool, copy: bool = True) -> None:
    """Give the model real tensors, from one plan."""
    _read(list(_holders(model)), progress, copy)


def offload_all(model: Module, max_memory: int | SharedBudget, device: Any) -> None:
    """Read the buffers, and leave the parameters in the checkpoint until their modules run."""
    holders = list(_holders(model))
    lazy = {id(each.tensor) for each in holders if isinstance(each.tensor, Parameter) and not each.tensor.is_read}
    offloaded = [holder for holder in holders if id(holder.tensor) in lazy]
    _read([holder for holder in holders if id(holder.tensor) not in lazy], progress=False)
    on_meta = {id(tensor): torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for *_, tensor in offloaded}
    _replace(offloaded, on_meta)
    if resident := {name: tensor.nbytes for name, tensor in model.named_parameters() if not tensor.is_meta}:
        warnings.warn(
            f"the library computed or initialised {len(resident):,} parameters, such as {next(iter(resident))!r}, "
            f"so their {sum(resident.values()):,} bytes stay in memory, beyond the budget",
            stacklevel=4,
        )
    weights = {holder.name: holder.tensor.lazy for holder in offloaded}
    offload(weights, None, lambda: weights, model, max_memory, strict=False, device=device, dtype=None)
