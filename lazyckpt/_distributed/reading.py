"""Executing the read tasks of all ranks, so that what several of them want is read by one and passed on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyckpt._base.prefetch import prefetch
from lazyckpt._base.progress import progress_bar
from lazyckpt._distributed.assign import RecordLayout, SharedRead, Want, assign
from lazyckpt._distributed.boxes import Places, are_slices, overlap
from lazyckpt._distributed.group import Group, Part
from lazyckpt._distributed.identity import Identities
from lazyckpt._engine.copies import Convert, RunCopies, store
from lazyckpt._engine.decode import new_copies
from lazyckpt._engine.fill import fill
from lazyckpt._engine.gpu.slots import DeviceCopies
from lazyckpt._frameworks.base import ReadTask, combined, execute
from lazyckpt._frameworks.torch.tensors import wrap
from lazyckpt._index.records import as_numpy_index
from lazyckpt._index.view import View
from lazyckpt._storage.pages import memory_at


class _WantedView(NamedTuple):
    """A view that this rank wants. `put` stores values at some places in it, and `alone` reads it without help."""

    view: View
    put: Callable[[Places, np.ndarray], None]
    alone: ReadTask


def execute_together(tasks: Sequence[ReadTask], asked: Iterable[View], group: Group, progress: bool) -> list[Any]:
    """`execute`, on all ranks at once. The tasks are for the `asked` views, or for parts of them."""
    identities = Identities()
    descriptions: dict[str, set[str]] = defaultdict(set)
    for view in asked:
        descriptions[f"tensor {view.name!r}"].add(f"in {identities.files_of(view.record) or 'memory'}")
    group.check_same("reading", {name: " and ".join(sorted(each)) for name, each in descriptions.items()})

    task = combined(tasks)
    targets = [target for target in _targets(task) if target.view.size]
    known = [identities.of(target.view.record) for target in targets]
    rounds = _agree_on_rounds(targets, known, group)
    shared = {piece.identity for share in rounds for pieces in share for piece in pieces}
    views = {identity: target.view for identity, target in zip(known, targets) if identity in shared}
    total = sum(_nbytes(target.view) for identity, target in zip(known, targets) if identity in shared)
    with progress_bar(progress and total > 0, "Reading together", total) as advance:
        _read_rounds(rounds, views, targets, group, advance)
    execute([target.alone for identity, target in zip(known, targets) if identity not in shared], progress)
    group.gather("done reading")
    return task.finish()


def _nbytes(view: View) -> int:
    return view.size * view.record.dtype.itemsize


def _agree_on_rounds(
    targets: list[_WantedView], known: list[bytes | None], group: Group
) -> list[list[list[SharedRead]]]:
    mine = [
        (identity, RecordLayout.of(view.record), Want(group.rank, number, view.box[: len(view.record.shape)]))
        for number, (identity, (view, _, _)) in enumerate(zip(known, targets))
        if identity is not None
    ]
    layouts: dict[bytes, RecordLayout] = {}
    wants: dict[bytes, list[Want]] = defaultdict(list)
    for theirs in group.gather("planning a read", mine):
        for identity, layout, want in theirs:
            layouts.setdefault(identity, layout)
            wants[identity].append(want)
    return assign(layouts, wants, group.size)


def _read_rounds(
    rounds: list[list[list[SharedRead]]],
    views: dict[Any, View],
    targets: list[_WantedView],
    group: Group,
    advance: Callable[[int], None],
) -> None:
    """Read and exchange the rounds. The next round is read while one is exchanged."""

    def read(pieces: list[SharedRead]) -> list[np.ndarray]:
        copies = [
            new_copies([(views[each.identity].record, each.box)], views[each.identity].name)[0] for each in pieces
        ]
        fill(copies)
        return [copy.target for copy in copies]

    def receive(target: _WantedView, places: Places, values: np.ndarray) -> None:
        target.put(*_in_view_order(target.view, places, values))
        advance(values.nbytes)

    with closing(prefetch(read, rounds[group.rank], lambda pieces: 1, 2)) as own_rounds:  # two rounds at a time
        for by_reader in zip_longest(*rounds, fillvalue=list[SharedRead]()):
            arrays = next(own_rounds, [])
            sends: list[list[Part]] = [[] for _ in range(group.size)]
            receives: list[list[Part]] = [[] for _ in range(group.size)]
            for piece, array in zip(by_reader[group.rank], arrays):
                for want in piece.wants:
                    if common := overlap(want.box, piece.box):
                        sends[want.rank].append(Part(common.shape, array.dtype, partial(_take, array, common.in_held)))
            for reader, pieces in enumerate(by_reader):
                for piece in pieces:
                    for want in piece.wants:
                        if want.rank == group.rank and (common := overlap(want.box, piece.box)):
                            target = targets[want.number]
                            move = partial(receive, target, common.in_wanted)
                            receives[reader].append(Part(common.shape, target.view.record.dtype.storage_dtype, move))
            group.exchange(sends, receives)
            del arrays, sends


def _take(array: np.ndarray, places: Places, out: np.ndarray) -> None:
    np.copyto(out, array[as_numpy_index(places)])


def _in_view_order(view: View, places: Places, values: np.ndarray) -> tuple[Places, np.ndarray]:
    """Convert from the axes of the record to those of the view, which may drop, move and add axes."""
    added = [len(index) for index in view.box[values.ndim :]]
    places = (*places, *(slice(0, length) for length in added))
    values = np.broadcast_to(values[(..., *[None] * len(added))], (*values.shape, *added))
    return tuple(places[axis] for axis in view.axes), view.in_view_order(values)


def _targets(task: ReadTask) -> Iterator[_WantedView]:
    for copy in task.copies:
        yield _WantedView(copy.view, partial(_put, copy.target, copy.convert), ReadTask([copy], list))
    for runs in task.runs:
        for view, address in zip(runs.views, runs.addresses):
            array = np.ndarray(view.shape, view.record.dtype.storage_dtype, memory_at(address, runs.length))
            alone = RunCopies([view], runs.start, runs.length, [address], runs.owner)
            yield _WantedView(view, partial(_put, array, None), ReadTask([], list, runs=[alone]))
    for copies in task.device_copies:
        for row, view in enumerate(copies.views):
            one = copies.only([row])
            yield _WantedView(view, partial(_put_on_device, one), ReadTask([], list, [one]))


def _put(target: np.ndarray, convert: Convert | None, places: Places, values: np.ndarray) -> None:
    if are_slices(places):
        store(values, target[as_numpy_index(places)], convert)
    else:
        converted = np.empty(values.shape, target.dtype)
        store(values, converted, convert)
        target[as_numpy_index(places)] = converted


def _put_on_device(copies: DeviceCopies, places: Places, values: np.ndarray) -> None:
    target, converted = copies.targets[0], np.empty(values.shape, copies.dtype.storage_dtype)
    store(values, converted, copies.convert)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target[as_numpy_index(places)] = wrap(converted, copies.dtype).to(target.device).to(target.dtype)
