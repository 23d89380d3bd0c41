"""Taking the options of a quantizer or an adapter one by one, so that an unknown option is an error."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError


def is_off(value: Any) -> bool:
    """Whether a setting is null, false or empty. Zero is not off, since it may be an axis or a zero point."""
    return value is None or (isinstance(value, bool | str | list | tuple | Mapping) and not value)


def by_layer(settings: Mapping[str, Any], layers: Iterable[str]) -> dict[str, Any]:
    """Each layer's own settings, where it has any.

    A file's names and those in its settings may differ by a prefix, such as `model.diffusion_model.`.
    """
    layers = list(layers)
    found = {layer: settings[layer] for layer in layers if layer in settings}
    unused = settings.keys() - found.keys()
    by_ending = defaultdict(list)
    for key in unused:
        for ending in _endings(key):
            by_ending[ending].append(key)
    users: dict[str, str] = {}
    for layer in layers:
        if layer not in found and (keys := by_ending[layer] or [end for end in _endings(layer) if end in unused][:1]):
            if any(settings[key] != settings[keys[0]] for key in keys) or users.setdefault(keys[0], layer) != layer:
                raise CheckpointError(f"{layer!r} has no settings under its own name, and {keys[0]!r} may be another's")
            found[layer] = settings[keys[0]]
    return found


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts))]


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

    def finish(self, harmless: str = "") -> None:
        """Refuse all that is left, except the keys in `harmless` and any whose value says that it is off."""
        for key, value in self.rest().items():
            if key not in harmless.split() and not is_off(value):
                raise self.unsupported(key, value, "it may change the weights")

    def unsupported(self, key: str, value: Any, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._what} has {key}={value!r:.200}, which is not supported: {reason}")
