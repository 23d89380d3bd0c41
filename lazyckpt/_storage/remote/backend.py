"""The interface of a kind of remote storage. `files.py` builds locations and sources on it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import msgspec

from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.retry import RemoteError, Unsupported
from lazyckpt._storage.source import Costs
from lazyckpt._storage.state import CONNECTIONS, OpenState

#: A request costs tens of milliseconds and a connection gives under 100 MB/s, so many run at once.
NETWORK = Costs(
    gap=96 * KIB,
    piece=8 * MIB,
    workers=CONNECTIONS,
    peek=128 * KIB,
    wide_gap=MIB,
    ahead=4 * KIB,
    longest=64 * MIB,
    remote=True,
)
_READ_ONLY = "this storage can only be read"


class Version(msgspec.Struct, frozen=True):
    size: int
    tag: str  # changes with the content; empty where the server offers nothing of the kind


class Body(Protocol):
    def readinto(self, buffer: memoryview, /) -> int:
        """The count may be short. Raises `TransientError`, or gives 0, if the body was cut."""

    def close(self) -> None: ...


class RangeReply(msgspec.Struct):
    """The bytes from `start` to `stop` of a version, which need not be those asked for."""

    version: Version
    start: int
    stop: int
    body: Body


class Backend(ABC):
    """Reaches files by path, counts its requests in the `OpenState`, and pickles without connections.

    `get` and `entries` make one attempt, and raise `TransientError` for a failure that may pass; their caller tries
    again. The methods that write are those of `Location`. Each may take many requests, so it retries them itself.
    """

    #: Whether a file that is being replaced stays whole until the new one is.
    replaces_atomically = False
    #: Whether it has `put_if`.
    writes_conditionally = False

    def __init__(self, open_state: OpenState) -> None:
        self.open_state = open_state
        self.costs = msgspec.structs.replace(NETWORK, workers=open_state.connections)
        open_state.is_remote = True

    @abstractmethod
    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        """Ask for a range, which is not empty. The caller compares the reply's version with the pinned one."""

    @abstractmethod
    def entries(self, path: str) -> Mapping[str, Version | None] | None:
        """A folder's files, and with `None` its folders. Empty if it is missing; `None` if nothing can be listed."""

    @abstractmethod
    def name(self, path: str) -> str:
        """A URL that is fit to show."""

    @abstractmethod
    def identity(self, path: str) -> str:
        """The file's key in the cache, which tells it from the files of other servers."""

    def create(self, path: str, expected_size: int) -> AbstractContextManager[OutputFile]:
        raise Unsupported(_READ_ONLY)

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        """Write a small file if the one there has this tag, or for `None` if there is none. Else do nothing."""
        raise Unsupported(_READ_ONLY)

    def copy(self, source: str, target: str) -> None:
        raise Unsupported(_READ_ONLY)

    def remove(self, path: str) -> None:
        raise Unsupported(_READ_ONLY)

    def remove_folder(self, path: str) -> None:
        raise Unsupported(_READ_ONLY)


def prefix_of(folder: str) -> str:
    """The prefix of the paths within a folder."""
    return folder if folder in ("", "/") else folder + "/"


def ranged(status: int, headers: Any, tag: str, body: Body) -> RangeReply:
    """Interpret an HTTP reply of status 200, 206 or 416 to a request for a range."""
    extent, length = headers.get("content-range") or "", headers.get("content-length") or ""
    if status == 416:  # The range starts at or past the end. At 0, that means an empty file.
        whole = re.fullmatch(r"bytes \*/(\d{1,19})", extent)
        return RangeReply(Version(int(whole[1]) if whole else 0, tag), 0, 0, body)
    if status == 200 and not extent and length.isdecimal():
        return RangeReply(Version(int(length), tag), 0, int(length), body)
    if match := re.fullmatch(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19})", extent.strip()):
        start, last, size = map(int, match.groups())
        if start <= last < size and length in ("", str(last + 1 - start)):
            return RangeReply(Version(size, tag), start, last + 1, body)
    body.close()
    raise RemoteError("the server does not say which bytes of how large a file it sends; download the file first")
