"""The configuration and tokenizer files that make a folder of weights a model."""

import re

from lazyckpt._saving.commit import check_replaceable
from lazyckpt._sizes import MIB
from lazyckpt._storage.base import Location, OpenState, Source
from lazyckpt._storage.urls import location_of

_NAMES = re.compile(
    r"(\w*config|\w*tokenizer\w*|\w*vocab\w*|special_tokens_map|added_tokens|chat_template|merges|normalizer)"
    r"\.(json|txt|jinja)|[\w.-]+\.(model|tiktoken|spm)(\.v\d+)?"
)
_PART = 16 * MIB


def find(source: str, open_state: OpenState) -> dict[str, Location] | None:
    """Those of a folder, or `None` if the source is a file."""
    location = location_of(source, open_state)
    try:
        location.open()
    except IsADirectoryError:
        return {name: each for name, each in (location.listing() or {}).items() if _NAMES.fullmatch(name)}
    return None


def plan(found: dict[str, Location], folder: Location, overwrite: bool) -> dict[str, Source]:
    """Those that the destination lacks, or has with other content."""
    existing, wanted = folder.scan(), {}
    for name, location in found.items():
        try:
            source = location.open()
        except IsADirectoryError:
            continue
        if name in existing:
            target = folder.child(name)
            if target.read_start(source.size + 1) == source.read(0, source.size):
                continue
            check_replaceable(target, overwrite)
        wanted[name] = source
    return wanted


def copy(sources: dict[str, Source], folder: Location) -> list[str]:
    for name, source in sources.items():
        with folder.child(name).create(source.size) as output:
            for start in range(0, source.size, _PART):
                output.write(source.read(start, min(_PART, source.size - start)))
    return [folder.child(name).name for name in sources]
