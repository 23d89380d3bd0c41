"""Where a file or folder is, or is to be: listing, opening and writing."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from lazyckpt._storage.claims import Claim, TimedClaim
from lazyckpt._storage.locks import SaveLock
from lazyckpt._storage.output import Bytes, OutputFile
from lazyckpt._storage.state import OpenState

if TYPE_CHECKING:
    from lazyckpt._storage.source import Source


class Location(ABC):
    """The path of a file or folder, which need not exist. Can be pickled and shared between threads.

    `open` and `listing` give locations that are pinned to the version of the file that they found.
    """

    name: str  # fit to show in a message
    open_state: OpenState

    @property
    def replaces_atomically(self) -> bool:
        """Whether a file that is being replaced stays whole until the new one is."""
        return True

    @property
    def moves_freely(self) -> bool:
        """Whether `move_to` costs nothing, as against a copy."""
        return False

    @property
    @abstractmethod
    def basename(self) -> str:
        """The last part of the path. Empty for a root, such as a bucket."""

    @abstractmethod
    def open(self) -> "Source":
        """The file here. Raises `IsADirectoryError` for a folder."""

    def is_dir(self) -> bool:
        """Whether a folder is here. False for a file and for a path that does not exist."""
        try:
            self.open()
        except IsADirectoryError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    @abstractmethod
    def listing(self) -> "Mapping[str, Location] | None":
        """The folder's entries by name, pinned; `None` where the filesystem cannot list."""

    def check_unchanged(self, neighbours: "Mapping[str, Location]") -> None:  # noqa: B027
        """Raise `SourceChangedError` unless this pinned file outlasted a later listing of its folder.

        A save replaces an index before it touches the shards which that names. So if the index is the same after
        the listing as before, the listing has pinned the index's own shards.
        """

    def lock(self, subject: str) -> SaveLock | None:
        """The lock, not yet held, on what is called `subject` in this folder. `None` if this storage has no locks."""
        return None

    def claim(self) -> Claim:
        """A new claim, not yet held, on temporary names in this folder."""
        return TimedClaim(self)

    def replacing(self, old: "Iterable[Location]") -> "Location":
        """A copy of the location, whose `create` makes a file that grants no more access than the `old` files."""
        return self

    def as_shard(self) -> "Location":
        """The location of a shard, whose file may be closed and reopened to save descriptors."""
        return self

    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def child(self, name: str) -> "Location":
        """The entry at a relative path, which the caller has checked."""

    @abstractmethod
    def scan(self) -> dict[str, bool]:
        """The names in this folder, each with whether it is a folder. Empty if this folder does not exist.

        Unlike `listing`, it asks anew each time and pins nothing, so it suits a folder that is being written.
        """

    @abstractmethod
    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        """A file that is complete and durable when the block ends, and leaves no trace if the block raises."""

    @abstractmethod
    def copy_to(self, target: Any) -> None:
        """Give a location of the same storage this file's content, in one step."""

    def move_to(self, target: Any) -> None:
        self.copy_to(target)
        self.remove()

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, if it exists."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Remove this folder and all within it, if it exists."""

    def read_start(self, max_size: int) -> bytes:
        """The first bytes of this file."""
        source = self.open()
        return bytes(source.read(0, min(max_size, source.size)))

    def put(self, path: str, data: Bytes) -> None:
        """Make or replace a small file within this folder, in one step."""
        if not {"", ".", ".."}.isdisjoint(path.replace("\\", "/").split("/")):
            raise ValueError(f"{path!r} is not a path within the destination")
        with self.child(path).create(len(data)) as output:
            output.write(data)


#: What a folder holds, by name.
Listing = Mapping[str, Location]
