"""The header and footer of a MEGA file: metadata, the directory, and the table of chunks."""

import hashlib
import struct
from typing import Any, Literal

import msgspec

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import enforce
from lazyckpt._formats.fields import Fields, checked_rank, read_metadata
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.safetensors import measure
from lazyckpt._index.records import Blob, Shape
from lazyckpt._storage.source import cut_short

MAGIC, KV_MAGIC, _FOOTER_MAGIC = b"MEGA", b"MGKV", b"MGTF"
START = struct.Struct("<4sIQQ")
#: Metadata types by code, as `struct` spells them.
SCALARS = dict(enumerate("BbHhIiQqfd?"))
TEXT, ARRAY = 11, 12
_VALUE_TYPES = {**SCALARS, TEXT: "text", ARRAY: "array"}
_MIN_ENTRY = 24  # bytes that a tensor takes in the directory
#: The bits of a directory entry's mask.
HAS_STORAGE, HAS_SIZE, HAS_FLAGS, HAS_CODEC, HAS_WIDTH, HAS_CHECKSUM = (1 << n for n in range(6))
CRC32, SHA256 = 1, 2

_COMPRESSED, _SHUFFLED = 1, 2
_PAIR = struct.Struct("<II")
_CHECKSUM = struct.Struct("<I32s")
_CHUNK = struct.Struct("<I4x4Q3I4x32s")
_KV_BEFORE = struct.Struct("<2I3QI")
_KV_AFTER = struct.Struct("<3Q3I4xI32s")
_FOOTER = struct.Struct("<4s4Q32s")
TABLES = {"mega.chunk_directory": _CHUNK.size, "mega.segment_directory": 72, "mega.moe.expert_table": 32}
_FIXED_KEYS = {
    "general.alignment",
    "mega.tensor_info.format",
    *(f"{table}.{key}" for table in TABLES for key in ("count", "format")),
}

Digest = tuple[Literal["crc32", "sha256"], str]


class Extent(msgspec.Struct, gc=False):
    """Stored bytes that decode on their own: a tensor's, or a chunk's."""

    offset: int
    stored_size: int
    size: int
    compressed: bool = False
    shuffled: bool = False
    digest: Digest | None = None


class DirectoryEntry(msgspec.Struct, gc=False):
    name: str
    code: str
    shape: Shape
    extent: Extent
    width: int = 0  # of the shuffle
    storage: str = "raw_dense"
    chunks: list[tuple[int, Extent]] | None = None  # each with its offset in the tensor
    attributes: dict[str, Any] | None = None


def read_header(probe: Probe) -> tuple[dict[str, Any], list[DirectoryEntry], Blob]:
    """The metadata, the directory, and the payload, from which the directory counts its offsets."""
    fields = Fields(probe)
    magic, version, count, pairs = fields.unpack(START)
    if version != 1:
        raise FormatError(f"it is MEGA version {version}, and only 1 is known")
    metadata = read_metadata(fields, pairs, _VALUE_TYPES, bytes.decode)
    fields.expect(_MIN_ENTRY * count)
    enforce(probe.limits, "max_tensors", count, "the number of tensors")
    entries = []
    for _ in range(count):
        name = fields.text(fields.unsigned(4 if magic == MAGIC else 8))
        with blame(None, name):
            entries.append(_entry(fields, name) if magic == MAGIC else _kv_entry(fields, name))
    if magic == MAGIC:
        _tables(fields, metadata, entries)
    fields.expect(0)
    start = fields.position + -fields.position % _number(metadata, "general.alignment", 32, least=1)
    used = start + _payload_used(entries)
    end = probe.source.size
    if used > end:
        raise cut_short(used, end)
    if magic == MAGIC and end - used >= _FOOTER.size:  # else what looks like a footer is a tensor's data
        end = _apply_footer(probe, metadata, used)
    return metadata, entries, Blob(probe.source, start, end - start)


def _number(metadata: dict[str, Any], key: str, default: int, least: int = 0) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < least:
        raise FormatError(f"{key} is not a whole number of {least} or more")
    return value


def _entry(fields: Fields, name: str) -> DirectoryEntry:
    mask, rank = fields.unpack(_PAIR)
    if mask >= 2 * HAS_CHECKSUM:
        raise FormatError(f"its directory entry has unknown fields (mask {mask:#x})")
    dimensions = fields.numbers("Q", checked_rank(rank))[::-1]
    code = fields.text(fields.unsigned(4))
    shape, bits = measure(code, dimensions)
    size = (bits + 7) // 8
    offset = fields.unsigned(8)
    storage = fields.text(fields.unsigned(4)) if mask & HAS_STORAGE else "raw_dense"
    stored_size = fields.unsigned(8) if mask & HAS_SIZE else size
    flags, codec, width = [fields.unsigned(4) if mask & bit else 0 for bit in (HAS_FLAGS, HAS_CODEC, HAS_WIDTH)]
    checksum = fields.unpack(_CHECKSUM) if mask & HAS_CHECKSUM else (0, b"")
    extent = _extent(offset, stored_size, size, flags, codec, *checksum)
    return DirectoryEntry(name, code, shape, extent, width, storage)


def _kv_entry(fields: Fields, name: str) -> DirectoryEntry:
    layer, role, sequence, first_token, tokens, rank = fields.unpack(_KV_BEFORE)
    dimensions = fields.numbers("Q", checked_rank(rank))
    code = fields.text(fields.unsigned(8))
    shape, bits = measure(code, dimensions)
    offset, size, stored_size, flags, codec, width, kind, digest = fields.unpack(_KV_AFTER)
    if size != (bits + 7) // 8:
        raise FormatError(f"{code} of shape {shape} does not fill the {size:,} bytes it is given")
    attributes = {
        "layer": layer,
        "role": {1: "key", 2: "value"}.get(role, role),
        "sequence": sequence,
        "first_token": first_token,
        "token_count": tokens,
    }
    extent = _extent(offset, stored_size, size, flags, codec, kind, digest)
    return DirectoryEntry(name, code, shape, extent, width, attributes=attributes)


def _extent(offset: int, stored_size: int, size: int, flags: int, codec: int, kind: int, digest: bytes) -> Extent:
    if flags & ~(_COMPRESSED | _SHUFFLED) or codec > 1 or kind > SHA256:
        raise FormatError(f"it has unknown flags, codec or checksum type ({flags}, {codec} and {kind})")
    if flags & _COMPRESSED != codec:
        raise FormatError("its codec and its flag for compression disagree")
    extent = Extent(offset, stored_size, size, bool(codec), bool(flags & _SHUFFLED))
    if kind:
        extent.digest = ("crc32", digest[3::-1].hex()) if kind == CRC32 else ("sha256", digest.hex())
    return extent


def _tables(fields: Fields, metadata: dict[str, Any], entries: list[DirectoryEntry]) -> None:
    for table, record_size in TABLES.items():
        if f"{table}.count" not in metadata:
            continue
        if metadata.get(f"{table}.format") != "v1":
            raise FormatError(f"{table}.format is not 'v1'")
        size = _number(metadata, f"{table}.count", 0) * record_size
        if table != "mega.chunk_directory":
            fields.skip(size)
            continue
        for chunk in _CHUNK.iter_unpack(fields.take(size)):
            number, start, length, offset, stored_size, codec, flags, kind, digest = chunk
            if number >= len(entries) or entries[number].storage != "chunked_raw_dense":
                raise FormatError(f"a chunk belongs to tensor number {number}, and that is not a chunked tensor")
            entry = entries[number]
            entry.chunks = entry.chunks or []
            with blame(None, entry.name):
                entry.chunks.append((start, _extent(offset, stored_size, length, flags, codec, kind, digest)))


def _payload_used(entries: list[DirectoryEntry]) -> int:
    """Where the tensors' bytes end. They may have gaps between them, and may not overlap."""
    ranges = sorted(
        (extent.offset, extent.stored_size, entry.name)
        for entry in entries
        for _, extent in entry.chunks or ((0, entry.extent),)
    )
    end = furthest = 0
    for offset, size, name in ranges:
        if size and offset < end:
            with blame(None, name):
                raise FormatError("it overlaps another tensor")
        end = offset + size if size else end
        furthest = max(furthest, offset + size)
    return furthest


def _apply_footer(probe: Probe, metadata: dict[str, Any], used: int) -> int:
    """Let the last overlay override the metadata. Gives where the payload ends."""
    end = probe.source.size - _FOOTER.size
    magic, generation, offset, size, payload_end, digest = _FOOTER.unpack(probe.tail(_FOOTER.size)[-_FOOTER.size :])
    if magic != _FOOTER_MAGIC:
        return probe.source.size
    if not generation or not used <= payload_end <= offset <= end - size:
        raise FormatError("the footer is damaged: its offsets do not fit the file")
    stored = probe.read(offset, size)
    if hashlib.sha256(stored).digest() != digest:
        raise FormatError("the footer's metadata does not match its checksum; the file is damaged")
    fields, overlay = Fields(probe, offset, stored), None
    if fields.take(4) == _FOOTER_MAGIC:
        overlay = read_metadata(fields, fields.unsigned(8), _VALUE_TYPES, bytes.decode)
    if overlay is None or fields.position > offset + size:
        raise FormatError("the footer does not point to metadata")
    if fixed := sorted(_FIXED_KEYS & overlay.keys()):
        raise FormatError(f"the footer sets {fixed[0]}, which only the header may")
    metadata.update(overlay)
    return payload_end
