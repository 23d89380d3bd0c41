"""The zip that `torch.save` writes: a pickle, and one member for each storage."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._base.sizes import MIB
from lazyckpt._formats.containers.pickle import indexing, tensors
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.containers.pickle.shortcut import Shortcut
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.containers.zip import Archive
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Checksum, Index, Record


def find_root(archive: Archive) -> bytes | None:
    """The folder that holds the pickle. Its name is arbitrary, and zipping again may nest or drop it."""
    names = archive.members
    if next(iter(names), b"").partition(b"/")[0] + b"/.data/extern_modules" in names:
        raise FormatError(
            "it is a torch.package archive, which lazyckpt does not read; if you trust the code in it, load it with "
            "torch.package.PackageImporter and save the model's state_dict()"
        )
    found = [name for name in names if name[-9:] in (b"data.pkl", b"/data.pkl")]
    roots = [name[:-8] for name in found if not name.startswith(b"__MACOSX/")]
    depth = min((root.count(b"/") for root in roots), default=0)
    top = [root for root in roots if root.count(b"/") == depth]
    if len(top) > 1:
        raise FormatError(f"the zip holds several checkpoints ({b', '.join(top).decode(errors='replace')})")
    return top[0] if top else None


def matches(probe: Probe) -> bool:
    return probe.archive is not None and find_root(probe.archive) is not None


def _storage_blob(archive: Archive, folder: bytes, key: bytes) -> Blob:
    member = archive.members.get(folder + key)
    if member is None:
        raise FormatError(f"the storage {(folder + key).decode(errors='replace')!r} is not in the zip")
    return archive.content(member)


def _load_storage(blob_of: Callable[[bytes], Blob], big_endian: bool, identity: Any) -> Record:
    match identity:
        case ("storage", kind, str(key), str(device), int(count), *rest) if len(key) < 256 and rest in ([], [None]):
            return tensors.storage(kind, blob_of(key.encode(errors="replace")), count, device, big_endian)
    raise FormatError("the pickle refers to something outside it that is not a storage")


class TorchArchive:
    """The pickles of a torch zip."""

    def __init__(self, probe: Probe, vocabulary: Vocabulary) -> None:
        if probe.archive is None or (root := find_root(probe.archive)) is None:
            raise FormatError("it is not a zip that torch wrote")
        self.archive, self.root = probe.archive, root
        self._vocabulary = vocabulary
        #: The checksums of pickles that were not read whole, and so are not checked yet.
        self.checksums: tuple[Checksum, ...] = ()

    def read(self, names: Iterable[bytes]) -> dict[bytes, bytes]:
        """Read those of the named members that exist."""
        members = {name: member for name in names if (member := self.archive.members.get(self.root + name))}
        self._vocabulary.budget.parse(sum(member.decoded_size for member in members.values()))
        return dict(zip(members, self.archive.read(list(members.values()))))

    def load(self, stem: bytes) -> Any:
        """The value of `stem`.pkl, whose storages are in the folder `stem`."""
        members, name = self.archive.members, stem + b".pkl"
        member = members[self.root + name]
        # A pickle that its storages cannot account for probably has numpy arrays in it, to be skipped.
        whole = member.decoded_size <= MIB + 512 * len(members)
        found = self.read([name, b"byteorder"] if whole else [b"byteorder"])
        order = found.get(b"byteorder", b"little")
        if order not in (b"little", b"big"):
            raise FormatError(f"the byte order {order[:20]!r} is neither 'little' nor 'big'")
        folders = (self.root + stem + b"/", self.root + b"tensors/")  # the second is torch 1.4's
        folder = next((each for each in folders if any(name.startswith(each) for name in members)), folders[0])
        blob_of = partial(_storage_blob, self.archive, folder)
        load_storage = partial(_load_storage, blob_of, order == b"big")
        if whole:
            return Machine(found[name], self._vocabulary, load_storage, Shortcut(found[name], blob_of)).run()
        blob = self.archive.content(member)
        self.checksums += blob.checksums()
        with indexing.within(member, blob, self._vocabulary.budget) as cursor:
            return Machine(cursor, self._vocabulary, load_storage).run()


def read_index(probe: Probe) -> Index:
    _, vocabulary = indexing.begin(probe)
    contents = TorchArchive(probe, vocabulary)
    tree = contents.load(b"data")
    return indexing.index_of("torch-zip", tree, vocabulary, checksums=contents.checksums)
