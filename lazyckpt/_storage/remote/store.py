"""The base of the object stores: keys as folders, stored versions, and uploads in parts."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from lazyckpt._base.threads import run_parallel
from lazyckpt._storage import retry
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.remote.backend import Backend, Version, prefix_of
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Upload

SAVE_TIMEOUT = 120  # seconds; a server is silent while it joins or copies parts
CONCURRENT_DELETES = 16


class StoreBackend(Backend):
    """The objects of one bucket or container, whose URL is `root`.

    `version_ids` maps each path whose URL asked for a stored version to that version's id. A subclass makes the
    requests, in one method each: `get`, `_list`, `_upload`, `put_if`, `copy` and `remove`.
    """

    replaces_atomically = writes_conditionally = True

    def __init__(self, root: str, version_ids: Mapping[str, str], open_state: OpenState) -> None:
        super().__init__(open_state)
        self._root = root
        self._version_ids = version_ids

    @abstractmethod
    def _list(self, path: str, deep: bool) -> Iterator[tuple[str, Version | None]]:
        """The keys of a folder's objects and, unless `deep`, of its folders, with `None` for a version.

        A folder comes after the object that has the same name.
        """

    @abstractmethod
    def _upload(self, path: str, expected_size: int) -> Upload:
        """A new upload, which has made no request yet."""

    def create(self, path: str, expected_size: int) -> AbstractContextManager[OutputFile]:
        return self._upload(path, expected_size).writing()

    def locate(self, key: str) -> RemoteLocation:
        found = RemoteLocation(self, key.rstrip("/"))
        if not self._version_ids:
            found.expect(key)
        return found

    def name(self, path: str) -> str:
        return f"{self._root}/{path}".removesuffix("/")

    def entries(self, path: str) -> dict[str, Version | None]:
        found: dict[str, Version | None] = {}
        for key, version in self._list(path, deep=False):
            name = key[len(prefix_of(path)) :].removesuffix("/")
            # Some tools mark a folder with an empty object.
            if name and (version or not ((twin := found.get(name)) and twin.size)):
                found[name] = version
        return found

    def remove_folder(self, path: str) -> None:
        keys = retry.retried(self.name(path), lambda: [key for key, _ in self._list(path, deep=True)])
        # The deepest go first: where folders are real they are listed too, and only an empty one can be removed.
        by_depth = sorted(((key.count("/"), key) for key in keys), reverse=True)
        for _, level in itertools.groupby(by_depth, lambda pair: pair[0]):
            run_parallel(RemoteLocation.remove, [RemoteLocation(self, key) for _, key in level], CONCURRENT_DELETES)
