"""The layout of an npy file."""

from contextlib import suppress

import numpy as np

from lazyckpt._formats.npy import MAGIC
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._storage.output import OutputFile


def numpy_holds(dtype: DType) -> bool:
    """Whether npy holds the type. numpy would write those of ml_dtypes as bytes of no type, and read them back so."""
    return not dtype.in_ml_dtypes and not dtype.is_packed and dtype.storage_dtype.isbuiltin != 2


def descr(tensor: TensorToWrite) -> object:
    dtype = tensor.dtype.storage_dtype.newbyteorder("<")
    with suppress(ValueError, TypeError):
        described = np.lib.format.dtype_to_descr(dtype)
        if np.lib.format.descr_to_dtype(described) == dtype and (dtype.itemsize or 0 in tensor.shape):
            return described
    raise TypeError(f"tensor {tensor.name!r} is {tensor.dtype.name}, which an npy header cannot describe")


def header(described: object, shape: tuple[int, ...]) -> bytes:
    """The header, padded so that the elements start at a multiple of 64."""
    text = f"{{'descr': {described!r}, 'fortran_order': False, 'shape': {tuple(map(int, shape))!r}, }}"
    data = text.encode()
    version = 3 if not text.isascii() else 1 if len(data) < 0xFFFF - 64 else 2
    width = 2 if version == 1 else 4
    data += b" " * (-(len(MAGIC) + 2 + width + len(data) + 1) % 64) + b"\n"
    return MAGIC + bytes([version, 0]) + len(data).to_bytes(width, "little") + data


class Npy(FileWriter):
    holds = staticmethod(numpy_holds)

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        if len(contents.tensors) != 1:
            raise ValueError(f"npy holds one tensor, and there are {len(contents.tensors):,}; select one, or use npz")
        (self._tensor,) = contents.tensors.values()
        self._header = header(descr(self._tensor), self._tensor.shape)

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        stream.write(output, self._header, [self._tensor])
