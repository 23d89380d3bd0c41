"""torch's lazy conjugate and negative views."""

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import Box, Record


class SignBits(Formula):
    """The stored values, conjugated or negated or both."""

    def __init__(self, stored: Record, conj: bool, neg: bool) -> None:
        if stored.dtype.is_packed and stored.dtype.name != "complex32":
            raise FormatError(f"a {stored.dtype.name} tensor cannot be a negative view")
        self.parts = (stored,)
        self.conj = conj
        self.neg = neg

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        dtype, (stored,) = self.parts[0].dtype, arrays
        values = stored.view(dtype.numpy)
        if dtype.name == "complex32":
            real, imag = values["real"], values["imag"]
        elif values.dtype.kind == "c":
            real, imag = values.real, values.imag
        else:
            real, imag = values, None
        if self.neg and values.dtype.kind != "b":
            np.negative(real, out=real)
        if imag is not None and self.neg != self.conj:
            np.negative(imag, out=imag)
        return stored
