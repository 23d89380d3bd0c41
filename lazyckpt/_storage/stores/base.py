"""What every destination offers."""

import posixpath
import secrets
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from lazyckpt._storage.output import Bytes, OutputFile


def temporary_name(final: str = "") -> str:
    """Hidden, and with the extension, by which some readers of a shard index tell a shard's format."""
    return f".lazyckpt-{secrets.token_hex(8)}{posixpath.splitext(final)[1][:16]}"


class Store(ABC):
    """One folder. Names are relative to it. It pickles, and any thread may use it."""

    #: Whether a file that is being replaced stays whole until the new one is.
    replaces_atomically = True
    #: Whether a file can be given another name at no cost.
    renames = False

    @abstractmethod
    def url(self, name: str) -> str:
        """The path to give the caller."""

    @abstractmethod
    def listing(self) -> dict[str, bool]:
        """The entries, each with whether it is a folder. Empty if this folder does not exist."""

    @abstractmethod
    def read(self, name: str, most: int) -> bytes:
        """The first bytes of a file."""

    @abstractmethod
    def create(self, name: str, expected_size: int) -> AbstractContextManager[OutputFile]:
        """A file that is complete and durable when the block ends, and leaves no trace if the block raises."""

    @abstractmethod
    def duplicate(self, source: str, name: str) -> None:
        """Make `name` a file with the content of `source`, in one step."""

    def move(self, source: str, name: str) -> None:
        self.duplicate(source, name)
        self.remove(source)

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def remove_folder(self, name: str) -> None:
        """Remove a folder and all within it, if it exists."""

    def put(self, name: str, data: Bytes) -> None:
        """Make or replace a small file, in one step."""
        with self.create(name, len(data)) as output:
            output.write(data)
