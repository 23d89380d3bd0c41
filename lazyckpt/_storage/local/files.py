"""Re-exports, until every importer names `file` or `location`."""

from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.location import LocalLocation

__all__ = ["LocalFile", "LocalLocation"]
