"""What the names, calls and states in a pickle mean. Whatever is not known becomes an `Opaque`."""

import argparse
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from lazyckpt._errors import CheckpointError, FormatError
from lazyckpt._formats.containers.pickle import arrays, standard, tensors
from lazyckpt._formats.containers.pickle.budget import Budget
from lazyckpt._index.records import Blob, Record
from lazyckpt._storage.base import OpenState, Source
from lazyckpt._storage.memory import BufferSource
from lazyckpt._tree.values import Opaque

_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "torch.tensor": "torch._tensor",
}
_MISFITS = (TypeError, ValueError, LookupError, OverflowError, AttributeError, ArithmeticError)


def _load_from_bytes(reader: "Vocabulary", data: Any) -> Any:
    """A storage under plain pickle is a whole file of the legacy format."""
    from lazyckpt._formats.containers.pickle import legacy  # which is built on this module

    return legacy.load_embedded(reader, data)


_DATA_TYPES = {**standard.CONSTRUCTORS, **arrays.CONSTRUCTORS, **tensors.DATA_TYPES}
_TENSOR_TYPES = {**tensors.CONSTRUCTORS, "torch.storage._load_from_bytes": _load_from_bytes}
_BUILDERS = {**arrays.BUILDERS, **tensors.BUILDERS}


class Vocabulary:
    def __init__(self, source: Source, budget: Budget) -> None:
        self.source = source
        self.budget = budget
        #: The dotted names seen, in order.
        self.globals: dict[str, None] = {}
        #: Objects that turned into a value when their state came, though the memo still holds them.
        self.built: dict[Opaque, Any] = {}

    @cached_property
    def _uncounted(self) -> OpenState:
        return OpenState()

    def hold(self, data: bytes | bytearray) -> Blob:
        """Bytes that came with the pickle. They are counted already, so they have a context of their own."""
        return Blob(BufferSource(data, self._uncounted, self.source.name), 0, len(data))

    def set_of(self, items: list[Any], kind: Callable[[set[Any]], Any]) -> Any:
        self.budget.spend(12 + 2 * len(items))
        return kind(self.budget.fill(set(), items) if items else set())

    def resolve(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is not text")
        self.budget.spend(16 + (len(module) + len(name)) // 2)
        self.globals[f"{module}.{name}"] = None
        dotted = f"{_RENAMED_MODULES.get(module, module)}.{name}"
        return tensors.CONSTANTS.get(dotted) or Opaque(dotted)

    def call(self, callee: Any, args: Any, kwargs: Any = None) -> Any:
        if type(callee) is not Opaque or not isinstance(args, tuple) or not isinstance(kwargs, dict | None):
            raise TypeError("a call is not of a class or function with arguments")
        self.budget.spend(12 + len(args))
        if callee._called:  # such as a method that was looked up with getattr
            return Opaque("operator.call", (callee, *args) if len(args) < 64 else (callee, args))
        if not kwargs and (rebuild := _TENSOR_TYPES.get(callee.name)):
            try:
                made = rebuild(self, *args)
                self.budget.spend(40 + 4 * len(made.shape) if isinstance(made, Record) else 10)
                return made
            except CheckpointError:
                raise
            except (*_MISFITS, RecursionError) as error:
                raise FormatError(f"the pickle calls {callee.name} with arguments that do not fit") from error
        if not kwargs and (construct := _DATA_TYPES.get(callee.name)):
            self.budget.spend(10)
            try:
                return construct(self, *args)
            except CheckpointError:
                raise
            except _MISFITS:
                pass  # a form of the type that is not known is as good as a foreign one
        made = Opaque(callee.name, args)
        made.kwargs = kwargs or None
        return made

    def build(self, target: Any, state: Any) -> Any:
        """Give an object its state. Only objects that this pickle made can be changed."""
        if type(target) is Opaque:
            target.state = state
            if target._called and (finish := _BUILDERS.get(target.name)):
                self.budget.spend(20)
                try:
                    self.built[target] = value = finish(self, target)
                    return value
                except CheckpointError:
                    raise
                except _MISFITS:
                    pass
        elif type(target) is Record:
            tensors.set_state(self, target, state)
        elif type(target) in (OrderedDict, argparse.Namespace, SimpleNamespace) and isinstance(state, dict):
            self.budget.spend(3 * len(state))
            if any(type(key) is not str or hasattr(type(target), key) or key[:2] == "__" for key in state):
                raise FormatError(f"the pickle tries to replace a method of {type(target).__name__}")
            vars(target).update(state)
        elif state:
            raise TypeError(f"a {type(target).__name__} cannot be given a state")
        return target
