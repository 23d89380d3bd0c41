"""A stand-in for `safetensors.safe_open`."""

from collections.abc import Callable
from typing import Any, Self

from lazyckpt._checkpoint.checkpoint import table_of
from lazyckpt._checkpoint.open import open
from lazyckpt._formats.safetensors import CODES
from lazyckpt._frameworks.base import Framework
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._tensor.tensor import LazyTensor, read_one, record_of

_FRAMEWORKS = {"pytorch": "torch", "flax": "jax"}
_PAIRS = "float4_e2m1fn_x2"
_CODES = {name: code for code, name in CODES.items()} | {_PAIRS: "F4"}


class safe_open:
    """`safetensors.safe_open` for any checkpoint. `options` are those of `lazyckpt.open`.

    `backend` is accepted, and changes nothing: results always have memory of their own.
    """

    def __init__(
        self, filename: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap", **options: Any
    ) -> None:
        name = _FRAMEWORKS.get(framework, framework)
        # As in safetensors, JAX arrays go to the default device.
        self._choice = name, None if name == "jax" and device == "cpu" else device
        self._read_quickly = self._framework().read_quickly
        self._checkpoint = open(filename, **options)
        # A loop over small tensors spends its time in Python, so `get_tensor` has a fast path to the CPU.
        table = table_of(self._checkpoint)
        self._entries = table.entries if table.read_ahead is None and self._choice[1] == "cpu" else {}

    def _framework(self) -> Framework:
        """A new framework for each read, so that the read uses the current stream."""
        return get_framework(*self._choice, resizable=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint.close()

    def keys(self) -> list[str]:
        return sorted(self._checkpoint)

    def offset_keys(self) -> list[str]:
        """The names in the order of their bytes, where they share one data section; else in the saved order."""
        records = {name: record_of(tensor) for name, tensor in self._checkpoint.items()}
        if len({record.blob for record in records.values()}) > 1:
            return list(records)
        return sorted(records, key=lambda name: (records[name].offset, records[name].nbytes))

    def metadata(self) -> dict[str, Any] | None:
        return dict(self._checkpoint.metadata) or None

    def get_tensor(self, name: str) -> Any:
        entry = self._entries.get(name)
        if type(entry) is Record and (result := self._read_quickly(View.whole(entry, name))) is not None:
            return result
        return read_one(self._checkpoint[name], self._framework())

    def get_tensors(self) -> dict[str, Any]:
        """All the tensors, read in one plan."""
        tensors = table_of(self._checkpoint).load(self._framework())
        return {name: tensors[name] for name in self.offset_keys()}

    def get_slice(self, name: str) -> "Slice":
        return Slice(self._checkpoint[name], self._framework)


class Slice:
    """A tensor of which indexing reads a part."""

    def __init__(self, tensor: LazyTensor, framework: Callable[[], Framework]) -> None:
        self._tensor = tensor
        self._framework = framework

    def get_shape(self) -> list[int]:
        shape = list(self._tensor.shape)
        if shape and self._tensor.stored_as == _PAIRS:
            shape[-1] *= 2  # safetensors counts the numbers, and torch the pairs
        return shape

    def get_dtype(self) -> str:
        """safetensors' code for the type, or its usual name if there is none."""
        name = record_of(self._tensor).dtype.name
        return _CODES.get(name, name)

    def __getitem__(self, key: Any) -> Any:
        return read_one(self._tensor[key], self._framework())
