"""The layout of a safetensors file."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import msgspec

from lazyckpt._formats.safetensors import dtype_code
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._storage.output import OutputFile

_MAX_HEADER = 100_000_000  # the reference reader's


class Safetensors(FileWriter):
    shardable = True
    takes_metadata = True

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return dtype_code(dtype, (1,)) is not None

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        tensors, metadata = contents.tensors, {"format": "pt", **contents.metadata}
        for key, value in metadata.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise TypeError(f"safetensors metadata must map strings to strings, which {key!r}: {value!r} does not")
        if "__metadata__" in tensors:
            raise ValueError("safetensors reserves the name '__metadata__'; rename that tensor")
        self._metadata = metadata
        self._order = _aligned(tensors.values())
        self._header = self._header_for(self._order)

    def _header_for(self, order: list[TensorToWrite]) -> bytes:
        """The header of a file whose tensors lie in this order. It lists them in the caller's."""
        offsets = dict(zip(order, accumulate((tensor.nbytes for tensor in order), initial=0)))
        header: dict[str, Any] = {"__metadata__": self._metadata}
        for name, tensor in self.contents.tensors.items():
            spelled = dtype_code(tensor.dtype, tensor.shape)
            if spelled is None:
                raise TypeError(f"tensor {name!r} is a {tensor.dtype.name} scalar, which safetensors cannot hold")
            (code, shape), offset = spelled, offsets[tensor]
            header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + tensor.nbytes)}
        return encode_header(header)

    def expected_size(self) -> int:
        return len(self._header) + self.contents.nbytes

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        order = _aligned(stream.arrange(output, self._order))
        stream.write(output, self._header if order == self._order else self._header_for(order), order)


def encode_header(entries: dict[str, Any]) -> bytes:
    """All that comes before the first tensor."""
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > _MAX_HEADER:
        raise ValueError(f"safetensors does not read a header of {len(text):,} bytes; set a maximum shard size")
    return len(text).to_bytes(8, "little") + text


def _aligned(tensors: Iterable[TensorToWrite]) -> list[TensorToWrite]:
    """The tensors with the widest types first, which aligns them all."""
    return sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
