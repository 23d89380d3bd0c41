"""The items in the files of a distributed checkpoint's ranks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import enforce
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._engine import geometry
from lazyckpt._engine.checksums import watch_whole
from lazyckpt._formats.containers.pickle import indexing, prices
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.ranges import read_ranges
from lazyckpt._formats.siblings import Sibling
from lazyckpt._formats.torch import zip as torch_zip
from lazyckpt._formats.torch.dcp.headers import REACH, Seams
from lazyckpt._formats.torch.dcp.safetensors_pieces import Embedded
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.tiles import Tiled
from lazyckpt._index.records import Box, Checksum, Encoding, Fetch, Record, Shape
from lazyckpt._index.view import View
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source, cut_short
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.streams.decoded import CompressedInput, Zstd
from lazyckpt._storage.streams.range import SubRange
from lazyckpt._tree.values import Opaque

_ZSTD = "stream.zstd/1"
#: torchao's classes for training in float8, as torchtitan uses them. Their `_tensor` is the plain weight.
_FLOAT8_WRAPPERS = tuple(f"WeightWith{kind}Float8CastTensor" for kind in ("Dynamic", "Delayed", "Static"))
_PIECE_UNITS = 20_000  # a piece's pickle is one tensor, which takes a few hundred
_ONE_REQUEST = 3 * MIB  # a remote piece up to this size is sooner read with its header and copied than found first
_SMALL = 64 * KIB  # values up to this size are fetched whole, together with their neighbours


class Item(msgspec.Struct, eq=False, gc=False):
    file: Sibling
    offset: int
    length: int
    transforms: tuple[str, ...]
    #: For a piece in safetensors form: the safetensors file that starts at `offset`, and the piece's name in that.
    within: tuple[Embedded, str] | None = None

    def open(self) -> Source:
        file = self.file.open()
        if self.offset + self.length > file.size:
            with blame(file.name):
                raise cut_short(self.offset + self.length, file.size)
        return SubRange(file, self.offset, self.length, peek=REACH)


class SavedTiles(Tiled):
    """A tensor's pieces. Each one's header is read when it is first needed, so `index` stands for them as the part."""

    def __init__(
        self, index: Record, seams: Seams, whole: Record, items: list[Item], starts: np.ndarray, stops: np.ndarray
    ) -> None:
        super().__init__(whole.dtype, whole.shape, [index], starts, stops)
        self._items, self._seams = items, seams
        self._found: dict[int, Record] = {}
        self._finding: dict[int, Lock] = {}
        self._is_remote = any(source.costs.remote for source in index.sources())
        self.divisible = not any(item.transforms for item in items)

    def at_hand(self, number: int, box: Box) -> View | None:
        if number in self._found:
            return self.tile(number)
        item = self._items[number]
        if self._is_remote and item.length <= _ONE_REQUEST and not item.within:
            piece = self._piece(number)
            if tuple(map(len, box)) == piece.shape:
                return View.whole(self._whole(piece), "")
        return None

    def tile(self, number: int) -> View:
        if number not in self._found:
            with self._finding.setdefault(number, Lock()):  # several threads may want it, and one reads its header
                if number not in self._found:
                    piece = self._piece(number)
                    self._found[number] = self._whole(piece) if piece.item.transforms else piece.find(self._seams)
            self._finding.pop(number, None)
        return View.whole(self._found[number], "")

    def _piece(self, number: int) -> "_SavedPiece":
        start, shape = self.starts[number], self.stops[number] - self.starts[number]
        return _SavedPiece(self._items[number], self.dtype, tuple(start.tolist()), tuple(shape.tolist()))

    def _whole(self, piece: "_SavedPiece") -> Record:
        return Record(self.dtype, piece.shape, encoding=_InMemory(piece, self.parts))

    def checksums(self) -> tuple[Checksum, ...]:
        found = run_parallel(lambda n: self.tile(n).record.checksums(), range(len(self._items)), self.workers())
        return tuple(itertools.chain.from_iterable(found))


class _SavedPiece(msgspec.Struct):
    item: Item
    dtype: DType
    start: Shape
    shape: Shape

    def find(self, seams: Seams) -> Record:
        """Read the piece's header."""
        item = self.item
        with blame(item.file.location.name):
            if item.within:
                embedded, name = item.within
                return self._checked(embedded.piece(name, self.start))
            source = item.open()
            ends = seams.ends(item.file.open(), item.offset, item.offset + item.length)
            return self._parsed(Probe(source, item.file.limits, ends=ends))

    def read(self) -> tuple[Record, Source, np.ndarray]:
        """Read and decompress the whole piece. Returns its record, and its zip as a source and as bytes."""
        item = self.item
        with blame(item.file.location.name):
            stored = item.open()
            if item.transforms:
                max_bytes = math.prod(self.shape) * self.dtype.itemsize + MIB
                data = np.frombuffer(_decoded(item, stored, max_bytes), np.uint8)
            else:
                stored.read_into(0, [(data := np.empty(stored.size, np.uint8)).data])
            source, ends = _in_memory(data, stored), (data[:REACH].tobytes(), data[-REACH:].tobytes())
            return self._parsed(Probe(source, item.file.limits, ends=ends)), source, data

    def _parsed(self, probe: Probe) -> Record:
        budget = Budget(probe.limits, self.item.length, _PIECE_UNITS)
        record = self._checked(_load(probe, indexing.new_vocabulary(probe.source, budget)))
        if record.blob:
            record.blob.locate(probe.read)  # the local header is in the head, as a rule
        return record

    def _checked(self, record: Any) -> Record:
        if isinstance(record, Opaque):
            if record.name.rpartition(".")[2] not in _FLOAT8_WRAPPERS or not isinstance(record.state, dict):
                raise FormatError(f"the piece at {self.start} is a {record.name}, whose values only that class knows")
            record = record.state.get("_tensor")
        if not isinstance(record, Record) or (record.dtype.native, record.shape) != (self.dtype.native, self.shape):
            raise FormatError(f"the piece at {self.start} is not the tensor that the metadata describes")
        return record


class _InMemory(Encoding):
    """A piece that each read takes whole, with its header, and then lets go."""

    divisible = False

    def __init__(self, piece: _SavedPiece, parts: tuple[Record, ...]) -> None:
        self.parts = parts
        self._piece = piece

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        record, source, data = self._piece.read()
        if record.blob is None or record.blob.source is not source:  # its values are not a plain member of the zip
            return fetch([(record, box)])[0]
        source.release()  # parsing left cycles, which would keep the bytes until the collector runs
        stored = data[record.blob.offset :][: record.blob.size]
        watch_whole(View.whole(record, ""), stored.data)
        values = geometry.gather(stored, *geometry.lay_out(record, box), record.dtype.stored)
        return values.astype(record.dtype.storage_dtype, copy=False)

    def checksums(self) -> tuple[Checksum, ...]:
        return self._piece.read()[0].checksums()


def _in_memory(data: Any, origin: Source) -> Source:
    return BufferSource(data, OpenState(), origin.name)  # the origin has counted the bytes


def _decoded(item: Item, stored: Source, max_bytes: float) -> bytearray:
    if item.transforms != (_ZSTD,):
        raise FormatError(f"it is stored through {', '.join(item.transforms)[:200]!r}, and only {_ZSTD} is known")
    allowed = math.inf if (bound := item.file.limits.max_index_bytes) is None else bound // 4 + 64 * stored.size
    stream = CompressedInput(stored)
    stream.step = stored.size
    decoder, data, part = Zstd(stream), bytearray(), memoryview(bytearray(_SMALL))
    while count := decoder.readinto(part):
        data += part[:count]
        if len(data) > max_bytes:
            raise FormatError("a compressed piece is larger than the metadata describes")
        if len(data) > allowed:
            raise Budget(item.file.limits, 0).refusal("an item is compressed too tightly to be decoded safely")
    return data


def _load(probe: Probe, vocabulary: Vocabulary) -> Any:
    return torch_zip.TorchArchive(probe, vocabulary).load(b"data")


def check_apart(items: Iterable[Item]) -> None:
    """Refuse items that overlap, which could make a small file cost any amount of work."""
    # The pieces of one safetensors file all give its offset, and its own header keeps them apart.
    distinct = {id(item.within[0] if item.within else item): item for item in items}.values()
    ordered = sorted(distinct, key=lambda item: (id(item.file), item.offset, item.length))
    for first, second in itertools.pairwise(ordered):
        if first.file is second.file and first.offset + first.length > second.offset:
            raise FormatError(f"two items share their bytes in {first.file.location.name}; it is damaged")


def load_values(items: dict[str, Item], vocabulary: Vocabulary) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Load the values that are not tensors. Returns them by name, and a remark for each file that is missing."""
    budget = vocabulary.budget
    by_file: dict[Sibling, list[Item]] = defaultdict(list)
    for item in items.values():
        by_file[item.file].append(item)
    small = sum(item.length for item in items.values() if item.length <= _SMALL)
    enforce(budget.limits, "max_index_bytes", budget.parsed + small, "the size of the index")
    sources: dict[Item, Source] = {}
    for found in run_parallel(_fetch, list(by_file.values()), CONCURRENT_FILES):
        sources |= found
    budget.file_size += sum(file.open().size for file, held in by_file.items() if held[0] in sources)
    values: dict[str, Any] = {}
    for name, item in items.items():
        if item not in sources:
            values[name] = Opaque("missing", (item.file.location.name,))
            continue
        with blame(item.file.location.name, name):
            source = sources[item]
            if item.transforms:
                source = _in_memory(_decoded(item, source, math.inf), source)
            budget.parse(min(source.size, _SMALL) if source is sources[item] else source.size)
            budget.spend(prices.FILE * 3)
            if source.read(0, min(source.size, 4)) == b"PK\x03\x04":
                values[name] = _load(Probe(source, budget.limits), vocabulary)
            else:  # a planner may write any bytes
                budget.parse(source.size)
                values[name] = bytes(source.read(0, source.size))
    missing = [file.location.name for file, held in by_file.items() if held[0] not in sources]
    return values, tuple(f"{name} is missing" for name in missing)


def _fetch(items: list[Item]) -> dict[Item, Source]:
    """Fetch the items of one file. A writer puts the small ones next to each other, and each run is one request."""
    try:
        file = items[0].file.open()
    except FileNotFoundError:
        return {}
    sources = {item: item.open() for item in items if item.length > _SMALL}
    small = {item: (item.offset, item.offset + item.length) for item in items if item not in sources}
    return sources | read_ranges(file.read, small, lambda _, data: _in_memory(data, file))
