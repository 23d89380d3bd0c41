"""Reading the routed experts of a layer in waves, and keeping those that are used most often."""

import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np
import torch

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Background
from lazyckpt._frameworks.base import execute
from lazyckpt._frameworks.registry import tasks_into
from lazyckpt._modules.offload.weights import Weight
from lazyckpt._storage.pages import allocate

#: The experts that are in memory together, each with its row of each of the layer's weights.
Wave = dict[int, list[torch.Tensor]]

_USUALLY_ROUTED = 8  # experts for a token, in few models more
_TWO_WAVES = 256 * MIB  # each keeps a cloud's connections busy. More would only empty the cache
_HALF_LIFE = 512  # tokens, after which a use of an expert counts for half


class StackedExperts:
    """The stacked weights of one layer's experts. Among all the model's experts, its own are numbered from `first`."""

    def __init__(self, weights: Sequence[Weight], first: int) -> None:
        self.weights, self.first = weights, first
        self.count = len(weights[0].template)
        self.expert_size = sum(weight.nbytes for weight in weights) // self.count
        self._uses, self._tokens = np.zeros(self.count), 0.0

    def uses(self, routing: np.ndarray) -> np.ndarray:
        """How many tokens go to each expert. A number beyond the last expert stands for none."""
        return np.bincount(routing[(routing >= 0) & (routing < self.count)], minlength=self.count)

    def rates(self, uses: np.ndarray, tokens: int) -> np.ndarray:
        """Count a call, and return the fraction of recent tokens that went to each expert."""
        decay = 0.5 ** (tokens / _HALF_LIFE)
        self._uses, self._tokens = self._uses * decay + uses, self._tokens * decay + tokens
        return self._uses / max(self._tokens, 1)


class _RowMemory:
    """Memory for one expert's row of one weight. Fresh memory costs a page fault for each page, so it is used again."""

    def __init__(self, nbytes: int) -> None:
        self._memory = allocate(nbytes)
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    @property
    def is_free(self) -> bool:
        """Whether no tensor shows it any more, so that it can be overwritten."""
        return self._lent() is None

    def lend(self, like: torch.Tensor) -> torch.Tensor:
        lent = self._memory.view()
        self._lent = weakref.ref(lent)
        return torch.from_numpy(lent).view(like.dtype).view(like.shape[1:])


class _Expert:
    """One expert's rows, and the buffers of those that are on the CPU. Other devices have torch's caching allocator."""

    def __init__(self, layer: StackedExperts, spare: dict[int, list[_RowMemory]]) -> None:
        self.rows: list[torch.Tensor] = []
        self.buffers: list[_RowMemory] = []
        for weight in layer.weights:
            like = weight.template
            if weight.device.type == "cpu":
                nbytes = weight.nbytes // layer.count
                self.buffers.append(spare[nbytes].pop() if spare.get(nbytes) else _RowMemory(nbytes))
                self.rows.append(self.buffers[-1].lend(like))
            else:
                self.rows.append(torch.empty(like.shape[1:], dtype=like.dtype, device=weight.device))


class ExpertCache:
    """Holds experts, and those that are being read, within `size` bytes. It is for one thread at a time."""

    def __init__(self, layers: Sequence[Sequence[Weight]]) -> None:
        self.layers: list[StackedExperts] = []
        total = 0
        for weights in layers:
            self.layers.append(StackedExperts(weights, total))
            total += self.layers[-1].count
        self.size = self.least = max(layer.expert_size for layer in self.layers)
        self.ample = max(layer.expert_size * min(layer.count, _USUALLY_ROUTED) for layer in self.layers)
        self._experts: dict[int, _Expert] = {}  # by their numbers in the model, as are the arrays
        self._sizes = np.repeat([layer.expert_size for layer in self.layers], [layer.count for layer in self.layers])
        self._rates = np.zeros(total)
        self._last_used = np.zeros(total, np.int64)
        self._calls = 0

    def clear(self) -> None:
        self._experts.clear()

    def waves(self, layer: StackedExperts, routing: np.ndarray) -> Generator[Wave, None, None]:
        """Yield the routed experts in order, each wave from one plan. Drop a wave before asking for the next."""
        uses = layer.uses(routing)
        routed = layer.first + np.flatnonzero(uses)
        self._calls += 1
        self._last_used[routed] = self._calls
        self._rates[layer.first : layer.first + layer.count] = layer.rates(uses, routing.size // routing.shape[-1])
        waves = self._divide(layer, routed.tolist(), routing.shape[-1])
        coming: Background[dict[int, _Expert]] | None = None
        try:
            for wave, following in zip(waves, [*waves[1:], []]):
                self._experts.update(coming.result() if coming else self._reader(layer, wave, wave, routed)())
                coming = None
                if following and (len(wave) + len(following)) * layer.expert_size <= self.size:
                    coming = Background(self._reader(layer, following, wave + following, routed))
                yield {number - layer.first: self._experts[number].rows for number in wave}
        finally:
            if coming:
                coming.cancel()

    def _divide(self, layer: StackedExperts, routed: list[int], for_token: int) -> list[list[int]]:
        """One wave if they fit. Otherwise waves of half the room, so that one is read while another computes."""
        room = min(self.size // layer.expert_size, max(_TWO_WAVES // layer.expert_size, for_token))
        step = max(1, room if len(routed) <= room else room // 2)
        return [routed[start : start + step] for start in range(0, len(routed), step)]

    def _reader(
        self, layer: StackedExperts, wave: list[int], kept: list[int], routed: np.ndarray
    ) -> Callable[[], dict[int, _Expert]]:
        """Make room for the wave's experts that are absent. Any thread may call the result, which reads them."""
        absent = [number for number in wave if number not in self._experts]
        if not absent:
            return dict
        spare = self._evict(len(absent) * layer.expert_size, kept, routed[routed >= wave[0]])
        with torch.inference_mode(False):  # an expert outlives that mode
            experts = {number: _Expert(layer, spare) for number in absent}
            tasks = tasks_into(
                (weight.view.index(number - layer.first), row)
                for number, expert in experts.items()
                for weight, row in zip(layer.weights, expert.rows)
            )
        return partial(_after, partial(execute, tasks), experts)

    def _evict(self, nbytes: int, kept: list[int], awaited: np.ndarray) -> dict[int, list[_RowMemory]]:
        """Drop experts until so many more bytes fit, and return their free buffers by size.

        The least often used go first, and those that this call still needs go last. Among equals the last used goes,
        since its layer's turn is the furthest away.
        """
        held = np.fromiter(self._experts, np.int64, len(self._experts))
        excess = int(self._sizes[held].sum()) + nbytes - self.size
        spare: dict[int, list[_RowMemory]] = {}
        if excess <= 0:
            return spare
        held = held[~np.isin(held, kept)]
        held = held[np.lexsort((-self._last_used[held], self._rates[held], np.isin(held, awaited)))]
        for number in held[: np.searchsorted(np.cumsum(self._sizes[held]), excess) + 1].tolist():
            buffers = self._experts.pop(number).buffers
            for buffer in buffers:
                if buffer.is_free:
                    spare.setdefault(buffer.nbytes, []).append(buffer)
        return spare


def _after(read: Callable[[], object], experts: dict[int, _Expert]) -> dict[int, _Expert]:
    with torch.inference_mode(False):
        read()
    return experts
