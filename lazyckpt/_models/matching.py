"""Running a module's own loading code, to learn what it would write where."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lazyckpt._frameworks.torch import is_ordinary
from lazyckpt._models.state import LazyProxy, with_values
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves

_PROPERTIES = ("shape", "dtype", "device", "is_meta", "ndim", "layout", "requires_grad")
#: What may be asked of a tensor before its values are there.
_ABOUT = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.stride, torch.Tensor.is_floating_point}
_ABOUT |= {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_ABOUT.add(torch._C._set_grad_enabled)  # no tensor at all, and called twice for each


class Write(NamedTuple):
    name: str
    target: torch.Tensor
    source: Any  # a lazy tensor, or values that a hook has made


def own_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for group in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in group.items() if tensor is not None)


def tie(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements, on the meta device too."""
    if not is_ordinary(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Matcher(TorchFunctionMode):
    """Walks a module as `load_state_dict` does, with its hooks and overrides, but only notes the copies.

    Should a module use one of its tensors after the copy that was put off, `write_now` makes that copy,
    and gives the tensors that have taken the place of meta ones, by id.
    """

    def __init__(self, write_now: Callable[[list[Write]], dict[int, torch.Tensor]]) -> None:
        super().__init__()
        self.writes: dict[int, Write] = {}  # by the target's id, in the order of the last write to each
        self.written: list[torch.Tensor] = []
        self.extra_states: list[Callable[[], None]] = []
        self.finished: list[Module] = []  # in the order of their post hooks
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.errors: list[str] = []
        self._write_now = write_now
        self._module = Module()
        self._prefix = ""
        self._names: dict[int, str] = {}

    def match(self, module: Module, state: dict[str, Any], metadata: dict[str, dict[str, Any]]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s)for .*: copying from a non-meta parameter")
            self._walk(module, state, metadata, "")

    def _walk(self, module: Module, state: dict[str, Any], metadata: dict[str, dict[str, Any]], prefix: str) -> None:
        self._module, self._prefix, self._names = module, prefix, {}
        own = dict(metadata.get(prefix[:-1], {}))
        with self._catching_extra_state(module), self:
            module._load_from_state_dict(state, prefix, own, True, self.missing, self.unexpected, self.errors)
        below: dict[str, dict[str, Any]] = {}
        for key, value in state.items() if module._modules else ():
            head, dot, _ = key[len(prefix) :].partition(".")
            if dot and key.startswith(prefix):
                below.setdefault(head, {})[key] = value
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, below.get(name, {}), metadata, f"{prefix}{name}.")
        self.finished.append(module)

    @contextmanager
    def _catching_extra_state(self, module: Module) -> Iterator[None]:
        if type(module).set_extra_state is Module.set_extra_state:
            yield
            return
        setter = module.set_extra_state

        def catch(value: Any) -> None:
            if type(module)._load_from_state_dict is Module._load_from_state_dict:
                self.extra_states.append(partial(setter, with_values(value)))
            else:  # an override may count on it as soon as `super()` returns
                setter(with_values(value))

        vars(module)["set_extra_state"] = catch
        try:
            yield
        finally:
            del vars(module)["set_extra_state"]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ABOUT:
            return function(*args, **(kwargs or {}))
        if function is torch.Tensor.copy_ and len(args) > 1 and self._note(args[0], args[1]):
            return args[0]
        _, tensors = copy_with_leaves((args, kwargs), torch.Tensor)
        used = {id(tensor): self.writes.pop(id(tensor)) for tensor in tensors if id(tensor) in self.writes}
        if used:
            new = self._write_now(list(used.values()))
            self.written += [new.get(key, write.target) for key, write in used.items()]
            args, kwargs = Rebuilder(lambda leaf: new.get(id(leaf), leaf))((args, kwargs))
        return function(*args, **(kwargs or {}))

    def _note(self, target: torch.Tensor, source: Any) -> bool:
        if id(target) not in self._names:  # hooks swap tensors, so they are looked up late
            self._names = {id(tensor): name for name, tensor in own_tensors(self._module)}
        if id(target) not in self._names or getattr(source, "shape", None) != target.shape or id(source) in self.writes:
            return False
        if isinstance(source, LazyProxy):
            source = source.read() if source.cell else source.lazy
        self.writes.pop(id(target), None)
        self.writes[id(target)] = Write(self._prefix + self._names[id(target)], target, source)
        return True
