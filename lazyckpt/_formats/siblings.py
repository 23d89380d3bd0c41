"""The files that an index names: kept within its folder, pinned to a version, and opened when needed."""

import errno
import posixpath
import re
from collections.abc import Mapping

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats.files import enforce_file_size, read_index
from lazyckpt._index.records import Index, Record
from lazyckpt._limits import Limits
from lazyckpt._storage.base import Location, Source
from lazyckpt._threads import Lock


class Sibling:
    """Opened once, and only on demand, so that a file which is missing blocks nothing but its own tensors."""

    def __init__(self, location: Location, limits: Limits, format: str | None, missing_from: str | None) -> None:
        self.location = location
        self.limits = limits
        self._format = format
        self._missing_from = missing_from  # the index that names it, if a listing has shown that it is not there
        self._source: Source | None = None
        self._index: Index | None = None
        self._lock = Lock()

    def open(self) -> Source:
        with self._lock:
            if self._source is None:
                if self._missing_from is not None:
                    message = f"{self._missing_from} names a file that is missing"
                    raise FileNotFoundError(errno.ENOENT, message, self.location.name)
                source = self.location.open()
                enforce_file_size(source, self.limits)
                self._source = source
            return self._source

    def prepare(self) -> Index:
        """Its index, for a file that is a checkpoint itself, as a shard is."""
        source = self.open()
        with self._lock:
            if self._index is None:
                self._index = read_index(source, self.limits, self._format)
            return self._index

    def record(self, name: str) -> Record:
        record = (self._index or self.prepare()).records.get(name)
        if not isinstance(record, Record):
            with blame(self.location.name, name):
                raise FormatError("the index places it in this shard, which does not hold it")
        return record


class Siblings:
    """One listing of a folder pins all its files. Those that are indexed must be of `format`, if there is one."""

    def __init__(self, index: Source, limits: Limits, format: str | None = None) -> None:
        if index.location is None:
            raise FormatError("it must be opened by its path, so that the files which it names can be found")
        self._index = index.location
        self._limits = limits
        self._format = format
        self._folder = index.location.parent()
        self._listings: dict[str, Mapping[str, Location] | None] = {}

    def find(self, file: str) -> Sibling:
        path = path_within(file)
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
            if not folder and (neighbours := self._listings[folder]) is not None:
                self._index.check_unchanged(neighbours)
        listing = self._listings[folder]
        if listing and name in listing:
            return Sibling(listing[name], self._limits, self._format, None)
        missing_from = None if listing is None else self._index.name
        return Sibling(self._folder.child(path), self._limits, self._format, missing_from)


def path_within(file: str) -> str:
    """A path that an index gives, once it is known to stay within the index's folder."""
    parts = re.split(r"[/\\]", file)
    if not parts[0] or ".." in parts or re.search(r"\0|::|://|^[A-Za-z]:|[\ud800-\udfff]", file):
        raise FormatError(f"the index names the file {file!r}, which is not within its folder")
    return posixpath.normpath("/".join(parts))
