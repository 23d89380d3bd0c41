"""`lazyckpt.save`."""

import copy
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor, Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from lazyckpt._distributed import joining
from lazyckpt._save import background
from lazyckpt._save.deferred import arrays_behind
from lazyckpt._save.delta.plan import DeltaPlan, opened_base
from lazyckpt._save.destination import Destination, locate, locate_delta
from lazyckpt._save.open_file import OpenFilePlan, is_device
from lazyckpt._save.plan import Options, SavePlan, plan_save
from lazyckpt._save.snapshot import snapshot
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.state import CONNECTIONS
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.nodes import is_torch_tensor, tensor_types
from lazyckpt._tree.walk import find_all

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group


def save(
    obj: Any,
    dest: str | os.PathLike[str] | BinaryIO,
    *,
    base: Any = None,
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    tied: str = "copy",
    keep_objects: bool = False,
    manifest: bool = False,
    overwrite: bool = True,
    check: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    connections: int = CONNECTIONS,
    executor: Executor | None = None,
    progress: bool = False,
    group: Any = None,
) -> list[str]:
    """Stream a checkpoint, or a nested structure of arrays and tensors, to `dest`, and return the paths written.

    `dest` is a path, a URL or a writable binary file, and may be where the tensors come from. Whatever happens,
    it opens afterwards as the old checkpoint or the new one. The format comes from its extension.

    A checkpoint keeps its own metadata within one format, unless `metadata` is given.

    A single `dtype` casts the weights of 16 bits or more; `dtype(name, tensor)` chooses for each. `max_shard_size`
    cuts the checkpoint into shards with an index. `tied="drop"` keeps only the first name of tied tensors, where
    the format cannot share bytes. `manifest` adds a YAML file of digests. `executor` writes one shard a task.

    With `base`, which is a checkpoint, a dict of tensors or anything that `open` takes, `dest` becomes a folder that
    holds only the changes from it. `Checkpoint.apply_delta` reads that.

    `connections` is the most requests in flight to a cloud. Within one S3 store, the server copies long runs of bytes
    that do not change.

    `keep_objects` gives a torch file each `Opaque`, path, date and `Namespace` back as the pickle had it. Nothing is
    run here, but loading the result with torch is as unsafe as loading its source.

    What is read whole is compared with its source's checksums, and damage raises `IntegrityError`. `check=False`
    skips that, to salvage a damaged file.

    All ranks of the torch process `group` make the call, and may pass DTensors. Together they write one ordinary
    checkpoint, each a share of its shards. What is no DTensor must be the same on all.
    """
    with joining(group) as ranks, ExitStack() as held:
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
            base=opened_base(base, obj, held, storage_options=storage_options, connections=connections),
        )
        call = _Save(dest, format, storage_options, connections, options)
        background.wait_for_saves([call.place])
        _wait_for_devices([obj, options.base])
        return call.plan(obj, ranks)()


def save_async(obj: Any, dest: str | os.PathLike[str] | BinaryIO, **options: Any) -> Future[list[str]]:
    """Copy `obj` to the host's memory, and give a future of `save`'s result. `obj` may change once this returns.

    It first waits for an earlier save to the same place. What `save` would refuse before writing is raised here. A
    later error is logged and kept in the future. If nobody asks for it, the next call raises it, or else the process
    exits with a status that is not 0. A `group` must be one that nothing else uses meanwhile.
    """
    arguments = inspect.signature(save).bind(obj, dest, **options)
    arguments.apply_defaults()
    options = arguments.kwargs
    if (group := options.pop("group")) is not None:
        from lazyckpt._distributed.group import check_spare

        check_spare(group, obj)
    locks = [background.DestinationLock([] if group is None else [group])]
    held = ExitStack()
    try:
        with joining(group) as ranks:
            options["metadata"] = copy.deepcopy(options["metadata"] and dict(options["metadata"]))
            format, storage_options, connections = map(options.pop, ("format", "storage_options", "connections"))
            base = opened_base(options["base"], obj, held, storage_options=storage_options, connections=connections)
            call = _Save(dest, format, storage_options, connections, Options(**options))
            locks.append(background.DestinationLock([call.place]))
            background.raise_unseen_error()
            _wait_for_devices([obj, base])
            copied, open_states = snapshot(obj, has_group=group is not None)
            copied_base, base_states = snapshot(base, has_group=False)
            call.options = replace(call.options, base=copied_base)
            for open_state in open_states | base_states:
                held.enter_context(open_state.held())
            write = call.plan(copied, ranks)
    except BaseException:
        held.close()
        for lock in locks:
            lock.release()
        raise

    def run() -> list[str]:
        with held, ranks or nullcontext():  # the same `Group`, which knows the caller's device
            return write()

    return background.start(run, locks, call.name)


def _wait_for_devices(obj: Any) -> None:
    """Wait for the work that the caller has queued for its tensors. Other threads read them, on other streams."""
    if "torch" not in sys.modules:
        return
    kinds: Any = tensor_types()
    tensors = list(find_all(obj, kinds))
    tensors += [array for tensor in tensors if isinstance(tensor, LazyTensor) for array in arrays_behind(tensor)]
    for device in {tensor.device for tensor in tensors if is_torch_tensor(tensor)}:
        from lazyckpt._engine.gpu import registry as devices

        if copier := devices.copier_for(device):
            copier.wait_for_caller()


class _Save:
    """A save whose destination is settled, so that a later change of the working directory does not move it."""

    def __init__(
        self,
        dest: str | os.PathLike[str] | BinaryIO,
        format: str | None,
        storage_options: Mapping[str, Any] | None,
        connections: int,
        options: Options,
    ) -> None:
        self.options = options
        self._dest, self._format = dest, format
        self._destination = _destination(dest, format, storage_options, connections, options)
        #: Equal for two saves to one place, however it was spelled.
        self.place: Hashable = os.fspath(dest) if isinstance(dest, str | os.PathLike) else id(dest)
        self.name = str(dest)
        if self._destination:
            folder, name = self._destination.folder, self._destination.name
            self.place = self.name = folder.child(name).name
            if isinstance(folder, LocalLocation):
                self.place = os.path.join(os.path.realpath(folder.path), name)

    def plan(self, obj: Any, group: "Group | None") -> Callable[[], list[str]]:
        """Make every check, and give the function that writes."""
        if group is None:
            _warn(self._prepare(obj, self.options.executor))
            return self._write
        from lazyckpt._save.distributed.save import Rounds

        if self.options.base is not None:
            raise ValueError("a delta is written by one process, without group=; gather the tensors there first")
        if self._destination is None or self.options.executor is not None:
            raise ValueError("a save with group= needs a path or a URL, and takes no executor: the ranks are that")
        group.check_same("saving", {"the destination": repr(self.place)})
        rounds = Rounds(obj, group, is_sharded=bool(self.options.shard_size))
        messages = rounds.run(partial(self._prepare, rounds.tree, rounds))
        _warn(messages if group.rank == 0 else ())
        return partial(rounds.run, self._write)

    def _prepare(self, obj: Any, executor: Executor | None) -> list[str]:
        """Make the plan, and give its warnings."""
        self._plan = _plan(obj, self._destination, self._dest, self._format, replace(self.options, executor=executor))
        return self._plan.warnings

    def _write(self) -> list[str]:
        written, later = self._plan.run()
        _warn(later)
        return written


def plan_save_to(
    obj: Any,
    dest: str | os.PathLike[str] | BinaryIO,
    format: str | None,
    storage_options: Mapping[str, Any] | None,
    options: Options,
    connections: int = CONNECTIONS,
) -> SavePlan:
    """`plan_save`, for a destination as the caller wrote it."""
    return _plan(obj, _destination(dest, format, storage_options, connections, options), dest, format, options)


def _destination(
    dest: object, format: str | None, storage_options: Mapping[str, Any] | None, connections: int, options: Options
) -> Destination | None:
    """Locate the destination. An open file, a pipe or a device has none."""
    if options.base is not None:
        return locate_delta(dest, format, storage_options, connections)
    if isinstance(dest, str | os.PathLike) and not is_device(dest):
        return locate(dest, format, storage_options, connections=connections)
    return None


def _plan(
    obj: Any,
    destination: Destination | None,
    dest: str | os.PathLike[str] | BinaryIO,
    format: str | None,
    options: Options,
) -> SavePlan:
    if destination:
        return (plan_save if options.base is None else DeltaPlan)(obj, destination, options)
    return OpenFilePlan(obj, dest, format, options)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=4)
