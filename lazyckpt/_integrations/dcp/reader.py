"""`lazyckpt.torch.StorageReader`. This module imports torch, so it is itself imported on demand."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from lazyckpt._base.errors import CheckpointError, SourceChangedError, blame
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import open as open_checkpoint
from lazyckpt._distributed import execute_in, joining
from lazyckpt._frameworks.registry import tasks_into
from lazyckpt._index.cast_rule import is_wide_float, quantization_parts
from lazyckpt._integrations.dcp.flattening import FlatState
from lazyckpt._integrations.dcp.values import pickled
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group

_TARGET_METHODS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")
_READ_AHEAD = "512MiB"  # of a planner that takes its tensors one at a time


class StorageReader(dcp.StorageReader):
    """A `storage_reader` with which `torch.distributed.checkpoint.load` reads any format from any source.

    `source` is a `Checkpoint`, or what `lazyckpt.open` takes, with its `options`. Each load opens it anew. With the
    torch process `group` of the load, what several ranks want is fetched by one.
    """

    _checkpoint: Checkpoint
    _state: FlatState

    def __init__(self, source: Any, *, group: Any = None, **options: Any) -> None:
        if isinstance(source, Checkpoint) and options:
            raise TypeError(f"the checkpoint is open already, so pass {', '.join(options)} to lazyckpt.open")
        self._source, self._group, self._options = source, group, options
        self._opened: Checkpoint | None = None  # if it is ours to close

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        self._close()
        if checkpoint_id:
            self._source = checkpoint_id

    def read_metadata(self) -> dcp.Metadata:
        """Each tensor is listed as one chunk, however it is stored, so a rank asks for its shard as one slice."""
        self._close()
        if isinstance(self._source, Checkpoint):
            self._checkpoint = self._source
        else:
            self._checkpoint = self._opened = open_checkpoint(self._source, **self._options)
        with blame(table_of(self._checkpoint).provenance.name):
            state = self._state = FlatState(self._checkpoint)
        entries = {
            name: _described(state.tensors[name]) if name in state.tensors else dcp.BytesStorageMetadata()
            for name in state.paths
        }
        return dcp.Metadata(entries, planner_data=dict(state.paths), storage_meta=StorageMeta())

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Add the version of each remote file. Local ones may be each node's own copies, whose times differ."""
        sources = {source for tensor in self._state.tensors.values() for source in record_of(tensor).sources()}
        files = [source.location for source in sources if isinstance(source.location, RemoteLocation)]
        return dataclasses.replace(plan, storage_data={file.name: file.version for file in files if file.version})

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        versions: dict[str, Any] = {}
        for plan in plans:
            for name, version in (plan.storage_data or {}).items():
                if versions.setdefault(name, version) != version:
                    raise SourceChangedError(f"{name} was replaced while the ranks were opening it; load it again")
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        try:
            with joining(self._group) as ranks, blame(table_of(self._checkpoint).provenance.name):
                self._read(plan.items, planner, ranks)
        finally:
            self._close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(self, items: Sequence[ReadItem], planner: dcp.LoadPlanner, ranks: "Group | None") -> None:
        state, wanted = self._state, getattr(planner, "state_dict", {})
        slices = [(item, _slice(state, item)) for item in items if item.type is LoadItemType.TENSOR]
        arrays, values = [], []
        for item in items:
            if item.type is LoadItemType.BYTE_IO:
                value, target = state.values[item.storage_index.fqn], wanted.get(item.dest_index.fqn)
                if isinstance(value, LazyTensor) and isinstance(target, torch.Tensor):
                    arrays.append((value, target))  # the planner would put the array in the tensor's place
                else:
                    values.append(item)
        buffers = pickled(state, [item.storage_index.fqn for item in values])
        if all(getattr(type(planner), name, None) is getattr(dcp.DefaultLoadPlanner, name) for name in _TARGET_METHODS):
            targets = [(tensor, planner.resolve_tensor(item).detach()) for item, tensor in slices]
            _check_scales(state, {item.storage_index.fqn: pair[1] for (item, _), pair in zip(slices, targets)}, wanted)
            arrays += targets
        else:
            _copy_in_turn(slices, planner)
        tasks = tasks_into((view_of(tensor), target) for tensor, target in arrays)
        # The ranks compare all that they opened, since they may want different names, or no rows of a tensor.
        execute_in(ranks, tasks, map(view_of, state.tensors.values()), progress=False)
        for item, buffer in zip(values, buffers):
            planner.load_bytes(item, buffer)

    def _close(self) -> None:
        if self._opened is not None:
            self._opened.close()
            self._opened = None


def _described(tensor: LazyTensor) -> dcp.TensorStorageMetadata:
    size = torch.Size(tensor.shape)
    properties = TensorProperties(getattr(torch, record_of(tensor).dtype.name), requires_grad=tensor.requires_grad)
    return dcp.TensorStorageMetadata(properties, size, [dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)])


def _slice(state: FlatState, item: ReadItem) -> LazyTensor:
    box = tuple(slice(start, start + length) for start, length in zip(item.storage_offsets, item.lengths))
    return state.tensors[item.storage_index.fqn][box]


def _copy_in_turn(slices: Sequence[tuple[ReadItem, LazyTensor]], planner: dcp.LoadPlanner) -> None:
    """Resolve, fill and commit one target at a time, since a planner's own methods may allocate or reuse them."""
    stream: Any = Checkpoint({str(number): tensor for number, (_, tensor) in enumerate(slices)}).stream(
        "torch", max_memory=_READ_AHEAD
    )
    with closing(stream):
        for (item, _), (_, values) in zip(slices, stream):
            target = planner.resolve_tensor(item).detach()
            if target.shape != values.shape:
                shapes = f"{tuple(values.shape)}, and the planner's target {tuple(target.shape)}"
                raise ValueError(f"this rank's part of {item.storage_index.fqn!r} has the shape {shapes}")
            planner.commit_tensor(item, target.copy_(values))


def _check_scales(state: FlatState, targets: Mapping[str, torch.Tensor], wanted: Mapping[str, Any]) -> None:
    """Refuse to take a quantized weight's codes for its values. A planner ignores the names that it does not want."""
    types = {name: record_of(tensor).dtype for name, tensor in state.tensors.items()}
    unread = {name.rpartition(".")[0]: name for name in sorted(quantization_parts(types.items()) - wanted.keys())}
    for name, target in targets.items() if unread else ():
        is_widened = not is_wide_float(types[name]) and target.is_floating_point() and target.element_size() > 1
        if is_widened and (scale := unread.get(name.rpartition(".")[0])):
            raise CheckpointError(
                f"{name!r} is quantized, and the state dict has no place for {scale!r}; "
                "read from the checkpoint's dequantize()"
            )
