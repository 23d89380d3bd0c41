"""`Cursor` is in `_storage/streams/cursor.py`."""

from lazyckpt._storage.streams.cursor import Cursor

__all__ = ["Cursor"]
