"""Parts of error messages."""

from collections.abc import Collection
from itertools import islice


def listed(items: Collection[object], most: int = 8) -> str:
    """The first `most` items, joined by commas, and a count of the rest."""
    shown = ", ".join(map(str, islice(items, most)))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
