"""The one transfer to devices: readers fill host buffers while the copies of earlier ones are under way."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from lazyckpt._engine.copies import Advance, Copy
from lazyckpt._engine.devices.copier import Delivery
from lazyckpt._engine.devices.packing import Batch, Queue, is_divisible, pack, sources
from lazyckpt._engine.devices.pool import Buffer, Event
from lazyckpt._engine.memory import empty
from lazyckpt._engine.reading import fill
from lazyckpt._errors import blame
from lazyckpt._threads import check_cancelled, run_parallel

_FEW = 4  # more tensors than this in a buffer cross in one copy, and are dealt out on the device


def deliver(deliveries: Sequence[Delivery], advance: Advance | None = None) -> None:
    """Fill the targets. When this returns or raises, no copy is under way."""
    copiers = {delivery.copier for delivery in deliveries}
    try:
        with ExitStack() as stack:
            for copier in copiers:
                stack.callback(copier.drain)
                copier.begin()
            _run(pack(filter(is_divisible, deliveries)), advance, pooled=True)
            # These cannot be cut to fit a buffer, and may run a function that needs the pool itself.
            _run(pack(each for each in deliveries if not is_divisible(each)), advance, pooled=False)
    except BaseException:
        for copier in copiers:
            copier.pool.clear()
        raise


def _run(queues: list[Queue], advance: Advance | None, pooled: bool) -> None:
    batches = [batch for queue in queues for batch in queue]
    if not batches:
        return
    pool = batches[0].copier.pool
    advised = max((source.costs.workers for batch in batches for source in sources(batch)), default=1)
    # A fifth of the pool is left for the copies under way.
    room = pool.count * pool.size * 4 // 5 // max(pool.size, *(batch.size for batch in batches))
    readers = max(1, min(advised, room, len(queues)))

    def send(batch: Batch, buffer: Buffer) -> Event | None:
        fill(_copies(batch, buffer.array), workers=-(-advised // readers))
        return batch.copier.submit(partial(_unload, batch, buffer.memory))

    def work(queue: Queue) -> None:
        for batch in queue:
            check_cancelled()
            if pooled:
                with batch.copier.pool.borrow(batch.copier.host_buffer) as buffer:
                    buffer.copy = send(batch, buffer)
            elif copy := send(batch, _own_buffer(batch)):
                copy.synchronize()
            if advance:
                advance(sum(slot.delivery.target.nbytes for slot in batch.slots))

    run_parallel(work, queues, readers)


def _own_buffer(batch: Batch) -> Buffer:
    view = batch.slots[-1].delivery.view
    with blame(view.record.file, view.name):
        return Buffer(torch.from_numpy(empty((batch.size,), np.dtype(np.uint8))))


def _copies(batch: Batch, memory: np.ndarray) -> list[Copy]:
    copies = []
    for slot in batch.slots:
        each = slot.delivery
        out: np.ndarray = np.ndarray(each.view.shape, each.dtype.carrier, memory, slot.start)
        copies.append(Copy(each.view, out, each.convert))
    return copies


def _unload(batch: Batch, memory: torch.Tensor) -> None:
    """Copy a filled buffer to its targets."""
    copier = batch.copier
    types = [getattr(torch, slot.delivery.dtype.name) for slot in batch.slots]
    targets = [slot.delivery.target for slot in batch.slots]
    direct = len(targets) <= _FEW and all(t.dtype == dtype and t.is_contiguous() for t, dtype in zip(targets, types))
    with torch.inference_mode():  # the one mode in which any thread may write to any tensor
        if copier.is_async and not direct:
            staged = torch.empty(batch.size, dtype=torch.uint8, device=copier.device)
            memory = staged.copy_(memory[: batch.size], non_blocking=True)
        for slot, target, dtype in zip(batch.slots, targets, types):
            target.copy_(memory[slot.start : slot.end].view(dtype).view(target.shape), non_blocking=copier.is_async)
