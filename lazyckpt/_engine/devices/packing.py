"""From deliveries to batches that each fit a buffer. No I/O."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

import msgspec
from msgspec.structs import replace

from lazyckpt._engine.devices.copier import Delivery, DeviceCopier
from lazyckpt._engine.memory import phase_of
from lazyckpt._index.view import View, blocks
from lazyckpt._storage.base import Source
from lazyckpt._storage.pages import PAGE

_ALIGNMENT = 64


class BufferSlot(msgspec.Struct, gc=False):
    """A delivery, or a part of one, and the bytes of a buffer that it passes through."""

    delivery: Delivery
    start: int
    end: int


class Batch(msgspec.Struct, gc=False):
    copier: DeviceCopier
    slots: list[BufferSlot]

    @property
    def size(self) -> int:
        return self.slots[-1].end


#: Batches that one reader takes in order.
Queue = list[Batch]


def is_divisible(delivery: Delivery) -> bool:
    encoding = delivery.view.record.encoding
    return encoding is None or encoding.divisible


def pack(deliveries: Iterable[Delivery]) -> list[Queue]:
    """Each device's batches follow the files' order, and the devices take turns."""
    by_copier: dict[DeviceCopier, list[Delivery]] = {}
    for delivery in deliveries:
        by_copier.setdefault(delivery.copier, []).append(delivery)
    each = [_queues(_batches(copier, _in_file_order(bound))) for copier, bound in by_copier.items()]
    return [queue for turn in zip_longest(*each) for queue in turn if queue]


def _in_file_order(deliveries: list[Delivery]) -> list[Delivery]:
    ranks: dict[Source, int] = {}

    def position(delivery: Delivery) -> tuple[int, int]:
        record = delivery.view.record
        while record.encoding and record.encoding.parts:
            record = record.encoding.parts[0]
        if record.blob is None:
            return -1, 0
        return ranks.setdefault(record.blob.source, len(ranks)), record.blob.offset + record.offset

    return sorted(deliveries, key=position)


def _batches(copier: DeviceCopier, deliveries: list[Delivery]) -> list[Batch]:
    size = copier.pool.size
    batches: list[Batch] = []
    used = size
    for delivery in deliveries:
        for part in _parts(_as_stored(delivery), size - PAGE):
            nbytes = part.view.size * part.dtype.itemsize
            phase = phase_of(part.view, nbytes)
            phase, step = (0, _ALIGNMENT) if phase is None or phase % _ALIGNMENT else (phase, PAGE)
            start = used + (phase - used) % step
            if start + nbytes > size:
                batches.append(Batch(copier, []))
                start = phase % step
            used = start + nbytes
            batches[-1].slots.append(BufferSlot(part, start, used))
    return batches


def _as_stored(delivery: Delivery) -> Delivery:
    """With its axes in the file's order, so that each part is one range, and the device does the permuting."""
    view = delivery.view
    if view.record.strides is None and list(view.axes) == sorted(view.axes):
        return delivery
    strides = view.record.byte_strides + (0,) * len(view.box)
    order = sorted(range(len(view.axes)), key=lambda n: -strides[view.axes[n]])
    turned = View(view.record, view.name, view.box, tuple(view.axes[n] for n in order))
    return replace(delivery, view=turned, target=delivery.target.permute(order))


def _parts(delivery: Delivery, most: int) -> Iterator[Delivery]:
    view, elements = delivery.view, most // delivery.dtype.itemsize
    if view.size <= elements or not is_divisible(delivery):
        yield delivery
        return
    for block in blocks(view.shape, elements):
        yield replace(delivery, view=view.index(block), target=delivery.target[block])


def _queues(batches: list[Batch]) -> list[Queue]:
    """Batches that draw on one compressed stream stay together, since it can only be read forward."""
    queues: list[Queue] = []
    before: set[Source] = set()
    for batch in batches:
        streams = {source for source in sources(batch) if source.costs.sequential}
        if streams & before:
            queues[-1].append(batch)
        else:
            queues.append([batch])
        before = streams
    return queues


def sources(batch: Batch) -> set[Source]:
    return {source for slot in batch.slots for source in slot.delivery.view.record.sources()}
