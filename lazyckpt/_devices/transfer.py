"""The one transfer to devices: readers fill host buffers while the copies of earlier ones are under way."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from lazyckpt._devices.link import Delivery
from lazyckpt._devices.packing import Batch, Queue, is_divisible, pack, sources
from lazyckpt._devices.pool import Buffer, Copy
from lazyckpt._errors import blame
from lazyckpt._reading.engine import Advance, fill
from lazyckpt._reading.memory import empty
from lazyckpt._reading.plan import Transfer
from lazyckpt._threads import check_cancelled, run_parallel

_FEW = 4  # more tensors than this in a buffer cross in one copy, and are dealt out on the device


def deliver(deliveries: Sequence[Delivery], advance: Advance | None = None) -> None:
    """Fill the targets. When this returns or raises, no copy is under way."""
    links = {delivery.link for delivery in deliveries}
    try:
        with ExitStack() as stack:
            for link in links:
                stack.callback(link.drain)
                link.begin()
            _run(pack(filter(is_divisible, deliveries)), advance, pooled=True)
            # These cannot be cut to fit a buffer, and may run a function that needs the pool itself.
            _run(pack(each for each in deliveries if not is_divisible(each)), advance, pooled=False)
    except BaseException:
        for link in links:
            link.pool.clear()
        raise


def _run(queues: list[Queue], advance: Advance | None, pooled: bool) -> None:
    batches = [batch for queue in queues for batch in queue]
    if not batches:
        return
    pool = batches[0].link.pool
    advised = max((source.costs.workers for batch in batches for source in sources(batch)), default=1)
    # A fifth of the pool is left for the copies under way.
    room = pool.count * pool.size * 4 // 5 // max(pool.size, *(batch.size for batch in batches))
    readers = max(1, min(advised, room, len(queues)))

    def send(batch: Batch, buffer: Buffer) -> Copy | None:
        fill(_transfers(batch, buffer.array), workers=-(-advised // readers))
        return batch.link.submit(partial(_unload, batch, buffer.memory))

    def work(queue: Queue) -> None:
        for batch in queue:
            check_cancelled()
            if pooled:
                with batch.link.pool.borrow(batch.link.host_buffer) as buffer:
                    buffer.copy = send(batch, buffer)
            elif copy := send(batch, _own_buffer(batch)):
                copy.synchronize()
            if advance:
                advance(sum(parcel.delivery.target.nbytes for parcel in batch.parcels))

    run_parallel(work, queues, readers)


def _own_buffer(batch: Batch) -> Buffer:
    view = batch.parcels[-1].delivery.view
    with blame(view.record.file, view.name):
        return Buffer(torch.from_numpy(empty((batch.size,), np.dtype(np.uint8))))


def _transfers(batch: Batch, memory: np.ndarray) -> list[Transfer]:
    transfers = []
    for parcel in batch.parcels:
        each = parcel.delivery
        out: np.ndarray = np.ndarray(each.view.shape, each.dtype.carrier, memory, parcel.start)
        transfers.append(Transfer.of(each.view, out, each.convert))
    return transfers


def _unload(batch: Batch, memory: torch.Tensor) -> None:
    """Copy a filled buffer to its targets."""
    link = batch.link
    types = [getattr(torch, parcel.delivery.dtype.name) for parcel in batch.parcels]
    targets = [parcel.delivery.target for parcel in batch.parcels]
    direct = len(targets) <= _FEW and all(t.dtype == dtype and t.is_contiguous() for t, dtype in zip(targets, types))
    with torch.inference_mode():  # the one mode in which any thread may write to any tensor
        if link.is_async and not direct:
            staged = torch.empty(batch.size, dtype=torch.uint8, device=link.device)
            memory = staged.copy_(memory[: batch.size], non_blocking=True)
        for parcel, target, dtype in zip(batch.parcels, targets, types):
            target.copy_(memory[parcel.start : parcel.end].view(dtype).view(target.shape), non_blocking=link.is_async)
