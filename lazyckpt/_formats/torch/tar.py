"""The format of `torch.save` until February 2017: a tar of a pickle, a table of tensors and the storages."""

import struct
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers import tar
from lazyckpt._formats.containers.pickle import indexing, prices, tensors
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.fields import checked_rank
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Index, Record, strided
from lazyckpt._storage.streams.cursor import Cursor

_MAX_HEADERS = 64  # torch wrote four members, each with an extended header at most
_MEMBERS = ("sys_info", "pickle", "tensors", "storages")


def _members(cursor: Cursor) -> Iterator[tuple[str, Cursor]]:
    for entry in tar.entries(cursor, _MAX_HEADERS):
        if entry.link is None:
            yield entry.name.removeprefix("./"), cursor.part(entry.start, entry.size)


def matches(probe: Probe) -> bool:
    if not tar.is_tar(probe.head) or not probe.head.startswith((b"./", *map(str.encode, _MEMBERS), b"Pax")):
        return False
    return next(_members(indexing.begin(probe)[0]), ("", None))[0] in _MEMBERS


class _Objects:
    """The storages, views and tensors, which share one space of keys."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._by_key: dict[str, Record] = {}

    def load(self, identity: Any) -> Any:
        """A persistent id is a key, or a module's class with its source."""
        return identity[0] if type(identity) is tuple and identity else self._find(identity)

    def read_storages(self, cursor: Cursor) -> None:
        for key, device, kind in self._entries(cursor):
            (count,) = struct.unpack("<Q", cursor.take(8))
            blob = Blob(cursor.source, cursor.position, count * tensors.storage_dtype(kind).itemsize)
            cursor.skip(blob.offset, blob.size)
            if type(device) is not str:
                raise FormatError("a storage's device is not text")
            self._by_key[_key(key)] = tensors.storage(kind, blob, count, device)
        views = Machine(cursor, self._vocabulary).run()
        for view in views if type(views) is list else [None]:
            self._vocabulary.budget.spend(prices.RECORD)
            match view:
                case (key, root_key, int(start), int(count)):
                    root, whole = self._storage(root_key)
                    part = strided(root.dtype, (count,), whole, start)
                    blob = Blob(whole.source, whole.offset + part.offset, part.nbytes)
                    self._by_key[_key(key)] = replace(root, shape=part.shape, blob=blob)
                case _:
                    raise FormatError("the list of storage views is damaged")

    def read_tensors(self, cursor: Cursor) -> None:
        for key, storage_key, cls in self._entries(cursor):
            (rank,) = struct.unpack("<I4x", cursor.take(8))  # the writer left garbage in the upper half
            *sizes, offset = struct.unpack(f"<{2 * checked_rank(rank) + 1}q", cursor.take(16 * rank + 8))
            if storage_key is None and not rank:
                record = tensors.empty(self._vocabulary, cls)
            else:
                storage, blob = self._storage(storage_key)
                # There were no scalars yet: a tensor with no axes was an empty one.
                record = strided(storage.dtype, sizes[:rank] or (0,), blob, offset, sizes[rank:] or None)
                record.device = storage.device
            self._by_key[_key(key)] = record

    def _entries(self, cursor: Cursor) -> Iterator[tuple[Any, ...]]:
        count = Machine(cursor, self._vocabulary).run()
        if type(count) is not int or count < 0:
            raise FormatError("a table of storages or tensors does not start with its length")
        for _ in range(count):
            self._vocabulary.budget.spend(prices.RECORD * 2)
            entry = Machine(cursor, self._vocabulary).run()
            if type(entry) is not tuple or len(entry) != 3:
                raise FormatError("a table of storages or tensors is damaged")
            yield entry

    def _find(self, key: Any) -> Record:
        if (found := self._by_key.get(_key(key))) is None:
            raise FormatError(f"there is no storage or tensor with the key {_key(key)!r}")
        return found

    def _storage(self, key: Any) -> tuple[Record, Blob]:
        found = self._find(key)
        if found.kind != "storage" or found.blob is None:
            raise FormatError(f"the key {_key(key)!r} is not that of a storage")
        return found, found.blob


def _key(key: Any) -> str:
    """An address, which the tables hold as a number and the pickle as text."""
    if (type(key) is int and key.bit_length() <= 64) or (type(key) is str and len(key) <= 21):
        return str(key)
    raise FormatError("the key of a storage or tensor is not an address")


def read_index(probe: Probe) -> Index:
    cursor, vocabulary = indexing.begin(probe)
    members: dict[str, Cursor] = {}
    for name, member in _members(cursor):
        members[name] = member
        if members.keys() >= set(_MEMBERS):
            break
    if missing := [name for name in _MEMBERS[1:] if name not in members]:
        raise FormatError(f"the tar has no member {missing[0]!r}")
    objects = _Objects(vocabulary)
    objects.read_storages(members["storages"])
    objects.read_tensors(members["tensors"])
    tree = Machine(members["pickle"], vocabulary, objects.load).run()
    system = Machine(members["sys_info"], vocabulary).run() if "sys_info" in members else None
    return indexing.index_of("torch-tar", tree, vocabulary, metadata=indexing.system_of(system))
