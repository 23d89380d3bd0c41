"""`lazyckpt.convert`: planning and writing a conversion."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

from lazyckpt._base.limits import Limits
from lazyckpt._base.warnings import collected, warn
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import CACHE_SIZE, new_open_state, open, open_target
from lazyckpt._checkpoint.patterns import Pattern
from lazyckpt._convert import companions, configs
from lazyckpt._convert.folder import write_folder
from lazyckpt._convert.select import Choice, Rename, as_tuple, choose
from lazyckpt._convert.shares import refuse_share
from lazyckpt._convert.transform import Transform
from lazyckpt._convert.weights import Inputs, Weights, of_checkpoint, of_default, of_folder, of_view
from lazyckpt._engine.checksums import check_file
from lazyckpt._formats.filenames import WeightsName, looks_like_a_file
from lazyckpt._formats.registry import OutputFormat, output_format_by_extension
from lazyckpt._model.folder import ModelFolder
from lazyckpt._save.delta.plan import opened_base
from lazyckpt._save.destination import Destination, locate, locate_delta
from lazyckpt._save.metadata import carried_metadata, lost_metadata
from lazyckpt._save.plan import FilesPlan, Options, SavePlan, TreeOf
from lazyckpt._save.save import plan_save_to
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import CONNECTIONS
from lazyckpt._storage.urls import location_of


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`."""

    format: str
    #: The paths or URLs of the new files.
    written: list[str]
    #: The names of what the source has and the result has not, each with what it is.
    left_out: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class DryRun(Conversion):
    """The result that `convert` would have had."""

    #: About how many bytes each file of `written` would take.
    sizes: dict[str, int]


def convert(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    under: str = "",
    drop: str | Iterable[str] = (),
    select: Pattern | Iterable[Pattern] = (),
    exclude: Pattern | Iterable[Pattern] = (),
    rename: Rename = (),
    deltas: Any = (),
    base_version: int | None = None,
    dequantize: bool = False,
    lora: Any = None,
    base: Any = None,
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
    connections: int = CONNECTIONS,
    executor: Executor | None = None,
    progress: bool = False,
    dry_run: bool = False,
) -> Conversion:
    """Write a checkpoint, or a part of it, in another format or place, as `lazyckpt convert` does.

    `source` is a `Checkpoint`, which stays open, or anything that `open` takes. `under`, then `drop`, then `select`
    and `exclude`, then `rename` choose the tensors and their names. `drop` takes the paths of subtrees, and keeps
    the structure. `rename` is a function of the name, or a dict or pairs of regular expressions and replacements.
    After `drop`, `dequantize` undoes quantization, to `dtype` or else to bfloat16, and the adapter `lora` is merged in.
    `config` changes fields of the model's config, as `Checkpoint.replace` does, before all of these.

    `deltas` and `base_version` go to `Checkpoint.apply_delta`, right after `under`. With `base`, `dest` becomes a delta
    from that checkpoint, as it does for `save`, and gets no other files.

    `limits`, `cache` and `cache_size` are those of `open`. `connections` and `storage_options` serve the source and
    `dest`, which may have `dest_options` instead. The other options are those of `save`, but `overwrite` is off.

    From a folder or a `Checkpoint` to a folder, the whole model is written: its config, its other files, and the
    weights of sub-folders. With `dry_run`, nothing is written, and the result has the `sizes` of the files.

    What the format cannot hold is no error, as it is to `save`: it is listed in the result's `left_out`.
    Warnings are issued when all is written, and are also listed in its `warnings`.
    """
    dest = os.fsdecode(dest)
    dest_options = storage_options if dest_options is None else dest_options
    choice = Choice(under, as_tuple(drop), as_tuple(select), as_tuple(exclude), rename)
    deltas = tuple(deltas) if isinstance(deltas, list | tuple | Iterator) else () if deltas is None else (deltas,)
    options = Options(
        metadata=metadata,
        dtype=dtype,
        max_shard_size=max_shard_size,
        tied=tied,
        keep_objects=keep_objects,
        manifest=manifest,
        overwrite=overwrite,
        check=check,
        executor=executor,
        progress=progress,
    )
    with collected() as messages, ExitStack() as opened:
        found: Checkpoint | ModelFolder  # a folder is not opened yet, since it may hold several checkpoints
        if isinstance(source, Checkpoint):
            if limits is not None or cache is not None:
                raise ValueError("the source is already open; give limits and cache to lazyckpt.open")
            found = source
        elif isinstance(source, str | os.PathLike):
            open_state = new_open_state(storage_options, cache, cache_size, connections=connections)
            opened.callback(open_state.close)
            location = location_of(os.fsdecode(source), open_state)
            found = _folder_or_checkpoint(location, limits or Limits())
        else:
            found = open(
                source,
                storage_options=storage_options,
                limits=limits,
                cache=cache,
                cache_size=cache_size,
                connections=connections,
            )
            opened.enter_context(found)
        from_folder = isinstance(found, ModelFolder)
        if base is None:
            dest += "/" if _means_a_new_folder(dest, format, from_folder) else ""
            destination = locate(dest, format, dest_options, keeps_format=not from_folder, connections=connections)
        else:
            destination = locate_delta(dest, format, dest_options, connections)
            reading = {"storage_options": storage_options, "limits": limits, "cache": cache, "cache_size": cache_size}
            options = replace(options, base=opened_base(base, found, opened, connections=connections, **reading))
        # A file that is named by its path stands for its tensors alone.
        is_model = destination.is_in_folder and (from_folder or found is source or config is not None)
        is_partial = any(choice) or lora is not None or bool(deltas)
        weights, files, left_out = _inputs(found, destination, limits or Limits(), is_model, dtype, is_partial)
        if any(choice) and not any(each.is_main for each in weights):
            paths = ", ".join(each.path for each in weights)
            raise ValueError(f"{location.name} holds several models, so tensors cannot be chosen; name one of {paths}")
        for file in files.values() if check and not dry_run else ():
            check_file(file)
        transform = Transform(config, deltas, base_version, dequantize, lora, dtype)
        weights = transform.chosen(weights, left_out)

        # Everything is planned, and so checked, before anything is written.
        plans: list[SavePlan] = []
        results: list[Weights] = []
        for each, place in zip(weights, _places(weights, files, destination, from_folder)):
            contents, own_options, lost = _prepare(each, choice, transform, destination.output_format, options)
            left_out |= {name if each.is_main else f"{each.path}: {name}": what for name, what in lost.items()}
            results.append(each._replace(checkpoint=_tensors_of(contents)))
            if destination.is_in_folder:
                plans.append(FilesPlan(contents, place, own_options))
            else:
                plans.append(plan_save_to(contents, dest, format, dest_options, own_options, connections))
            messages += plans[-1].warnings
        if is_model:
            files = configs.files_of(results, files, dtype, left_out)
        if destination.is_in_folder or WeightsName.parse(destination.name).is_standard:
            dropped = [name for each in results if each.is_main for name in table_of(each.checkpoint).files.dropped]
            configs.refuse_stale(destination, dropped, left_out)
        if files or len(plans) > 1:
            _refuse_clashes(plans, files, destination)
        wanted = companions.plan(files, destination.folder, overwrite)
        if dry_run:
            sizes = dict(_sizes(plans, wanted, destination))
        else:
            written, later = _write(plans, files, destination, overwrite)
            messages += later
    for message in messages:
        warn(message, stacklevel=2)
    name = destination.output_format.name
    if dry_run:
        return DryRun(name, list(sizes), left_out, messages, sizes)
    return Conversion(name, written, left_out, messages)


def _folder_or_checkpoint(location: Location, limits: Limits) -> Checkpoint | ModelFolder:
    """Open a file, and leave a folder unopened. An archive of a model's folder counts as that folder."""
    if location.is_dir():
        return ModelFolder(location)
    checkpoint = open_target(location, limits)
    inner = table_of(checkpoint).provenance.location
    return checkpoint if inner is None or inner is location else ModelFolder(inner)


def _inputs(
    source: Checkpoint | ModelFolder, dest: Destination, limits: Limits, is_model: bool, dtype: Any, is_partial: bool
) -> Inputs:
    if isinstance(source, Checkpoint):
        return of_view(source, dest.folder, dtype is not None) if is_model else of_checkpoint(source)
    if not is_model:
        return of_default(source, limits)
    return of_folder(source, dest.folder, limits, dtype is not None, is_partial)


def _prepare(
    weights: Weights, choice: Choice, transform: Transform, output_format: OutputFormat, options: Options
) -> tuple[Checkpoint | TreeOf, Options, dict[str, str]]:
    """Return the contents to save for one checkpoint, the options with its metadata, and the names left out."""
    if not options.keep_objects:  # with which it stays recognisable as a share
        refuse_share(weights.checkpoint)
    root, choice, left_out = transform.apply(weights, choice if weights.is_main else Choice(), options.keep_objects)
    contents, not_chosen = choose(root, choice, output_format, options)
    chosen = _tensors_of(contents)
    if options.base is not None:  # which keeps its own metadata
        return contents, options, left_out | not_chosen
    metadata = carried_metadata(chosen, output_format)
    left_out |= not_chosen | lost_metadata(chosen, metadata)
    return contents, replace(options, metadata={**metadata, **(options.metadata or {})}), left_out


def _tensors_of(contents: Checkpoint | TreeOf) -> Checkpoint:
    return contents.checkpoint if isinstance(contents, TreeOf) else contents


def _places(weights: list[Weights], files: Iterable[str], folder: Destination, from_folder: bool) -> list[Destination]:
    """The destination of each checkpoint, if `folder` is one."""
    places = [_place_of(each, folder, from_folder) for each in weights]
    written = [(each.folder, name) for each, place in zip(weights, places) for name in (place.name, place.index)]
    written += map(posixpath.split, files)
    return [
        replace(place, alongside=frozenset(name for parent, name in written if parent == each.folder))
        for each, place in zip(weights, places)
    ]


def _place_of(weights: Weights, folder: Destination, from_folder: bool) -> Destination:
    """Name a checkpoint's output. A stem that libraries look for is kept. Any other gives way to the name of the
    folder's weights, and so does the `model` of a single file, which says nothing of its library."""
    name = WeightsName.parse(weights.entry)
    if name.is_standard and (from_folder or weights.folder or name.family != "model" or name.variant):
        return folder.for_weights(name, weights.folder, weights.is_default)
    return folder


def _sizes(plans: list[SavePlan], files: dict[str, Source], destination: Destination) -> list[tuple[str, int]]:
    copies = [(destination.folder.child(path).name, file.size) for path, file in files.items()]
    return [item for plan in plans for item in plan.sizes().items()] + copies


def _refuse_clashes(plans: list[SavePlan], files: dict[str, Source], destination: Destination) -> None:
    path, count = Counter(path for path, _ in _sizes(plans, files, destination)).most_common(1)[0]
    if count > 1:
        raise ValueError(f"two different files would be written as {path}; convert the weights' file by itself")


def _write(
    plans: list[SavePlan], files: dict[str, Source], destination: Destination, overwrite: bool
) -> tuple[list[str], list[str]]:
    if len(plans) == 1 and not files:
        return plans[0].run()
    return write_folder(cast(list[FilesPlan], plans), files, destination.folder, overwrite)


def _means_a_new_folder(dest: str, format: str | None, from_folder: bool) -> bool:
    """Whether `dest` is meant as a folder, though it does not exist and does not end in a slash."""
    if not dest or dest.endswith("/") or os.path.exists(dest) or output_format_by_extension(dest):
        return False
    if looks_like_a_file(dest):
        return False
    has_extension = bool(os.path.splitext(dest)[1])
    return from_folder or not (format or has_extension)
