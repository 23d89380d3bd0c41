"""The config and the companion files that a checkpoint carries, and how a transformation changes them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._index.records import Record
from lazyckpt._model.config import Config, parse_config
from lazyckpt._model.folder import ModelFolder, shared_config
from lazyckpt._model.names import CONFIG
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source


class Origin:
    """The files beside a checkpoint's weights, as they are stored. Each is looked for when it is first asked for."""

    def __init__(self, location: Location | None = None, records: Iterable[Record] = ()) -> None:
        """`location` is the file or folder that was opened. Without one, the folders of `records` are searched."""
        self.location = location
        self._folders = ModelFolder.holding(records)
        self._parsed: dict[str, Config | None] = {}

    @cached_property
    def is_folder(self) -> bool:
        return self.location is not None and self.location.is_dir()

    @cached_property
    def folders(self) -> list[ModelFolder]:
        if self.location is None:
            return self._folders
        return [ModelFolder(self.location).config_folder() if self.is_folder else ModelFolder(self.location.parent())]

    def json(self, name: str) -> Config | None:
        if name not in self._parsed:
            self._parsed[name] = shared_config(self.folders, name)
        return self._parsed[name]

    def settings_files(self, only: Collection[str] | None, with_code: bool) -> dict[str, Source]:
        def opened(location: Location) -> Source | None:
            with suppress(FileNotFoundError, IsADirectoryError):
                return location.open()
            return None

        found = dict(item for folder in self.folders for item in folder.settings_files(only, with_code))
        files = run_parallel(opened, list(found.values()), CONCURRENT_FILES)
        return {path: file for path, file in zip(found, files) if file is not None}


@dataclass(frozen=True)
class ModelFiles:
    """The files of an `Origin`, with the changes that views have made to them."""

    origin: Origin = field(default_factory=Origin)
    #: Takes the place of the origin's `config.json`.
    new_config: Config | None = None
    #: The files that are added or replaced, by relative path.
    added: Mapping[str, Source] = field(default_factory=dict)
    #: The paths that are removed, each with the reason.
    dropped: Mapping[str, str] = field(default_factory=dict)

    @property
    def config(self) -> Config | None:
        """The model's config, which the caller must not change. `None` if there is none."""
        return self.json(CONFIG) if self.new_config is None else self.new_config

    def json(self, name: str) -> Config | None:
        """Parse a companion file, such as `adapter_config.json`. `None` if there is none."""
        if name in self.added:
            return parse_config(self.added[name])
        return None if name in self.dropped else self.origin.json(name)

    def settings_files(self, only: Collection[str] | None = None, with_code: bool = False) -> dict[str, Source]:
        """The configs and the files of the tokenizer and processor, or `only` those named. `new_config` is not one."""
        files = self.applied_to(self.origin.settings_files(only, with_code))
        return {path: file for path, file in files.items() if only is None or path in only or path not in self.added}

    def applied_to(self, files: Mapping[str, Source]) -> dict[str, Source]:
        return {path: file for path, file in files.items() if path not in self.dropped} | dict(self.added)

    def changed(self, changes: "Changes") -> "ModelFiles":
        return replace(
            self,
            new_config=self.new_config if changes.config is None else changes.config,
            added={**{p: file for p, file in self.added.items() if p not in changes.dropped_files}, **changes.files},
            dropped={p: why for p, why in {**self.dropped, **changes.dropped_files}.items() if p not in changes.files},
        )


class Model(NamedTuple):
    """What a transformation is given of a view."""

    records: Mapping[str, Record]
    files: ModelFiles
    #: The view's metadata, with that of its shards.
    metadata: Mapping[str, Any]


class Changes(NamedTuple):
    """What a transformation returns. Only `records` is complete; the other fields say what differs."""

    records: Mapping[str, Record]
    #: The whole new config. `None` keeps the view's.
    config: Config | None = None
    #: The companion files to add or replace, by relative path.
    files: Mapping[str, Source] = {}
    #: The companion files to remove, each with the reason. They need not exist.
    dropped_files: Mapping[str, str] = {}
    #: The keys to remove from the metadata. They need not exist.
    dropped_metadata: Collection[str] = ()
