"""The JSON files that say how weights are stored: finding them, and taking their options one by one."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._formats.text import decode_json
from lazyckpt._index.records import Record
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of

Config = Mapping[str, Any]

#: Where a model's config has its quantization. The second is MLX's, and the third compressed-tensors' older name.
_KEYS = ("quantization_config", "quantization", "compression_config")
#: Files in which a quantizer keeps its settings apart from the model's, each with the scheme that it implies.
QUANTIZER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def quantization_of(config: Config) -> Config | None:
    """The quantization settings within a model's config, if it has any."""
    for holder in (config, config.get("text_config")):
        for key in _KEYS if isinstance(holder, Mapping) else ():
            if settings := holder.get(key):  # type: ignore[union-attr]
                if not isinstance(settings, Mapping):
                    raise FormatError(f"the config's {key} is {settings!r}, and not a JSON object")
                return settings
    return None


def without_quantization(config: Config) -> dict[str, Any]:
    """A copy of a model's config, for its dequantized weights."""
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def folders_of(records: Iterable[Record]) -> list[Location]:
    """Where the files of these tensors are. A tensor that is computed counts as being where its first part is."""
    sources = dict.fromkeys(next(record.sources(), None) for record in records)
    folders = [source.location.parent() for source in sources if source and source.location]
    return list({folder.name: folder for folder in folders}.values())


def config_beside(folders: Iterable[Location], file: str) -> Config | None:
    """What a file of this name says, in whichever of the folders has one."""
    found: dict[str, Config] = {}
    for folder in folders:
        try:
            found[folder.child(file).name] = _read(folder.child(file))
        except (FileNotFoundError, NotADirectoryError):
            continue
    first = next(iter(found.values()), None)
    if any(config != first for config in found.values()):
        raise CheckpointError(f"its tensors are described by several files, {' and '.join(found)}; pass config=")
    return first


def given_config(config: Any, file: str, open_state: OpenState) -> Config:
    """A `config=` argument: a mapping, a config object, or the path or URL of `file` or of its folder."""
    if isinstance(config, str | os.PathLike):
        location = location_of(os.fsdecode(config), open_state)
        try:
            return _read(location)
        except IsADirectoryError:
            return _read(location.child(file))
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, or the path of {file}, and not a {type(config).__name__}")
    return config


def _read(location: Location) -> Config:
    source = location.open()
    with blame(source.name):
        return decode_json(bytes(source.read(0, source.size)), dict[str, Any], "config")


class Options:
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
        """One of the values that are known. Text is compared in lower case."""
        value = self.take(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in known):
            raise self.unsupported(key, value, f"lazyckpt knows {', '.join(map(repr, known))}")
        return value

    def size(self, key: str, default: int | None = None) -> int | None:
        """A group's size. `None` for the -1 that means a whole row."""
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
