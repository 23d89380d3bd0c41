"""`lazyckpt.convert`: what goes into a converted checkpoint, and what is left out of it."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lazyckpt._api import internals
from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.opening import CACHE_SIZE, open
from lazyckpt._api.patterns import Pattern
from lazyckpt._formats.table import Flavour, flavour_by_extension
from lazyckpt._limits import Limits
from lazyckpt._saving import companions, dropping, pruning
from lazyckpt._saving.destination import locate
from lazyckpt._saving.save import TreeOf, save
from lazyckpt._saving.shares import warn_of_share
from lazyckpt._threads import Lock

#: A function as for `Checkpoint.rename`, or regular expressions with their replacements.
Rename = Callable[[str], str | None] | Mapping[Any, str] | Iterable[tuple[Pattern, str]]

#: Metadata that ties a file to its manifest, and is untrue of a conversion of that file.
_MANIFEST_KEYS = frozenset({"converter", "format_version", "source_sha256"})
#: Metadata that describes the file and not the model, so that its loss is not worth a report.
_BOOKKEEPING_KEYS = _MANIFEST_KEYS | {"format", "total_size", "total_parameters"}
_MOST_KEYS_NAMED = 5

#: Python has one hook for warnings in a process. Two threads that swapped it at once could leave it swapped for good.
_RECORDING = Lock()


@dataclass(frozen=True)
class Conversion:
    """What `convert` did."""

    format: str
    #: The paths or URLs of the new files.
    written: list[str]
    #: The names of what the source has and the result has not, each with what it is.
    left_out: dict[str, str]
    warnings: list[str]


def convert(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    under: str = "",
    drop: str | Iterable[str] = (),
    select: Pattern | Iterable[Pattern] = (),
    exclude: Pattern | Iterable[Pattern] = (),
    rename: Rename = (),
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    tied: str = "copy",
    keep_objects: bool = False,
    manifest: bool = False,
    overwrite: bool = False,
    check: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    dest_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | str = CACHE_SIZE,
    executor: Executor | None = None,
    progress: bool = False,
) -> Conversion:
    """Write a checkpoint, or a part of it, in another format or place, as `lazyckpt convert` does.

    `source` is a `Checkpoint`, which stays open, or anything that `open` takes. `under`, then `drop`, then `select`
    and `exclude`, then `rename` choose the tensors and their names. `drop` takes the paths of subtrees, and keeps
    the structure. `rename` is a function of the name, or a dict or pairs of regular expressions and replacements.

    `limits`, `cache` and `cache_size` are those of `open`. `storage_options` serve the source, and also `dest`
    unless `dest_options` are given. The other options are those of `save`, but `overwrite` is off by default.

    What the format cannot hold is no error, as it is to `save`: it is listed in the result's `left_out`.
    Warnings are issued when all is written, and are also listed in its `warnings`.
    """
    dest = os.fsdecode(dest)
    dest_options = storage_options if dest_options is None else dest_options
    select, exclude = _as_list(select), _as_list(exclude)
    with _RECORDING, warnings.catch_warnings(record=True) as caught, ExitStack() as opened:
        warnings.simplefilter("always", UserWarning)
        if isinstance(source, Checkpoint):
            if limits is not None or cache is not None:
                raise ValueError("the source is already open; give limits and cache to lazyckpt.open")
            root = source
        else:
            root = open(source, storage_options=storage_options, limits=limits, cache=cache, cache_size=cache_size)
            opened.enter_context(root)

        warn_of_share(root)
        provenance = internals.provenance_of(root)
        beside = None
        if isinstance(source, str | os.PathLike):
            assert provenance.open_state is not None
            beside = companions.find(os.fsdecode(source), provenance.open_state)
        if _means_a_new_folder(dest, format, from_folder=beside is not None):
            dest += "/"
        target, _, flavour, is_in_folder = locate(dest, format, dest_options)
        to_copy = companions.plan(beside, target, overwrite) if beside and is_in_folder else {}

        scope = dropping.without(root.under(under), drop)
        contents: Checkpoint | TreeOf
        if select or exclude or rename or max_shard_size or not _keeps_tree(root, flavour):
            if keep_objects:
                raise ValueError("objects are kept only in one torch file, with no select, exclude or rename; use drop")
            if (select or exclude) and _keeps_tree(root, flavour) and dropping.is_nested(scope.tree):
                warnings.warn(dropping.FLATTENED, stacklevel=1)
            contents = _renamed(scope.select(*select, exclude=exclude), rename)
            if not contents:
                raise ValueError(f"{provenance.name}: there is no tensor to write")
            left_out = pruning.left_out_of_flat(scope.tree)
        elif flavour.format == "torch-zip" and not keep_objects:
            tree, left_out = pruning.prune(scope.tree, provenance.limits)
            contents = TreeOf(tree, scope)
        else:
            contents, left_out = TreeOf(scope.tree, scope), {}
        carried, metadata_left_out = _carried_metadata(root, flavour)

        written = save(
            contents,
            dest,
            format=format,
            metadata={**carried, **(metadata or {})},
            dtype=dtype,
            max_shard_size=max_shard_size,
            tied=tied,
            keep_objects=keep_objects,
            manifest=manifest,
            overwrite=overwrite,
            check=check,
            storage_options=dest_options,
            executor=executor,
            progress=progress,
        )
        written += companions.copy(to_copy, target)
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    return Conversion(flavour.name, written, left_out | metadata_left_out, [str(each.message) for each in caught])


def _as_list(patterns: Pattern | Iterable[Pattern]) -> list[Pattern]:
    return [patterns] if isinstance(patterns, str | re.Pattern) else list(patterns)


def _means_a_new_folder(dest: str, format: str | None, from_folder: bool) -> bool:
    """Whether `dest` is meant as a folder, though it does not exist and does not end in a slash."""
    if not dest or dest.endswith("/") or os.path.exists(dest) or flavour_by_extension(dest):
        return False
    has_extension = bool(os.path.splitext(dest)[1])
    return from_folder or not (format or has_extension)


def _keeps_tree(root: Checkpoint, flavour: Flavour) -> bool:
    """A torch file holds the structure of any source, and another nested format only that of its own."""
    return flavour.format == "torch-zip" or (flavour.format == root.format and flavour.writer.nested)


def _renamed(checkpoint: Checkpoint, rename: Rename) -> Checkpoint:
    if callable(rename):
        return checkpoint.rename(rename)
    if isinstance(rename, str):
        raise TypeError("rename is a function, or a dict of regular expressions and their replacements, not text")
    pairs = rename.items() if isinstance(rename, Mapping) else rename
    rules = [(re.compile(pattern), replacement) for pattern, replacement in pairs]
    unused = dict.fromkeys(pattern for pattern, _ in rules)

    def new_name(name: str) -> str:
        for pattern, replacement in rules:
            name, count = pattern.subn(replacement, name)
            if count:
                unused.pop(pattern, None)
        return name

    renamed = checkpoint.rename(new_name)
    for pattern in unused:
        warnings.warn(f"--rename {pattern.pattern} matches no name", stacklevel=1)
    return renamed


def _carried_metadata(root: Checkpoint, flavour: Flavour) -> tuple[dict[str, Any], dict[str, str]]:
    """The source's metadata that the result gets, and what that leaves out. It means the same only in one format."""
    formats = {root.format}
    if "torsh_metadata" in root.metadata:  # ToRSh's safetensors are of both formats
        formats.add("torsh")
    carried = {}
    if flavour.format in formats and flavour.writer.takes_metadata:
        stale = _MANIFEST_KEYS if "source_sha256" in root.metadata else ()
        carried = {key: value for key, value in root.metadata.items() if key not in stale}
    lost = sorted(root.metadata.keys() - carried.keys() - _BOOKKEEPING_KEYS)
    if not lost:
        return carried, {}
    if len(lost) > _MOST_KEYS_NAMED:
        lost[_MOST_KEYS_NAMED:] = ["..."]
    return carried, {"the metadata": ", ".join(lost)}
