"""slime's folder of XOR frames with Adler-32 checksums, written from two streams of tensors."""

import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import FormatError, require
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import MIB
from lazyckpt._base.tuning import tuning
from lazyckpt._formats.deltas import is_slime
from lazyckpt._formats.safetensors.writer import Safetensors, encode_header
from lazyckpt._formats.sharded import parse_index
from lazyckpt._formats.writing import FolderWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._storage.location import Location
from lazyckpt._storage.streams.range import new_hash

INDEX = "model.safetensors.index.json"
FIELDS = {"delta_encoding": "xor", "compression_format": "zstd", "checksum_format": "adler32"}

_MAX_THREADS = 16
_MAX_IN_MEMORY = 64 * MIB  # of one file's frames. The header comes first and has their sizes, so they must wait


class _Frame(NamedTuple):
    start: int
    stop: int
    digest: str


class XorDelta(FolderWriter):
    def __init__(self, contents: OutputContents, base: dict[str, TensorToWrite], shard_size: int) -> None:
        """`contents.metadata` is that of the index. Each file has the changes to `shard_size` bytes of tensors."""
        super().__init__(contents)
        require("zstandard", "deltas")
        if "__metadata__" in contents.tensors:
            raise ValueError("safetensors reserves the name '__metadata__'; rename that tensor")
        self._base = base
        self._shards = list(batched(contents.tensors, lambda name: contents.tensors[name].nbytes, shard_size))
        self._index({})  # which shows that the metadata is JSON

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return Safetensors.holds(dtype)

    @classmethod
    def own_files(cls, files: Collection[str], read: Callable[[str], bytes]) -> set[str]:
        with suppress(FormatError):
            if INDEX in files and is_slime((index := parse_index(read(INDEX))).metadata or {}):
                return {INDEX, *map(posixpath.normpath, index.weight_map.values())}.intersection(files)
        return set()

    def write(self, folder: Location, stream: TensorStream) -> None:
        zstandard = require("zstandard", "deltas")
        compressor = zstandard.ZstdCompressor(level=1, threads=min(system.cores(), _MAX_THREADS))
        tensors = self.contents.tensors
        pairs = zip(stream(tensors.values()), stream(map(self._base.__getitem__, tensors), rehearsal=True))
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY) as spool:
                frames = {
                    name: frame
                    for name, ((tensor, new), (_, old)) in zip(names, islice(pairs, len(names)))
                    if (frame := _add_frame(spool, compressor, tensor.nbytes, new, old))
                }
                if frames:
                    file = f"model-{number:05}-of-{len(self._shards):05}.safetensors"
                    _write_file(folder.child(file), frames, spool)
                    weight_map.update(dict.fromkeys(frames, file))
        stream.finish_checks()  # an engine may take the delta as soon as it has an index
        folder.put(INDEX, self._index(weight_map))

    def _index(self, weight_map: dict[str, str]) -> bytes:
        content = {"metadata": self.contents.metadata, "weight_map": weight_map}
        return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"


def _add_frame(
    spool: IO[bytes], compressor: Any, nbytes: int, new: Iterator[memoryview], old: Iterator[memoryview]
) -> _Frame | None:
    """Append a tensor's frame, if it has changed. Compressing starts at the first step that has."""
    start, checksum = spool.tell(), new_hash(FIELDS["checksum_format"])
    scratch = np.empty(min(nbytes, tuning.patch_step), np.uint8)
    frame, unchanged = None, 0
    for ours, theirs in _in_step(new, old, len(scratch)):
        checksum.update(ours)
        mask = np.bitwise_xor(ours, theirs, out=scratch[: len(ours)])
        if frame is None:
            if not mask.max():
                unchanged += len(mask)
                continue
            frame, zeros = compressor.compressobj(nbytes), np.zeros(min(unchanged, len(scratch)), np.uint8)
            for left in range(unchanged, 0, -len(scratch)):
                spool.write(frame.compress(zeros[:left]))
        spool.write(frame.compress(mask))
    if frame is None:
        return None
    spool.write(frame.flush())
    return _Frame(start, spool.tell(), checksum.hexdigest())


def _in_step(new: Iterator[memoryview], old: Iterator[memoryview], step: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Matching runs of up to `step` bytes, from two streams of one length that are cut at different places."""
    theirs = np.empty(0, np.uint8)
    for chunk in new:
        ours = np.frombuffer(chunk, np.uint8)
        while len(ours):
            theirs = theirs if len(theirs) else np.frombuffer(next(old), np.uint8)
            length = min(len(ours), len(theirs), step)
            yield ours[:length], theirs[:length]
            ours, theirs = ours[length:], theirs[length:]


def _write_file(file: Location, frames: dict[str, _Frame], spool: IO[bytes]) -> None:
    entries: dict[str, Any] = {"__metadata__": {name: frame.digest for name, frame in frames.items()}}
    for name, (start, stop, _) in frames.items():
        entries[name] = {"dtype": "U8", "shape": [stop - start], "data_offsets": (start, stop)}
    header = encode_header(entries)
    with file.create(len(header) + spool.tell()) as output:
        output.write(header)
        spool.seek(0)
        while data := spool.read(tuning.save_batch):
            output.write_borrowed(data)
