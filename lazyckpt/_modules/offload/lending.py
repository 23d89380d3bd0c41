"""Lending weights to the modules and functions that need their values."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import Module

from lazyckpt._base.errors import LimitError
from lazyckpt._base.sizes import format_size
from lazyckpt._modules.offload.experts import find_experts
from lazyckpt._modules.offload.gradients import rereading
from lazyckpt._modules.offload.reading import check_unchanged, keep, may_be_mapped, read_parts
from lazyckpt._modules.offload.readonly import counting_changes, guarded
from lazyckpt._modules.offload.residency import Residency
from lazyckpt._modules.offload.sharing import SharedBudget
from lazyckpt._modules.offload.usage import Usage
from lazyckpt._modules.offload.weights import Own, Weight, lost_change
from lazyckpt._modules.offload.window import WeightWindow
from lazyckpt._modules.writing import Slot, put

_lenders: "weakref.WeakSet[Lender]" = weakref.WeakSet()


class Lender:
    """Runs the modules and the functions that use one model's weights. Threads take turns: the budget is for one."""

    def __init__(self, root: Module, weights: Sequence[Weight], max_memory: int | SharedBudget, reserved: int) -> None:
        """`reserved` bytes of the budget are taken already."""
        self._shared = max_memory if isinstance(max_memory, SharedBudget) else SharedBudget(max_memory)
        self._budget, self._own = self._shared.nbytes, Own()
        for weight in weights:
            weight.lender = self
            for module in dict.fromkeys(slot.module for slot in weight.slots):
                self._own.setdefault(module, []).append(weight)
        total = sum(weight.nbytes for weight in weights) + reserved
        #: The most that it holds.
        self.nbytes = min(self._budget, total)
        self._experts = None if total <= self._budget else find_experts(self._own)
        stacked = {weight for each in self._experts.weights.values() for weight in each} if self._experts else set()
        whole = {module: [each for each in mine if each not in stacked] for module, mine in self._own.items()}
        self._usage = Usage(root, whole)
        for weight in stacked:
            self._usage.never_lend_to_modules(weight)
        size = self._divide(Residency(root, whole, self._usage), total, reserved)
        self._weights = [*weights, *(block for weight in weights for block in weight.blocks)]
        for weight in () if isinstance(max_memory, SharedBudget) else self._weights:
            weight.is_permanent = weight.is_resident
        self._window = WeightWindow(self._weights, size, self._usage)
        self._running: dict[Module, _Loan] = {}
        self._lock = self._shared.lock
        self._is_busy = self._is_torn = self._is_forked = self._is_closed = False
        _lenders.add(self)

    def _divide(self, residency: Residency, total: int, reserved: int) -> int:
        """Give the experts and the resident weights their shares of the budget, and return the window's."""
        free = self._budget - reserved
        if self._experts:
            least = residency.least(self._budget, reserved + self._experts.least)
            free -= self._experts.take_share(free, residency.ample, least)
            self._experts.install()
        elif total > self._budget:
            residency.least(self._budget, reserved)  # raises if the budget is too small
        return residency.spend(free)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._window.clear()
            if self._experts:
                self._experts.close()

    def vacate(self) -> bool:
        """Free the weights for another module to run, unless this one is running too. They are read again later."""
        if self._is_busy:
            return False
        self._window.clear()
        if self._experts:
            self._experts.clear()
        for weight in self._weights:
            if not weight.is_permanent:
                weight.values = None
        return True

    def run_module(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with self._turn():
            if self._is_closed:
                return forward(*args, **kwargs)
            own, started = self._own.get(module, ()), self._usage.clock
            passes = not all(weight.is_permanent for weight in own)
            outer, loan = self._running.get(module), _Loan(self._window, self._usage)
            try:
                self._running[module] = loan
                loan.add([weight for weight in own if self._usage.is_lent(module, weight)], ends_lingering=True)
                with rereading(loan.held.values()) if passes else nullcontext():
                    if self._experts and module in self._experts.weights:
                        result = self._experts.run(module, forward, args, kwargs)
                    else:
                        result = forward(*args, **kwargs)
            finally:
                if outer is None:
                    self._running.pop(module, None)
                else:
                    self._running[module] = outer
                loan.end()
            loan.check()
            self._usage.note_return(module, started)
            return guarded(result) if passes else result

    def run_function(self, weights: Sequence[Weight], call: Callable[[], Any], is_block: bool = False) -> Any:
        """For a torch function that is given placeholders."""
        with self._turn(weights[0]):
            for weight in weights if self._running else ():
                self._note_whole_use(weight)
            loan = _Loan(self._window, self._usage)
            try:
                loan.add(weights, ends_lingering=is_block)
                with nullcontext() if all(each.is_permanent for each in weights) else rereading(loan.held.values()):
                    result = call()
            finally:
                loan.end(linger=not is_block)
            loan.check()
            return result

    def rows(self, weight: Weight, index: Any) -> torch.Tensor:
        """Some rows of a weight, in memory of their own."""
        with self._turn(weight, starts_pass=False):
            self._usage.note_rows(weight)
            return read_parts([(weight, index)])[0]

    def is_running(self, weight: Weight) -> bool:
        """Whether one of the weight's own modules is running."""
        return any(slot.module in self._running for slot in weight.slots)

    def is_too_large(self, weight: Weight) -> bool:
        """Whether the window has no room for all of the weight."""
        return not weight.is_resident and (bool(weight.blocks) or weight.nbytes > self._window.size)

    @contextmanager
    def blocks(self, weight: Weight) -> Iterator[list[Weight]]:
        """The blocks of a weight that is too large, for the caller to use one after another."""
        with self._turn(weight):
            self._usage.note_rows(weight)
            weight.blocks = weight.blocks or weight.in_blocks(max(self._window.size // 2, self._budget // 64))
            yield weight.blocks

    def for_backward(self, weight: Weight) -> torch.Tensor:
        """A weight's values. They count as in use until the next are asked for."""
        with self._turn(weight, starts_pass=False):
            if weight.is_rows:
                return read_parts([(weight, ...)])[0]
            try:
                self._window.acquire([weight], ends_lingering=True)
                assert weight.values is not None
                if may_be_mapped(weight):  # nothing could check the file after autograd had used a map of it
                    keep([weight], [weight.values.detach().clone()])
                    check_unchanged([weight])
                return weight.values.detach()
            finally:
                self._window.release([weight], linger=True)

    def _note_whole_use(self, weight: Weight) -> None:
        """From now on its module gets the weight before it runs. If that is running, it gets it at once."""
        if weight.nbytes > self._budget:
            raise LimitError(
                f"max_memory is {format_size(self._budget)}, and the model uses all of {weight.name!r} at once, which "
                f"has {format_size(weight.nbytes)}; pass max_memory={self._budget + weight.nbytes} or more"
            )
        self._usage.note_whole(weight)
        for slot in weight.slots:
            loan = self._running.get(slot.module)
            if loan and weight not in loan.held and self._usage.is_lent(slot.module, weight):
                loan.add([weight], ends_lingering=True)

    @contextmanager
    def _turn(self, wanted: Weight | None = None, starts_pass: bool = True) -> Iterator[None]:
        with self._lock:
            if self._is_closed and wanted:
                raise RuntimeError(f"{wanted.name!r} has no values, since its module is no longer offloaded")
            if self._is_forked and not self._is_closed:
                raise RuntimeError(
                    "this process was forked while another thread was running the offloaded module; "
                    "fork between passes, or call remove() and offload it again"
                )
            if self._is_busy:
                yield
                return
            self._shared.make_room(self)
            if self._is_torn:
                self._window.clear()
                self._running.clear()
            # Activation checkpointing runs modules again within the backward pass.
            if starts_pass and torch._C._current_graph_task_id() < 0:
                self._window.start_pass()
            caches_casts = torch.is_autocast_cache_enabled()
            try:
                self._is_busy = self._is_torn = True
                torch.set_autocast_cache_enabled(False)  # it would keep a copy of each weight
                # A `forward` may compute gradients, and autograd's thread for a GPU would wait for the lock.
                with torch.autograd.set_multithreading_enabled(False):
                    yield
                self._is_torn = False
            except Exception:  # unlike Ctrl-C, this cannot have struck in the middle of the bookkeeping
                self._is_torn = False
                raise
            finally:
                self._is_busy = False
                torch.set_autocast_cache_enabled(caches_casts)

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._is_forked, self._is_busy = threading.RLock(), True, False


class _Loan:
    """Weights that are in memory, and in their slots, until `end`."""

    def __init__(self, window: WeightWindow, usage: Usage) -> None:
        self._window, self._usage = window, usage
        self._weights: list[Weight] = []
        self.held: dict[Weight, torch.Tensor] = {}
        self._versions: dict[Weight, int] = {}
        self._placed: dict[Weight, type[torch.Tensor]] = {}  # with the class that the values had
        self._changed: list[Weight] = []
        self._unfrozen: list[torch.Tensor] = []

    def add(self, weights: Sequence[Weight], ends_lingering: bool) -> None:
        if not weights:
            return
        self._usage.note(weights)
        self._weights += weights
        self._window.acquire(weights, ends_lingering)
        for weight in weights:
            values = weight.values
            assert values is not None
            self.held[weight] = values
            if weight.was_trainable and not values.requires_grad and not torch.is_grad_enabled():
                # `matmul` picks its kernel by this even without gradients, and the other one rounds otherwise.
                self._unfrozen.append(values)
                values.requires_grad_()
            empty = [slot for slot in weight.slots if held_in(slot) is weight.placeholder]
            if not weight.is_permanent:
                self._versions[weight] = values._version
                if empty:
                    self._placed[weight] = type(values)
                    values.__class__ = counting_changes(type(values))
            for slot in empty:
                put(slot.module, slot.attribute, values)

    def end(self, linger: bool = False) -> None:
        if not self._weights:
            return
        while self._unfrozen:
            self._unfrozen.pop().requires_grad_(False)
        for weight, own in self._placed.items():
            for slot in weight.slots:
                if held_in(slot) is self.held[weight]:
                    put(slot.module, slot.attribute, weight.placeholder)
            self.held[weight].__class__ = own
        self._changed = [each for each, version in self._versions.items() if self.held[each]._version != version]
        for weight in self._changed:
            weight.values = None
        self.held.clear()  # before the window reads more into their room
        self._window.release(self._weights, linger)

    def check(self) -> None:
        """Raise if what was computed cannot be trusted."""
        if self._changed:
            raise lost_change(self._changed[0])
        check_unchanged(self._weights)


def held_in(slot: Slot) -> Any:
    """The slot's current tensor. A module may have put one of its own there, which is then left alone."""
    parameters = slot.module._parameters
    return (
        parameters[slot.attribute] if slot.attribute in parameters else slot.module._buffers.get(slot.attribute, slot)
    )


def _after_fork() -> None:
    for lender in _lenders:
        lender._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
