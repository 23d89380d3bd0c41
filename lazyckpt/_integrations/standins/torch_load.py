"""A checkpoint as `torch.load` would give it: whole storages, and tensors that are views of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch

from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._engine.memory import check_room
from lazyckpt._frameworks.base import ReadTask, execute
from lazyckpt._frameworks.numpy import Numpy
from lazyckpt._frameworks.registry import tasks_into
from lazyckpt._frameworks.torch.tensors import Torch, has_own_form, map_privately
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._integrations.standins.map_location import MapLocation
from lazyckpt._tensor.tensor import record_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.walk import find_all


class Restorer:
    def __init__(self, checkpoint: Checkpoint, map_location: Any, mmap: bool) -> None:
        self._locations = MapLocation(map_location)
        self._mmap = mmap and not self._locations.is_function
        saved_tree = table_of(checkpoint).index.tree
        has_tree = saved_tree is not msgspec.UNSET
        self._is_pickle = bool(checkpoint.globals)
        # Only there is a blob one storage. In a flat format it may be all the data.
        self._has_storages = has_tree and self._is_pickle
        records = {name: record_of(tensor) for name, tensor in checkpoint.items()}
        self._tree = saved_tree if has_tree else records
        self._names = {record: name for name, record in reversed(records.items())}
        self._limits = table_of(checkpoint).provenance.limits

    def restore(self) -> Any:
        records = list(find_all(self._tree, Record))
        values = {record: self._dressed(record, value) for record, value in self._read(records).items()}
        plain = Torch().plain
        rebuild = Rebuilder(lambda leaf: values[leaf] if isinstance(leaf, Record) else plain(leaf), True, self._limits)
        annotated = [record for record in records if record.attributes and isinstance(values[record], torch.Tensor)]
        tree, *states = rebuild.each([self._tree, *(record.attributes for record in annotated)])
        for record, state in zip(annotated, states):
            for part in state[:2] if type(state) is tuple else (state,):  # its dict, and its slots
                if isinstance(part, dict):
                    vars(values[record]).update({key: item for key, item in part.items() if type(key) is str})
        return tree

    def _view(self, record: Record) -> View:
        return View.whole(record, self._names.get(record, "(unnamed)"))

    def _read(self, records: list[Record]) -> dict[Record, Any]:
        values: dict[Record, Any] = {}
        apart: dict[Record, Callable[[], ReadTask]] = {}
        shared: dict[Any, list[Record]] = {}
        needs: list[tuple[View, int]] = []
        for record in records:
            view = self._view(record)
            if record.is_meta:
                values[record] = Torch("meta").empty(view, None)
                continue
            view.check_readable()
            stays_numpy = record.kind == "numpy" and (self._is_pickle or not record.dtype.in_torch)
            if stays_numpy or has_own_form(record):
                framework = Numpy() if stays_numpy else self._locations.framework_for(record.device)
                apart[record] = partial(framework.read_task, [view], None)
                needs.append((view, framework.size(view, None)))
            elif self._is_in_storage(record):
                swapped = record.dtype.stored != record.dtype.storage_dtype
                shared.setdefault((record.blob, record.dtype if swapped else BYTE), []).append(record)
            else:
                shared.setdefault(view.identity(), []).append(record)
        wholes = [(self._storage(key, users[0]), users) for key, users in shared.items()]
        needs += [(view, view.record.nbytes) for view, _ in wholes if self._takes_memory(view.record)]
        check_room([(view, size, 1) for view, size in needs])
        fills = []
        for view, users in wholes:
            may_map = self._mmap and self._locations.framework(view.record.device).on_host
            memory = map_privately(view) if may_map else None
            if memory is None:
                memory = self._locations.memory(view, {user.dtype.name for user in users})
                if not memory.is_meta:
                    fills.append((view, memory))
            values |= {user: _over(memory, user) if self._is_in_storage(user) else memory for user in users}
        results = execute([*(make_task() for make_task in apart.values()), *tasks_into(fills)])
        return values | {record: result[0] for record, result in zip(apart, results)}

    def _takes_memory(self, record: Record) -> bool:
        locations = self._locations
        return not self._mmap and not locations.is_function and locations.framework(record.device).on_host

    def _is_in_storage(self, record: Record) -> bool:
        if not self._has_storages or record.blob is None or record.encoding or not record.dtype.in_torch:
            return False
        return all(step >= 0 and not step % record.dtype.itemsize for step in (record.offset, *(record.strides or ())))

    def _storage(self, key: Any, first: Record) -> View:
        view = self._view(first)
        if not self._is_in_storage(first):
            return view
        blob, unit = key
        return View.whole(Record(unit, (blob.size // unit.itemsize,), blob, device=first.device), view.name)

    def _dressed(self, record: Record, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if record.kind == "storage":
            return torch.TypedStorage(wrap_storage=value.untyped_storage(), dtype=value.dtype, _internal=True)
        needs_grad = record.requires_grad and (value.is_floating_point() or value.is_complex())
        if record.kind == "parameter":
            return torch.nn.Parameter(value, needs_grad)
        return value.detach().requires_grad_() if needs_grad else value


def _over(memory: torch.Tensor, record: Record) -> torch.Tensor:
    size = record.dtype.itemsize
    start, left = divmod(int(memory.storage_offset()) * memory.element_size() + record.offset, size)
    if left:
        raise ValueError(f"map_location gave memory that is not aligned for {record.dtype.name}")
    dtype = getattr(torch, record.dtype.name, None)
    if dtype is None:
        raise TypeError(f"torch {torch.__version__} has no {record.dtype.name}; read it with numpy()")
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), start, record.shape, [step // size for step in record.byte_strides])
