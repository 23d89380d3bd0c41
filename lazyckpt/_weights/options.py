"""Taking the options of a quantizer or an adapter one by one, so that an unknown option is an error."""

from collections.abc import Collection, Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError


class OptionReader:
    """Settings, each of which must be taken or dismissed, so that none is overlooked."""

    def __init__(self, settings: Any, what: str) -> None:
        if not isinstance(settings, Mapping):
            raise FormatError(f"{what} is {settings!r}, and not a JSON object")
        self._left = {key: getattr(value, "value", value) for key, value in settings.items()}  # an enum's value
        self._what = what

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def choice(self, key: str, known: Collection[Any], default: Any = None) -> Any:
        """Take an option whose value must be one of `known`. Text is compared in lower case."""
        value = self.take(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in known):
            raise self.unsupported(key, value, f"lazyckpt knows {', '.join(map(repr, known))}")
        return value

    def size(self, key: str, default: int | None = None) -> int | None:
        """Take a group's size. `None` stands for the -1 that means a whole row."""
        value = self.take(key, default)
        if value != -1 and (type(value) is not int or value < 1):
            raise self.unsupported(key, value, "it must be a positive integer or -1")
        return None if value == -1 else value

    def block(self, key: str, default: tuple[int, int] | None = None) -> tuple[int, int]:
        value = self.take(key, default)
        if not isinstance(value, list | tuple) or [type(n) is int and n > 0 for n in value] != [True, True]:
            raise self.unsupported(key, value, "it must be two positive integers")
        return value[0], value[1]

    def rest(self) -> dict[str, Any]:
        rest, self._left = self._left, {}
        return rest

    def finish(self, harmless: str = "", off: tuple[Any, ...] = (None, {}, [])) -> None:
        """Refuse all that is left, except the keys in `harmless` and any whose value says that it is off."""
        for key, value in self.rest().items():
            if key not in harmless.split() and value not in off:
                raise self.unsupported(key, value, "it may change the weights")

    def unsupported(self, key: str, value: Any, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._what} has {key}={value!r:.200}, which is not supported: {reason}")
