"""The exceptions, and how a message comes to name its file and tensor."""

import importlib
from types import ModuleType


class CheckpointError(Exception):
    """A checkpoint could not be opened, read or written."""

    _file: str | None = None
    _tensor: str | None = None

    def __str__(self) -> str:
        where = f"{self._file}: " if self._file else ""
        what = "" if self._tensor is None else f"tensor {self._tensor!r}: "
        return where + what + super().__str__()


class FormatError(CheckpointError, ValueError):
    """The bytes are not a valid checkpoint."""


class LimitError(CheckpointError):
    """The checkpoint exceeds a field of `Limits`, or the machine's memory."""


class IntegrityError(CheckpointError):
    """The data does not match its checksum."""


class SourceChangedError(CheckpointError, OSError):
    """The file is no longer the one that was opened."""


class blame:
    """Names the file and tensor in errors raised within, so that parsers need only state the cause."""

    __slots__ = ("_file", "_tensor")

    def __init__(self, file: str | None, tensor: str | None = None) -> None:
        self._file = file
        self._tensor = tensor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CheckpointError):
            if error._file is None:
                error._file = self._file
            if error._tensor is None:
                error._tensor = self._tensor


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        message = f"this needs the {error.name} package: pip install 'lazyckpt[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
