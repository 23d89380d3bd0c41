"""Inert stand-ins for the things in a pickle that are neither tensors nor plain data."""

from typing import Any


class Opaque:
    """A class, function or object that a pickle names. Nothing was imported or called to make it.

    `args` and `kwargs` are what it would have been called with, and `state` what it would have been
    given afterwards. A subclass of dict or list has its items in `dictitems` or `listitems`.
    """

    __slots__ = ("_called", "args", "dictitems", "kwargs", "listitems", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, state: Any = None) -> None:
        self.name = name
        self.args = args or ()
        self.kwargs: dict[str, Any] = {}
        self.state = state
        self.dictitems: dict[Any, Any] = {}
        self.listitems: list[Any] = []
        self._called = args is not None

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
