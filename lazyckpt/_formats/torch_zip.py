"""The zip that `torch.save` writes: a pickle, and one member for each storage."""

from typing import Any

from lazyckpt._errors import FormatError
from lazyckpt._formats.pickles import tensors
from lazyckpt._formats.pickles.machine import Machine
from lazyckpt._formats.pickles.shortcut import Shortcut
from lazyckpt._formats.pickles.vocabulary import Vocabulary
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.zip import Archive
from lazyckpt._index.names import name_leaves
from lazyckpt._index.records import Blob, Index, Record


def _root(archive: Archive) -> bytes | None:
    """The folder that holds the pickle. Its name is arbitrary, and zipping again may nest or drop it."""
    names = archive.members
    found = [name for name in names if name[-9:] in (b"data.pkl", b"/data.pkl")]
    roots = [name[:-8] for name in found if not name.startswith(b"__MACOSX/")]
    depth = min((root.count(b"/") for root in roots), default=0)
    top = [root for root in roots if root.count(b"/") == depth]
    if len(top) > 1:
        raise FormatError(f"the zip holds several checkpoints ({b', '.join(top).decode(errors='replace')})")
    return top[0] if top else None


def matches(probe: Probe) -> bool:
    return probe.archive is not None and _root(probe.archive) is not None


class Storages:
    """Finds the bytes of a storage from its key."""

    def __init__(self, archive: Archive, folder: bytes, big_endian: bool) -> None:
        self._archive = archive
        self._folder = folder
        self._big_endian = big_endian

    def blob(self, key: bytes) -> Blob:
        member = self._archive.members.get(self._folder + key)
        if member is None:
            raise FormatError(f"the storage {(self._folder + key).decode(errors='replace')!r} is not in the zip")
        return self._archive.content(member)

    def load(self, identity: Any) -> Record:
        match identity:
            case ("storage", kind, str(key), str(device), int(count)):
                blob = self.blob(key.encode(errors="replace"))
                return tensors.storage(kind, blob, count, device, self._big_endian)
        raise FormatError("the pickle refers to something outside it that is not a storage")


def read_index(probe: Probe) -> Index:
    archive = probe.archive
    assert archive is not None
    root = _root(archive) or b""
    members = archive.members
    pickle, *order = archive.read([members[root + n] for n in (b"data.pkl", b"byteorder") if root + n in members])
    if order not in ([], [b"little"], [b"big"]):
        raise FormatError(f"the byte order {order[0][:20]!r} is neither 'little' nor 'big'")
    folders = (root + b"data/", root + b"tensors/")  # the second is torch 1.4's
    folder = next((each for each in folders if any(name.startswith(each) for name in members)), folders[0])
    storages = Storages(archive, folder, order == [b"big"])
    vocabulary = Vocabulary(probe.source, len(pickle))
    tree, _ = Machine(pickle, vocabulary, storages.load, Shortcut(pickle, storages.blob)).run()
    records = name_leaves(tree, probe.limits, len(pickle))
    return Index("torch-zip", records, tree=tree, globals=tuple(vocabulary.globals))
