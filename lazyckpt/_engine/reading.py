"""Carrying out transfers: every read of tensor data that is not a map comes through `fill`."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lazyckpt._engine import geometry
from lazyckpt._engine.memory import empty
from lazyckpt._engine.plan import Convert, Plan, Request, Transfer
from lazyckpt._errors import blame
from lazyckpt._index.records import Box, Record, positions
from lazyckpt._index.view import blocks
from lazyckpt._storage.pages import Scratch
from lazyckpt._threads import check_cancelled, run_parallel

_CAST_ELEMENTS = 1 << 18  # a cast's temporaries stay in the processor's cache
_DECODE_ELEMENTS = 1 << 20

Advance = Callable[[int], None]
Task = Callable[[], None]


def fill(transfers: Sequence[Transfer], advance: Advance | None = None, workers: int | None = None) -> None:
    """Fill the transfers' memory in one plan.

    `advance` is told of the bytes written, from any thread. `workers` overrides the sources' own advice.
    """
    strided: list[Transfer] = []
    encoded: list[Transfer] = []
    afterwards: list[Task] = []
    for transfer in transfers:
        transfer.record.check_readable(transfer.name)
        if transfer.out.size:
            if transfer.record.encoding:
                encoded.append(transfer)
            else:
                strided.append(_ascending(transfer, afterwards))
    if strided and (misplaced := _read(strided, advance, workers)):
        _read(misplaced, None, workers)
    for task in afterwards:
        task()
    if encoded:
        _decode_all(encoded, advance, workers)


def fetch(wanted: Sequence[tuple[Record, Box]], name: str, workers: int | None = None) -> list[np.ndarray]:
    """Boxes of records as new arrays of their carriers."""
    transfers = []
    for record, box in wanted:
        with blame(record.file, name):
            transfers.append(Transfer(record, name, box, empty(tuple(map(len, box)), record.dtype.carrier)))
    fill(transfers, workers=workers)
    return [transfer.out for transfer in transfers]


def _ascending(transfer: Transfer, afterwards: list[Task]) -> Transfer:
    """The planner takes positions in order. Others are read once each, in order, and then dealt out."""
    if all(type(pick) is range or (np.diff(pick) > 0).all() for pick in transfer.box):
        return transfer
    box, order = list(transfer.box), []
    for axis, pick in enumerate(box):
        if isinstance(pick, range):
            order.append(positions(range(len(pick))))
        else:
            box[axis], inverse = np.unique(pick, return_inverse=True)
            order.append(inverse)
    out, ordered = transfer.out, empty(tuple(map(len, box)), transfer.out.dtype)

    def deal() -> None:
        for block in blocks(out.shape, _DECODE_ELEMENTS):
            out[block] = ordered[np.ix_(*(along[part] for along, part in zip(order, block)))]

    afterwards.append(deal)
    return Transfer(transfer.record, transfer.name, tuple(box), ordered, transfer.convert)


def _read(transfers: list[Transfer], advance: Advance | None, workers: int | None) -> list[Transfer]:
    """Returns the transfers that were read from an offset that proved wrong, and is now known."""
    plan, scratch = Plan(transfers), Scratch()
    queues: list[list[Request]] = []
    for source, requests in plan.requests.items():
        queues += [requests] if source.costs.sequential else [[request] for request in requests]

    def work(queue: list[Request]) -> None:
        for request in queue:
            check_cancelled()
            _carry_out(request, scratch)
            if advance:
                advance(sum(segment.out.nbytes for segment in request.segments if segment.transfer))

    run_parallel(work, queues, workers or max(source.costs.workers for source in plan.requests))
    wrong = set()
    for blob, (guess, proof) in plan.guesses.items():
        try:
            guess.settle(proof.tobytes())
        except Exception:
            with blame(blob.source.name, next(each.name for each in transfers if each.record.blob is blob)):
                raise
        if blob.offset != guess.offset:
            wrong.add(blob)
    return [transfer for transfer in transfers if transfer.record.blob in wrong] if wrong else []


def _carry_out(request: Request, scratch: Scratch) -> None:
    """One read. Bytes land in their final place where they can, and the rest in scratch memory."""
    base, length = request.offset, request.size
    name = next((segment.transfer.name for segment in request.segments if segment.transfer), None)
    if _is_mostly_gaps(request):
        with blame(request.source.name, name):
            if request.source.lend(base, length, partial(_deal, request, True)):
                return
    in_place = [] if request.overlapping else [segment for segment in request.segments if segment.axes is None]
    keeps_gaps = len(in_place) < len(request.segments)  # else they hold nothing of use, and are packed together
    spare = scratch.take(length if keeps_gaps else length - sum(segment.size for segment in in_place))
    window, buffers, at, used = spare.data, [], 0, 0
    for segment in in_place:
        if (gap := segment.offset - base - at) > 0:
            start = at if keeps_gaps else used
            buffers.append(window[start : start + gap])
            used += gap
        buffers.append(as_bytes(segment.out).data)
        at = segment.offset - base + segment.size
    if at < length:
        buffers.append(window[at:length])
    with blame(request.source.name, name):
        request.source.read_into(base, buffers)
    _deal(request, request.overlapping, spare)


def _is_mostly_gaps(request: Request) -> bool:
    """As for a few columns of a matrix."""
    wanted = 0
    for segment in request.segments:
        wanted += segment.out.size * segment.transfer.record.dtype.itemsize if segment.transfer else segment.size
    return 2 * wanted <= request.size


def _deal(request: Request, has_all: bool, data: np.ndarray) -> None:
    """Give out the request's bytes. Unless `has_all`, the pieces without axes have had theirs."""
    base = request.offset
    for segment in request.segments:
        if segment.axes is not None and segment.transfer:
            values = geometry.gather(data, segment.offset - base, segment.axes, segment.transfer.record.dtype.stored)
            _store(values, segment.out, segment.transfer.convert)
        elif has_all:
            as_bytes(segment.out)[:] = data[segment.offset - base :][: segment.size]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)


def _store(values: np.ndarray, out: np.ndarray, convert: Convert | None) -> None:
    if convert is None:
        np.copyto(out, values)
        return
    values = np.broadcast_to(values, out.shape) if values.shape != out.shape else values
    for block in blocks(out.shape, _CAST_ELEMENTS):
        part = np.require(values[(*block, ...)], values.dtype.newbyteorder("="), ["C", "A", "W"]).reshape(-1)
        into = out[(*block, ...)]
        ready = into.flags.c_contiguous and into.flags.aligned and into.dtype.isnative
        result = into if ready else np.empty(into.shape, into.dtype.newbyteorder("="))
        # A stride along an axis of length 1 is arbitrary, and torch refuses a negative one.
        convert(np.frombuffer(part, part.dtype), np.frombuffer(result.reshape(-1), result.dtype))
        if not ready:
            into[...] = result


def _decode_all(transfers: list[Transfer], advance: Advance | None, workers: int | None) -> None:
    queues: list[list[Transfer]] = []
    advised = os.cpu_count() or 1
    for transfer in transfers:
        record = transfer.record
        costs = [source.costs for source in record.sources()]
        advised = max([advised, *(each.workers for each in costs)])
        assert record.encoding is not None
        most = record.encoding.portion(_DECODE_ELEMENTS) if record.encoding.divisible else transfer.out.size
        parts = [
            Transfer(
                record,
                transfer.name,
                tuple(pick[part] for pick, part in zip(transfer.box, block)),
                transfer.out[(*block, ...)],
                transfer.convert,
            )
            for block in blocks(transfer.out.shape, most)
        ]
        queues += [parts] if any(each.sequential for each in costs) else [[part] for part in parts]
    workers = workers or advised

    def work(queue: list[Transfer]) -> None:
        for part in queue:
            assert part.record.encoding is not None
            rank = len(part.record.shape)
            with blame(part.record.file, part.name):
                read = partial(fetch, name=part.name, workers=max(1, workers // len(queues)))
                values = part.record.encoding.decode(part.box[:rank], read)
            _store(values[(..., *[None] * (len(part.box) - rank))], part.out, part.convert)
            if advance:
                advance(part.out.nbytes)

    run_parallel(work, queues, workers)
