"""Work that the ranks of a torch process group share. Only a call with `group=` imports torch for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lazyckpt._ranks.group import Group


def joining(process_group: Any) -> "AbstractContextManager[Group | None]":
    """A block that all the ranks run, and that fails on all if it fails on one. Without a group it gives `None`."""
    if process_group is None:
        return nullcontext()
    from lazyckpt._ranks.group import Group

    return Group(process_group)
