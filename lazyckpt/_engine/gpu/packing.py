"""Buffers for what is not stored as it is wanted, and so is gathered, swapped, cast or decoded into them. No I/O."""

from collections.abc import Iterable, Iterator

import torch

from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._engine.gpu.slots import FEW, BufferPlan, BufferSlot, DeviceCopies
from lazyckpt._engine.memory import ALIGNMENT, phase_of
from lazyckpt._index.records import c_strides
from lazyckpt._index.view import View, blocks
from lazyckpt._storage.pages import PAGE
from lazyckpt._storage.source import Source

#: Buffers that one reader takes in order.
Queue = list[BufferPlan]


def fits_pool(kind: DeviceCopies) -> bool:
    """Whether the views can be cut into parts that each fit a buffer."""
    return _least_part(kind.views[0]) * kind.dtype.itemsize <= kind.copier.pool.size - PAGE and _is_divisible(
        kind.views[0]
    )


def _is_divisible(view: View) -> bool:
    encoding = view.record.encoding
    return encoding is None or encoding.divisible


def _least_part(view: View) -> int:
    """The fewest elements in a part. A smaller part would decode some of the same bytes as its neighbour."""
    encoding = view.record.encoding
    if encoding is None:
        return 1
    return min(view.size, encoding.batch_size(1)) if encoding.divisible else view.size


def pack(copier: DeviceCopier, kinds: Iterable[DeviceCopies]) -> list[Queue]:
    """Pack the copies into buffers, in the files' order."""
    size = copier.pool.size
    plans: list[BufferPlan] = []
    for whole, tensor, kind in _in_file_order(kinds):
        dtype, itemsize = getattr(torch, kind.dtype.name), kind.dtype.itemsize
        for view, target in _parts(*_as_stored(whole, tensor), (size - PAGE) // itemsize):
            nbytes, used = view.size * itemsize, plans[-1].size if plans else size
            phase = phase_of(view, nbytes)
            phase, step = (0, ALIGNMENT) if phase is None or phase % ALIGNMENT else (phase, PAGE)
            start = used + (phase - used) % step
            if start + nbytes > size:
                plans.append(BufferPlan(copier))
                start = phase % step
            plan = plans[-1]
            plan.size = start + nbytes
            plan.gathers.append((view, kind.dtype.storage_dtype, start, kind.convert))
            plan.slots.append(BufferSlot((target,), dtype, view.shape, c_strides(view.shape, 1), start // itemsize))
            plan.is_staged |= len(plan.slots) > FEW or target.dtype != dtype or not target.is_contiguous()
    return _queues(plans)


def _in_file_order(kinds: Iterable[DeviceCopies]) -> list[tuple[View, torch.Tensor, DeviceCopies]]:
    ranks: dict[Source, int] = {}

    def position(view: View) -> tuple[int, int]:
        record = view.record
        while record.encoding and record.encoding.parts:
            record = record.encoding.parts[0]
        if record.blob is None:
            return -1, 0
        return ranks.setdefault(record.blob.source, len(ranks)), record.blob.offset + record.offset

    copies = [(view, target, kind) for kind in kinds for view, target in zip(kind.views, kind.targets)]
    return sorted(copies, key=lambda copy: position(copy[0]))


def _as_stored(view: View, target: torch.Tensor) -> tuple[View, torch.Tensor]:
    """Put the axes of both in the file's order, so that each part is one range and the device permutes it."""
    if view.record.strides is None and list(view.axes) == sorted(view.axes):
        return view, target
    strides = view.record.byte_strides + (0,) * len(view.box)
    order = sorted(range(len(view.axes)), key=lambda n: -strides[view.axes[n]])
    return View(view.record, view.name, view.box, tuple(view.axes[n] for n in order)), target.permute(order)


def _parts(view: View, target: torch.Tensor, elements: int) -> Iterator[tuple[View, torch.Tensor]]:
    if view.size <= elements or not _is_divisible(view):
        yield view, target
        return
    least = _least_part(view)
    for block in blocks(view.shape, max(least, elements - elements % least)):
        yield view.index(block), target[block]


def _queues(plans: list[BufferPlan]) -> list[Queue]:
    """Buffers that draw on one compressed stream stay together, since it can only be read forward."""
    queues: list[Queue] = []
    before: set[object] = set()
    for plan in plans:
        records = [view.record for view, *_ in plan.gathers]
        streams: set[object] = {source for record in records for source in record.sources() if source.costs.sequential}
        streams.update(*(record.ordered_encodings() for record in records))
        if streams & before:
            queues[-1].append(plan)
        else:
            queues.append([plan])
        before = streams
    return queues
