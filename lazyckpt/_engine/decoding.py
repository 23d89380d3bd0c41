"""Copies of encoded records: cut into portions, and decoded side by side."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from lazyckpt._engine.copies import Advance, Copy, store
from lazyckpt._errors import blame
from lazyckpt._index.view import blocks
from lazyckpt._threads import run_parallel

_DECODE_ELEMENTS = 1 << 20


def decode_all(
    copies: list[Copy], fetch: Callable[..., list[np.ndarray]], advance: Advance | None, workers: int | None
) -> None:
    """The copies are in box order. `fetch` is the engine's, with which an encoding reads its parts."""
    queues: list[list[Copy]] = []
    advised = os.cpu_count() or 1
    for copy in copies:
        view, target = copy.view, copy.target
        encoding = view.record.encoding
        assert encoding is not None
        costs = [source.costs for source in view.record.sources()]
        advised = max([advised, *(each.workers for each in costs)])
        most = encoding.portion(_DECODE_ELEMENTS) if encoding.divisible else target.size
        parts = [Copy(view.index(block), target[(*block, ...)], copy.convert) for block in blocks(target.shape, most)]
        queues += [parts] if any(each.sequential for each in costs) else [[part] for part in parts]
    workers = workers or advised

    def work(queue: list[Copy]) -> None:
        for part in queue:
            record, name, box = part.view.record, part.view.name, part.view.box
            assert record.encoding is not None
            rank = len(record.shape)
            with blame(record.file, name):
                read = partial(fetch, name=name, workers=max(1, workers // len(queues)))
                values = record.encoding.decode(box[:rank], read)
            added_axes = tuple(range(rank, len(box)))
            store(np.expand_dims(values, added_axes), part.target, part.convert)
            if advance:
                advance(part.target.nbytes)

    run_parallel(work, queues, workers)
