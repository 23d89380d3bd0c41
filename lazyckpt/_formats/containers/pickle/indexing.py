"""The first and last steps of every format that is a pickle."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lazyckpt._base.budget import Budget
from lazyckpt._base.limits import enforce
from lazyckpt._formats.containers.pickle import legacy
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.containers.zip import Member
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Index
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._storage.streams.range import underlying
from lazyckpt._tree.names import name_leaves


def new_vocabulary(source: Source, budget: Budget) -> Vocabulary:
    return Vocabulary(source, budget, legacy.load_embedded)


def begin(probe: Probe) -> tuple[Cursor, Vocabulary]:
    source = probe.source
    budget = Budget(probe.limits, min(source.size, underlying(source).size))  # compression earns it nothing
    return Cursor(source, 0, source.size, budget, probe.head), new_vocabulary(source, budget)


@contextmanager
def within(member: Member, content: Blob, budget: Budget, start: int = 0) -> Iterator[Cursor]:
    """A cursor on a pickle in a zip member. If all of the member is read through it, its CRC is checked."""
    if content is not member:  # to skip a part of it is to inflate that part
        enforce(budget.limits, "max_index_bytes", content.size, "the size of the index")
    cursor = Cursor(content.source, content.locate(), content.offset + content.size, budget)
    cursor.take(start)
    yield cursor
    if cursor.crc is not None:
        member.check(content.size, cursor.crc)


def index_of(format: str, tree: Any, vocabulary: Vocabulary, **more: Any) -> Index:
    records = name_leaves(tree, vocabulary.budget.limits, vocabulary.budget.size)
    return Index(format, records, tree=tree, globals=tuple(vocabulary.globals), **more)


def leftover(cursor: Cursor) -> tuple[str, ...]:
    """The remark for a file that goes on after its checkpoint, as when several were saved one after another."""
    extra = cursor.end - cursor.position
    return (f"{extra:,} bytes follow the end of the checkpoint",) if extra else ()


def system_of(info: Any) -> dict[str, Any]:
    """The description of the writer's machine in old torch files, less anything that is not plain data."""

    def plain(items: Any) -> dict[str, Any]:
        pairs = items.items() if type(items) is dict and len(items) < 16 else ()
        return {
            key: value for key, value in pairs if type(key) is str and type(value) in (int, bool) and abs(value) < 2**63
        }

    sizes = plain(info.get("type_sizes")) if type(info) is dict else {}
    return plain(info) | ({"type_sizes": sizes} if sizes else {})
