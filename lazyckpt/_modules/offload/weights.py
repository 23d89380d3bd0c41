"""A module's weights, and which of them stay in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, ParameterDict, ParameterList

from lazyckpt._base.errors import LimitError
from lazyckpt._base.sizes import KIB, MIB, format_size
from lazyckpt._index.view import View
from lazyckpt._modules.writing import Slot

SMALL = 64 * KIB  # to read such a weight costs more than its bytes do
_AMPLE_WINDOW = 128 * MIB  # keeps a disk busy while one layer computes
_GOLDEN_RATIO = 0.6180339887


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with all that are tied to it."""

    name: str
    view: View
    device: torch.device
    #: A meta tensor with the class, the attributes and the type that the values are to have.
    template: torch.Tensor
    slots: list[Slot]
    #: Whether it is kept once it has been read.
    is_resident: bool = False
    #: The tensor that its slots hold while the weight is not in memory.
    placeholder: Any = None
    values: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.template.nbytes


def choose_resident(root: Module, own: Mapping[Module, list[Weight]], weights: Sequence[Weight], budget: int) -> int:
    """Mark the weights that stay, and give the window: the bytes that are left for the others to pass through.

    Passes are cyclic, so a cache of the last used would always drop what is needed next. The set is fixed instead.
    """
    if sum(weight.nbytes for weight in weights) <= budget:
        for weight in weights:
            weight.is_resident = True
        return 0
    free = budget
    for weight in weights:
        # Modules keep their state in small buffers, such as running means, and a change to one must last.
        if weight.nbytes <= SMALL and not isinstance(weight.template, torch.nn.Parameter):
            weight.is_resident, free = True, free - weight.nbytes
    needs = _needs(root, own)
    largest, name = max(needs.values(), default=(0, ""))
    if largest > free:
        least = largest + budget - free
        raise LimitError(
            f"max_memory is {format_size(budget)}, and running {name or type(root).__name__!r} needs "
            f"{format_size(least)}; pass max_memory={least} or more"
        )
    for weight in needs:
        if weight.nbytes <= min(SMALL, largest // 64, free - largest):
            weight.is_resident, free = True, free - weight.nbytes
    # The weights that need most go first, as each lets the window shrink. Equal ones are taken from all over the
    # model, so that there is always something to read while it computes.
    spread = {weight: number * _GOLDEN_RATIO % 1 for number, weight in enumerate(weights)}
    ranked = [weight for weight in weights if not weight.is_resident]
    ranked.sort(key=lambda weight: (-needs[weight][0], -weight.nbytes, spread[weight]))
    passing = 0  # the most that is needed by a weight which has been refused
    for weight, following in zip(ranked, [*(needs[weight][0] for weight in ranked[1:]), 0]):
        # One module runs while the next is read.
        if free - weight.nbytes >= max(2 * passing, 2 * following, min(budget // 4, _AMPLE_WINDOW)):
            weight.is_resident, free = True, free - weight.nbytes
        else:
            passing = max(passing, needs[weight][0])
    return free


def _needs(root: Module, own: Mapping[Module, list[Weight]]) -> dict[Weight, tuple[int, str]]:
    """For each weight that may pass through, the most bytes that are in use with it, and the module that runs then.

    A module holds its own weights while its children run.
    """
    needs: dict[Weight, tuple[int, str]] = {}

    def visit(module: Module, path: str, above: list[Weight]) -> None:
        mine = [weight for weight in own.get(module, ()) if not weight.is_resident and weight not in above]
        is_list = isinstance(module, ParameterList | ParameterDict)  # never called: its items are used one by one
        for together in [[*above, weight] for weight in mine] if is_list else [above + mine]:
            need = sum(weight.nbytes for weight in together), path
            needs.update({weight: need for weight in together if weight not in needs or need[0] > needs[weight][0]})
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".removeprefix("."), above if is_list else above + mine)

    visit(root, "", [])
    return needs
