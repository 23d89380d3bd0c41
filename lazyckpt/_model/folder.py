"""A model's folder on any storage: the files of its weights, its configs and its companion files."""

import errno
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._formats import filenames, folders, numbered
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._index.records import Record
from lazyckpt._model import names
from lazyckpt._model.config import Config, parse_config
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source


class ModelFolder:
    """The folder is listed at most once, and only for a question that a file's name alone cannot answer."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @classmethod
    def holding(cls, records: Iterable[Record]) -> "list[ModelFolder]":
        """The folders of these tensors' files. A computed tensor counts as being where its first part is."""
        sources = dict.fromkeys(next(record.sources(), None) for record in records)
        parents = [source.location.parent() for source in sources if source and source.location]
        return [cls(parent) for parent in {parent.name: parent for parent in parents}.values()]

    @cached_property
    def listing(self) -> Mapping[str, Location] | None:
        """The entries by name, pinned. `None` where the storage cannot list."""
        return self.location.listing()

    @property
    def is_pipeline(self) -> bool:
        """Whether the folder is a diffusers pipeline, whose models are in its sub-folders."""
        return names.PIPELINE_INDEX in (self.listing or ())

    def config(self, name: str = names.CONFIG) -> Config | None:
        """Read a JSON config. `None` if the folder has no such file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return parse_config(self.location.child(name).open())
        return None

    def config_folder(self) -> "ModelFolder":
        """The folder that has the config and the tokenizer, which is usually this one.

        verl keeps them in a sub-folder. A checkpoint of a folder format may lie within the model's as a file would.
        """
        if not self.listing or names.CONFIG in self.listing or self.is_pipeline:
            return self
        if "huggingface" in self.listing:
            return ModelFolder(self.listing["huggingface"])
        return ModelFolder(self.location.parent()) if folders.folder_format(self.location) else self

    def first_of(self, candidates: Sequence[str]) -> Location:
        """The first of these files that the folder has. Raises `FileNotFoundError` if it has none."""
        for name in filter(names.is_plain_name, candidates):
            if self.listing is None:
                with suppress(FileNotFoundError):
                    self.location.child(name).open()
                    return self.location.child(name)
            elif name in self.listing:
                return self.listing[name]
        raise FileNotFoundError(errno.ENOENT, f"the folder has no {' or '.join(candidates[:2])}", self.location.name)

    def standard_weights(self) -> Iterator[tuple[str, Location | ShardSet, bool]]:
        """The weights that have a standard name, best first: the name, the files, and whether `open` would choose them.

        The name is that of the file or of the shard index, which numbered shards may lack.
        """
        listing = self.listing or {}
        entries: dict[str, Location | ShardSet] = {**listing, **numbered.standard_sets(listing)}
        default = (filenames.standard_names(listing) or filenames.standard_names(entries))[:1]
        kinds = sorted({(name.is_adapter, name.variant) for name in map(WeightsName.parse, entries)})
        ranked = [name for is_adapter, variant in kinds for name in filenames.names_by_rank(variant, is_adapter)]
        return ((name, entries[name], name in default) for name in [*default, *ranked] if name in entries)

    def only_weights(self, limits: Limits) -> tuple[str, Location | ShardSet]:
        """The folder's one checkpoint, whatever its name. The name is empty if the folder itself is the checkpoint.

        Raises `NoCheckpoint` if there is none.
        """
        if self.listing is not None and folders.folder_format(self.location):
            return "", self.location
        with blame(self.location.name):
            found = folders.find_checkpoint(self.location, limits, None)
        if isinstance(found, ShardSet):
            return found.whole.index, found
        file = found.location if isinstance(found, Source) else None
        return (file.basename, file) if file else ("", self.location)

    def settings_files(self, only: Collection[str] | None, with_code: bool) -> Iterator[tuple[str, Location]]:
        """The configs and the files of the tokenizer and processor, or `only` those named, by relative path.

        Where the folder cannot be listed, some of the files may not exist.
        """
        if self.listing is None:
            yield from ((name, self.location.child(name)) for name in only or names.USUAL_FILES)
            return

        def is_wanted(name: str) -> bool:
            is_named = name in only if only else names.is_settings_file(name)
            return names.is_plain_name(name) and (is_named or (with_code and name.endswith(".py")))

        for name, location in self.listing.items():
            if is_wanted(name):
                yield name, location
            elif (with_code and name == names.CODE_FOLDER) or (not only and names.PROCESSOR_FOLDER.fullmatch(name)):
                with suppress(FileNotFoundError):  # the entry is a file
                    inner = location.listing() or {}
                    yield from ((f"{name}/{each}", inner[each]) for each in inner if is_wanted(each))

    def files_above_step(self) -> Iterator[tuple[str, Source]]:
        """The companion files that DeepSpeed keeps above the folder of a training step, if this is such a folder."""
        if not names.STATE_FOLDER.fullmatch(self.location.basename):
            return
        above = self.location.parent().listing() or {}
        for name, location in above.items() if "latest" in above else ():
            is_state = filenames.is_training_state(name) or names.FORMAT_STRUCTURE.fullmatch(name)
            if not is_state and not filenames.looks_like_weights(name) and "\\" not in name:
                with suppress(IsADirectoryError):
                    yield name, location.open()

    def other_models(self) -> list[str]:
        """The paths of the sub-folders that hold further weights, and not exported copies or training state."""
        tops = {path: path.partition("/")[0] for path in folders.models_within(self.location)}
        return [
            p for p, top in tops.items() if top not in names.EXPORT_FOLDERS and not names.STATE_FOLDER.fullmatch(top)
        ]


def shared_config(model_folders: Iterable[ModelFolder], name: str = names.CONFIG) -> Config | None:
    """The config of this name in whichever of the folders have one. Configs that differ are an error."""
    read = {folder.location.child(name).name: folder.config(name) for folder in model_folders}
    found = {path: config for path, config in read.items() if config is not None}
    first = next(iter(found.values()), None)
    if any(config != first for config in found.values()):
        raise CheckpointError(f"its tensors are described by several files, {' and '.join(found)}; pass config=")
    return first
