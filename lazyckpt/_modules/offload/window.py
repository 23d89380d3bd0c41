"""Keeping weights in memory: those in use, and those that are expected next."""

import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Background, Cancelled
from lazyckpt._modules.offload.reading import check_unchanged, keep, reader_of
from lazyckpt._modules.offload.weights import SMALL, Weight

#: One use of a weight: the weight, and how often the pass has used it before.
Step = tuple[Weight, int]

_BATCHES = 4  # in a window, so that some are being read while another is used
_MAX_BATCH = 64 * MIB  # a module waits for the whole of its batch


class WeightWindow:
    """Keeps the weights that are not resident within `size` bytes. It is for one thread at a time.

    It expects each step to be followed by what followed it last time, and at first by the module's next weight.
    """

    def __init__(self, weights: Sequence[Weight], size: int) -> None:
        self._size = size
        self._batch_size = min(size // _BATCHES or _MAX_BATCH, _MAX_BATCH)
        # Read first, together: norms are often defined after the layers they precede, and would spoil the guess.
        self._small = dict.fromkeys(weight for weight in weights if weight.is_resident and weight.nbytes <= SMALL)
        self._following: dict[Step, Step] = dict(pairwise((each, 0) for each in weights if each not in self._small))
        self._uses: Counter[Weight] = Counter()  # in this pass
        self._last: Step | None = None
        self._ahead: dict[Step, None] = {}  # the steps that are expected, in order, as far as they are provided for
        self._in_use: list[Weight] = []
        self._lingering: set[Weight] = set()
        self._taking_room: set[Weight] = set()  # read, or being read, and not resident
        self._reading: dict[Weight, tuple[list[Weight], Background[list[Any]]]] = {}

    def start_pass(self) -> None:
        self._uses.clear()
        self._in_use.clear()  # Ctrl-C may have struck anywhere in the last one

    @contextmanager
    def using(self, weights: Sequence[Weight], linger: bool = False) -> Iterator[None]:
        """The weights have their `values` within this block.

        With `linger` they keep them until a module runs or room is short, since a loop may take one row at a time.
        """
        depth = len(self._in_use)
        try:
            self._read_now(list(self._small))
            self._small.clear()
            for weight in weights:
                self._note(weight)
            self._in_use += weights
            self._lingering = {*self._lingering, *weights} if linger else set()
            self._provide(weights)
            check_unchanged(weights)
            yield
            check_unchanged(weights)
        finally:
            del self._in_use[depth:]
            self._free_unwanted()

    def close(self) -> None:
        self._ahead.clear()
        self._in_use.clear()
        self._lingering.clear()
        for background in {background for _, background in self._reading.values()}:
            _abandon(background)
        self._reading.clear()
        self._free_unwanted()

    def _note(self, weight: Weight) -> None:
        """Learn the order, and give up what was expected before this step or instead of it."""
        if weight in self._lingering or (weight.is_resident and weight.values is not None):
            return
        step = weight, self._uses[weight]
        self._uses[weight] += 1
        if self._last is not None:
            self._following[self._last] = step
        self._last = step
        if step not in self._ahead:
            self._ahead.clear()
        while step in self._ahead:
            del self._ahead[next(iter(self._ahead))]

    def _provide(self, weights: Sequence[Weight]) -> None:
        absent = [weight for weight in weights if weight.values is None and weight not in self._reading]
        self._free_unwanted()
        if self._room() < _room_for(absent):
            self._lingering.clear()
            self._free_unwanted()
        while self._ahead and self._room() < _room_for(absent):
            self._ahead.popitem()
            self._free_unwanted()
        self._read_now(absent)
        self._read_ahead()
        for weight in weights:
            self._wait_for(weight)
        self._read_now([weight for weight in weights if weight.values is None])

    def _room(self) -> int:
        return self._size - _room_for(self._taking_room)

    def _read_now(self, weights: list[Weight]) -> None:
        if weights:
            self._taking_room.update(weight for weight in weights if not weight.is_resident)
            keep(weights, reader_of(weights)())

    def _read_ahead(self) -> None:
        """Start as many batches as there is room for. A short one is started only if nothing else is coming."""
        while self._last is not None and ((room := self._room()) >= self._batch_size or not self._ahead):
            if len({background for _, background in self._reading.values()}) >= 2 * _BATCHES:
                return  # resident weights take no room, so room alone would not bound the threads
            step, steps, size = next(reversed(self._ahead), self._last), dict[Step, None](), 0
            batch: list[Weight] = []
            while size < self._batch_size and (following := self._following.get(step)):
                step, weight = following, following[0]
                if step in steps or step in self._ahead:
                    break
                if weight.values is None and weight not in self._reading and weight not in batch:
                    if (room := room - _room_for([weight])) < 0:
                        break
                    batch.append(weight)
                    size += weight.nbytes
                steps[step] = None
            self._ahead.update(steps)
            if not batch:
                return
            self._taking_room.update(weight for weight in batch if not weight.is_resident)
            self._reading.update(dict.fromkeys(batch, (batch, Background(reader_of(batch)))))

    def _wait_for(self, weight: Weight) -> None:
        if weight not in self._reading:
            return
        batch, background = self._reading[weight]
        try:
            keep(batch, background.result())
        except Exception:  # it may concern a weight that is never used; one that is will be read again, and raise it
            pass
        finally:
            if background.done.is_set():
                for each in batch:
                    del self._reading[each]

    def _free_unwanted(self) -> None:
        wanted = {*self._in_use, *self._lingering, *(weight for weight, _ in self._ahead)}
        for weight in self._taking_room - wanted:
            if weight in self._reading and wanted.isdisjoint(self._reading[weight][0]):
                batch, background = self._reading[weight]
                for each in batch:
                    del self._reading[each]
                _abandon(background)
            self._wait_for(weight)
            weight.values = None
            self._taking_room.remove(weight)


def _abandon(background: Background[Any]) -> None:
    """Stop a read, and free its memory now. Its error's frames would hold that until the collector runs."""
    background.cancel()
    try:
        background.result()
    except (Cancelled, Exception) as error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None


def _room_for(weights: Sequence[Weight] | set[Weight]) -> int:
    return sum(weight.nbytes for weight in weights if not weight.is_resident)
