"""The source of a `from_pretrained` call: its weights, and a local copy of the small files beside them."""

import atexit
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import new_open_state, open, open_target
from lazyckpt._formats.detection import CONCURRENT_FILES, recognise
from lazyckpt._formats.filenames import WeightsName, indexed_file, names_by_rank
from lazyckpt._formats.probe import Probe
from lazyckpt._model.config import config_file
from lazyckpt._model.files import ModelFiles, Origin
from lazyckpt._model.folder import ModelFolder
from lazyckpt._model.names import CONFIG
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of

OPEN_OPTIONS = (
    "format",
    "storage_options",
    "limits",
    "cache",
    "cache_size",
    "mmap",
    "direct_io",
    "read_ahead",
    "connections",
)
_HUB_CACHE_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies")


def take_open_options(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that say how to reach the source, and give them as `lazyckpt.open` takes them."""
    taken = {name: options.pop(name) for name in OPEN_OPTIONS if name in options}
    for name in _HUB_CACHE_OPTIONS:
        if options.pop(name, None):
            raise TypeError(f"{name}= is for the Hub's own downloads; lazyckpt has cache= and storage_options=")
    for_hub = {name: value for name in ("token", "revision") if (value := options.pop(name, None)) is not None}
    if isinstance(source, str | os.PathLike) and os.fsdecode(source).startswith("hf://"):
        taken["storage_options"] = {**(taken.get("storage_options") or {}), **for_hub}
    elif "revision" in for_hub:
        raise TypeError("revision= is for a source that starts with hf://")
    return taken


class ModelSource:
    """A context manager that closes the files which it opened and removes its local copy, unless those are kept."""

    _target: Location | None
    _folder: ModelFolder | None
    _open_state: OpenState | None  # if it is ours to close

    def __init__(self, source: Any, subfolder: str, open_options: Mapping[str, Any]) -> None:
        options = dict(open_options)
        self._source = source
        self._limits = options.get("limits") or Limits()
        self._format = options.get("format")
        self._checkpoint: Checkpoint | None = None
        self._copies: list[str] = []
        self._keeps_copy = self._keeps_open = False
        if isinstance(source, Location):  # within another source, which closes its files
            self._target, self.name, self._open_state = source, source.name, None
        elif isinstance(source, str | os.PathLike):
            storage = {name: value for name, value in options.items() if name not in ("limits", "format")}
            target = location_of(os.fsdecode(source), new_open_state(**storage))
            self._target, self.name, self._open_state = target, target.name, target.open_state
            if _is_archive(target, self._limits):
                self._target = table_of(open_target(target, self._limits)).provenance.location
        else:
            if isinstance(source, Checkpoint) and options:
                raise TypeError(f"the checkpoint is open already, so pass {min(options)}= to lazyckpt.open")
            self._checkpoint = source if isinstance(source, Checkpoint) else open(source, **options)
            provenance = table_of(self._checkpoint).provenance
            self._target, self.name = provenance.location, provenance.name
            self._open_state = None if source is self._checkpoint else provenance.open_state
        self._is_folder = self._names_a_folder()
        self._folder = None
        if self._target is not None:
            self._folder = ModelFolder(self._target if self._is_folder else self._target.parent())
        if subfolder:
            self._folder = ModelFolder(self._chosen_from("subfolder").location.child(subfolder.strip("/")))
        self._files = ModelFiles(Origin(self._folder.location if self._folder and self._is_folder else self._target))
        if self._folder is not None and self._is_folder:
            self._files.origin.is_folder = True  # which a web server may not tell
        if self._checkpoint is not None:
            self.use_files_of(self._checkpoint)

    @property
    def folder(self) -> ModelFolder | None:
        """The folder that the source names. `None` if it names a file."""
        return self._folder if self._is_folder else None

    def within(self, subfolder: str) -> "ModelSource":
        """The source of a sub-folder, such as a pipeline's component. Its files close with this source."""
        if self._checkpoint is not None and subfolder in table_of(self._checkpoint).index.components:
            return ModelSource(self._checkpoint.under(subfolder), "", {})
        if self.folder is None:
            raise ValueError("subfolder= chooses within a folder, so the source must be a folder's path or URL")
        location = self.folder.location.child(subfolder.strip("/")) if subfolder else self.folder.location
        return ModelSource(location, "", {"limits": self._limits, "format": self._format})

    def use_files_of(self, view: Checkpoint) -> None:
        """Take the config and the companion files from a view of the weights."""
        self._files = replace(table_of(view).settled().files, origin=self._files.origin)

    def _names_a_folder(self) -> bool:
        if self._target is None:
            return False
        try:
            self._target.open()
        except IsADirectoryError:
            return True
        except FileNotFoundError as error:
            if not isinstance(self._target, LocalLocation) and self._target.listing() is None:
                return True  # a web server may have nothing at a folder's address
            if isinstance(self._source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", self._source):
                error.add_note(f"For the Hub's model of that name, write 'hf://{self._source}'.")
            raise
        return False

    @property
    def is_chosen_from(self) -> bool:
        """Whether the weights are yet to be chosen among a folder's files."""
        return self._checkpoint is None and self._is_folder

    def _chosen_from(self, option: str) -> ModelFolder:
        if self._folder is None or not self.is_chosen_from:
            raise ValueError(f"{option}= chooses within a folder, so the source must be a folder's path or URL")
        return self._folder

    def weights(self, variant: str | None, use_safetensors: bool | None, named: str | None) -> Checkpoint:
        """The checkpoint that transformers would choose. `named` is the file that the configuration asks for."""
        if variant:
            self._chosen_from("variant")
        if self._checkpoint is not None:
            return self._checkpoint
        assert self._folder is not None and self._target is not None
        target = self._folder.location if self._is_folder else self._target
        if self._is_folder and (named or variant or use_safetensors is not None):
            target = self._folder.first_of([named] if named else _weight_names(variant, use_safetensors))
        return open_target(target, self._limits, self._format)

    def extra_weights(self, names: Iterable[str]) -> Iterator[Checkpoint]:
        """Open whichever of these files the folder has. A few models keep their head apart."""
        if self._folder is None or not self.is_chosen_from:
            return
        for name in names:
            with suppress(FileNotFoundError):
                yield open_target(self._folder.first_of([name]), self._limits)

    def local_copy(self, names: Collection[str] | None, with_code: bool) -> str | None:
        """A local folder with these files, or with all the small ones. `None` if the source is in no folder."""
        files, folders = self._files, self._files.origin.folders
        if files == ModelFiles(files.origin):
            if not folders:
                return None
            if isinstance(location := folders[0].location, LocalLocation):
                return location.path
        self._copies.append(copy := tempfile.mkdtemp(prefix="lazyckpt-"))

        def fetch(item: tuple[str, Source]) -> None:
            path, file = Path(copy, item[0]), item[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.read(0, file.size))

        config = {} if files.new_config is None else {CONFIG: config_file(files.new_config)}
        run_parallel(fetch, list((files.settings_files(names, with_code) | config).items()), CONCURRENT_FILES)
        return copy

    def config_path(self, with_code: bool) -> str:
        """The local path of the configuration. A source that is a JSON file is taken for one, unless it is an index."""
        name = CONFIG if self._target is None or self._is_folder else self._target.basename
        if name == CONFIG or not name.endswith(".json") or indexed_file(name):
            return with_config(self.local_copy([CONFIG], with_code), self.name)
        return os.path.join(self.local_copy([name], with_code) or "", name)

    def keep_copy(self) -> None:
        """Keep the local copy until the process ends. A tokenizer rereads its vocabulary when it is saved."""
        self._keeps_copy = True

    def keep_open(self) -> None:
        """Keep the files open for as long as anything refers to them."""
        self._keeps_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open_state is not None and not self._keeps_open:
            self._open_state.close()
        for copy in self._copies:
            if self._keeps_copy:
                atexit.register(_remove, copy, os.getpid())
            else:
                _remove(copy, os.getpid())


def with_config(path: str | None, name: str) -> str:
    """A local folder, once it is known to have a configuration. `name` is that of its source."""
    if path is None or not os.path.exists(os.path.join(path, CONFIG)):
        advice = "for a model, pass config= a configuration, or the path or URL of one"
        raise FileNotFoundError(errno.ENOENT, f"its folder has no {CONFIG}; {advice}", name)
    return path


def _is_archive(location: Location, limits: Limits) -> bool:
    with suppress(IsADirectoryError, FileNotFoundError):
        return recognise(Probe(location.open(), limits)) == "archive"
    return False


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _weight_names(variant: str | None, use_safetensors: bool | None) -> list[str]:
    names = names_by_rank(variant or "")
    return [name for name in names if use_safetensors in (None, WeightsName.parse(name).extension == "safetensors")]
