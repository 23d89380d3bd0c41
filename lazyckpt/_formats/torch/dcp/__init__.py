"""`torch.distributed.checkpoint`: a pickled list of pieces, each a torch zip somewhere in a rank's file."""

import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.gc import collector_paused
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.containers.pickle import indexing, prices
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.detection import CONCURRENT_FILES, admit_file
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._formats.torch.dcp import safetensors_pieces
from lazyckpt._formats.torch.dcp.headers import Seams
from lazyckpt._formats.torch.dcp.items import Item, SavedTiles, check_apart, load_values
from lazyckpt._formats.torch.dcp.shortcut import PieceShortcut
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._index.records import Blob, Index, Record, Shape, byte_record, checked_shape
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._tree.names import unique
from lazyckpt._tree.values import Opaque, TorchValue

_START = re.compile(rb"\x80.{2,14}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,3}Metadata", re.DOTALL)

#: A piece as the metadata lists it: its item, its start and its shape.
_Listed = tuple[Item, Shape, Shape]


def matches(probe: Probe) -> bool:
    return _START.match(probe.head) is not None


def read_index(probe: Probe) -> Index:
    return _read([probe.source], probe.limits)


def matches_folder(folder: Location, listing: Mapping[str, Location] | None) -> bool:
    if safetensors_pieces.rank_files(listing):
        return True
    try:
        return any(_START.match(source.read(0, min(source.size, 128))) for source in _open(folder, listing, 1))
    except (FileNotFoundError, IsADirectoryError):
        return False


def read_folder(folder: Location, listing: Mapping[str, Location] | None, limits: Limits) -> Index:
    if files := safetensors_pieces.rank_files(listing):
        return safetensors_pieces.join(files, limits)
    return _read(_open(folder, listing), limits)


def _open(folder: Location, listing: Mapping[str, Location] | None, max_files: int | None = None) -> list[Source]:
    """The list of pieces, or one from each rank if they saved without collectives."""
    if listing is None:
        return [folder.child(".metadata").open()]
    ranks = sorted((int(found[1]), name) for name in listing if (found := re.fullmatch(r"__(\d+)\.metadata", name)))
    names = [".metadata"] if ".metadata" in listing else [name for _, name in ranks[:max_files]]
    return run_parallel(lambda name: listing[name].open(), names, CONCURRENT_FILES)


def _read(sources: list[Source], limits: Limits) -> Index:
    first = sources[0]
    vocabulary = indexing.new_vocabulary(first, Budget(limits, sum(source.size for source in sources)))
    siblings = Siblings(first, limits)
    catalogue = _Catalogue(siblings, vocabulary.budget)
    for source in sources:
        admit_file(source, limits)
        with blame(source.name):
            enforce(limits, "max_index_bytes", source.size, "the size of the index")
            data = bytes(source.read(0, source.size))
            try:
                with collector_paused():  # until the pickle's objects, which are very many, have gone again
                    catalogue.add(_unpickled(source, data, vocabulary))
            except (TypeError, LookupError):
                raise FormatError("it is not the metadata of a distributed checkpoint as torch writes it") from None
    siblings.pin()
    index, seams = byte_record(Blob(first, 0, first.size), 0, first.size), Seams()
    with collector_paused():
        items = [item for _, pieces in catalogue.tensors.values() for item, _, _ in pieces.values()]
        check_apart([*catalogue.values.values(), *items])
        for name, (record, pieces) in catalogue.tensors.items():
            with blame(first.name, name):
                record.encoding = _tiles(index, seams, record, list(pieces.values()))
    values, remarks = load_values(catalogue.values, vocabulary)
    values.update((name, record) for name, (record, _) in catalogue.tensors.items())
    tree = _unflatten(catalogue.paths, values, vocabulary.budget)
    return indexing.index_of("torch-dcp", tree, vocabulary, metadata=catalogue.metadata, remarks=remarks)


def _unpickled(source: Source, data: bytes, vocabulary: Vocabulary) -> Any:
    shortcut = PieceShortcut(data)
    machine = Machine(Cursor(source, 0, source.size, vocabulary.budget, data), vocabulary, shortcut=shortcut)
    shortcut.memo = machine.memo
    try:
        return machine.run()
    finally:
        machine.memo.clear()


def _tiles(index: Record, seams: Seams, whole: Record, pieces: list[_Listed]) -> SavedTiles:
    items, starts, shapes = zip(*pieces) if pieces else ((), (), ())
    firsts, sizes = np.array([starts, shapes], np.int64).reshape(2, len(pieces), len(whole.shape))
    for number in np.nonzero(sizes > np.array(whole.shape, np.int64) - firsts)[0]:
        raise _misfit(starts[number], shapes[number], whole.shape)
    return SavedTiles(index, seams, whole, list(items), firsts, firsts + sizes)


def _misfit(start: Shape, sizes: Shape, shape: Shape) -> FormatError:
    return FormatError(f"a piece of shape {sizes} at {start} does not fit its shape {shape}")


class _Catalogue:
    """The pieces that the metadata lists. An object of the wrong kind raises `TypeError` or `LookupError`."""

    def __init__(self, siblings: Siblings, budget: Budget) -> None:
        #: For every name, its keys in the state dict before that was flattened.
        self.paths: dict[str, Any] = {}
        self.tensors: dict[str, tuple[Record, dict[str, _Listed]]] = {}
        self.values: dict[str, Item] = {}
        self.metadata: dict[str, Any] = {}
        self._siblings = siblings
        self._budget = budget
        self._files: dict[str, Sibling] = {}
        self._embedded: dict[Sibling, safetensors_pieces.Embedded] = {}
        #: Many pieces share one object for their sizes. By its id: the sizes, their text, and the object.
        self._checked: dict[int, tuple[Shape, str, Any]] = {}

    def add(self, saved: Any) -> None:
        fields = _fields(saved)
        items = {}
        for index, info in _of(dict, fields["storage_data"]).items():
            where = _fields(index)
            name, offset, item = _of(str, where["fqn"]), where.get("offset"), self._item(_fields(info))
            chars = len(name) + len(info.state["relative_path"])
            self._budget.spend(prices.CALL + chars // prices.SCANNED_BYTES_PER_UNIT)
            items[name, None if offset is None else self._sizes(offset)[1]] = item
        paths = fields.get("planner_data")
        for name, entry in _of(dict, fields["state_dict_metadata"]).items():
            is_value = _of(Opaque, entry).name.endswith(".BytesStorageMetadata")
            if _of(str, name) in (self.tensors if is_value else self.values):
                raise TypeError
            self.paths.setdefault(name, paths.get(name) if type(paths) is dict else None)
            with blame(None, name):
                if is_value:
                    self.values.setdefault(name, items[name, None])
                else:
                    self._add_tensor(name, _fields(entry), items)
        about = fields.get("storage_meta")
        about = {"version": fields.get("version"), **(_fields(about) if about else {})}
        for key in ("version", "checkpoint_id", "save_id"):
            if isinstance(value := about.get(key), str | PurePath):
                self.metadata.setdefault(key, str(value))

    def _add_tensor(self, name: str, fields: dict[str, Any], items: dict[Any, Item]) -> None:
        properties = _of(Opaque, fields["properties"]).state
        if type(properties) is dict:
            properties = properties["dtype"], None, properties["requires_grad"]
        element, _, requires_grad = (*_of(tuple, properties)[:3], None, None)[:3]
        if type(element) is not TorchValue or element not in DTYPES:
            raise FormatError("its dtype is not one that can be read")
        dtype = DTYPES[str.__str__(element)]
        shape = checked_shape(self._sizes(fields["size"])[0], dtype.itemsize)
        record, chunks = self.tensors.setdefault(name, (Record(dtype, shape, requires_grad=requires_grad is True), {}))
        if (record.dtype, record.shape) != (dtype, shape):
            raise FormatError("the ranks disagree on its type or shape")
        listed = _of(list, fields["chunks"])
        self._budget.spend(len(listed) * (prices.OBJECT + prices.STEP * len(shape)))
        for chunk in map(_fields, listed):
            (start, text, _), sizes = self._sizes(chunk["offsets"]), self._sizes(chunk["sizes"])[0]
            if 0 in sizes:
                continue
            if not len(start) == len(sizes) == len(shape):
                raise _misfit(start, sizes, shape)
            if (item := items.get((name, text))) is None:
                raise FormatError(f"the metadata does not say where its piece at {start} is")
            if item.length == math.prod(sizes) * dtype.itemsize and not item.transforms:  # no room for a zip around it
                if item.file not in self._embedded:
                    self._embedded[item.file] = safetensors_pieces.Embedded(item.file, item.offset)
                item.within = self._embedded[item.file], name
            chunks.setdefault(text, (item, start, sizes))

    def _sizes(self, saved: Any) -> tuple[Shape, str, Any]:
        """Checked sizes and their text. The text is the key, since a file can choose tuples whose hashes collide."""
        if (known := self._checked.get(id(saved))) is None:
            sizes = checked_shape(saved, what="piece")
            self._budget.spend(prices.OBJECT + prices.STEP * len(sizes))
            known = self._checked[id(saved)] = sizes, str(sizes), saved
        return known

    def _item(self, fields: dict[str, Any]) -> Item:
        path, offset, length = _of(str, fields["relative_path"]), fields["offset"], fields["length"]
        if path not in self._files:
            self._budget.spend(prices.FILE)
            self._files[path] = self._siblings.find(path)
        if type(offset) is not int or type(length) is not int or not (0 <= offset < 2**63 and 0 <= length < 2**63):
            raise FormatError("an item's offset or length is not a size")
        transforms = fields.get("transform_descriptors")
        names = tuple(_of(str, each) for each in _of(list | tuple, transforms)[:4]) if transforms else ()
        return Item(self._files[path], offset, length, names)


def _of(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _fields(instance: Any) -> dict[str, Any]:
    if type(instance) is not Opaque or not isinstance(instance.state, dict):
        raise TypeError
    return instance.state


def _unflatten(paths: dict[str, Any], values: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """The state dict as it was given to `save`. A value whose path is not known goes under its whole name."""
    tree: dict[str, Any] = {}
    made, clashes = {id(tree)}, dict[str, int]()

    def has_room(node: Any, key: str | int) -> bool:
        """Give `node` a slot for `key`, unless it is a saved value or the wrong kind of container."""
        if id(node) not in made or (type(node) is dict) != (type(key) is str):
            return False
        if isinstance(key, int):
            budget.spend(max(0, key - len(node)))
            node += [None] * (key + 1 - len(node))
        else:
            node.setdefault(key, None)
        return True

    for name, path in paths.items():
        node, (key, *rest) = tree, path if _spells(path, name, budget) else (name,)
        while has_room(node, key) and rest:
            if node[key] is None:
                node[key] = {} if type(rest[0]) is str else []
                made.add(id(node[key]))
            node, key = node[key], rest.pop(0)
        if has_room(node, key) and node[key] is None:
            node[key] = values[name]
        else:
            tree[unique(name, tree, clashes)] = values[name]
    return tree


def _spells(path: Any, name: str, budget: Budget) -> bool:
    """Whether `path` is a tuple of keys that, joined by dots, give `name`."""
    if type(path) is not tuple or not 0 < len(path) <= 1000:
        return False
    budget.spend(prices.OBJECT * len(path))
    if not all(type(key) is str or (type(key) is int and 0 <= key < 2**31) for key in path):
        return False
    keys = list(map(str, path))
    return sum(map(len, keys)) <= len(name) and ".".join(keys) == name
