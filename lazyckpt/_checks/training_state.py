"""Finding what a trainer keeps beside a model's weights, to resume from."""

import re
from collections.abc import Iterator

from lazyckpt._formats import filenames, folders
from lazyckpt._model.names import STATE_FOLDER
from lazyckpt._storage.location import Location

#: Beyond the usual names: verl's state of each rank, and accelerate's copy of an FSDP model.
_OTHER_STATE = re.compile(r"(optim|extra_state)_world_size_\d+_rank_\d+\.pt|pytorch_model_fsdp\w*\.bin")


def training_state(folder: Location) -> Iterator[tuple[str, Location]]:
    """The files, and the folders that are one checkpoint each, by relative path. Other steps of a run are not state."""
    for name, location in sorted((folder.listing() or {}).items()):
        if filenames.is_training_state(name) or _OTHER_STATE.fullmatch(name):
            yield name, location
        elif STATE_FOLDER.fullmatch(name) and not name.startswith("checkpoint") and location.is_dir():
            if folders.folder_format(location) == "torch-dcp":
                yield name, location
                continue
            for inner, file in sorted((location.listing() or {}).items()):
                if filenames.looks_like_weights(inner) or filenames.is_training_state(inner):
                    yield f"{name}/{inner}", file
