"""Work that the ranks of a torch process group share. Only a call with `group=` imports torch for it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from lazyckpt._frameworks.base import Order, carry_out
from lazyckpt._index.view import View

if TYPE_CHECKING:
    from lazyckpt._ranks.group import Group


def joining(process_group: Any) -> "AbstractContextManager[Group | None]":
    """A block that all the ranks run, and that fails on all if it fails on one. Without a group it gives `None`."""
    if process_group is None:
        return nullcontext()
    from lazyckpt._ranks.group import Group

    return Group(process_group)


def carry_out_in(group: "Group | None", orders: Sequence[Order], asked: Iterable[View], progress: bool) -> list[Any]:
    """`carry_out`, with the other ranks if there is a group. `asked` are the views that the orders are for."""
    if group is None:
        return carry_out(orders, progress)
    from lazyckpt._ranks.reading import carry_out_together

    return carry_out_together(orders, asked, group, progress)
