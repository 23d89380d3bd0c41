"""The attributes that lazyckpt adds to the nodes that it writes, since zarr cannot tell lost from never written."""

from typing import Any

from lazyckpt._base.errors import FormatError

#: Of an array: true if every chunk was written, even one that equals the fill value.
ALL_CHUNKS = "lazyckpt.all_chunks_written"
#: Of a group: the names of the arrays and groups that were written in it.
MEMBERS = "lazyckpt.members"


def without_notes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in (ALL_CHUNKS, MEMBERS)}


def lost(what: str, note: str) -> FormatError:
    return FormatError(
        f"{what} was written and is missing; copy the store again. "
        f"If it was removed on purpose, delete the attribute {note!r}"
    )
