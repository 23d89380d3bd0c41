"""Copies of patched records: the base is read into the target where that can be, and is patched there."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from lazyckpt._base.errors import blame
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import check_cancelled
from lazyckpt._engine.copies import Advance, Copy, store
from lazyckpt._engine.jobs import PoolJob
from lazyckpt._engine.memory import empty
from lazyckpt._index.encodings.patched import Patched
from lazyckpt._index.records import Record
from lazyckpt._index.view import View

_BATCH_BYTES, _BATCH_COPIES = 8 * MIB, 1024  # what one plan fetches


class Patching:
    """The patched copies of one load, in box order and ascending. One job does all those of a tensor, in order."""

    def __init__(self, pieces: Iterable[Copy], fill: Callable[..., None], advance: Advance | None) -> None:
        self._fill, self._advance = fill, advance
        of_tensor: dict[Patched, list[Copy]] = {}
        for piece in pieces:
            of_tensor.setdefault(_encoding(piece), []).append(piece)
        for encoding, its_pieces in of_tensor.items():
            its_pieces.sort(key=lambda piece: encoding.first_of(piece.view.box))
        groups = batched(of_tensor.values(), _size_of, _BATCH_BYTES, _BATCH_COPIES)
        self._groups = [list(chain.from_iterable(group)) for group in groups]

    def __len__(self) -> int:
        return len(self._groups)

    def jobs(self, workers: int) -> Iterator[PoolJob]:
        """Each job reads with its share of the threads. One that has more than an even share starts first."""
        sizes = list(map(_size_of, self._groups))
        total = sum(sizes)
        shares = [math.ceil(workers * size / total) for size in sizes]
        for share, group in sorted(zip(shares, self._groups), key=lambda pair: -pair[0]):
            yield partial(self._run, group, share)

    def _run(self, pieces: list[Copy], workers: int) -> None:
        for batch in batched(pieces, lambda piece: _size_of([piece]), _BATCH_BYTES):
            check_cancelled()
            reads = list(map(_reads, batch))
            self._fill(list(chain.from_iterable(reads)), workers=workers)
            for piece, (base, *parts) in zip(batch, reads):
                with blame(piece.view.record.file, piece.view.name):
                    _encoding(piece).patch(piece.view.box, base.target, [part.target for part in parts])
                if base.target is not piece.target:
                    store(base.target, piece.target, piece.convert)
                if self._advance:
                    self._advance(piece.target.nbytes)


def is_patched_in_place(copy: Copy) -> bool:
    """Whether a copy needs no temporary, and so need not be cut into pieces."""
    target = copy.target
    return copy.convert is None and target.dtype == copy.view.record.dtype.storage_dtype and target.flags.c_contiguous


def _reads(piece: Copy) -> list[Copy]:
    """The copy of a piece's base, and then those of the patches that are fetched with it."""
    view, encoding = piece.view, _encoding(piece)
    in_place = is_patched_in_place(piece)
    with blame(view.record.file, view.name):
        values = piece.target if in_place else empty(piece.target.shape, view.record.dtype.storage_dtype)
    base = Copy(View.of_box(encoding.base, view.name, view.box), values)
    return [base, *(_copy_of(part, view.name) for part in encoding.needs(view.box))]


def _copy_of(part: Record, name: str) -> Copy:
    return Copy(View.whole(part, name), empty(part.shape, part.dtype.storage_dtype))


def _encoding(copy: Copy) -> Patched:
    encoding = copy.view.record.encoding
    assert isinstance(encoding, Patched)
    return encoding


def _size_of(pieces: Sequence[Copy]) -> int:
    fetched = sum(part.nbytes for piece in pieces for part in _encoding(piece).needs(piece.view.box))
    return fetched + sum(piece.target.size * piece.view.record.dtype.itemsize for piece in pieces)
