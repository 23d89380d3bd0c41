"""A formula in which each element follows from the elements at the same position in its parts."""

from collections.abc import Sequence

from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import Box, Record, Shape

_MAX_BATCH = 3 << 20  # elements of all the parts together
_MIN_BATCH = 1 << 17  # elements of each, below which each read would cost more than its bytes


class Elementwise(Formula):
    """The parts' shapes broadcast to the result's, as in numpy. A subclass has only to `compute`."""

    def __init__(self, parts: Sequence[Record]) -> None:
        self.parts = tuple(parts)
        self.has_values = all(part.has_values for part in parts)
        self.divisible = all(part.encoding.divisible for part in parts if part.encoding)

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(part, broadcast_box(box, part.shape)) for part in self.parts]

    def batch_size(self, usual: int) -> int:
        own = min(usual, max(_MIN_BATCH, _MAX_BATCH // len(self.parts)))
        return max(part.encoding.batch_size(own) if part.encoding else own for part in self.parts)

    def check_readable(self) -> None:
        for part in self.parts:
            part.check_readable()

    def stored(self) -> tuple[Record, ...]:
        return ()


def broadcast_box(box: Box, shape: Shape) -> Box:
    """The box of a tensor of this shape that goes with a box of the shape that it broadcasts to."""
    return tuple(range(1) if length == 1 else index for index, length in zip(box[len(box) - len(shape) :], shape))
