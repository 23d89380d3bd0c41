"""Keeping weights in memory: those in use, and those that are expected next."""

import traceback
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Background, Cancelled
from lazyckpt._modules.offload.reading import check_unchanged, keep, reader_of, record_use
from lazyckpt._modules.offload.usage import Usage
from lazyckpt._modules.offload.weights import SMALL, Weight

#: One use of a weight: the weight, and how often the pass has used it before.
WeightUse = tuple[Weight, int]

_BATCHES = 4  # in a window, so that some are being read while another is used
_MAX_BATCH = 64 * MIB  # a module waits for the whole of its batch


class WeightWindow:
    """Keeps the weights that are not resident within `size` bytes. It is for one thread at a time.

    It expects each step to be followed by what followed it last time, and at first by the next of `weights`.
    """

    def __init__(self, weights: Sequence[Weight], size: int, usage: Usage) -> None:
        self.size, self._usage = size, usage
        self._batch_size = min(size // _BATCHES or _MAX_BATCH, _MAX_BATCH)
        weights = [weight for weight in weights if usage.is_expected(weight) is not False]
        # Read first, together: norms are often defined after the layers they precede, and would spoil the guess.
        self._small = dict.fromkeys(
            weight for weight in weights if weight.is_resident and weight.nbytes <= SMALL and usage.is_expected(weight)
        )
        self._following: dict[WeightUse, WeightUse] = dict(
            pairwise((each, 0) for each in weights if each not in self._small)
        )
        self._uses: Counter[Weight] = Counter()  # in this pass
        self._last: WeightUse | None = None
        self._ahead: OrderedDict[WeightUse, None] = OrderedDict()  # the steps that are expected, and provided for
        self._lingering: set[Weight] = set()
        self._claims: Counter[Weight] = Counter()  # one for each use that is going on, is ahead, or lingers
        self._unclaimed: set[Weight] = set()  # those that may have to be freed
        self._taking_room: set[Weight] = set()  # read, or being read, and not resident
        self._taken = 0  # their bytes
        self._reading: dict[Weight, Background[list[Any]]] = {}
        self._batches: dict[Background[list[Any]], list[Weight]] = {}

    def start_pass(self) -> None:
        self._uses.clear()

    def acquire(self, weights: Sequence[Weight], ends_lingering: bool) -> None:
        """Give the weights their `values` until `release`, which must follow even if this raises."""
        self._claims.update(weights)
        if self._small:
            self._read_now(list(self._small))
            self._small.clear()
        for weight in weights:
            self._note(weight)
        if ends_lingering:
            self._end_lingering()
        self._provide(weights)
        check_unchanged(weights)
        record_use(weights)

    def release(self, weights: Sequence[Weight], linger: bool = False) -> None:
        """With `linger`, they keep their values until room is short or that is ended: a view may be in use."""
        if linger:
            self._claims.update(set(weights) - self._lingering)
            self._lingering.update(weights)
        self._unclaim(weights)
        self._free_unclaimed()

    def clear(self) -> None:
        """Stop the reads and free the window, from whatever state Ctrl-C has left it in."""
        for background in {*self._batches, *self._reading.values()}:
            _abandon(background)
        for weight in self._taking_room:
            weight.values = None
        for each in (self._ahead, self._lingering, self._claims, self._taking_room, self._reading, self._batches):
            each.clear()
        self._taken = 0

    def _note(self, weight: Weight) -> None:
        """Learn the order, and give up what was expected before this step or instead of it."""
        is_there = weight in self._lingering or (weight.is_permanent and weight.values is not None)
        if is_there or self._usage.is_expected(weight) is False:
            return
        step = weight, self._uses[weight]
        self._uses[weight] += 1
        if self._last is not None:
            self._following[self._last] = step
        self._last = step
        is_foreseen = step in self._ahead
        while step in self._ahead if is_foreseen else self._ahead:
            self._give_up_step(last=False)

    def _give_up_step(self, last: bool) -> None:
        (weight, _), _ = self._ahead.popitem(last)
        self._unclaim([weight])

    def _end_lingering(self) -> None:
        self._unclaim(self._lingering)
        self._lingering.clear()

    def _unclaim(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            self._claims[weight] -= 1
            if self._claims[weight] <= 0:
                del self._claims[weight]
                self._unclaimed.add(weight)

    def _provide(self, weights: Sequence[Weight]) -> None:
        absent = [weight for weight in weights if weight.values is None and weight not in self._reading]
        self._free_unclaimed()
        if absent:
            needed = sum(each.nbytes for each in absent if not each.is_resident and each not in self._taking_room)
            if self.size - self._taken < needed:
                self._end_lingering()
                self._free_unclaimed()
            while self._ahead and self.size - self._taken < needed:
                self._give_up_step(last=True)
                self._free_unclaimed()
            self._read_now(absent)
        self._read_ahead()
        for weight in weights:
            self._wait_for(weight)
        self._read_now([weight for weight in weights if weight.values is None])

    def _take_room(self, weights: list[Weight]) -> None:
        for weight in weights:
            if not weight.is_resident and weight not in self._taking_room:
                self._taking_room.add(weight)
                self._taken += weight.nbytes

    def _read_now(self, weights: list[Weight]) -> None:
        if weights:
            self._take_room(weights)
            keep(weights, reader_of(weights)())

    def _read_ahead(self) -> None:
        """Start as many batches as there is room for. A short one is started only if nothing else is coming."""
        # Resident weights take no room, so room alone would not bound the threads.
        while self._last is not None and len(self._batches) < 2 * _BATCHES:
            room = self.size - self._usage.routed_size - self._taken
            if room < self._batch_size and self._ahead:
                return
            if not (batch := self._next_batch(next(reversed(self._ahead), self._last), room)):
                return
            self._take_room(batch)
            background = Background(reader_of(batch))
            self._batches[background] = batch
            self._reading.update(dict.fromkeys(batch, background))

    def _next_batch(self, step: WeightUse, room: int) -> list[Weight]:
        """Expect the steps after `step`, and return the weights that they need read."""
        batch: dict[Weight, None] = {}
        size = 0
        while size < self._batch_size and (following := self._following.get(step)) and following not in self._ahead:
            step, weight = following, following[0]
            if (is_expected := self._usage.is_expected(weight)) is None:
                break
            if is_expected and weight.values is None and weight not in self._reading and weight not in batch:
                if not weight.is_resident and (room := room - weight.nbytes) < 0:
                    break
                batch[weight] = None
                size += weight.nbytes
            self._ahead[step] = None
            self._claims[weight] += 1
        return list(batch)

    def _wait_for(self, weight: Weight) -> None:
        if (background := self._reading.get(weight)) is None:
            return
        with suppress(Exception):  # it may concern a weight that is never used; one that is will be read again
            keep(self._batches[background], background.result())
        self._forget(background)

    def _forget(self, background: Background[list[Any]]) -> None:
        for weight in self._batches.pop(background):
            del self._reading[weight]

    def _free_unclaimed(self) -> None:
        while self._unclaimed:
            weight = self._unclaimed.pop()
            if weight in self._claims:
                continue
            background = self._reading.get(weight)
            if background and not any(each in self._claims or each.is_resident for each in self._batches[background]):
                _abandon(background)
                self._forget(background)
            self._wait_for(weight)
            if weight in self._taking_room:
                weight.values = None
                self._taking_room.remove(weight)
                self._taken -= weight.nbytes


def _abandon(background: Background[Any]) -> None:
    """Stop a read, and free its memory now. Its error's frames would hold that until the collector runs."""
    background.cancel()
    try:
        background.result()
    except (Cancelled, Exception) as error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
