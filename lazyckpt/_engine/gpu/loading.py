"""Filling tensors on devices: readers fill host buffers while the copies of earlier ones are under way."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain, zip_longest

import numpy as np
import torch

from lazyckpt._base.errors import blame
from lazyckpt._base.threads import check_cancelled, run_parallel
from lazyckpt._engine.copies import Advance, Copy
from lazyckpt._engine.execute import in_regions
from lazyckpt._engine.expansion import find_tiles
from lazyckpt._engine.fill import fill
from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._engine.gpu.packing import Queue, fits_pool, pack
from lazyckpt._engine.gpu.pool import Buffer, Event, TypedViews
from lazyckpt._engine.gpu.ranges import BufferLayout, crosses_as_stored
from lazyckpt._engine.gpu.slots import BufferPlan, BufferRead, DeviceCopies
from lazyckpt._engine.memory import empty


def fill_devices(kinds: Sequence[DeviceCopies], advance: Advance | None = None) -> None:
    """Fill the targets. When this returns or raises, no copy is under way."""
    by_copier: dict[DeviceCopier, list[DeviceCopies]] = defaultdict(list)
    for kind in kinds:
        by_copier[kind.copier].append(kind)
    # These outlive `drain`, since they hold the buffers that copies may still be reading: see `BufferPlan.spent`.
    layouts: dict[DeviceCopier, BufferLayout] = {}
    try:
        with ExitStack() as stack:
            for copier in by_copier:
                stack.callback(copier.drain)
                copier.begin()
            _fill(by_copier, layouts, advance)
    except BaseException:
        for copier in by_copier:
            copier.pool.clear()
        raise


def _fill(
    by_copier: dict[DeviceCopier, list[DeviceCopies]],
    layouts: dict[DeviceCopier, BufferLayout],
    advance: Advance | None,
) -> None:
    pooled, unpooled = [], []
    with torch.inference_mode():  # so that autograd does not track the parts of a parameter
        for copier, kinds in by_copier.items():
            stored, gathered, whole = _by_route(kinds)
            queues = []
            if stored:
                layout = layouts[copier] = BufferLayout(stored)
                queues = [[plan] for plan in layout.buffers]
                gathered += layout.left_out()
            pooled.append(queues + pack(copier, gathered))
            unpooled.append(pack(copier, whole))
    _run(pooled, advance, pooled=True)
    for copier, layout in layouts.items():
        if misplaced := layout.misplaced():
            copier.drain()  # the wrong bytes must not land after the right ones
            with torch.inference_mode():
                queues = pack(copier, misplaced)
            _run([queues], None, pooled=True)
    # These cannot be cut to fit a buffer, and may run a function that needs the pool itself.
    _run(unpooled, advance, pooled=False)


def _by_route(kinds: list[DeviceCopies]) -> tuple[list[DeviceCopies], list[DeviceCopies], list[DeviceCopies]]:
    """Split copies into those sent as stored, those gathered in the pool, and those too large for the pool."""
    stored, gathered, whole = list[DeviceCopies](), list[DeviceCopies](), list[DeviceCopies]()
    for kind in kinds:
        (stored if crosses_as_stored(kind) else gathered if fits_pool(kind) else whole).append(kind)
    return stored, gathered, whole


def _run(by_device: list[list[Queue]], advance: Advance | None, pooled: bool) -> None:
    """Fill and send the buffers. The devices' buffers are interleaved, so that every GPU is kept busy."""
    queues = list(chain.from_iterable(by_device))
    plans = [plan for queue in queues for plan in queue]
    if not plans:
        return
    pool = plans[0].copier.pool
    gathered = [view for plan in plans for view, *_ in plan.gathers]
    find_tiles(gathered)
    sources = {read.source for plan in plans for read in plan.reads}
    sources.update(source for view in gathered for source in view.record.sources())
    advised = max((source.costs.workers for source in sources), default=1)
    # A fifth of the pool is left for the copies under way.
    room = pool.count * pool.size * 4 // 5 // max(pool.size, *(plan.size for plan in plans))
    readers = max(1, min(advised, room, len(queues)))
    workers = -(-advised // readers)

    def send(plan: BufferPlan, buffer: Buffer) -> Event | None:
        _load(plan, buffer.bytes, workers)
        return plan.copier.submit(partial(_unload, plan, buffer))

    def work(queue: Queue) -> None:
        # The mode is slow to enter, so that is done once, unless a gather may run a function of the user's.
        with nullcontext() if any(plan.gathers for plan in queue) else _writing():
            for plan in queue:
                check_cancelled()
                if pooled:
                    plan.copier.pool.lend(plan.copier.host_buffer, partial(send, plan))
                elif copy := send(plan, _own_buffer(plan)):
                    copy.synchronize()
                if advance:
                    advance(sum(slot.targets[0].nbytes * len(slot.targets) for slot in plan.slots))

    # Each device has its share of the readers.
    regions = readers // sum(map(bool, by_device))
    if regions and not any(source.costs.remote for source in sources):
        by_device = [in_regions(each, regions) for each in by_device if each]
    run_parallel(work, [queue for turn in zip_longest(*by_device) for queue in turn if queue], readers)


def _writing() -> AbstractContextManager[None]:
    """Inference mode is the one in which any thread may write to any tensor."""
    return nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode()


def _own_buffer(plan: BufferPlan) -> Buffer:
    view = plan.gathers[-1][0]
    with blame(view.record.file, view.name):
        return Buffer(torch.from_numpy(empty((plan.size,), np.dtype(np.uint8))))


def _load(plan: BufferPlan, memory: memoryview, workers: int) -> None:
    """Fill a buffer, with up to `workers` requests at once."""
    if plan.gathers:
        copies = [
            Copy(view, np.ndarray(view.shape, storage_dtype, memory, start), convert)
            for view, storage_dtype, start, convert in plan.gathers
        ]
        fill(copies, workers=workers)
    elif workers == 1:
        for read in plan.reads:
            _read(memory, read)
    else:
        run_parallel(partial(_read, memory), [part for read in plan.reads for part in _split(read, workers)], workers)
    for start, local_header in plan.local_headers:
        local_header[:] = memory[start : start + len(local_header)]


def _split(read: BufferRead, workers: int) -> list[BufferRead]:
    """Split a long read, for a source that takes more requests at once than there are buffers."""
    step = max(read.source.costs.piece // 2, -(-read.length // workers))
    return [
        BufferRead(
            read.source, read.offset + skipped, read.start + skipped, min(step, read.length - skipped), read.name
        )
        for skipped in range(0, read.length, step)
    ]


def _read(memory: memoryview, read: BufferRead) -> None:
    try:
        read.source.read_into(read.offset, [memory[read.start : read.start + read.length]])
    except Exception:
        with blame(read.source.name, read.name):
            raise


def _unload(plan: BufferPlan, buffer: Buffer) -> None:
    """Copy a filled buffer to its targets."""
    is_async, memory = plan.copier.is_async, buffer.typed
    is_staged = is_async and plan.is_staged
    may_keep_views = not is_staged and not plan.gathers  # a gather's buffer may be its own, and must go once copied
    with _writing():
        if is_staged:
            staged = torch.empty(plan.size, dtype=torch.uint8, device=plan.copier.device)
            memory = TypedViews(staged.copy_(buffer.memory[: plan.size], non_blocking=True))
        for slot in plan.slots:
            if may_keep_views and slot.strides == (1,) and len(slot.targets) == 1:
                # Unlike torch's other ways to a view, this keeps the GIL, which the readers would fight over.
                offset = slot.offset * slot.dtype.itemsize
                values = torch.frombuffer(buffer.bytes, dtype=slot.dtype, count=slot.shape[0], offset=offset)
                plan.spent.append(values)
            else:
                values = memory[slot.dtype].as_strided(slot.shape, slot.strides, slot.offset)
            if len(slot.targets) == 1:
                slot.targets[0].copy_(values, is_async)
            else:
                for target, part in zip(slot.targets, values.unbind()):
                    target.copy_(part, is_async)
