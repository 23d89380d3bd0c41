"""Inert stand-ins for what a saved structure holds beside tensors and plain data."""

from typing import Any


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
    """

    __slots__ = ("_called", "_dictitems", "_kwargs", "_listitems", "args", "name", "state")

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

    def _contents(self) -> dict[str, Any]:
        """The fields beside `state` that hold something."""
        if not (self.args or self._kwargs or self._dictitems or self._listitems):
            return {}
        fields = ("args", "_kwargs", "_dictitems", "_listitems")
        return {field: value for field in fields if (value := getattr(self, field))}

    def __repr__(self) -> str:
        # The contents stay out: they may be huge, shared or cyclic.
        return f"Opaque({self.name!r})"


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
