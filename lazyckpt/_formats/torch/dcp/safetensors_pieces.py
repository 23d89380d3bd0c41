"""Pieces in safetensors form: a rank's are one safetensors file, whose metadata says where each belongs."""

import re
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._formats import numbered, safetensors, text
from lazyckpt._formats.detection import CONCURRENT_FILES, read_index
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling
from lazyckpt._index.encodings.tiles import tiled
from lazyckpt._index.records import Index, Record, Shape, checked_shape
from lazyckpt._storage.location import Location
from lazyckpt._storage.streams.range import SubRange

#: The names of the files of `HuggingFaceStorageWriter(save_distributed=True)`, which writes no `.metadata`.
RANK_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")

#: By its tensor's name, a piece's start and its values.
_Pieces = dict[str, tuple[Shape, Record]]


class _Placement(msgspec.Struct):
    saved_offsets: list[int]


class Embedded:
    """The safetensors file that ends a rank's file, after the values that are not tensors. It is read once."""

    def __init__(self, file: Sibling, offset: int) -> None:
        self._file, self._offset = file, offset
        self._pieces: _Pieces | None = None
        self._lock = Lock()

    def piece(self, name: str, start: Shape) -> Record | None:
        with self._lock:
            if self._pieces is None:
                file = self._file.open()
                probe = Probe(SubRange(file, self._offset, max(0, file.size - self._offset)), self._file.limits)
                self._pieces = _pieces(safetensors.read_index(probe))
        saved_start, record = self._pieces.get(name, (None, None))
        return record if saved_start == start else None


def _pieces(index: Index) -> _Pieces:
    info = str(index.metadata.get("DCP_SHARDING_INFO", "{}")).encode()
    placements = text.decode_json(info, dict[str, _Placement], "list of the places of a rank's pieces")
    pieces = {}
    for name, record in index.records.items():
        assert isinstance(record, Record)
        with blame(None, name):
            if name not in placements:
                raise FormatError("the file does not say where its piece belongs")
            pieces[name] = checked_shape(placements[name].saved_offsets, what="offset"), record
    return pieces


def rank_files(listing: Mapping[str, Location] | None) -> list[Location]:
    """The ranks' safetensors files in a folder that has no index of any kind."""
    if listing is None or any(name.endswith((".metadata", ".index.json")) for name in listing):
        return []
    return [file for name, file in listing.items() if RANK_FILE.fullmatch(name)]


def join(files: list[Location], limits: Limits) -> Index:
    """Join the ranks' pieces. Nothing records a tensor's whole shape, so it is as large as its pieces reach."""

    def pieces_in(file: Location) -> _Pieces:
        with blame(file.name):
            return _pieces(read_index(file.open(), limits, "safetensors"))

    # A rank writes only those of the model's files that it has pieces of.
    numbered.check_sets({file.basename.split("-", 2)[2]: file for file in files})
    tensors: dict[str, list[tuple[Shape, Record]]] = defaultdict(list)
    for pieces in run_parallel(pieces_in, files, CONCURRENT_FILES):
        for name, piece in pieces.items():
            tensors[name].append(piece)
    records = {}
    for name, placed in tensors.items():
        starts, tiles = zip(*placed)
        with blame(None, name):
            try:
                stops = [[sum(pair) for pair in zip(start, tile.shape, strict=True)] for start, tile in placed]
                shape = checked_shape(list(map(max, zip(*stops, strict=True))), tiles[0].dtype.itemsize)
                is_whole = len(tiles) == 1 and tiles[0].shape == shape
                records[name] = tiles[0] if is_whole else tiled(shape, tiles, starts)
            except (TypeError, ValueError) as error:
                raise FormatError("its pieces disagree on its type or shape; they are of different runs") from error
    return Index("torch-dcp", records)
