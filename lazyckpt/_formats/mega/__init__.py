"""MEGA, as megatensors and tensorplay write it, and its KV-cache files."""

import re
from operator import itemgetter
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._formats.mega import tensorplay
from lazyckpt._formats.mega.header import KV_MAGIC, MAGIC, DirectoryEntry, Extent, read_header
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.safetensors import array_form, coded_record
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Blob, Checksum, ChecksummedBlob, Index, Record, byte_record
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.decoded import Decoded, Zstd
from lazyckpt._storage.streams.range import Checked, Joined, SubRange, Unshuffled

_MAX_WIDTH = 16  # that of the widest element, and each byte of it may need a decoder


def matches(probe: Probe) -> bool:
    return probe.head[:4] in (MAGIC, KV_MAGIC) and not any(probe.head[6:8])  # text may start with the word too


def read_index(probe: Probe) -> Index:
    metadata, entries, payload = read_header(probe)
    big_endian = tensorplay.is_big_endian(metadata)
    devices = tensorplay.by_name(metadata, "tensorplay.tensor_devices")
    tensorplay.take_checksums(metadata, entries)
    records: dict[str, Record] = {}
    of_payload = _payload_checksums(metadata, payload)
    for entry in entries:
        with blame(None, entry.name):
            if entry.name in records:
                raise FormatError("the directory has it twice")
            record = records[entry.name] = _record(entry, payload, big_endian, of_payload)
        record.device = devices.get(entry.name, "cpu")
    records, tree = tensorplay.arrange(metadata, records, probe.limits)
    return Index("mega", records, metadata, tree, checksums=of_payload)


def _payload_checksums(metadata: dict[str, Any], payload: Blob) -> tuple[Checksum, ...]:
    whole = byte_record(payload, 0, payload.size)
    checksums = []
    if (digest := metadata.get("mega.hash.payload.sha256")) is not None:
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-fA-F]{64}", digest.strip()):
            raise FormatError("mega.hash.payload.sha256 is not 64 hex digits")
        checksums.append(Checksum("sha256", digest.strip().lower(), whole))
    if (crc := metadata.get("mega.hash.payload.crc32")) is not None:
        if isinstance(crc, str) and re.fullmatch("0[xX][0-9a-fA-F]{1,8}|[0-9]{1,10}", crc):
            crc = int(crc, 10 if crc.isdigit() else 16)
        if not isinstance(crc, int):
            raise FormatError("mega.hash.payload.crc32 is not a number")
        checksums.append(Checksum("crc32", f"{crc & 0xFFFFFFFF:08x}", whole))
    return tuple(checksums)


def _record(entry: DirectoryEntry, payload: Blob, big_endian: bool, of_payload: tuple[Checksum, ...]) -> Record:
    """The record of a directory entry. A tensor with no checksum of its own gets those of the whole payload."""
    extent = entry.extent
    if entry.storage == "raw_dense":
        extents = [extent]
    elif entry.storage == "chunked_raw_dense":
        extents = _chunks(entry)
    else:
        reason = f"its storage format, {entry.storage[:80]!r}, is not known; raw() gives its bytes"
        checksums = _checksums([extent], payload)
        blob = ChecksummedBlob(payload.source, payload.offset + extent.offset, extent.stored_size, checksums)
        dtype, shape = array_form(entry.code, entry.shape) or (BYTE, entry.shape)
        return Record(dtype, shape, encoding=Unreadable(reason, byte_record(blob, 0, blob.size), entry.storage))
    for each in extents:
        _check(each, entry.width)
    if len(extents) == 1 and not (extents[0].compressed or extents[0].shuffled):
        source, start = payload.source, payload.offset + extents[0].offset
    elif extent.size:
        parts = [_decoded(each, entry.width, payload) for each in extents]
        source, start = Joined(parts) if len(parts) > 1 else parts[0], 0
    else:
        source, start = payload.source, payload.offset
    blob = ChecksummedBlob(source, start, extent.size, _checksums(extents, payload) or of_payload)
    record = coded_record(entry.code, entry.shape, blob, 0, extent.size)
    record.attributes = entry.attributes
    if big_endian:
        record.dtype = record.dtype.big_endian
    return record


def _chunks(entry: DirectoryEntry) -> list[Extent]:
    chunks = sorted(entry.chunks or (), key=itemgetter(0))
    end = 0
    for start, chunk in chunks:
        if start != end or not chunk.size:
            raise FormatError(f"its chunks do not follow one another at byte {end:,}")
        end += chunk.size
    if end != entry.extent.size:
        raise FormatError(f"its chunks hold {end:,} bytes, and it has {entry.extent.size:,}")
    return [chunk for _, chunk in chunks]


def _check(extent: Extent, width: int) -> None:
    if not extent.compressed and extent.stored_size != extent.size:
        raise FormatError(f"{extent.size:,} bytes of it are stored in {extent.stored_size:,}, without compression")
    if extent.shuffled and (not 0 < width <= _MAX_WIDTH or extent.size % width):
        raise FormatError(f"{extent.size:,} bytes cannot be shuffled with a width of {width:,}")


def _checksums(extents: list[Extent], payload: Blob) -> tuple[Checksum, ...]:
    return tuple(
        Checksum(*extent.digest, Record(BYTE, (extent.stored_size,), payload, extent.offset))
        for extent in extents
        if extent.digest
    )


def _decoded(extent: Extent, width: int, payload: Blob) -> Source:
    where = payload.source, payload.offset + extent.offset, extent.stored_size
    # Damage need not stop a decoder, and all of a stream passes by in order anyway.
    stored = Checked(*where, *extent.digest) if extent.compressed and extent.digest else SubRange(*where)
    source = Decoded(stored, extent.size, Zstd) if extent.compressed else stored
    return Unshuffled(source, width) if extent.shuffled else source
