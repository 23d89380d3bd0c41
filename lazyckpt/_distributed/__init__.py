"""Work that the ranks of a torch process group share. Only a call with `group=` imports torch for it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from lazyckpt._frameworks.base import ReadTask, execute
from lazyckpt._index.view import View

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group


def joining(process_group: Any) -> "AbstractContextManager[Group | None]":
    """A block that all the ranks run, and that fails on all if it fails on one. Without a group it gives `None`."""
    if process_group is None:
        return nullcontext()
    from lazyckpt._distributed.group import Group

    return Group(process_group)


def execute_in(group: "Group | None", tasks: Sequence[ReadTask], asked: Iterable[View], progress: bool) -> list[Any]:
    """`execute`, with the other ranks if there is a group. `asked` are the views that the tasks are for."""
    if group is None:
        return execute(tasks, progress)
    from lazyckpt._distributed.reading import execute_together

    return execute_together(tasks, asked, group, progress)
