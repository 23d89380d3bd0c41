"""The layout of a safetensors file."""

from collections.abc import Mapping
from typing import Any

import msgspec

from lazyckpt._formats.safetensors import CODES
from lazyckpt._writers.tensors import Outgoing

_CODE_OF = {name: code for code, name in CODES.items()} | {"float4_e2m1fn_x2": "F4"}


def lay_out(tensors: Mapping[str, Outgoing], metadata: Mapping[str, str] | None) -> tuple[bytes, list[Outgoing]]:
    """The header, and the tensors in the order that they follow it."""
    metadata = {"format": "pt", **(metadata or {})}
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("safetensors metadata must map strings to strings")
    if "__metadata__" in tensors:
        raise ValueError("safetensors reserves the name '__metadata__'; rename that tensor")
    # The widest types go first, which aligns every tensor. The header keeps the caller's order.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": metadata, **dict.fromkeys(tensors)}
    offset = 0
    for name in order:
        tensor = tensors[name]
        code, shape = _CODE_OF.get(tensor.dtype.name), tensor.shape
        if code is None or (code == "F4" and not shape):
            raise TypeError(f"tensor {name!r} is {tensor.dtype.name}, which safetensors cannot hold")
        shape = (*shape[:-1], shape[-1] * 2) if code == "F4" else shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + tensor.nbytes)}
        offset += tensor.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text, [tensors[name] for name in order]
