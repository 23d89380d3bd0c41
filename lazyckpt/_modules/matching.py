"""Running a module's own loading code, to learn what it would write where."""

import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode

from lazyckpt._frameworks.torch.tensors import is_ordinary
from lazyckpt._modules.state import is_dense_in_torch, read_kept, stand_in
from lazyckpt._modules.unread import Unread, with_values
from lazyckpt._tensor.tensor import LazyTensor, record_of
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves

_PROPERTIES = ("shape", "dtype", "device", "is_meta", "ndim", "layout", "requires_grad")
#: What may be asked of a tensor before its values are there.
_ABOUT = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.stride, torch.Tensor.is_floating_point}
_ABOUT |= {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_ABOUT.add(torch._C._set_grad_enabled)  # no tensor at all, and called twice for each
_PLAIN_TENSORS = (torch.nn.Parameter, torch.Tensor)
#: FSDP2's hooks reshard and pad a module's own tensors, which works in any order.
_ORDERLESS = ("torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp.")


class Write(NamedTuple):
    name: str
    target: torch.Tensor
    source: Any  # a lazy tensor, or values that a hook has made


def own_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for group in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in group.items() if tensor is not None)


def tie(tensor: torch.Tensor) -> Any:
    """A key that is equal for tensors that are the same elements, on the meta device too."""
    if not is_ordinary(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _has_own_loading(module: Module) -> bool:
    return (
        bool(module._load_state_dict_pre_hooks)
        or getattr(module._load_from_state_dict, "__func__", None) is not Module._load_from_state_dict
        or type(module).set_extra_state is not Module.set_extra_state
    )


def _has_paired_hooks(module: Module) -> bool:
    """Whether a post hook may undo what a pre hook did, as FSDP1's shard again what they gathered."""
    return bool(module._load_state_dict_pre_hooks) and not all(
        str(getattr(hook, "__module__", "")).startswith(_ORDERLESS)
        for hook in module._load_state_dict_post_hooks.values()
    )


def _divided(
    state: dict[str, Any], start: int, children: Container[str]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Split a state into the module's own items and each child's. `start` is the length of the module's prefix."""
    if not children:
        return state, {}
    own = {}
    below: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        head, dot, _ = key[start:].partition(".")
        if dot and head in below:
            below[head][key] = value
        elif dot and head in children:
            below[head] = {key: value}
        else:
            own[key] = value
    return own, below


def _with_stand_ins(state: dict[str, Any]) -> dict[str, Any]:
    return {key: stand_in(value) if isinstance(value, LazyTensor) else value for key, value in state.items()}


class Matcher(TorchFunctionMode):
    """Walks a module as `load_state_dict` does, with its hooks and overrides, but only notes the copies.

    Should a module use one of its tensors after the copy that was put off, `write_now` makes that copy,
    and gives the tensors that have taken the place of meta ones, by id.

    From the first module with both pre and post hooks on, nothing is put off beyond a post hook.
    """

    def __init__(self, write_now: Callable[[list[Write]], dict[int, torch.Tensor]]) -> None:
        super().__init__()
        self.writes: dict[int, Write] = {}  # by the target's id, in the order of the last write to each
        self.written: list[torch.Tensor] = []
        self.extra_states: list[Callable[[], None]] = []
        self.finished: list[Module] = []  # those whose post hooks are yet to run, in order
        self.given_stand_ins: list[Module] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.errors: list[str] = []
        self._write_now = write_now
        self._keeps_order = False
        self._module = Module()
        self._prefix = ""
        self._names: dict[int, str] = {}

    def match(self, module: Module, state: dict[str, Any], metadata: dict[str, dict[str, Any]]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s)for .*: copying from a non-meta parameter")
            self._walk(module, state, metadata, "")

    def _walk(
        self, module: Module, state: dict[str, Any], metadata: dict[str, dict[str, Any]], prefix: str, lazy: bool = True
    ) -> None:
        """`lazy` says that no module's own code has seen this state, so its keys and values are as they were made."""
        if not self._keeps_order and module._load_state_dict_post_hooks and _has_paired_hooks(module):
            self._keeps_order = True
            if self.finished:
                self._catch_up()
        has_own_loading = _has_own_loading(module)
        if lazy and not has_own_loading:
            own, below = _divided(state, len(prefix), module._modules)
            if (own or module._parameters or module._buffers) and not self._note_all(module, own, prefix):
                self._run_loading(module, _with_stand_ins(own), metadata, prefix)
        else:
            if lazy:
                state, lazy = _with_stand_ins(state), False
            self._run_loading(module, state, metadata, prefix)
            inside = {key: value for key, value in state.items() if key.startswith(prefix)} if module._modules else {}
            below = _divided(inside, len(prefix), module._modules)[1]
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, below.get(name) or {}, metadata, f"{prefix}{name}.", lazy)
        if module._load_state_dict_post_hooks:
            self.finished.append(module)
            if self._keeps_order:
                self._catch_up()

    def _note_all(self, module: Module, own: dict[str, Any], prefix: str) -> bool:
        """The short path, for a module whose own tensors all have their like in the state. False if it is not one."""
        tensors: dict[str, Any] = module._parameters
        if module._buffers:
            kept = {name: b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set}
            tensors = tensors | kept
        writes = []
        for name, target in tensors.items():
            if target is not None:
                source = own.get(key := prefix + name)
                if type(source) is not LazyTensor or type(target) not in _PLAIN_TENSORS:
                    return False
                if (
                    source.shape != target.shape
                    or id(target) in self.writes
                    or not is_dense_in_torch(record_of(source))
                ):
                    return False
                writes.append(Write(key, target, source))
        if len(writes) != len(own):
            return False
        for write in writes:
            self.writes[id(write.target)] = write
        return True

    def _run_loading(
        self, module: Module, state: dict[str, Any], metadata: dict[str, dict[str, Any]], prefix: str
    ) -> None:
        self._module, self._prefix, self._names = module, prefix, {}
        self.given_stand_ins.append(module)
        own = dict(metadata.get(prefix[:-1], {}))
        with self._catching_extra_state(module), self:
            module._load_from_state_dict(state, prefix, own, True, self.missing, self.unexpected, self.errors)

    def _catch_up(self) -> None:
        """Do all that was put off. After an error only the post hooks run, so that they leave their modules whole."""
        if not self.errors:
            writes, self.writes = list(self.writes.values()), {}
            self._write(writes)
            self.settle()
        self.run_post_hooks(_IncompatibleKeys(self.missing, self.unexpected))
        self.finished.clear()

    def _write(self, writes: list[Write]) -> dict[int, torch.Tensor]:
        new = self._write_now(writes)
        self.written += [new.get(id(write.target), write.target) for write in writes]
        return new

    def settle(self) -> None:
        """Finish after the writes: replace the stand-ins that modules have kept, and set extra state."""
        for module in self.given_stand_ins:
            read_kept(module)
        while self.extra_states:
            self.extra_states.pop(0)()

    def run_post_hooks(self, keys: _IncompatibleKeys) -> _IncompatibleKeys:
        for module in self.finished:
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)
        return keys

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
            new = self._write(list(used.values()))
            args, kwargs = Rebuilder(lambda leaf: new.get(id(leaf), leaf))((args, kwargs))
        return function(*args, **(kwargs or {}))

    def _note(self, target: torch.Tensor, source: Any) -> bool:
        if id(target) not in self._names:  # hooks swap tensors, so they are looked up late
            self._names = {id(tensor): name for name, tensor in own_tensors(self._module)}
        if id(target) not in self._names or getattr(source, "shape", None) != target.shape or id(source) in self.writes:
            return False
        if isinstance(source, Unread):
            source = source.read() if source.is_read else source.lazy
        self.writes.pop(id(target), None)
        self.writes[id(target)] = Write(self._prefix + self._names[id(target)], target, source)
        return True
