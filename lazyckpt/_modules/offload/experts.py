"""Running transformers' mixtures of experts with only the experts that the tokens are routed to.

A layer's experts are one module, whose weights are stacked along their first axis. The function registered here learns
the routing, and then calls the module's own `eager` code, which takes `weight[expert]` for one expert after another.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lazyckpt._modules.offload.experts_cache import ExpertCache, StackedExperts, Wave
from lazyckpt._modules.offload.weights import Weight

_MOE = "transformers.integrations.moe"
_IMPLEMENTATION = "lazyckpt"

_running: ContextVar["RoutedExperts | None"] = ContextVar("running", default=None)


def find_experts(own: Mapping[Module, Sequence[Weight]]) -> "RoutedExperts | None":
    """A reader for the modules that run through transformers' `ExpertsInterface`, if there are any."""
    if _MOE not in sys.modules:
        return None
    found = {module: _stacked(module, weights) for module, weights in own.items() if _eager_forward(module)}
    found = {module: weights for module, weights in found.items() if weights}
    return RoutedExperts(found) if found else None


def _stacked(module: Any, weights: Sequence[Weight]) -> list[Weight]:
    """The module's matrices. Its biases and norms are small, and some models use them whole."""
    count = getattr(module, "num_experts", None)
    return [each for each in weights if each.template.ndim == 3 and len(each.template) == count and each.nbytes]


def _eager_forward(module: Any) -> Callable[..., Any] | None:
    """The `forward` that `use_experts_implementation` wrapped, or `None` if the module's class has none."""
    return _wrapped_forward(module.__class__)


@cache
def _wrapped_forward(cls: type) -> Callable[..., Any] | None:
    interface = sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS
    for forward in (vars(base).get("forward") for base in cls.__mro__):
        closure = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
        if any(each is interface for each in closure.values()):
            return getattr(forward, "__wrapped__", None)
    return None


class RoutedExperts:
    """Runs all a model's layers of experts. Their matrices stay placeholders, and so the budget need not hold them."""

    def __init__(self, weights: Mapping[Module, Sequence[Weight]]) -> None:
        self.weights = weights
        self._cache = ExpertCache(list(weights.values()))
        self._layers: dict[Module, StackedExperts] = dict(zip(weights, self._cache.layers))
        self._configs: dict[Any, Any] = {}
        #: The fewest bytes that it can work in.
        self.least = self._cache.least

    def take_share(self, budget: int, others_ample: int, others_least: int) -> int:
        """Size the cache, and return its bytes. The other weights come first, since every pass uses them all."""
        share = max(self.least, min(self._cache.ample, budget // 4), budget - others_ample)
        self._cache.size = min(share, budget - others_least)
        return self._cache.size

    def install(self) -> None:
        """Each module gets a copy of its config, since other models may share the original."""
        sys.modules[_MOE].ExpertsInterface.register(_IMPLEMENTATION, _experts_forward)
        self._configs = {module: module.config for module in self.weights}
        copies = {id(config): config for config in self._configs.values()}
        copies = {key: copy.deepcopy(config) for key, config in copies.items()}
        for module, config in self._configs.items():
            module.config = copies[id(config)]
            module.config._experts_implementation = _IMPLEMENTATION

    def run(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        token = _running.set(self)
        try:
            return forward(*args, **kwargs)
        finally:
            _running.reset(token)

    def clear(self) -> None:
        self._cache.clear()

    def close(self) -> None:
        self.clear()
        for module, config in self._configs.items():
            module.config = config

    def with_routed(self, module: Module, routing: torch.Tensor, needs_grad: bool, call: Callable[[], Any]) -> Any:
        """The call's result, while the experts that `routing` names for each token come into memory in order."""
        if (layer := self._layers.get(module)) is None or needs_grad:
            return call()
        with closing(self._cache.waves(layer, routing.cpu().numpy())) as waves, _RowsFromWaves(layer.weights, waves):
            return call()


def _experts_forward(module: Module, *args: Any, **kwargs: Any) -> Any:
    """Called as `experts(hidden_states, top_k_index, top_k_weights)`. The names differ between models."""
    eager = _eager_forward(module)
    if eager is None:
        raise TypeError(f"{type(module).__name__} was not made by transformers' use_experts_implementation")
    call = partial(eager, module, *args, **kwargs)
    if (reader := _running.get()) is None:
        return call()
    inputs = inspect.signature(eager).bind(module, *args, **kwargs).args[1:] if kwargs else args
    tensors = (each for each in (*inputs, *module.parameters()) if isinstance(each, torch.Tensor))
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return reader.with_routed(module, inputs[1], needs_grad, call)


class _RowsFromWaves(TorchFunctionMode):
    """Answers `weight[expert]` from the waves. Any other use of a weight is left to its placeholder."""

    def __init__(self, weights: Sequence[Weight], waves: Iterator[Wave]) -> None:
        self._positions = {id(weight.placeholder): position for position, weight in enumerate(weights)}
        self._waves = waves
        self._wave: Wave = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__ and id(args[0]) in self._positions and _is_integer(args[1]):
            expert = int(args[1])
            if expert not in self._wave and expert > max(self._wave, default=-1):
                self._wave = {}  # first, so that its memory can be used again
                self._wave = next(self._waves, {})
            if expert in self._wave:
                return self._wave[expert][self._positions[id(args[0])]]
        return function(*args, **(kwargs or {}))


def _is_integer(index: Any) -> bool:
    return type(index) is int or (isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.int64)
