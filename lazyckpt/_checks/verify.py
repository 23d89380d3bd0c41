"""`lazyckpt.verify`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import CheckpointError, FormatError, IntegrityError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import open, open_target
from lazyckpt._checkpoint.table import Provenance
from lazyckpt._checks.inputs import as_checkpoint
from lazyckpt._checks.training_state import training_state
from lazyckpt._engine.checksums import WatchedFile, mismatch
from lazyckpt._engine.memory import as_bytes
from lazyckpt._engine.scan import DAMAGE, Job, numbers, scan
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.encodings.grid import Grid, Touched
from lazyckpt._index.records import Blob, Checksum, Record, byte_record
from lazyckpt._index.view import View
from lazyckpt._storage.location import Location
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.streams.range import layers, new_hash, underlying
from lazyckpt._storage.urls import share_options
from lazyckpt._tensor.tensor import view_of
from lazyckpt._tree.walk import find_all

_GROUPS_PER_BATCH = 1024  # of chunks


@dataclass
class Verification:
    """True if nothing is wrong."""

    #: Each damaged tensor's name, with the cause.
    damaged: dict[str, str] = field(default_factory=dict)
    #: What is wrong with the file and belongs to no named tensor.
    problems: list[str] = field(default_factory=list)
    #: How many tensors had a checksum, and how many had none.
    checked: int = 0
    unchecked: int = 0
    #: How many chunks are absent and read as the fill value. The format cannot tell lost ones from unwritten ones.
    absent_chunks: int = 0
    #: The paths within a folder of the training state that was checked too. Its tensors' names start with these.
    training_state: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.problems

    def __bool__(self) -> bool:
        return self.ok


class _PendingCheck:
    """One checksum being computed, and the tensors that depend on it."""

    def __init__(self, algorithm: str, expected: str, view: View, origin: str) -> None:
        self.algorithm, self.expected, self.view, self.origin = algorithm, expected.lower(), view, origin
        self.names: list[str] = []
        self.errors: list[Exception] = []
        self._hash = new_hash(algorithm)

    def take(self, part: np.ndarray) -> None:
        self._hash.update(as_bytes(part).data)

    def take_little_endian(self, part: np.ndarray) -> None:
        self.take(part.astype(part.dtype.newbyteorder("<"), copy=False))

    def fault(self) -> str | None:
        if self.errors:
            return _cause(self.errors[-1])
        return mismatch(self.algorithm, self._hash.hexdigest(), self.expected, self.origin)


def verify(obj: Any, *, manifest: Any = None, finite: bool = False, progress: bool = False) -> Verification:
    """Check a checkpoint's structure and checksums, in bounded memory.

    `obj` may also be a path, or any structure of tensors, those in memory too. `manifest` is the path or
    bytes of a YAML file of digests, as `save(manifest=True)` writes. `finite` also looks for NaN and infinity.
    A folder's training state, such as `optimizer.pt`, is checked along with its weights.
    """
    checkpoint = as_checkpoint(obj)
    result, table = _verify_one(checkpoint, manifest, finite, progress), table_of(checkpoint)
    origin = table.files.origin
    if table.is_whole and origin.location is not None and origin.is_folder:
        for path, location in training_state(origin.location):
            _add_state(result, path, _verify_state(location, table.provenance.limits, finite, progress))
    return result


def _verify_state(location: Location, limits: Limits, finite: bool, progress: bool) -> Verification:
    try:
        if not location.basename.endswith(".json"):
            return _verify_one(open_target(location, limits), None, finite, progress)
        file = location.open()
        with blame(file.name):
            enforce(limits, "max_index_bytes", file.size, "the size of the trainer's state")
        try:
            json.loads(bytes(file.read(0, file.size)))  # it may have a loss of NaN, which only this parser takes
        except (ValueError, RecursionError) as error:
            return Verification(problems=[f"{file.name}: it is not valid JSON: {error}"])
    except DAMAGE as error:
        return Verification(problems=[str(error)])
    return Verification()


def _add_state(result: Verification, path: str, state: Verification) -> None:
    result.training_state.append(path)
    result.damaged.update({f"{path}: {name}": cause for name, cause in state.damaged.items()})
    result.problems += state.problems
    result.checked += state.checked
    result.unchecked += state.unchecked
    result.absent_chunks += state.absent_chunks


def _verify_one(checkpoint: Checkpoint, manifest: Any, finite: bool, progress: bool) -> Verification:
    result = Verification()
    views = _views(checkpoint, result)
    digests: dict[Any, _PendingCheck] = {}

    def digest_of(checksum: Checksum, name: str) -> _PendingCheck:
        view = View.whole(checksum.covers, name)
        made = _PendingCheck(checksum.algorithm, checksum.digest, view, "the file")
        return digests.setdefault((view.identity(), checksum.algorithm, checksum.digest), made)

    for name, view in views.items():
        for checksum in view.record.checksums():
            digest_of(checksum, name).names.append(name)
    whole_files = [digest_of(checksum, "") for checksum in _unnamed_checksums(checkpoint, result)]
    jobs = [Job((each.view,), each.take, each.errors.append) for each in digests.values()]
    listed = (
        [] if manifest is None else list(_against_manifest(views, manifest, table_of(checkpoint).provenance, result))
    )
    jobs += [Job((each.view,), each.take_little_endian, each.errors.append, in_c_order=True) for each in listed]
    checksummed = {name for each in (*digests.values(), *listed) for name in each.names}
    hub_digests = _hub_digests(views) if table_of(checkpoint).is_whole else []
    jobs += [Job((each.view,), each.take, each.errors.append) for each in hub_digests]
    jobs += [
        job for name, view in views.items() for job in _value_jobs(name, view, finite, name in checksummed, result)
    ]
    scan(jobs, "Verifying", progress)

    for each in (*digests.values(), *listed):
        if fault := each.fault():
            result.damaged.update(dict.fromkeys(each.names, fault))
            if each in whole_files and not each.names:
                result.problems.append(f"{each.view.record.file}: data that has no tensor's name: {fault}")
    result.problems += [f"{each.view.record.file}: {fault}" for each in hub_digests if (fault := each.fault())]
    result.absent_chunks = sum(_absent_chunks(view) for name, view in views.items() if name not in result.damaged)
    checksummed.update(name for each in hub_digests for name in each.names)
    if whole_files:
        checksummed.update(name for name, view in views.items() if _is_in_checked_member(view.record))
    checksummed.update(name for name, view in views.items() if _is_checked_as_read(view))
    result.checked = len(checksummed)
    result.unchecked = len(views) - len(checksummed)
    order = {name: n for n, name in enumerate(checkpoint)}
    result.damaged = dict(sorted(result.damaged.items(), key=lambda item: order.get(item[0], len(order))))
    return result


def verify_source(source: str, options: dict[str, Any], manifest: Any, finite: bool, progress: bool) -> Verification:
    """Open a source with the options of `open`, and verify it. Damage that stops it from opening is a finding too."""
    try:
        checkpoint = open(source, **options)
    except (FormatError, IntegrityError) as error:
        return Verification(problems=[str(error)])
    with checkpoint:
        return verify(checkpoint, manifest=manifest, finite=finite, progress=progress)


def _cause(error: Exception) -> str:
    return str(error.args[0]) if isinstance(error, CheckpointError) and error._tensor is not None else str(error)


def _views(checkpoint: Checkpoint, result: Verification) -> dict[str, View]:
    with suppress(*DAMAGE):
        list(checkpoint.values())  # which opens the shards concurrently; a damaged one is met again below
    views = {}
    for name in checkpoint:
        try:
            views[name] = view_of(checkpoint[name])
        except DAMAGE as error:
            result.damaged[name] = _cause(error)
    return views


def _unnamed_checksums(checkpoint: Checkpoint, result: Verification) -> Iterator[Checksum]:
    """The checksums of whole files, and of tensors that are only in the tree."""
    indexes = [table_of(checkpoint).index]
    for shard in table_of(checkpoint).shards() if table_of(checkpoint).is_whole else ():
        with suppress(*DAMAGE):
            indexes.append(shard.prepare())
    for index in indexes:
        result.problems += index.remarks
        yield from index.checksums
    for record in find_all(indexes[0].tree, Record):
        yield from record.checksums()


def _is_checked_as_read(view: View) -> bool:
    return view.record.encoding is not None and view.record.encoding.checks_itself and view.is_whole


def _is_in_checked_member(record: Record) -> bool:
    files = (layer for source in record.sources() for layer in layers(source))
    return any(isinstance(file, WatchedFile) and file.digests for file in files)


def _hub_digests(views: dict[str, View]) -> list[_PendingCheck]:
    """The SHA-256 of each file that is on the Hub, or in its cache."""
    from lazyckpt._storage.remote.hub import sha256_of

    names: dict[Source, list[str]] = {}
    for name, view in views.items():
        for file in set(map(underlying, view.record.sources())):
            names.setdefault(file, []).append(name)
    digests = []
    for file, expected in zip(
        names, run_parallel(lambda file: sha256_of(file.location), list(names), CONCURRENT_FILES)
    ):
        if expected:
            whole = View.whole(byte_record(Blob(file, 0, file.size), 0, file.size), "")
            digests.append(_PendingCheck("sha256", expected, whole, "the Hub"))
            digests[-1].names = names[file]
    return digests


def _absent_chunks(view: View) -> int:
    grid = view.record.encoding
    if not isinstance(grid, Grid) or grid.is_complete or not view.size or not _has_values(view.record):
        return 0
    touched, count = Touched(grid, [view.box]), 0
    groups = (list(touched.chunks(*group)) for group in touched.groups())
    workers = CONCURRENT_FILES if any(source.costs.remote for source in view.record.sources()) else 1
    while some := list(islice(groups, _GROUPS_PER_BATCH)):
        count += sum(run_parallel(lambda cells: sum(chunk is None for chunk in grid.find(cells)), some, workers))
    return count


def _against_manifest(
    views: dict[str, View], manifest: Any, provenance: Provenance, result: Verification
) -> Iterator[_PendingCheck]:
    from lazyckpt._formats.pt_loader import listed_tensors

    limits, open_state = provenance.limits, provenance.open_state
    is_alike = isinstance(manifest, str) and share_options(provenance.name, manifest)
    target = resolve(
        manifest, OpenState(storage_options=open_state.storage_options if open_state and is_alike else None)
    )
    source = target.open() if isinstance(target, Location) else target
    with blame(source.name):
        enforce(limits, "max_index_bytes", source.size, "the size of the manifest")
        listed = listed_tensors(bytes(source.read(0, source.size)), limits)
    for name, entry in listed.items():
        view = views.get(name)
        if view is None:
            result.damaged.setdefault(name, "the manifest lists it, and it is missing")
            continue
        record = view.record
        if entry.dtype.name == "float32" and record.dtype.name in ("float16", "bfloat16"):  # as exports widen them
            view = replace(view, record=Record(FLOAT32, record.shape, encoding=Cast(record, FLOAT32)))
        if (view.record.dtype.name, view.shape) != (entry.dtype.name, tuple(entry.shape)):
            found, expected = f"{record.dtype.name} {view.shape}", f"{entry.dtype.name} {tuple(entry.shape)}"
            result.damaged[name] = f"it is {found}, and the manifest says {expected}"
        elif not _has_values(record):
            result.damaged[name] = "the manifest lists it, and it has no values"
        else:
            digest = _PendingCheck("sha256", entry.sha256, view, "the manifest")
            digest.names.append(name)
            yield digest


def _has_values(record: Record) -> bool:
    try:
        record.check_readable()
    except CheckpointError:
        return False
    return True


def _value_jobs(name: str, view: View, finite: bool, checksummed: bool, result: Verification) -> Iterator[Job]:
    """Decode what only decoding can check, and look for values that are not finite."""
    record = view.record
    if not view.size or not _has_values(record):
        return

    def failed(error: Exception) -> None:
        result.damaged.setdefault(name, _cause(error))

    if record.sparse:  # any one element has all the indices checked
        yield Job((view.index((0,) * len(view.axes)),), lambda part: None, failed)
        view = View.whole(record.sparse.parts[-1], name)
    elif record.encoding is None:  # an axis that only repeats need not be walked
        strides = record.byte_strides + (0,) * len(view.box)
        view = replace(view, box=tuple(index if stride else index[:1] for index, stride in zip(view.box, strides)))
    dtype, blob = view.record.dtype, view.record.blob
    if finite and (dtype.is_float or dtype.name.startswith("complex")):
        yield Job((view,), partial(_count_not_finite, name, view, [0, 0], result), failed)
    elif not checksummed and (blob is None or blob.source.origin is not None):
        yield Job((view,), lambda part: None, failed)
    elif not checksummed and blob and blob.guess():
        yield Job((view.index((slice(1),) * len(view.axes)),), lambda part: None, failed)


def _count_not_finite(name: str, view: View, counts: list[int], result: Verification, part: np.ndarray) -> None:
    values = numbers(part, view)
    if not np.isfinite(values).all():
        counts[0] += int(np.isnan(values).sum())
        counts[1] += int(np.isinf(values).sum())
        result.damaged[name] = f"it has {counts[0]:,} NaN and {counts[1]:,} infinite values"
