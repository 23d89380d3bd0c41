"""A module's weights, and the parts of one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from lazyckpt._base.sizes import KIB
from lazyckpt._index.view import View
from lazyckpt._modules.writing import Slot

if TYPE_CHECKING:
    from lazyckpt._modules.offload.lending import Lender

SMALL = 64 * KIB  # to read such a weight costs more than its bytes do
FEWEST_ROWS = 16  # in a block, whose rows are a multiple of this, as the tiles of a matrix product are


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with all that are tied to it. Some rows of a weight are a `Weight` with no slots."""

    name: str
    view: View
    device: torch.device
    #: A meta tensor with the class, the attributes and the type that the values are to have.
    template: torch.Tensor
    slots: list[Slot]
    lender: "Lender" = field(init=False, repr=False)
    #: Whether it is kept once it has been read.
    is_resident: bool = False
    #: Whether it is resident for good, and so an ordinary tensor that may be changed. In a shared budget few are.
    is_permanent: bool = False
    #: Whether it would require gradients if it were not offloaded.
    was_trainable: bool = False
    #: Whether it is the rows that one function asked for. They are its result, and so are outside the budget.
    is_rows: bool = False
    #: The blocks of rows that stand for it in a matrix product, if it is too large to pass through whole.
    blocks: "list[Weight]" = field(default_factory=list)
    #: The tensor that its slots hold while the weight is not in memory.
    placeholder: Any = None
    values: torch.Tensor | None = None
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.template.nbytes

    def part(self, index: Any) -> "Weight":
        """The rows that an integer, a slice or an array of integers selects."""
        view = self.view.index(index)
        part = Weight(
            self.name, view, self.device, torch.empty(view.shape, dtype=self.template.dtype, device="meta"), []
        )
        part.lender, part.was_trainable = self.lender, self.was_trainable
        return part

    def in_blocks(self, nbytes: int) -> "list[Weight]":
        """All its rows, in parts of about `nbytes`. The last takes any rows that are too few for a block."""
        count = len(self.template)
        step = FEWEST_ROWS * max(1, nbytes * count // (FEWEST_ROWS * self.nbytes))
        starts = range(0, max(1, count - FEWEST_ROWS + 1), step)
        return [self.part(slice(start, stop)) for start, stop in zip(starts, [*starts[1:], count])]

    def least_block(self) -> "Weight":
        """A part of the size of the largest block, when blocks are as small as they can be."""
        return self.part(slice(FEWEST_ROWS + len(self.template) % FEWEST_ROWS))


#: The weights that each module holds directly.
Own = dict[Module, list[Weight]]


def refusal(weight: Weight, why: str) -> RuntimeError:
    return RuntimeError(f"{weight.name!r} is offloaded, and so {why}")


def lost_change(weight: Weight) -> RuntimeError:
    return refusal(weight, "cannot be changed in place: the change would be lost")
