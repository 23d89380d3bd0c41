"""The meaning of the names, calls and states in a pickle. Anything unknown becomes an `Opaque`."""

import argparse
import copy
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._formats.containers.pickle import arrays, prices, standard, tensors
from lazyckpt._formats.containers.pickle.filling import ContainerFiller
from lazyckpt._index.records import Blob, Record
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._tree.values import Opaque, PickledCall

_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "dill.dill": "dill._dill",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "torch.tensor": "torch._tensor",
}
#: dill makes a function in several steps, of which only the first is in the tree.
_NEEDS_LATER_STEPS = ("dill._dill._create_function", "dill._dill._create_cell")
#: dill looks up the built-in types in a table of its own, by their names or by these.
_DILL_TYPES = {"SetType": "set", "FrozenSetType": "frozenset", "SliceType": "slice"}
_BUILTIN_TYPES = {name.removeprefix("builtins.") for name in standard.CONSTRUCTORS if name.startswith("builtins.")}
_BUILTIN_TYPES |= {"int", "float", "str", "bool", "object", "type"}
_MISFITS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_DATA_TYPES = {**standard.CONSTRUCTORS, **arrays.CONSTRUCTORS, **tensors.DATA_TYPES}
_BUILDERS = {**arrays.BUILDERS, **tensors.BUILDERS}


class Vocabulary:
    def __init__(self, source: Source, budget: Budget, load_embedded: standard.Constructor) -> None:
        """`load_embedded` reads a storage that is a file within the pickle. `indexing.new_vocabulary` supplies it."""
        self.source = source
        self.budget = budget
        self.filler = ContainerFiller(budget)
        #: Whether the writer was TorchScript's pickler, which is C++ and departs from Python's in two ways.
        self.is_torchscript = False
        self._tensor_types = {**tensors.CONSTRUCTORS, "torch.storage._load_from_bytes": load_embedded}
        #: The dotted names seen, in order.
        self.globals: dict[str, None] = {}
        #: Objects that turned into a value when their state came, though the memo still holds them.
        self.built: dict[Opaque, Any] = {}
        self._origins: dict[tuple[Opaque, bool], PickledCall] = {}
        self._uncounted = OpenState()

    def hold(self, data: bytes | bytearray) -> Blob:
        """A blob of bytes that came with the pickle. Reading it does not count in the statistics a second time."""
        return Blob(BufferSource(data, self._uncounted, self.source.name), 0, len(data))

    def resolve(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is not text")
        self.budget.spend(prices.CALL + (len(module) + len(name)) // prices.COPIED_BYTES_PER_UNIT)
        self.globals[f"{module}.{name}"] = None
        dotted = f"{_RENAMED_MODULES.get(module, module)}.{name}"
        if constant := tensors.CONSTANTS.get(dotted):
            return constant
        made = Opaque(dotted)
        made._origin = module, name
        return made

    def call(self, callee: Any, args: Any, kwargs: Any = None, is_new: bool = False) -> Any:
        """The result of a call. `is_new` marks a call of the class's `__new__`."""
        made = self._interpret(callee, args, kwargs)
        if type(made) is not Opaque or not made._called or self.is_torchscript:
            return made
        if args and made is args[0]:  # a parameter that wraps an object is known by that object's name
            self.budget.spend(prices.OBJECT)
            made = copy.copy(made)
        if not callee.name.startswith(_NEEDS_LATER_STEPS):
            made._origin = self._origin(callee, is_new, None if made.args is args else args, made.state)
        return made

    def _origin(self, callee: Opaque, is_new: bool, args: Any, state: Any) -> PickledCall:
        """Objects of one class share a `PickledCall`, unless they have arguments or state to keep in it."""
        is_shared = args is None and state is None
        if is_shared and (known := self._origins.get((callee, is_new))):
            return known
        self.budget.spend(prices.ENTRY + (prices.ENTRY if is_shared else 0))
        origin = PickledCall(callee, is_new, args, state)
        if is_shared:
            self._origins[callee, is_new] = origin
        return origin

    def discard(self, value: Any) -> None:
        """Mark the first argument of an unused call as unwritable: the call changed it in a way that is not known."""
        if type(value) is Opaque and value.args and type(value.args[0]) is Opaque:
            value.args[0]._origin = None

    def _interpret(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if self.is_torchscript and not isinstance(args, tuple):  # it calls an enum with its bare value
            args = (args,)
        if type(callee) is not Opaque or not isinstance(args, tuple) or not isinstance(kwargs, dict | None):
            raise TypeError("a call is not of a class or function with arguments")
        self.budget.spend(prices.OBJECT + len(args))
        if callee._called:  # such as a method that was looked up with getattr
            return Opaque("operator.call", (callee, *args) if len(args) < 64 else (callee, args))
        match args if callee.name == "dill._dill._load_type" else None:
            case (str(name),) if name in _BUILTIN_TYPES or name in _DILL_TYPES:
                return self.resolve("builtins", _DILL_TYPES.get(name, name))
        if not kwargs and (rebuild := self._tensor_types.get(callee.name)):
            try:
                made = rebuild(self, *args)
                is_record = isinstance(made, Record)
                self.budget.spend(prices.RECORD + prices.ENTRY * len(made.shape) if is_record else prices.OBJECT)
                return made
            except CheckpointError:
                raise
            except (*_MISFITS, RecursionError) as error:
                raise FormatError(f"the pickle calls {callee.name} with arguments that do not fit") from error
        if not kwargs and (construct := _DATA_TYPES.get(callee.name)):
            self.budget.spend(prices.OBJECT)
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
                self.budget.spend(prices.CALL)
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
            self.budget.spend(prices.ENTRY * len(state))
            if any(type(key) is not str or hasattr(type(target), key) or key[:2] == "__" for key in state):
                raise FormatError(f"the pickle tries to replace a method of {type(target).__name__}")
            vars(target).update(state)
        elif state:
            raise TypeError(f"a {type(target).__name__} cannot be given a state")
        return target
