"""The files that an index names: kept within its folder, pinned to a version, and opened when needed."""

import copy
import errno
import posixpath
import re
from collections.abc import Mapping

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._formats import downloads
from lazyckpt._formats.detection import CONCURRENT_FILES, admit_file, read_index
from lazyckpt._index.records import Index, Record
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source


class Sibling:
    """A file that an index names. Opened once and on demand, so a missing file blocks only its own tensors."""

    def __init__(self, location: Location, limits: Limits, format: str | None, missing_from: str | None) -> None:
        self.location = location
        self.limits = limits
        self._format = format
        self._missing_from = missing_from  # the index that names it, if it was not there when that was opened
        self._refusal: PermissionError | None = None  # which is how a store that hides its keys says the same
        self._source: Source | None = None
        self._index: Index | None = None
        self._lock = Lock()

    def open(self) -> Source:
        with self._lock:
            if self._source is None:
                if self._missing_from is not None:
                    message = f"{self._missing_from} names a file that is missing"
                    raise FileNotFoundError(errno.ENOENT, message, self.location.name)
                if self._refusal is not None:
                    raise copy.copy(self._refusal)
                source = self.location.open()
                admit_file(source, self.limits)
                self._source = source
            return self._source

    def pin(self, index: str) -> Location | None:
        """Open the file now, and return its pinned location. An absent file stays missing, whatever comes later."""
        try:
            return self.open().location
        except (FileNotFoundError, IsADirectoryError):
            self._missing_from = index
        except PermissionError as error:
            self._refusal = copy.copy(error)
        return None

    def prepare(self) -> Index:
        """Read the index of a file that is a checkpoint itself, as a shard is."""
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
    """The files beside an index. A folder's listing pins them all; without a listing, `pin` does.

    Files that are indexed must be of `format`, if there is one.
    """

    def __init__(self, index: Source, limits: Limits, format: str | None = None) -> None:
        if index.location is None:
            raise FormatError("it must be opened by its path, so that the files which it names can be found")
        self._index = index.location
        self._limits = limits
        self._format = format
        self._folder = index.location.parent()
        self._listings: dict[str, Mapping[str, Location] | None] = {}
        self._unfinished: dict[str, dict[str, str]] = {}
        self._unlisted: list[Sibling] = []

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
            self._unfinished[folder] = downloads.unfinished(self._listings[folder] or ())
        listing = self._listings[folder]
        if name in self._unfinished[folder]:
            raise downloads.refusal(path, self._unfinished[folder][name])
        if listing and name in listing:
            return Sibling(listing[name], self._limits, self._format, None)
        if listing is not None:
            return Sibling(self._folder.child(path), self._limits, self._format, self._index.name)
        self._unlisted.append(Sibling(self._folder.child(path), self._limits, self._format, None))
        return self._unlisted[-1]

    def pin(self) -> None:
        """Pin the found files that no listing has, or raise `SourceChangedError` if a save is replacing them.

        The index alone proves nothing, since a save may end by writing the same bytes there, with the same ETag. If
        each file is unchanged after the index was seen again, they were all there together with it at that moment.
        """
        if not self._unlisted:
            return
        pinned = run_parallel(lambda file: file.pin(self._index.name), self._unlisted, CONCURRENT_FILES)
        self._index.check_unchanged({})
        run_parallel(lambda location: location.check_unchanged({}), list(filter(None, pinned)), CONCURRENT_FILES)


def path_within(file: str) -> str:
    """A path that an index gives, once it is known to stay within the index's folder."""
    parts = re.split(r"[/\\]", file)
    if not parts[0] or ".." in parts or re.search(r"\0|::|://|^[A-Za-z]:|[\ud800-\udfff]", file):
        raise FormatError(f"the index names the file {file!r}, which is not within its folder")
    return posixpath.normpath("/".join(parts))
