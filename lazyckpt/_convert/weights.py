"""The checkpoints that a conversion reads, and the companion files that it copies."""

import posixpath
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from lazyckpt._base.limits import Limits
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of, with_table
from lazyckpt._checkpoint.open import checkpoint_of, open_target
from lazyckpt._formats.filenames import WeightsName, is_training_state
from lazyckpt._formats.registry import FORMATS
from lazyckpt._model.files import ModelFiles, Origin
from lazyckpt._model.folder import ModelFolder
from lazyckpt._model.names import ADAPTER_CONFIG, CONFIG, PRECISION, QUANTIZER_FILES, USUAL_FILES
from lazyckpt._model.survey import FoundWeights, Survey
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source


class Weights(NamedTuple):
    """A checkpoint to convert, and its place in the source. The last three fields are those of `FoundWeights`."""

    checkpoint: Checkpoint
    entry: str
    folder: str = ""
    is_default: bool = True

    @property
    def is_main(self) -> bool:
        return self.is_default and not self.folder

    @property
    def is_adapter(self) -> bool:
        return WeightsName.parse(self.entry).is_adapter

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.entry)


#: The checkpoints to convert, the files to copy by path, and the paths that are left out, each with the reason.
Inputs = tuple[list[Weights], dict[str, Source], dict[str, str]]


def of_checkpoint(checkpoint: Checkpoint) -> Inputs:
    location = table_of(checkpoint).provenance.location
    return [Weights(checkpoint, location.basename if location else "")], {}, {}


def of_view(view: Checkpoint, dest: Location, is_cast: bool) -> Inputs:
    """The whole model that a view came from, with the view in place of its weights."""
    table = table_of(view)
    origin = table.files.origin
    if origin.location is None or not origin.is_folder:
        return of_checkpoint(view)[0], _files_beside(origin), {}
    if table.index.components:
        return _of_pipeline(view, origin.location, dest, is_cast)
    weights, files, left_out = of_folder(ModelFolder(origin.location), dest, table.provenance.limits, is_cast, True)
    if CONFIG not in files:
        files = _files_beside(origin) | files
    return [each._replace(checkpoint=view) if each.is_main else each for each in weights], files, left_out


def _of_pipeline(view: Checkpoint, location: Location, dest: Location, is_cast: bool) -> Inputs:
    """The whole pipeline, with what the view has under each component's name in place of that component's weights."""
    table = table_of(view)
    components = table.index.components
    advice = "convert the view to a file, or one component of it by using under()"
    if stray := [name for name in view if name.partition(".")[0] not in components]:
        raise ValueError(f"{stray[0]!r} is under none of the pipeline's components ({', '.join(components)}); {advice}")
    if lacking := [name for name in components if not table.component(name).entries]:
        raise ValueError(f"the view has no tensor of the pipeline's component {lacking[0]}; {advice}")
    if table.files.new_config is not None:
        raise ValueError("a pipeline has no config of its own to change; take one component by using under()")
    changed = () if table.is_whole else components
    weights, files, left_out = of_folder(ModelFolder(location), dest, table.provenance.limits, is_cast, False, changed)
    results = [
        each._replace(checkpoint=view.under(each.folder)) if each.is_default and each.folder in changed else each
        for each in weights
    ]
    if odd := set(changed) - {each.folder for each in weights if each.is_default}:
        raise ValueError(f"the weights of the component {min(odd)} have no name that diffusers looks for; {advice}")
    return results, files, left_out


def _files_beside(origin: Origin) -> dict[str, Source]:
    """The companion files of weights whose folder was not named, and may hold much that is not the model's."""
    name = WeightsName.parse(origin.location.basename if origin.location else "")
    if (config := origin.json(ADAPTER_CONFIG if name.is_adapter else CONFIG)) is None:
        return {}
    files = origin.settings_files(None if name.is_standard else (*USUAL_FILES, *QUANTIZER_FILES), "auto_map" in config)
    is_other = {ADAPTER_CONFIG: not name.is_adapter, CONFIG: name.is_adapter}  # their weights are not written
    return {path: file for path, file in files.items() if not is_other.get(path) and not is_training_state(path)}


def of_default(folder: ModelFolder, limits: Limits) -> Inputs:
    """Only the checkpoint that the folder opens as, for a destination that is not a folder."""
    checkpoint = open_target(folder.location, limits)
    assert checkpoint.format is not None
    others = [] if FORMATS[checkpoint.format].is_folder else folder.other_models()
    left_out = {f"{path}/": "further weights, which only a conversion to a folder keeps" for path in others}
    return [Weights(checkpoint, "")], {}, left_out


def of_folder(
    folder: ModelFolder, dest: Location, limits: Limits, is_cast: bool, is_partial: bool, changed: Collection[str] = ()
) -> Inputs:
    """The whole model.

    A variant such as `.fp16` is converted too, unless it would then not match the plain weights beside it: any variant
    in the top folder if `is_partial` or in a `changed` sub-folder, and one that differs only in precision if `is_cast`.
    """

    def is_outdated(name: WeightsName, path: str) -> bool:
        is_changed = path in changed if path else is_partial
        return is_changed or (is_cast and PRECISION.fullmatch(name.variant) is not None)

    survey = Survey(folder, limits, dest, is_outdated)
    weights = [
        Weights(_opened(each, folder.location, limits), each.entry, each.folder, each.is_default)
        for each in survey.weights
    ]
    return weights, survey.files, survey.left_out


def _opened(found: FoundWeights, top: Location, limits: Limits) -> Checkpoint:
    checkpoint = checkpoint_of(found.target, found.index, limits)
    files = ModelFiles(Origin(top.child(found.folder) if found.folder else top))
    return with_table(checkpoint, replace(table_of(checkpoint), files=files))
