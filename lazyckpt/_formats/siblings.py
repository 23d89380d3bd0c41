"""The files that an index names: kept within its folder, pinned to a version, and opened when needed."""

import errno
import posixpath
import re
from collections.abc import Mapping

from lazyckpt._errors import FormatError, blame
from lazyckpt._limits import Limits, enforce
from lazyckpt._storage.base import Location, Source
from lazyckpt._threads import Lock


class Sibling:
    """Opened once, and only on demand, so that a file which is missing blocks nothing but its own tensors."""

    def __init__(self, location: Location, may_exist: bool, named_by: str, limits: Limits) -> None:
        self.location = location
        self.limits = limits
        self._may_exist = may_exist
        self._named_by = named_by
        self._source: Source | None = None
        self._lock = Lock()

    def open(self) -> Source:
        with self._lock:
            if self._source is None:
                if not self._may_exist:
                    raise FileNotFoundError(
                        errno.ENOENT, f"{self._named_by} names a file that is missing", self.location.name
                    )
                source = self.location.open()
                with blame(source.name):
                    enforce(self.limits, "max_file_bytes", source.size, "the size of the file")
                self._source = source
            return self._source


class Siblings:
    """One listing of a folder pins all its files."""

    def __init__(self, index: Location, limits: Limits) -> None:
        self._name = index.name
        self._limits = limits
        self._folder = index.parent()
        self._listings: dict[str, Mapping[str, Location] | None] = {}

    def find(self, file: str) -> Sibling:
        parts = re.split(r"[/\\]", file)
        if not parts[0] or ".." in parts or re.search(r"\0|::|://|^[A-Za-z]:|[\ud800-\udfff]", file):
            raise FormatError(f"the index names the file {file!r}, which is not within its folder")
        path = posixpath.normpath("/".join(parts))
        folder, name = posixpath.split(path)
        if folder not in self._listings:
            try:
                self._listings[folder] = (self._folder.child(folder) if folder else self._folder).listing()
            except PermissionError:
                self._listings[folder] = None
            except OSError:
                if not folder:
                    raise
                self._listings[folder] = {}
        listing = self._listings[folder]
        if listing and name in listing:
            return Sibling(listing[name], True, self._name, self._limits)
        return Sibling(self._folder.child(path), listing is None, self._name, self._limits)
