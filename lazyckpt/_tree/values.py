"""Inert stand-ins for what a saved structure holds beside tensors and plain data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

CONFIGS = frozenset({"omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"})
#: Only its items show that an object is a dict, so these classes are known by name for when they are empty.
_DICT_CLASSES = (".AttributeDict", ".EasyDict", ".AttrDict", ".CfgNode")
FROZEN_DICT = "flax.core.frozen_dict.FrozenDict"


class PickledCall(NamedTuple):
    """The call by which a pickle made an object, so that it can be written back."""

    callee: Any
    #: Whether the class's `__new__` was called, and not the class.
    is_new: bool
    #: `None` if they are the object's own `args`.
    args: tuple[Any, ...] | None = None
    #: The state that the call itself gave it.
    state: Any = None


def _on_demand(slot: str, kind: type) -> Any:
    """A container that is made when it is first asked for. Few objects use theirs, and there can be very many."""

    def get(instance: Any) -> Any:
        if getattr(instance, slot) is None:
            setattr(instance, slot, kind())
        return getattr(instance, slot)

    return property(get, lambda instance, value: setattr(instance, slot, value))


class Opaque:
    """A class, function or object that a pickle names. Nothing was imported or called to make it.

    `args` and `kwargs` are what it would have been called with, and `state` what it would have been
    given afterwards. A subclass of dict or list has its items in `dictitems` or `listitems`.

    Such a subclass, or an OmegaConf config, can be indexed and iterated as the dict or list that it stands for.
    """

    __slots__ = ("_called", "_dictitems", "_kwargs", "_listitems", "_origin", "args", "name", "state")

    kwargs = _on_demand("_kwargs", dict)
    dictitems = _on_demand("_dictitems", dict)
    listitems = _on_demand("_listitems", list)

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, state: Any = None) -> None:
        self.name = name
        self.args = args or ()
        self.state = state
        self._kwargs: dict[str, Any] | None = None
        self._dictitems: dict[Any, Any] | None = None
        self._listitems: list[Any] | None = None
        self._called = args is not None
        #: For a class or function, its module and name as the pickle spelled them. `None` if it cannot be written back.
        self._origin: PickledCall | tuple[str, str] | None = None

    def _contents(self) -> dict[str, Any]:
        """The fields beside `state` that hold something."""
        if not (self.args or self._kwargs or self._dictitems or self._listitems):
            return {}
        fields = ("args", "_kwargs", "_dictitems", "_listitems")
        return {field: value for field in fields if (value := getattr(self, field))}

    def _collection(self) -> dict[Any, Any] | list[Any] | None:
        """The dict or list of its items, if it stands for one. A config's are still wrapped: see `unwrapped`."""
        if self.name in CONFIGS:
            content = self.state.get("_content") if type(self.state) is dict else None
            return content if type(content) in (dict, list) else None
        if self.name == FROZEN_DICT and len(self.args) == 1 and type(self.args[0]) is dict:
            return self.args[0]
        if self._dictitems or (self._called and not self.args and self.name.endswith(_DICT_CLASSES)):
            return self.dictitems
        return self._listitems or None

    def _items(self) -> Any:
        if (items := self._collection()) is None:
            raise TypeError(f"{self!r} is not a dict or a list; see its args and state")
        return items

    def __getitem__(self, key: Any) -> Any:
        found = self._items()[key]
        return list(map(unwrapped, found)) if isinstance(key, slice) else unwrapped(found)

    def __iter__(self) -> Iterator[Any]:
        return map(unwrapped, self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        return self._items().keys()

    def values(self) -> list[Any]:
        return list(map(unwrapped, self._items().values()))

    def items(self) -> list[tuple[Any, Any]]:
        return list(zip(self.keys(), self.values()))

    def get(self, key: Any, default: Any = None) -> Any:
        return unwrapped(self._items().get(key, default))

    def __repr__(self) -> str:
        # The contents stay out: they may be huge, shared or cyclic.
        return f"Opaque({self.name!r})"


def unwrapped(item: Any) -> Any:
    """The value within an OmegaConf node. A config's own content may be `None`, `???` or an interpolation."""
    if type(item) is Opaque and type(item.state) is dict:
        if item.name.startswith("omegaconf.nodes."):
            return item.state.get("_val", item)
        if item.name in CONFIGS and item._collection() is None:
            return item.state.get("_content", item)
    return item


class TorchValue(str):
    """A torch dtype, device, layout or quantization scheme as its name. It equals the real thing."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if type(other).__module__ == "torch":
            other = str(other).removeprefix("torch.")
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class TorchDevice(TorchValue):
    __slots__ = ()


class TorchSize(tuple):
    """A `torch.Size`."""

    __slots__ = ()
