"""MEGA, as megatensors and tensorplay write it, and its KV-cache files."""

import re
from typing import Any

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats.mega import tensorplay
from lazyckpt._formats.mega.header import KV_MAGIC, MAGIC, read_header
from lazyckpt._formats.mega.payload import make_record
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Checksum, Index, Record, byte_record


def matches(probe: Probe) -> bool:
    return probe.head[:4] in (MAGIC, KV_MAGIC) and not any(probe.head[6:8])  # text may start with the word too


def read_index(probe: Probe) -> Index:
    metadata, entries, payload = read_header(probe)
    big_endian = tensorplay.is_big_endian(metadata)
    devices = tensorplay.devices(metadata)
    tensorplay.take_checksums(metadata, entries)
    records: dict[str, Record] = {}
    for entry in entries:
        with blame(None, entry.name):
            if entry.name in records:
                raise FormatError("the directory has it twice")
            record = records[entry.name] = make_record(entry, payload, big_endian)
        record.device = devices.get(entry.name, "cpu")
    records, tree = tensorplay.arrange(metadata, records, probe.limits)
    return Index("mega", records, metadata, tree, checksums=_payload_checksums(metadata, payload))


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
