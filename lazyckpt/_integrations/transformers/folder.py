"""A model's folder, wherever it is: which file has the weights, and a local copy of the small files beside them."""

import atexit
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import new_open_state, open, open_target
from lazyckpt._formats.detection import CONCURRENT_FILES, recognise
from lazyckpt._formats.filenames import WeightsName, indexed_file, names_by_rank
from lazyckpt._formats.folders import folder_format
from lazyckpt._formats.probe import Probe
from lazyckpt._storage.local.files import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of

CONFIG = "config.json"
MODEL_FILES = (CONFIG, "generation_config.json", "adapter_config.json")
#: What is asked for by name where a folder cannot be listed, as on a plain web server.
_USUAL_FILES = (
    *MODEL_FILES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_SMALL_FILE = re.compile(r".*\.(json|txt|jinja|model|spm|tiktoken|codes|tokenizer|vocab|bpe|src)(\.v\d+)?")
_PROCESSOR_FOLDER = re.compile(r"additional_chat_templates|\w*(tokenizer|processor)\w*")
_CODE_FOLDER = "custom_generate"


class ModelFolder:
    """What `from_pretrained` was pointed at. Leaving it closes the files that it opened, unless they are kept."""

    _target: Location | None
    _open_state: OpenState | None  # if it is ours to close

    def __init__(self, source: Any, subfolder: str, open_options: Mapping[str, Any]) -> None:
        options = dict(open_options)
        self._source = source
        self._limits = options.get("limits") or Limits()
        self._format = options.get("format")
        self._checkpoint: Checkpoint | None = None
        self._copy: str | None = None
        self._keeps_copy = self._keeps_open = False
        if isinstance(source, str | os.PathLike):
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
        self._folder = self._target if self._is_folder or self._target is None else self._target.parent()
        if subfolder:
            self._folder = self._chosen_from("subfolder").child(subfolder.strip("/"))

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

    def _chosen_from(self, option: str) -> Location:
        if self._folder is None or not self.is_chosen_from:
            raise ValueError(f"{option}= chooses within a folder, so the source must be a folder's path or URL")
        return self._folder

    def weights(self, variant: str | None, use_safetensors: bool | None, named: str | None) -> Checkpoint:
        """The checkpoint that transformers would choose. `named` is the file that the configuration asks for."""
        if variant:
            self._chosen_from("variant")
        if self._checkpoint is not None:
            return self._checkpoint
        target = self._folder if self._is_folder else self._target
        assert target is not None
        if self._is_folder and (named or variant or use_safetensors is not None):
            target = self._first_of([named] if named else _weight_names(variant, use_safetensors))
        return open_target(target, self._limits, self._format)

    def extra_weights(self, names: Iterable[str]) -> Iterator[Checkpoint]:
        """Those of these files that the folder has. A few models keep their head apart."""
        for name in names if self.is_chosen_from else ():
            with suppress(FileNotFoundError):
                yield open_target(self._first_of([name]), self._limits)

    def _first_of(self, names: list[str]) -> Location:
        assert self._folder is not None
        listing = self._folder.listing()
        for name in filter(_is_plain_name, names):
            if listing is None:
                with suppress(FileNotFoundError):
                    self._folder.child(name).open()
                    return self._folder.child(name)
            elif name in listing:
                return listing[name]
        raise FileNotFoundError(errno.ENOENT, f"the folder has no {' or '.join(names[:2])}", self._folder.name)

    def local_copy(self, names: Collection[str] | None, with_code: bool) -> str | None:
        """A local folder with these files, or with all the small ones. `None` if the source is in no folder."""
        folder = self._folder
        # A checkpoint that is a folder, as a distributed one is, may be within the model's folder as a file would be.
        if folder is not None and self._is_folder and CONFIG not in (folder.listing() or [CONFIG]):
            folder = folder.parent() if folder_format(folder) else folder
        if folder is None or isinstance(folder, LocalLocation):
            return None if folder is None else folder.path
        copy = self._copy = tempfile.mkdtemp(prefix="lazyckpt-")

        def fetch(item: tuple[str, Location]) -> None:
            with suppress(FileNotFoundError, IsADirectoryError):
                source, path = item[1].open(), os.path.join(copy, item[0])
                os.makedirs(os.path.dirname(path), exist_ok=True)
                Path(path).write_bytes(source.read(0, source.size))

        run_parallel(fetch, list(_wanted_files(folder, names, with_code)), CONCURRENT_FILES)
        return copy

    def config_path(self, with_code: bool) -> str:
        """The local path of the configuration. A source that is a JSON file is taken for one, unless it is an index."""
        name = CONFIG if self._target is None or self._is_folder else self._target.basename
        if name == CONFIG or not name.endswith(".json") or indexed_file(name):
            return with_config(self.local_copy([CONFIG], with_code), self.name)
        return os.path.join(self.local_copy([name], with_code) or "", name)

    def keep_copy(self) -> None:
        """Until the process ends. A tokenizer goes back to its vocabulary's file when it is saved."""
        self._keeps_copy = True

    def keep_open(self) -> None:
        """Until nothing refers to the files any more."""
        self._keeps_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open_state is not None and not self._keeps_open:
            self._open_state.close()
        if self._copy is not None and self._keeps_copy:
            atexit.register(_remove, self._copy, os.getpid())
        elif self._copy is not None:
            _remove(self._copy, os.getpid())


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


def _is_plain_name(name: str) -> bool:
    """Whether a file of this name stays within its folder."""
    return not name.startswith(".") and not re.search(r"[/\\:\0]", name)


def _wanted_files(folder: Location, names: Collection[str] | None, with_code: bool) -> Iterator[tuple[str, Location]]:
    """Each with its relative path."""
    listing = folder.listing()
    if listing is None:
        yield from ((name, folder.child(name)) for name in names or _USUAL_FILES)
        return

    def is_wanted(name: str) -> bool:
        is_named = name in names if names else _SMALL_FILE.fullmatch(name) and not indexed_file(name)
        return _is_plain_name(name) and bool(is_named or (with_code and name.endswith(".py")))

    for name, location in listing.items():
        if is_wanted(name):
            yield name, location
        elif (with_code and name == _CODE_FOLDER) or (not names and _PROCESSOR_FOLDER.fullmatch(name)):
            with suppress(FileNotFoundError):  # it is a file
                inner = location.listing() or {}
                yield from ((f"{name}/{each}", inner[each]) for each in inner if is_wanted(each))
