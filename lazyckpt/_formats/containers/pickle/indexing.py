"""The first and last steps of every format that is a pickle."""

from typing import Any

from lazyckpt._formats.containers.pickle import legacy
from lazyckpt._formats.containers.pickle.budget import Budget
from lazyckpt._formats.containers.pickle.cursor import Cursor
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index
from lazyckpt._storage.base import Source
from lazyckpt._tree.names import name_leaves


def new_vocabulary(source: Source, budget: Budget) -> Vocabulary:
    return Vocabulary(source, budget, legacy.load_embedded)


def begin(probe: Probe) -> tuple[Cursor, Vocabulary]:
    source = probe.source
    budget = Budget(probe.limits, source.size)
    return Cursor(source, 0, source.size, budget, probe.head), new_vocabulary(source, budget)


def index_of(format: str, tree: Any, vocabulary: Vocabulary, **more: Any) -> Index:
    records = name_leaves(tree, vocabulary.budget.limits, vocabulary.budget.size)
    return Index(format, records, tree=tree, globals=tuple(vocabulary.globals), **more)


def leftover(cursor: Cursor) -> tuple[str, ...]:
    """The remark for a file that goes on after its checkpoint, as when several were saved one after another."""
    extra = cursor.end - cursor.position
    return (f"{extra:,} bytes follow the end of the checkpoint",) if extra else ()


def system_of(info: Any) -> dict[str, Any]:
    """What old versions of torch noted of the writer's machine, if it is the plain data that they wrote."""

    def plain(items: Any) -> dict[str, Any]:
        pairs = items.items() if type(items) is dict and len(items) < 16 else ()
        return {
            key: value for key, value in pairs if type(key) is str and type(value) in (int, bool) and abs(value) < 2**63
        }

    sizes = plain(info.get("type_sizes")) if type(info) is dict else {}
    return plain(info) | ({"type_sizes": sizes} if sizes else {})
