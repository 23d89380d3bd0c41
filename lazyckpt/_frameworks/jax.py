"""Results as JAX arrays. This module imports jax, so it is itself imported on demand."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lazyckpt._frameworks.base import Framework, ReadTask, combined
from lazyckpt._frameworks.numpy import array_task
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View

_ADVICE = "enable jax_enable_x64, or choose a type with dtype="
# Newer releases deprecate the class for the function.
_on_one_device = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding


class Jax(Framework):
    def __init__(self, device: Any = None) -> None:
        self.device = _parse_device(device)
        # Asked now, because a thread that reads ahead is outside the caller's `with` blocks.
        self._has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    def read_task(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        return combined([self._array_task(view, dtype) for view in views])

    def _array_task(self, view: View, dtype: DType | None) -> ReadTask:
        target = dtype or view.record.dtype
        if target.name == "complex32" or not target.in_torch:
            raise TypeError(f"tensor {view.name!r}: JAX has no {target.name}; read it with numpy()")
        if not self._has_64_bits and target.name in ("float64", "complex128"):
            raise TypeError(f"tensor {view.name!r}: JAX would round this {target.name}; {_ADVICE}")
        if isinstance(self.device, jax.sharding.Sharding):
            return self._sharded(view, dtype, self.device)
        task = array_task(view, dtype)
        return ReadTask(task.copies, lambda: self._put(view, task.finish, self.device))

    def _sharded(self, view: View, dtype: DType | None, sharding: jax.sharding.Sharding) -> ReadTask:
        """Each part that a device of this process holds is read once."""
        try:
            sharding.shard_shape(view.shape)
            indices = sharding.addressable_devices_indices_map(view.shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(f"tensor {view.name!r} of shape {view.shape} does not fit {sharding}: {error}") from None
        parts = {device: view.index(index or ()) for device, index in indices.items()}
        distinct = {part.identity(): part for part in parts.values()}
        tasks = {identity: array_task(part, dtype) for identity, part in distinct.items()}

        def finish() -> jax.Array:
            arrays = []
            for device, part in parts.items():
                place = _on_one_device(device, memory_kind=sharding.memory_kind)
                arrays.append(self._put(view, tasks[part.identity()].finish, place))
            return jax.make_array_from_single_device_arrays(view.shape, sharding, arrays)

        return ReadTask([copy for task in tasks.values() for copy in task.copies], finish)

    def _put(self, view: View, finish: Callable[[], np.ndarray], place: Any) -> jax.Array:
        array = finish()
        if array.dtype.itemsize == 8 and array.dtype.kind in "iu" and not self._has_64_bits:
            narrow = array.astype(f"{array.dtype.kind}4")
            if (narrow != array).any():
                raise OverflowError(f"tensor {view.name!r}: its values do not fit JAX's {narrow.dtype}; {_ADVICE}")
            array = narrow
        elif self._has_64_bits and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            with jax.enable_x64(True):
                return jax.device_put(array, place)
        return jax.device_put(array, place)


def _parse_device(device: Any) -> Any:
    """A device, a sharding, or a platform's name with an optional number, such as "gpu:1"."""
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    platform, _, number = f":{device}".partition(":") if type(device) is int else str(device).partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(number or 0)]
    except (RuntimeError, ValueError, IndexError):
        raise ValueError(f"{device!r} is not a sharding, or a device that JAX has here") from None
