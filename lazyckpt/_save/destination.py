"""From what the caller passed to a folder, a name within it, and a format."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lazyckpt._formats import filenames, folders, registry
from lazyckpt._formats.filenames import WeightsName, indexed_file
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import CONNECTIONS, OpenState
from lazyckpt._storage.urls import location_of


@dataclass(frozen=True)
class Destination:
    folder: Location
    name: str  # of the checkpoint, were it one file
    output_format: registry.OutputFormat
    is_in_folder: bool  # whether the caller named a folder, and not the checkpoint
    named_index: str = ""  # the shard index's name, where that does not follow from `name`
    alongside: frozenset[str] = frozenset()  # the other names in the folder that the same conversion writes

    @property
    def index(self) -> str:
        return self.named_index or self.name + ".index.json"

    def for_weights(self, name: WeightsName, subfolder: str = "", is_default: bool = True) -> "Destination":
        """Within this folder, the place of weights that were called `name`. They keep their stem and variant."""
        standard = WeightsName.parse(self.output_format.standard_name)
        new = WeightsName(standard.stem if name.family == "model" else name.stem, name.variant, standard.extension)
        folder = self.folder.child(subfolder) if subfolder else self.folder
        return Destination(folder, new.file, self.output_format, is_default, new.index)

    def check_not_hidden(self, entry: str, others: Collection[str]) -> None:
        """Refuse to write `entry` if readers of the folder would open one of its `others` instead."""
        if older := filenames.preferred_to(entry, set(others) - self.alongside, is_default=self.is_in_folder):
            raise FileExistsError(
                f"readers of the folder would open {', '.join(self.folder.child(name).name for name in older)} in "
                f"place of the new {entry}; remove the older weights first, or save under another name or elsewhere"
            )
        # Only a standard name comes before a checkpoint that is the folder itself. The copy keeps the listing, which
        # pins the old files, out of this save.
        is_lesser = self.is_in_folder and others and not WeightsName.parse(entry).is_standard
        if is_lesser and folders.folder_format(copy.copy(self.folder)):
            raise FileExistsError(
                f"{self.folder.name} is itself a checkpoint, which readers would open in place of the new {entry}; "
                "name the file, or save elsewhere"
            )

    def _over_old_weights(self, keeps_format: bool) -> "Destination":
        """The place of the weights that this folder has, since their library looks for no other name."""
        old = filenames.weights_in(self.folder.scan())
        if old is None:
            return self
        if keeps_format and old.extension == "bin" and old.family != "model":
            return replace(self, output_format=registry.choose_output_format("pt", "")).for_weights(old)
        return self.for_weights(old)


def locate(
    dest: str | os.PathLike[str],
    format: str | None,
    options: Mapping[str, Any] | None,
    keeps_format: bool = True,
    connections: int = CONNECTIONS,
) -> Destination:
    """A folder stands for its weights, or else the format's standard name. A shard index stands for its checkpoint.

    Without a `format`, `keeps_format` lets the weights in a folder choose it.
    """
    path = os.fsdecode(dest)
    location = _location(path, options, connections)
    name = indexed_file(location.basename) or location.basename
    index = location.basename if name != location.basename else ""
    output_format = registry.choose_output_format(format, name) if format else registry.output_format_by_extension(name)
    if output_format and output_format.is_folder:
        if not name:
            raise ValueError(f"{location.name}: {output_format.name} needs a folder of its own; add a name for it")
    elif path.endswith(("/", os.sep)) or _is_folder(location):
        output_format = registry.choose_output_format(format or "safetensors", "")
        folder = Destination(location, output_format.standard_name, output_format, is_in_folder=True)
        return folder._over_old_weights(keeps_format and not format)
    return Destination(
        location.parent(), name, output_format or registry.choose_output_format(None, location.name), False, index
    )


def locate_delta(
    dest: object, format: str | None, options: Mapping[str, Any] | None, connections: int = CONNECTIONS
) -> Destination:
    """A delta is a folder of its own."""
    if not isinstance(dest, str | os.PathLike):
        raise ValueError("a delta is a folder, so it needs a path or a URL")
    path = os.fsdecode(dest)
    location = _location(path, options, connections)
    if format not in (None, "safetensors"):
        raise ValueError(f"a delta is a folder of safetensors files, and cannot be {format}")
    is_file = not path.endswith(("/", os.sep)) and (filenames.looks_like_a_file(path) or indexed_file(path))
    if is_file or not location.basename:
        raise ValueError(f"{location.name}: a delta needs a folder of its own, such as weight_v000001/")
    return Destination(location.parent(), location.basename, registry.choose_output_format("safetensors", ""), False)


def _location(path: str, options: Mapping[str, Any] | None, connections: int) -> Location:
    if not path:
        raise ValueError("the destination is empty")
    # A state of its own keeps a save out of the stats and the cache of the checkpoint that it reads.
    return location_of(path, OpenState(storage_options=options, is_saving=True, connections=connections))


def _is_folder(location: Location) -> bool:
    """Whether it names a folder. Remotely only a root does, since a file and a folder can share a name there."""
    return os.path.isdir(location.path) if isinstance(location, LocalLocation) else not location.basename
