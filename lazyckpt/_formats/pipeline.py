"""A diffusers pipeline: `model_index.json`, and a sub-folder for each component, whose name its tensors are under."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from lazyckpt._base.errors import blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats import downloads, filenames, opening, sharded, text
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Location


def matches(probe: Probe) -> bool:
    return False


def matches_folder(folder: Location, listing: Mapping[str, Location] | None) -> bool:
    if listing is None or filenames.PIPELINE_INDEX not in listing:
        return False
    return any(name in listing for name in _component_names(listing, Limits()))


def read_folder(folder: Location, listing: Mapping[str, Location], limits: Limits, format: str | None = None) -> Index:
    """Open each component as its own folder would open. The weights must be of `format`, if there is one."""

    def read(name: str) -> Index | str | None:
        """The component's index, or what it lacks, or `None` for one that has no weights, such as a scheduler."""
        if name not in listing or not (files := listing[name].listing() if listing[name].is_dir() else None):
            return "its folder is missing or empty"
        downloads.check_folder(files)
        if any(filenames.WeightsName.parse(file).is_standard for file in files) or (
            "config.json" in files and any(map(filenames.looks_like_weights, files))
        ):
            return opening.open_index(listing[name], limits, format)
        return "its folder has a config and no weights" if "config.json" in files else None

    names = _component_names(listing, limits)
    found = dict(zip(names, run_parallel(read, names, CONCURRENT_FILES)))
    indexes = {name: index for name, index in found.items() if isinstance(index, Index)}
    if not indexes:
        from lazyckpt._formats.folders import no_checkpoint

        raise no_checkpoint(folder, listing, limits, "pipeline")
    joined = sharded.join(
        [
            replace(index, records={f"{name}.{each}": record for each, record in index.records.items()})
            for name, index in indexes.items()
        ]
    )
    lacking = tuple(f"the component {name}: {why}" for name, why in found.items() if isinstance(why, str))
    components = {name: Index(each.format, {}, each.metadata, folder=listing[name]) for name, each in indexes.items()}
    return replace(joined, format="pipeline", metadata={}, remarks=joined.remarks + lacking, components=components)


def _component_names(listing: Mapping[str, Location], limits: Limits) -> list[str]:
    file = listing[filenames.PIPELINE_INDEX].open()
    with blame(file.name):
        enforce(limits, "max_index_bytes", file.size, "the size of the pipeline's index")
        return components_in(text.decode_json(bytes(file.read(0, file.size)), dict[str, Any], "pipeline's index"))


def components_in(fields: Mapping[str, Any]) -> list[str]:
    """The keys whose value is a library and a class. A component that the pipeline goes without has two nulls."""
    return [
        name
        for name, value in fields.items()
        if name.isidentifier() and not name.startswith("_") and isinstance(value, list)
        if [type(each) for each in value] == [str, str]
    ]
