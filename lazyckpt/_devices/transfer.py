"""The one transfer to devices: readers fill host buffers while the copies of earlier ones are under way.

The caller's thread does the planning and starts the copies. A reader does as little Python as it can: it runs
with caches that its last read has flushed, four times as slowly, and holds the interpreter lock meanwhile.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from lazyckpt._devices.link import Delivery
from lazyckpt._devices.packing import Batch, Queue, is_divisible, pack, sources
from lazyckpt._devices.pool import Buffer
from lazyckpt._errors import blame
from lazyckpt._index.records import c_strides
from lazyckpt._reading.engine import Advance, prepare
from lazyckpt._reading.memory import empty
from lazyckpt._reading.plan import Transfer
from lazyckpt._threads import Crew, check_cancelled, pause

_FEW = 4  # more tensors than this in a buffer cross in one copy, and are dealt out on the device


def deliver(deliveries: Sequence[Delivery], advance: Advance | None = None) -> None:
    """Fill the targets. When this returns or raises, no copy is under way."""
    links = {delivery.link for delivery in deliveries}
    try:
        with torch.inference_mode(), ExitStack() as stack:  # the one mode in which any tensor may be written to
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
    pools = {batch.link.pool for batch in batches}
    pool = batches[0].link.pool
    advised = max((source.costs.workers for batch in batches for source in sources(batch)), default=1)
    # A fifth of the pool is left for the copies under way.
    room = pool.count * pool.size * 4 // 5 // max(pool.size, *(batch.size for batch in batches))
    readers = max(1, min(advised, room, len(queues)))
    workers = -(-advised // readers)  # for each batch
    waiting = deque(queues)
    # A user's function must not run in this thread, whose stream and mode are the transfer's.
    crew: Crew[tuple[Queue, Buffer]] = Crew(0 if pooled and len(batches) == 1 else readers)

    def start_reading() -> bool:
        batch = waiting[0][0]
        link = batch.link
        buffer = link.pool.take(borrowers[link.pool], link.host_buffer) if pooled else _own_buffer(batch)
        if buffer is not None:
            read = prepare(_transfers(batch, buffer.array), workers=workers, piece=pool.size // workers)
            crew.start(read, (waiting.popleft(), buffer))
        return buffer is not None

    def send(queue: Queue, buffer: Buffer) -> None:
        batch = queue.popleft()
        link = batch.link
        buffer.copy = link.submit(partial(_unload, batch, buffer.memory))
        if pooled:
            link.pool.give_back(borrowers[link.pool], buffer)
        elif buffer.copy:
            buffer.copy.synchronize()
        if queue:
            waiting.appendleft(queue)
        if advance:
            advance(sum(parcel.delivery.target.nbytes for parcel in batch.parcels))

    with ExitStack() as stack:
        borrowers = {each: stack.enter_context(each.borrower()) for each in pools}
        stack.enter_context(crew)
        while waiting or crew.busy:
            check_cancelled()
            if waiting and crew.busy < readers and not crew.has_news() and start_reading():
                continue
            if crew.busy:
                send(*crew.collect())
            else:
                pause(0.001)  # other loads have all the buffers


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
    if link.is_async and not direct:
        memory = memory[: batch.size].to(link.device, non_blocking=True, copy=True)
    typed = {dtype: memory.view(dtype) for dtype in set(types)}
    for parcel, target, dtype in zip(batch.parcels, targets, types):
        shape = parcel.delivery.view.shape
        values = typed[dtype].as_strided(shape, c_strides(shape, 1), parcel.start // dtype.itemsize)
        target.copy_(values, non_blocking=link.is_async)
