"""torch's legacy stream: five pickles, and then each storage as a count and its elements."""

from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import prices, tensors
from lazyckpt._formats.containers.pickle.arrays import Skipped
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.containers.pickle.standard import bytes_of
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._index.records import Blob, Guess
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.cursor import Cursor

MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT_SIZE = 8


class _Elements(Blob):
    """A storage, or a view of one. Its offset follows from the pickle, and the count before it confirms that."""

    count: int  # of the whole storage
    header: int = -1  # where that count is, until it has been seen

    def guess(self) -> Guess | None:
        header = self.header
        return None if header < 0 else Guess(self.offset, header, _COUNT_SIZE)

    def settle(self, local_header: bytes) -> None:
        if (count := int.from_bytes(local_header, "little")) != self.count:
            raise FormatError(f"a storage has {count:,} elements, and the pickle says {self.count:,}")
        self.header = -1


class _StreamStorages:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._blobs: dict[str, list[_Elements]] = {}  # each storage, and then its views

    def load(self, identity: Any) -> Any:
        match identity:
            case ("module", cls, _, _):
                return cls
            case ("storage", kind, str(key), str(device), int(count), *_) if _fits(count) and len(key) < 256:
                itemsize = tensors.storage_dtype(kind).itemsize
                blobs = self._blobs.setdefault(key, [_Elements(self._source, 0, count * itemsize, count)])
                match identity[5:7]:
                    case () | (None,):
                        return tensors.storage(kind, blobs[0], count, device)
                    case ((_, int(start), int(length)),) if _fits(start) and _fits(length):
                        if (start + length) * itemsize > blobs[0].size:
                            raise FormatError("a view leaves the storage that it is a part of")
                        blobs.append(_Elements(self._source, start * itemsize, length * itemsize, blobs[0].count))
                        return tensors.storage(kind, blobs[-1], length, device)
        raise FormatError("the pickle refers to something outside it that is not a storage")

    def set_offsets(self, keys: Any, cursor: Cursor) -> None:
        listed = type(keys) is list and all(type(key) is str for key in keys)
        if not listed or len(keys) != len(self._blobs) or self._blobs.keys() != set(keys):
            raise FormatError("the list of storages is not that of the pickle")
        position = cursor.position
        for key in keys:
            for blob in self._blobs[key]:
                blob.header = position
                blob.offset += position + _COUNT_SIZE
            position += _COUNT_SIZE + self._blobs[key][0].size
        cursor.skip(cursor.position, position - cursor.position)


def _fits(count: int) -> bool:
    return 0 <= count < 2**63


def load(cursor: Cursor, vocabulary: Vocabulary) -> tuple[Any, Any]:
    """The saved object, and what the writer said of its machine. The cursor is left after the last storage."""
    magic, version = (Machine(cursor, vocabulary).run() for _ in range(2))
    if type(magic) is not int or magic != MAGIC or type(version) is not int or version != _VERSION:
        raise FormatError(f"the header is not that of torch's legacy format, version {_VERSION}")
    system = Machine(cursor, vocabulary).run()
    storages = _StreamStorages(cursor.source)
    tree = Machine(cursor, vocabulary, storages.load).run()
    storages.set_offsets(Machine(cursor, vocabulary).run(), cursor)
    return tree, system


def load_embedded(vocabulary: Vocabulary, data: Any) -> Any:
    """Read a storage that plain pickle wrote, which is a whole file of the legacy format."""
    vocabulary.budget.spend(prices.FILE)
    if type(data) is Skipped and data.blob and not data.is_text:
        blob, head = data.blob, data.head
    else:
        head = bytes_of(vocabulary, data)
        blob = vocabulary.hold(head)
    return load(Cursor(blob.source, blob.offset, blob.offset + blob.size, vocabulary.budget, head), vocabulary)[0]
