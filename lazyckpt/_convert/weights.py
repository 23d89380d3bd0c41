"""The checkpoints that a conversion reads, and the companion files that it copies."""

import posixpath
from typing import NamedTuple

from lazyckpt._base.limits import Limits
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import checkpoint_of, open_target
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.registry import FORMATS
from lazyckpt._model.folder import ModelFolder
from lazyckpt._model.names import PRECISION
from lazyckpt._model.survey import Survey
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
    def path(self) -> str:
        return posixpath.join(self.folder, self.entry)


#: The checkpoints to convert, the files to copy by path, and the paths that are left out, each with the reason.
Inputs = tuple[list[Weights], dict[str, Source], dict[str, str]]


def of_checkpoint(checkpoint: Checkpoint) -> Inputs:
    location = table_of(checkpoint).provenance.location
    return [Weights(checkpoint, location.basename if location else "")], {}, {}


def of_default(folder: ModelFolder, limits: Limits) -> Inputs:
    """Only the checkpoint that the folder opens as, for a destination that is not a folder."""
    checkpoint = open_target(folder.location, limits)
    assert checkpoint.format is not None
    others = [] if FORMATS[checkpoint.format].is_folder else folder.other_models()
    left_out = {f"{path}/": "further weights, which only a conversion to a folder keeps" for path in others}
    return [Weights(checkpoint, "")], {}, left_out


def of_folder(folder: ModelFolder, dest: Location, limits: Limits, is_cast: bool, is_partial: bool) -> Inputs:
    """The whole model.

    A variant such as `.fp16` is converted too, unless it would then not match the plain weights beside it: any variant
    in the top folder if `is_partial`, and a variant that differs only in precision if `is_cast`.
    """

    def is_outdated(name: WeightsName, path: str) -> bool:
        return (is_partial and not path) or (is_cast and PRECISION.fullmatch(name.variant) is not None)

    survey = Survey(folder, limits, dest, is_outdated)
    weights = [
        Weights(checkpoint_of(each.target, each.index, limits), each.entry, each.folder, each.is_default)
        for each in survey.weights
    ]
    return weights, survey.files, survey.left_out
