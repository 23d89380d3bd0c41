"""MEGA and ToRSh files assembled from their layouts, with what no published writer emits, such as chunks."""

import hashlib
import json
import struct
import zlib

import numpy as np
import zstandard

CODES = {"float32": "F32", "float64": "F64", "float16": "F16", "int16": "I16", "int64": "I64", "uint8": "U8"}
TORSH_METADATA = {
    "architecture": "mlp",
    "version": "1.0.0",
    "created_at": "2026-01-02T03:04:05.678901234+00:00",
    "framework_version": "0.1.2",
    "tags": ["größe", "b"],
}


def sized(text, width=8):
    return len(text.encode()).to_bytes(width, "little") + text.encode()


def mega_pairs(metadata):
    """A value is text, a whole number, or its own bytes from the type code on."""
    data = b""
    for key, value in metadata.items():
        if isinstance(value, str):
            value = struct.pack("<I", 11) + sized(value)
        data += sized(key) + (value if isinstance(value, bytes) else struct.pack("<IQ", 6, value))
    return data


def encoded(data, zstd=False, width=0, checksum=0):
    """The stored bytes, the flags, and the checksum's field."""
    if width:
        data = np.frombuffer(data, np.uint8).reshape(-1, width).T.tobytes()
    if zstd:
        data = zstandard.compress(data, 1)
    digest = [b"", struct.pack("<I", zlib.crc32(data)), hashlib.sha256(data).digest()][checksum]
    return data, zstd + 2 * bool(width), digest.ljust(32, b"\0")


def mega(tensors, metadata=None, *, zstd=False, width=0, checksum=0, chunk=0, claims=None):
    """`claims` overrides the `shape`, `code`, `offset` or `storage` of every entry."""
    metadata = {"mega.tensor_info.format": "self_describing", **(metadata or {})}
    directory, payload, chunks = b"", b"", []
    for n, (name, array) in enumerate(tensors.items()):
        entry = {"shape": array.shape, "code": CODES[array.dtype.name], "offset": len(payload)}
        entry |= {"storage": "chunked_raw_dense" if chunk else "raw_dense", **(claims or {})}
        data, first = array.tobytes(), len(payload)
        for number, start in enumerate(range(0, len(data), chunk) if chunk else ()):
            part = data[start : start + chunk]
            codec = zstd and number % 3 != 1
            stored, flags, digest = encoded(part, codec, width, checksum)
            fields = n, number, start, len(part), len(payload), len(stored), codec, flags, checksum, 0, digest
            chunks.append(struct.pack("<2I4Q4I32s", *fields))
            payload += stored
        stored, flags, digest = (b"", 0, b"") if chunk else encoded(data, zstd, width, checksum)
        payload += stored
        shape = entry["shape"]
        directory += sized(name, 4) + struct.pack(f"<2I{len(shape)}Q", 63, len(shape), *shape[::-1])
        directory += sized(entry["code"], 4) + struct.pack("<Q", entry["offset"]) + sized(entry["storage"], 4)
        directory += struct.pack(
            "<Q4I32s", len(payload) - first, flags, flags & 1, width, checksum * (not chunk), digest
        )
    if chunk:
        metadata |= {"mega.chunk_directory.format": "v1", "mega.chunk_directory.count": len(chunks)}
    header = b"MEGA" + struct.pack("<IQQ", 1, len(tensors), len(metadata)) + mega_pairs(metadata) + directory
    header += b"".join(reversed(chunks))
    header += b"\xff" * 72 * metadata.get("mega.segment_directory.count", 0)
    header += b"\xff" * 32 * metadata.get("mega.moe.expert_table.count", 0)
    return header + bytes(-len(header) % metadata.get("general.alignment", 32)) + payload


def with_overlay(file, metadata):
    overlay = b"MGTF" + struct.pack("<Q", len(metadata)) + mega_pairs(metadata)
    footer = struct.pack("<4s4Q32s", b"MGTF", 1, len(file), len(overlay), len(file), hashlib.sha256(overlay).digest())
    return file + overlay + footer


def mega_kv(array):
    stored, flags, digest = encoded(array.tobytes(), True, 0, 2)
    header = b"MGKV" + struct.pack("<IQQ", 1, 1, 1) + mega_pairs({"megakv.format": "v1"}) + sized("l3.v")
    header += struct.pack(f"<2I3QI{array.ndim}Q", 3, 2, 7, 10, 2, array.ndim, *array.shape)
    header += sized(CODES[array.dtype.name])
    header += struct.pack("<3Q5I32s", 0, array.nbytes, len(stored), flags, 1, 0, 0, 2, digest)
    return header + bytes(-len(header) % 32) + stored


def count(value):
    for mark, width in ((b"", 1), (b"\xfb", 2), (b"\xfc", 4), (b"\xfd", 8)):
        if value < (256**width if mark else 251):
            return mark + value.to_bytes(width, "little")


def counted(text):
    return count(len(text.encode())) + text.encode()


def torsh_binary(tensors, config=b"\0", metadata=TORSH_METADATA):
    """A tensor requires a gradient if it has several axes."""
    parts = [count(len(tensors))]
    for name, array in tensors.items():
        parts += [counted(name), count(array.ndim), *map(count, array.shape), b"\x03f32", count(array.size)]
        parts += [array.astype("<f4").tobytes(), bytes([array.ndim > 1])]
    *texts, tags = metadata.values()
    return b"".join([*parts, config, *map(counted, texts), count(len(tags)), *map(counted, tags)])


def torsh_state(tensors, config=None):
    parameters = {
        name: {"shape": array.shape, "dtype": "f32", "data": array.ravel().tolist(), "requires_grad": array.ndim > 1}
        for name, array in tensors.items()
    }
    return {"parameters": parameters, "config": config or {}, "metadata": TORSH_METADATA}


def samples():
    tensors = {"w": np.arange(12, dtype="f4").reshape(3, 4), "b": np.ones(2, "f4")}
    tree = {
        "tensorplay.layout": '{"a":{"__tensor__":"w"},"t":{"__tuple__":[{"__tensor__":"w"},{"__dict__":[["k",1]]}]}}',
        "tensorplay.tensor_devices": '{"w":"cuda:0"}',
        "lists": struct.pack("<IIQIQ2h", 12, 12, 1, 3, 2, -1, 5),
    }
    return {
        "mega": with_overlay(mega(tensors, tree, checksum=1), {"note": "signed"}),
        "mega-zstd": mega(tensors, zstd=True, width=4),
        "mega-chunks": mega({"w": tensors["w"]}, zstd=True, width=2, checksum=2, chunk=20),
        "mega-kv": mega_kv(tensors["w"]),
        "torsh-binary": torsh_binary(tensors),
        "torsh-binary-config": torsh_binary(tensors, b"\x01\x06epochs\xc8"),
        "torsh-json": json.dumps(torsh_state(tensors, {"betas": [0.9, 0.99]})).encode(),
    }
