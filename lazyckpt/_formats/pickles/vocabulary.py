"""What the names, calls and states in a pickle mean. Whatever is not known becomes an `Opaque`."""

import argparse
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

from lazyckpt._errors import CheckpointError, FormatError
from lazyckpt._formats.pickles import arrays, standard, tensors
from lazyckpt._formats.pickles.budget import Budget
from lazyckpt._index.records import Record
from lazyckpt._index.values import Opaque
from lazyckpt._sources.base import Source

_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "torch.tensor": "torch._tensor",
}
_MISFITS = (TypeError, ValueError, LookupError, OverflowError, AttributeError, ArithmeticError)


class Vocabulary:
    def __init__(self, source: Source, size: int) -> None:
        self.source = source
        self.budget = Budget(size)
        #: The dotted names seen, in order.
        self.globals: dict[str, None] = {}
        #: Objects that turned into a value when their state came, though the memo still holds them.
        self.built: dict[Opaque, Any] = {}
        self.data_types = {**standard.CONSTRUCTORS, **arrays.CONSTRUCTORS, **tensors.DATA_TYPES}
        self.tensor_types = dict(tensors.CONSTRUCTORS)

    def resolve(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is not text")
        self.budget.spend((len(module) + len(name)) // 16)
        self.globals[f"{module}.{name}"] = None
        dotted = f"{_RENAMED_MODULES.get(module, module)}.{name}"
        return tensors.CONSTANTS.get(dotted) or Opaque(dotted)

    def call(self, callee: Any, args: Any, kwargs: Any = None) -> Any:
        if type(callee) is not Opaque or not isinstance(args, tuple) or not isinstance(kwargs, dict | None):
            raise TypeError("a call is not of a class or function with arguments")
        if callee._called:  # such as a method that was looked up with getattr
            return Opaque("operator.call", (callee, *args) if len(args) < 64 else (callee, args))
        if not kwargs and (rebuild := self.tensor_types.get(callee.name)):
            try:
                return rebuild(self, *args)
            except CheckpointError:
                raise
            except (*_MISFITS, RecursionError) as error:
                raise FormatError(f"the pickle calls {callee.name} with arguments that do not fit") from error
        if not kwargs and (construct := self.data_types.get(callee.name)):
            try:
                return construct(self, *args)
            except CheckpointError:
                raise
            except _MISFITS:
                pass  # a form of the type that is not known is as good as a foreign one
        made = Opaque(callee.name, args)
        made.kwargs = kwargs or {}
        return made

    def build(self, target: Any, state: Any) -> Any:
        """Give an object its state. Only objects that this pickle made can be changed."""
        if type(target) is Opaque:
            target.state = state
            if target._called and (finish := arrays.BUILDERS.get(target.name)):
                try:
                    self.built[target] = value = finish(self, target)
                    return value
                except CheckpointError:
                    raise
                except _MISFITS:
                    pass
        elif type(target) is Record:
            tensors.set_state(target, state)
        elif type(target) in (OrderedDict, argparse.Namespace, SimpleNamespace) and isinstance(state, dict):
            self.budget.spend(len(state))
            if any(type(key) is not str or hasattr(type(target), key) or key[:2] == "__" for key in state):
                raise FormatError(f"the pickle tries to replace a method of {type(target).__name__}")
            vars(target).update(state)
        elif state:
            raise TypeError(f"a {type(target).__name__} cannot be given a state")
        return target
