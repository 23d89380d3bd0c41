"""Replacing a checkpoint so that, at every moment, the destination opens as the old one or the new one."""

from lazyckpt._storage.local import writing as local
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location


class DestinationExists(FileExistsError):
    """The destination exists, and overwriting was not allowed. The one argument is the path."""

    def __str__(self) -> str:
        return f"{self.args[0]} exists; pass overwrite=True to replace it"


def check_replaceable(file: Location, overwrite: bool, is_folder: bool = False) -> None:
    """Raise unless a new file may take the name of what is there."""
    if not overwrite:
        raise DestinationExists(file.name)
    if is_folder:
        raise IsADirectoryError(f"{file.name} is a folder, and a file was to take its name")
    if not file.replaces_atomically:
        raise cannot_replace(file.name)
    check_not_open(file)


def check_not_open(file: Location) -> None:
    if isinstance(file, LocalLocation):
        local.check_not_open(file.path)


def cannot_replace(url: str) -> OSError:
    return FileExistsError(
        f"{url} exists, and this store cannot replace it in one step, so a failure would lose both; "
        "save under another name, or remove it first"
    )
