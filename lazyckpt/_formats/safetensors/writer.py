"""The layout of a safetensors file."""

from typing import Any

import msgspec

from lazyckpt._formats.safetensors import dtype_code
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream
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
        # The widest types go first, which aligns every tensor. The header keeps the caller's order.
        self._order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": metadata, **dict.fromkeys(tensors)}
        offset = 0
        for name in self._order:
            tensor = tensors[name]
            spelled = dtype_code(tensor.dtype, tensor.shape)
            if spelled is None:
                raise TypeError(f"tensor {name!r} is a {tensor.dtype.name} scalar, which safetensors cannot hold")
            code, shape = spelled
            header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + tensor.nbytes)}
            offset += tensor.nbytes
        text = msgspec.json.encode(header)
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > _MAX_HEADER:
            raise ValueError(f"safetensors does not read a header of {len(text):,} bytes; set a maximum shard size")
        self._header = len(text).to_bytes(8, "little") + text

    def expected_size(self) -> int:
        return len(self._header) + self.contents.nbytes

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        stream.write(output, self._header, (self.contents.tensors[name] for name in self._order))
