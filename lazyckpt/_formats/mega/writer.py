"""The layout of a MEGA file, with a checksum for each tensor and tensorplay's picture of the structure."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyckpt._base.limits import Limits
from lazyckpt._formats.mega import header
from lazyckpt._formats.mega.tensorplay import MARKS
from lazyckpt._formats.safetensors import dtype_code
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.streams.range import new_hash
from lazyckpt._tree.unfolding import Unfolding

_LACKING = ("C64", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_PAYLOAD_ALIGNMENT = 4096
_MAX_ALIGNMENT = 1 << 26
_TENSOR_ALIGNMENT = 64  # so that each can be mapped
_CODE_OF = {letter: code for code, letter in header.SCALARS.items()}
#: Keys that describe the bytes of the file from which the metadata came.
_STALE = (
    *(f"mega.{key}." for key in ("hash", "trust", "shard", "payload", "tensor", "tensor_info", "layout")),
    *(f"tensorplay.{key}" for key in ("container", "layout", "byteorder", "tensor_devices", "tensor_checksums")),
    *header.TABLES,
    "mega.artifact.kind",
    "megakv.",
)


class Mega(FileWriter):
    nested = True
    shardable = True
    takes_metadata = True

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        spelled = dtype_code(dtype, (1,))
        return spelled is not None and spelled[0] not in _LACKING

    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        if odd := [key for key in metadata if not isinstance(key, str)]:
            raise TypeError(f"the keys of MEGA metadata must be text, which {odd[0]!r} is not")
        return obj, {key: _plain(value) for key, value in metadata.items() if not key.startswith(_STALE)}

    @classmethod
    def index(cls, whole: OutputContents, weight_map: dict[str, str], stem: str, max_shard_size: int) -> dict[str, Any]:
        index = super().index(whole, weight_map, stem, max_shard_size)
        index["metadata"] |= {"format": "mega-sharded-index-v1", "basename": stem, "max_shard_size": max_shard_size}
        return index | {"shards": {file: file for file in weight_map.values()}}

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        metadata = {"general.alignment": _PAYLOAD_ALIGNMENT, **contents.metadata}
        alignment = metadata["general.alignment"]
        if isinstance(alignment, str) and alignment.isdecimal():  # as from a command line
            alignment = metadata["general.alignment"] = int(alignment)
        if type(alignment) is not int or not 0 < alignment <= _MAX_ALIGNMENT:
            raise ValueError(f"general.alignment must be a whole number from 1 to {_MAX_ALIGNMENT:,}")
        self._algorithm = "sha256" if metadata.get("tensorplay.checksum") == "sha256" else "crc32"
        metadata |= {"mega.tensor_info.format": "self_describing", "tensorplay.checksum": self._algorithm}
        if contents.shard:
            metadata |= dict(zip(("mega.shard.index", "mega.shard.count"), contents.shard))
        self._tensors, tree = contents.tensors, contents.tree
        # A flat dict keeps a copy under each name, since megatensors knows nothing of the layout.
        if not isinstance(tree, Mapping) or not all(
            isinstance(key, str) and isinstance(value, TensorToWrite) for key, value in tree.items()
        ):
            layout = _TreeLayout(contents)
            self._tensors = layout.tensors
            metadata |= {"tensorplay.container": "tree", "tensorplay.layout": layout.text}
        self._header = bytearray(header.START.pack(header.MAGIC, 1, len(self._tensors), len(metadata)))
        for key, value in metadata.items():
            self._header += _text(key, 8) + _typed(key, value)
        self._slots = self._add_directory()
        self._header += bytes(-len(self._header) % alignment)

    def _add_directory(self) -> list[int]:
        """Gives the place of each tensor's checksum in the header."""
        slots, offset = [], 0
        for name, tensor in self._tensors.items():
            spelled = dtype_code(tensor.dtype, tensor.shape)
            if spelled is None:
                raise TypeError(f"tensor {name!r} is a {tensor.dtype.name} scalar, which MEGA cannot hold")
            code, shape = spelled
            offset += -offset % _TENSOR_ALIGNMENT
            self._header += _text(name, 4)
            self._header += struct.pack(f"<II{len(shape)}Q", header.HAS_CHECKSUM, len(shape), *reversed(shape))
            self._header += _text(code, 4)
            self._header += struct.pack("<QI32x", offset, header.CRC32 if self._algorithm == "crc32" else header.SHA256)
            slots.append(len(self._header) - 32)
            offset += tensor.nbytes
        return slots

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        tensors, start = list(self._tensors.values()), output.position
        rehearsed = None if output.can_patch else self._signed(self._pass(None, stream, tensors))
        output.write(rehearsed or self._header)
        final = self._signed(self._pass(output, stream, tensors))
        if rehearsed is None:
            output.patch(start, final)
        elif rehearsed != final:
            raise ValueError("a tensor changed between being checksummed and being written; save to a local file")

    def _pass(self, output: OutputFile | None, stream: TensorStream, tensors: list[TensorToWrite]) -> list[bytes]:
        """The tensors' checksums. With an `output`, the tensors are written too."""
        digests, offset = [], 0
        for tensor, chunks in stream(tensors, rehearsal=output is None):
            hasher, gap = new_hash(self._algorithm), -offset % _TENSOR_ALIGNMENT
            if output:
                output.write(bytes(gap))
            for chunk in chunks:
                hasher.update(chunk)
                if output:
                    output.write_borrowed(chunk)
            offset += gap + tensor.nbytes
            digest = bytes.fromhex(hasher.hexdigest())
            digests.append(digest[::-1] if self._algorithm == "crc32" else digest)
        return digests

    def _signed(self, digests: list[bytes]) -> bytearray:
        signed = self._header.copy()
        for slot, digest in zip(self._slots, digests):
            signed[slot : slot + len(digest)] = digest
        return signed


class _TreeLayout:
    """A structure as tensorplay's JSON, and the tensors that it refers to. Tied tensors appear once."""

    def __init__(self, contents: OutputContents) -> None:
        self._names: dict[Any, str] = {}
        self.tensors: dict[str, TensorToWrite] = {}
        for name, tensor in contents.tensors.items():
            if tensor.identity not in self._names:
                stored = self._names[tensor.identity] = "0" if tensor is contents.tree else name
                self.tensors[stored] = tensor
        self._walk = Unfolding(Limits().max_depth)
        self.text = json.dumps(self._encode(contents.tree, ""), separators=(",", ":"))

    def _encode(self, node: Any, path: str) -> Any:
        self._walk.count(node)
        if isinstance(node, TensorToWrite):
            return {"__tensor__": self._names[node.identity]}
        node = _plain(node)
        if node is None or isinstance(node, bool | int | float | str):
            return node
        where = repr(path.removesuffix("."))
        if not isinstance(node, Mapping | list | tuple):
            raise TypeError(f"{where} is of type {type(node).__name__}, which MEGA cannot hold; leave it out")
        if not self._walk.can_enter(node):
            raise ValueError(f"{where} contains itself or is nested too deeply, which MEGA cannot hold")
        with self._walk.within(node):
            if not isinstance(node, Mapping):
                items = [self._encode(item, f"{path}{n}.") for n, item in enumerate(node)]
                return {"__tuple__": items} if isinstance(node, tuple) else items
            encoded = {}
            for key, value in node.items():
                if not isinstance(key, str):
                    raise TypeError(f"{where} has a key of type {type(key).__name__}, and MEGA's keys are text")
                self._walk.count(key)
                encoded[key] = self._encode(value, f"{path}{key[:200]}.")
        return {"__dict__": list(encoded.items())} if len(encoded) == 1 and encoded.keys() & MARKS else encoded


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value


def _text(text: str, width: int) -> bytes:
    data = text.encode()
    return len(data).to_bytes(width, "little") + data


def _typed(key: str, value: Any) -> bytes:
    """A metadata value after its type code. What has no type becomes JSON text, as in tensorplay."""
    encoded = _values([value])
    if encoded is None:
        try:
            encoded = header.TEXT, _text(json.dumps(value, separators=(",", ":")), 8)
        except TypeError as error:
            raise TypeError(f"MEGA cannot hold the metadata {key!r}: {error}") from None
    return encoded[0].to_bytes(4, "little") + encoded[1]


def _values(values: Any) -> tuple[int, bytes] | None:
    """The type code that all the items share, and their bytes."""
    kinds = set(map(type, values))
    if all(issubclass(kind, str) for kind in kinds):
        return header.TEXT, b"".join(_text(value, 8) for value in values)
    if kinds <= {list, tuple}:
        arrays = [each for value in values if (each := _values(value))]
        parts = (struct.pack("<IQ", code, len(value)) + data for value, (code, data) in zip(values, arrays))
        return (header.ARRAY, b"".join(parts)) if len(arrays) == len(values) else None
    for letter in {bool: "?", int: "IQq", float: "d"}.get(kinds.pop(), "") if len(kinds) == 1 else "":
        try:
            return _CODE_OF[letter], struct.pack(f"<{len(values)}{letter}", *values)
        except struct.error:
            continue
    return None
