"""`device=` as a function of the name, or as a map from prefixes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from lazyckpt._frameworks.base import Framework, ReadTask, combined
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View


def goes_by_name(device: Any) -> bool:
    return callable(device) or isinstance(device, Mapping)


def device_of(name: str, device: Any) -> Any:
    """In a map, the longest prefix of whole components decides, and "" stands for the rest."""
    if not isinstance(device, Mapping):
        return device(name) if callable(device) else device
    prefix = name
    while prefix not in device:
        if not prefix:
            raise ValueError(f'the device map has no prefix of {name!r}; add one, or "" for all other names')
        prefix = prefix[:-1] if prefix.endswith(".") else "".join(prefix.rpartition(".")[:2])
    return device[prefix]


class Placed(Framework):
    """One framework for each device that the names lead to."""

    goes_by_name = True

    def __init__(self, make: Callable[[Any], Framework], device: Any) -> None:
        self._make = make
        self._device = device
        self._default = make(None)
        self.keeps_quantized = self._default.keeps_quantized
        self._made: dict[Any, Framework] = {None: self._default}

    def placing(self, name: str) -> Framework:
        device = device_of(name, self._device)
        if device not in self._made:
            new = self._make(device)
            # 0 and "cuda:0" are one device, and tensors that are tied there stay so.
            self._made[device] = next((old for old in self._made.values() if old.device == new.device), new)
        return self._made[device]

    def read_task(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        task = combined([self.placing(view.name).read_task([view], dtype) for view in views])
        return replace(task, finish=lambda: [result for (result,) in task.finish()])

    def size(self, view: View, dtype: DType | None) -> int:
        return self._default.size(view, dtype)

    def plain(self, value: Any) -> Any:
        return self._default.plain(value)
