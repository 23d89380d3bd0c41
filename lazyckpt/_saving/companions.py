"""The configuration and tokenizer files that make a folder of weights a model."""

import re

from lazyckpt._saving.commit import DestinationExists, cannot_replace
from lazyckpt._sizes import MIB
from lazyckpt._storage.base import Location, OpenState, Source
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.stores.base import Store

_NAMES = re.compile(
    r"(\w*config|\w*tokenizer\w*|\w*vocab\w*|special_tokens_map|added_tokens|chat_template|merges|normalizer)"
    r"\.(json|txt|jinja)|[\w.-]+\.(model|tiktoken|spm)(\.v\d+)?"
)
_PART = 16 * MIB


def find(source: str, open_state: OpenState) -> dict[str, Location] | None:
    """Those of a folder, or `None` if the source is a file."""
    location = resolve(source, open_state)
    assert isinstance(location, Location)
    try:
        location.open()
    except IsADirectoryError:
        return {name: each for name, each in (location.listing() or {}).items() if _NAMES.fullmatch(name)}
    return None


def plan(found: dict[str, Location], store: Store, overwrite: bool) -> dict[str, Source]:
    """Those that the destination lacks, or has with other content."""
    existing, wanted = store.listing(), {}
    for name, location in found.items():
        try:
            source = location.open()
        except IsADirectoryError:
            continue
        if name in existing:
            if store.read(name, source.size + 1) == source.read(0, source.size):
                continue
            if not overwrite:
                raise DestinationExists(store.url(name))
            if not store.replaces_atomically:
                raise cannot_replace(store.url(name))
        wanted[name] = source
    return wanted


def copy(sources: dict[str, Source], store: Store) -> list[str]:
    for name, source in sources.items():
        with store.create(name, source.size) as output:
            for start in range(0, source.size, _PART):
                output.write(source.read(start, min(_PART, source.size - start)))
    return list(map(store.url, sources))
