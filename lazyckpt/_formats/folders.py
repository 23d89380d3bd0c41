"""Which file of a folder is its checkpoint."""

from collections.abc import Callable, Mapping

from lazyckpt._errors import FormatError
from lazyckpt._storage.base import Location, Source

STANDARD_NAMES = [
    f"{stem}.{extension}{index}"
    for extension in ("safetensors", "bin")
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model")
    for index in ("", ".index.json")
]
# What else a model's folder holds. Passing these over saves a read of each.
_COMPANIONS = (".json", ".md", ".txt", ".py", ".yaml", ".yml", ".jinja", ".model", ".png", ".jpg", ".log")


def standard_file(folder: Location, listing: Mapping[str, Location] | None) -> Source | None:
    for name in STANDARD_NAMES:
        if listing is None:
            try:
                return folder.child(name).open()
            except FileNotFoundError:
                continue
        if name in listing:
            return listing[name].open()
    return None


def only_checkpoint(
    listing: Mapping[str, Location] | None, recognise: Callable[[Source], bool], files_of: Callable[[Source], set[str]]
) -> Source:
    """An index and its shards count as one."""
    if listing is None:
        raise FormatError("this folder cannot be listed and has no file of a standard name; name the file")
    names = _checkpoints(listing, recognise, files_of)
    if len(names) == 1:
        return listing[names[0]].open()
    shown = names or list(listing)
    listed = ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if len(shown) > 20 else "")
    if names:
        raise FormatError(
            f"the folder has several checkpoints and none under a standard name: {listed}; "
            "name one, or pass a list of them if they are shards"
        )
    raise FormatError(f"the folder has no checkpoint; it holds {listed or 'nothing'}")


def _checkpoints(
    listing: Mapping[str, Location], recognise: Callable[[Source], bool], files_of: Callable[[Source], set[str]]
) -> list[str]:
    indexes = [name for name in listing if name.lower().endswith(".index.json") and not name.startswith(".")]
    shards = {file for name in indexes for file in files_of(listing[name].open())}
    found = indexes
    for name, location in listing.items():
        if name.startswith(".") or name.lower().endswith(_COMPANIONS) or location.name in shards:
            continue
        try:
            if recognise(location.open()):
                found.append(name)
        except (IsADirectoryError, FileNotFoundError):
            continue
        except FormatError:
            found.append(name)  # a damaged checkpoint must not make its neighbour look like the only one
    return found
