"""Results as torch tensors. This module imports torch, so it is itself imported on demand."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse, repeat
from operator import attrgetter, mul, sub
from typing import Any

import numpy as np
import torch

from lazyckpt._engine.copies import Convert, Copy, RunCopies
from lazyckpt._engine.fast_paths import mapped, read_run, run_as_stored, small_run, take_rows
from lazyckpt._engine.gpu import registry as devices
from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._engine.gpu.slots import DeviceCopies
from lazyckpt._engine.memory import SMALL, check_memory, empty_for, empty_for_all, unstacked
from lazyckpt._engine.stored import stored_size
from lazyckpt._frameworks.base import Framework, Mapped, ReadTask, combined
from lazyckpt._frameworks.numpy import map_runs, needs_cast
from lazyckpt._frameworks.torch import dtensors, native
from lazyckpt._index.dtypes import DTYPES, DType, parse_dtype
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._storage.pages import advise_huge_pages
from lazyckpt._tree.values import TorchDevice, TorchSize, TorchValue

_CAST_ON_DEVICE = {"float16", "bfloat16", "float32"}  # every device has these, and rounds them as the CPU does
_SERIAL = 32_768  # torch casts more elements than this on OpenMP's threads, which a forked child waits for in vain

_TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}

_CPU = torch.device("cpu")

Copiers = dict[torch.device, DeviceCopier | None]


class Torch(Framework):
    keeps_quantized = True

    def __init__(self, device: Any = None, resizable: bool = False) -> None:
        self.device = parse_device(device)
        self._copier = None if device is None else devices.copier_for(self.device)
        self._resizable = resizable
        self.on_host = self._copier is None

    def read_task(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        batched = self._host_batch(views, dtype) if self._copier is None else self._device_batch(views, dtype)
        return batched or combined([self.tensor_task(view, dtype) for view in views])

    def _host_batch(self, views: Sequence[View], dtype: DType | None) -> ReadTask | None:
        """`read_task` with no Python for each view, if their bytes can be read in place."""
        own = views[0].record.dtype
        if not (run := run_as_stored(views[0], dtype)):
            return None
        _check_supported(views[0], own)
        if not self._resizable:
            stacks, addresses = empty_for_all(views, own.storage_dtype)
            return ReadTask([], partial(_wrap_all, stacks, own), runs=[RunCopies(views, *run, addresses, stacks)])
        if not is_ordinary(first := self.empty(views[0], None)):
            return None
        tensors = [first, *map(torch.empty_like, repeat(first, len(views) - 1))]
        if run[1] >= SMALL:
            tensors = list(map(about_to_be_filled, tensors))
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        return ReadTask([], lambda: tensors, runs=[RunCopies(views, *run, addresses, tensors)])

    def _device_batch(self, views: Sequence[View], dtype: DType | None) -> ReadTask | None:
        """`read_task` with no Python for each view, if each is one run of bytes."""
        copier, target = self._copier, dtype or views[0].record.dtype
        if copier is None or copier.device.type == "meta" or not views[0].run():
            return None
        _check_supported(views[0], target)
        tensors = copier.empty(views[0].shape, _TORCH_DTYPES[target.name], len(views))
        if not is_ordinary(tensors[0]):
            return None
        return ReadTask([], lambda: tensors, [_to_device(views, tensors, target, copier)])

    def tensor_task(self, view: View, dtype: DType | None) -> ReadTask:
        """Read any view into a new tensor, which is the result."""
        record, copier = view.record, self._copier
        if copier is not None and copier.device.type == "meta":
            return ReadTask([], partial(self.empty, view, dtype))
        if record.sparse:
            task = native.sparse(view, record.sparse, dtype, _dense_task)
        elif record.quantized and dtype is None:
            task = native.quantized(view, record.quantized, _dense_task)
        elif copier is None and not self._resizable:
            return _dense_task(view, dtype)
        else:
            tensor = self.empty(view, dtype)
            if not is_ordinary(tensor):
                return _task_into_one(view, tensor, {})
            return _filling(view, tensor, dtype or view.record.dtype, copier, lambda: tensor)
        return task if copier is None else ReadTask(task.copies, lambda: task.finish().to(copier.device))

    def read_quickly(self, view: View) -> torch.Tensor | None:
        dtype = _TORCH_DTYPES.get(view.record.dtype.name)
        if self._copier is not None or dtype is None:
            return None
        if run := small_run(view):
            tensor = torch.empty(size=view.shape, dtype=dtype, device=_CPU)  # by keyword, it takes half the time
            if type(tensor) is not torch.Tensor:  # as under FakeTensorMode
                return None
            read_run(view, run, tensor.data_ptr())
            return tensor
        rows = None if self._resizable else take_rows(view)
        return None if rows is None else wrap(rows, view.record.dtype)

    def map(self, views: Sequence[View], dtype: DType | None) -> Mapped:
        if self._copier is not None:
            return {}
        own = views[0].record.dtype
        _check_supported(views[0], dtype or own)
        return {position: (wrap(array, own), array) for position, array in map_runs(views, dtype, private=True)}

    def empty(self, view: View, dtype: DType | None) -> torch.Tensor:
        """A tensor for the view, from torch's own allocator."""
        target = dtype or view.record.dtype
        _check_supported(view, target)
        if self._copier is not None:
            return self._copier.empty(view.shape, getattr(torch, target.name))[0]
        check_memory(view.size * target.itemsize)
        return about_to_be_filled(torch.empty(view.shape, dtype=getattr(torch, target.name), device="cpu"))

    def size(self, view: View, dtype: DType | None) -> int:
        kept = (view.record.sparse and view.is_whole) or (view.record.quantized and not dtype)
        return stored_size(view) if kept else super().size(view, dtype)

    def plain(self, value: Any) -> Any:
        if isinstance(value, TorchDevice):
            return torch.device(str(value))
        if isinstance(value, TorchValue):
            return getattr(torch, value)
        return torch.Size(value) if isinstance(value, TorchSize) else value


def has_own_form(record: Record) -> bool:
    """Whether torch holds the record as something other than a dense array."""
    return bool(record.sparse or record.quantized)


def _dense_task(view: View, dtype: DType | None) -> ReadTask:
    target = dtype or view.record.dtype
    _check_supported(view, target)
    out = empty_for(view, target.storage_dtype)
    return ReadTask([Copy(view, out, _converter(view, target))], partial(wrap, out, target))


def _task_into_one(view: View, tensor: torch.Tensor, copiers: Copiers) -> ReadTask:
    """Read a view into a tensor of any kind, which is the result."""
    if tensor.is_meta:
        raise ValueError(f"the tensor for {view.name!r} is on the meta device and has no memory to fill")
    if dtensors.is_distributed(tensor):
        local, key = dtensors.local_part(tensor, view.name)
        if key is None:
            return ReadTask([], lambda: tensor)
        for step in key:
            view = view.index(step)
        task = _task_into_one(view, local, copiers)
        return ReadTask(task.copies, lambda: (task.finish(), _touched(tensor))[1], task.device_copies)
    if is_ordinary(tensor):
        if tensor.numel() and tensor.untyped_storage().nbytes() < _reach(tensor):
            raise ValueError(f"the storage of the tensor for {view.name!r} has been freed")
        target = parse_dtype(tensor.dtype)
        return _filling(view, tensor.detach(), target, _copier_of(tensor, copiers), lambda: _touched(tensor))
    whole = _dense_task(view, parse_dtype(tensor.dtype)) if _is_dense(tensor) else Torch().tensor_task(view, None)

    def copied() -> torch.Tensor:
        with torch.no_grad():
            return tensor.copy_(whole.finish())

    return ReadTask(whole.copies, copied)


def task_into(views: Sequence[View], tensors: Sequence[torch.Tensor], copiers: Copiers) -> ReadTask:
    """Read views that differ only in where their records lie into the tensors. A read's tasks share `copiers`.

    No Python runs for each tensor if they are ordinary, contiguous and alike, and the bytes can go in as stored.
    """
    alike = _are_alike(tensors, views[0].shape)
    if alike and views[0].run() and (copier := _copier_of(tensors[0], copiers)):
        copies = _to_device(views, tensors, parse_dtype(tensors[0].dtype), copier)
        return ReadTask([], partial(_all_touched, tensors), [copies])
    if not alike or not (run := run_as_stored(views[0], parse_dtype(tensors[0].dtype))):
        return combined([_task_into_one(view, tensor, copiers) for view, tensor in zip(views, tensors, strict=True)])
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return ReadTask([], partial(_all_touched, tensors), runs=[RunCopies(views, *run, addresses, tensors)])


def _copier_of(tensor: torch.Tensor, copiers: Copiers) -> DeviceCopier | None:
    if tensor.device not in copiers:
        copiers[tensor.device] = devices.copier_for(tensor.device)
    return copiers[tensor.device]


def _are_alike(tensors: Sequence[torch.Tensor], shape: tuple[int, ...]) -> bool:
    """Whether all are ordinary and contiguous, of this shape and of one type and device, and have their memory."""
    first = tensors[0]
    one_of_each_class = dict(zip(map(type, tensors), tensors)).values()
    if not all(map(is_ordinary, one_of_each_class)) or first.is_meta:
        return False
    if set(map(attrgetter("layout", "dtype", "device"), tensors)) != {(torch.strided, first.dtype, first.device)}:
        return False
    if set(map(attrgetter("shape"), tensors)) != {shape} or not all(map(torch.Tensor.is_contiguous, tensors)):
        return False
    if any(map(torch.Tensor.is_neg, tensors)) or (first.is_complex() and any(map(torch.Tensor.is_conj, tensors))):
        return False
    sizes = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
    starts = map(mul, repeat(first.element_size()), map(torch.Tensor.storage_offset, tensors))
    return bool(min(map(sub, sizes, starts)) >= first.nbytes)


def _reach(tensor: torch.Tensor) -> int:
    """The bytes of storage that a tensor needs. Offloading libraries take them away and keep the shape."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply its memory, and no class has a say in how they are written."""
    kind = type(tensor)
    plain = kind is torch.Tensor or (
        kind.__torch_function__ is torch.nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    return plain and _is_dense(tensor) and not tensor.is_conj() and not tensor.is_neg()


def _touched(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)  # autograd must learn that it has changed
    return tensor


def _all_touched(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    torch.autograd.graph.increment_version(list(filterfalse(torch.Tensor.is_inference, tensors)))
    return list(tensors)


def _filling(
    view: View, tensor: torch.Tensor, target: DType, copier: DeviceCopier | None, finish: Callable[[], Any]
) -> ReadTask:
    convert = _converter(view, target)
    if not view.size:
        return ReadTask([], finish)
    if copier is None:
        return ReadTask(
            [Copy(view, np.asarray(_TensorMemory(tensor, target)).view(target.storage_dtype), convert)], finish
        )
    return ReadTask([], finish, [_to_device([view], [tensor], target, copier)])


def _to_device(
    views: Sequence[View], tensors: Sequence[torch.Tensor], target: DType, copier: DeviceCopier
) -> DeviceCopies:
    source, convert = views[0].record.dtype, _converter(views[0], target)
    if convert and copier.is_async and {source.name, target.name} <= _CAST_ON_DEVICE:
        return DeviceCopies(views, tensors, copier, source)
    return DeviceCopies(views, tensors, copier, target, convert)


class _TensorMemory:
    """A CPU tensor's elements, for numpy. `Tensor.numpy()` would forbid resizing its storage ever after."""

    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        if not tensor.data_ptr():
            raise ValueError("the target of a read has no memory")
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
            "typestr": f"|S{dtype.itemsize}",  # not V, on which numpy 2.1 crashes
        }


def about_to_be_filled(tensor: torch.Tensor) -> torch.Tensor:
    """Prepare a new tensor's memory."""
    if tensor.is_cpu and is_ordinary(tensor):
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def parse_device(device: Any) -> torch.device:
    """An integer is the number of one of the accelerator's devices, as in torch."""
    if device is None:
        return torch.device("cpu")
    if isinstance(device, str) and device == "disk":
        raise ValueError("'disk' is not a device; use 'meta', and read those tensors when they are needed")
    try:
        parsed = devices.numbered(device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"{device!r} is not a torch device") from None
    if not devices.is_present(parsed):
        raise RuntimeError(f"torch {torch.__version__} finds no device {str(parsed)!r} on this machine")
    return parsed


def map_privately(view: View) -> torch.Tensor | None:
    _check_supported(view, view.record.dtype)
    if any(isinstance(index, range) and len(index) > 1 and index.step < 0 for index in view.box):
        return None
    array = mapped(view, private=True)
    return None if array is None else wrap(array, view.record.dtype)


def wrap(array: np.ndarray, dtype: DType) -> torch.Tensor:
    """A tensor over an array of the type's storage dtype."""
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, dtype.name), device="cpu")
    if dtype.in_ml_dtypes or dtype.is_packed:
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    return torch.from_numpy(array)


def _wrap_all(stacks: list[np.ndarray], dtype: DType) -> list[torch.Tensor]:
    """`wrap` of each array in the stacks, without a loop in Python. Each tensor has a storage of its own."""
    if not dtype.in_ml_dtypes and not dtype.is_packed:
        return list(map(torch.from_numpy, unstacked(stacks)))
    integers = map(torch.from_numpy, unstacked(stack.view(f"i{dtype.itemsize}") for stack in stacks))
    return list(map(torch.Tensor.view, integers, repeat(_TORCH_DTYPES[dtype.name])))


def _check_supported(view: View, dtype: DType) -> None:
    if not dtype.in_torch or not hasattr(torch, dtype.name):
        raise TypeError(f"tensor {view.name!r}: torch {torch.__version__} has no {dtype.name}; read it with numpy()")


def _converter(view: View, target: DType) -> Convert | None:
    source = view.record.dtype
    if not needs_cast(view, target):
        return None
    _check_supported(view, source)

    def convert(values: np.ndarray, out: np.ndarray) -> None:
        torch._foreach_copy_(wrap(out, target).split(_SERIAL), wrap(values, source).split(_SERIAL))

    return convert
