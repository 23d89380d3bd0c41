"""The zip that `torch.save` writes, without torch. Each tensor has a storage of its own, which ties share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import blame
from lazyckpt._base.warnings import warn
from lazyckpt._engine.fill import fetch
from lazyckpt._formats.containers.pickle.objects import ObjectPickler
from lazyckpt._formats.containers.pickle.tensors import STORAGE_TYPES
from lazyckpt._formats.containers.pickle.writer import Call, Global, Persistent, Pickler, TrialPickler
from lazyckpt._formats.containers.zip.writer import ZipWriter
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.quantized import Quantized
from lazyckpt._index.encodings.sparse import Sparse
from lazyckpt._index.records import c_strides
from lazyckpt._index.view import View
from lazyckpt._storage.output import OutputFile
from lazyckpt._tree.nodes import is_tensor
from lazyckpt._tree.printing import brief
from lazyckpt._tree.values import TorchSize, TorchValue

_STORAGE_OF = {element: name for name, element in STORAGE_TYPES.items() if "Untyped" not in name}
_NO_HOOKS = Call("collections.OrderedDict", ())


class TorchZip(FileWriter):
    nested = True
    shardable = True
    keeps_encodings = True

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return dtype.in_torch

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        tensors = _Tensors()
        pickler = ObjectPickler(tensors.reduce, tensors.as_array) if contents.keep_objects else Pickler(tensors.reduce)
        self._pickle = pickler.dumps(contents.tree)
        self._storages = [storage for _, storage in tensors.storages.values()]
        self._arrays = tensors.arrays
        if contents.keep_objects:
            _warn_of_subclasses(contents.tensors.values())

    def expected_size(self) -> int:
        return sum(storage.nbytes for storage in self._storages)

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        for tensor in self.contents.tensors.values():
            _check_indices(tensor)
        for _ in stream(self._arrays, rehearsal=True):
            pass  # they are in the pickle already, but only the stream compares them with their checksums
        archive = ZipWriter(output)
        archive.add("archive/data.pkl", self._pickle)
        archive.add("archive/byteorder", b"little")
        for key, (tensor, chunks) in enumerate(stream(self._storages)):
            archive.add_chunks(f"archive/data/{key}", tensor.nbytes, chunks)
        archive.add("archive/version", b"3\n")
        archive.close()


def _warn_of_subclasses(tensors: Iterable[TensorToWrite]) -> None:
    names = {each.record.subclass: each.name for each in tensors if each.record and each.record.subclass}
    for subclass, name in names.items():
        warn(f"tensors of the class {subclass}, such as {name!r}, are written as plain tensors")


def _check_indices(tensor: TensorToWrite) -> None:
    """Refuse a sparse index that is out of range: it would be copied as it is, and torch would write out of bounds."""
    if tensor.record and (encoding := tensor.record.sparse) and tensor.can_stay_encoded:
        with blame(tensor.record.file, tensor.name):
            encoding.coordinates(fetch([(part, part.box) for part in encoding.parts[:-1]], tensor.name))


class _Tensors:
    """Tensors as calls of torch's `_rebuild_*` functions, and the storages that those refer to."""

    def __init__(self) -> None:
        self.storages: dict[Any, tuple[str, TensorToWrite]] = {}
        self.arrays: list[TensorToWrite] = []
        self._attributes = _Attributes()

    def as_array(self, leaf: Any) -> np.ndarray | None:
        """Read a leaf that was saved as a numpy array, since its owner expects one. Its bytes go into the pickle."""
        if not isinstance(leaf, TensorToWrite) or not leaf.record or leaf.record.kind != "numpy":
            return None
        self.arrays.append(leaf)
        return leaf.read()

    def reduce(self, value: Any, name: str) -> Call | None:
        if not isinstance(value, TensorToWrite):
            return None
        if not value.dtype.in_torch:
            raise TypeError(
                f"tensor {name!r} is {value.dtype.name}, which torch-zip cannot hold; cast it or leave it out"
            )
        differentiable = value.dtype.is_float or value.dtype.name.startswith("complex")
        requires_grad = value.requires_grad and differentiable
        state = self._attributes.of(value)
        call = self._tensor(value, requires_grad and not value.is_parameter)
        if value.is_parameter and state:
            return Call("torch._utils._rebuild_parameter_with_state", (call, requires_grad, _NO_HOOKS, state))
        if value.is_parameter:
            return Call("torch._utils._rebuild_parameter", (call, requires_grad, _NO_HOOKS))
        if state:
            args = Global(call.callee), Global("torch.Tensor"), call.args, state
            return Call("torch._tensor._rebuild_from_type_v2", args)
        return call

    def _tensor(self, tensor: TensorToWrite, requires_grad: bool = False) -> Call:
        view, element = tensor.view, tensor.dtype.name
        layout = tensor.shape, c_strides(tensor.shape, 1)
        if view and view.record.is_meta:
            return Call("torch._utils._rebuild_meta_tensor_no_storage", (TorchValue(element), *layout, requires_grad))
        if view and view.record.sparse and tensor.can_stay_encoded:
            return self._sparse(tensor, view.record.sparse)
        if view and view.record.quantized and tensor.can_stay_encoded:
            return self._quantized(tensor, view, view.record.quantized)
        args = self._storage(tensor, element), 0, *layout, requires_grad, _NO_HOOKS
        if element in _STORAGE_OF:
            return Call("torch._utils._rebuild_tensor_v2", args)
        return Call("torch._utils._rebuild_tensor_v3", (*args, Global(f"torch.{element}")))

    def _storage(self, tensor: TensorToWrite, element: str) -> Persistent:
        key, _ = self.storages.setdefault((tensor.identity, element), (str(len(self.storages)), tensor))
        if element in _STORAGE_OF:
            kind, count = f"torch.{_STORAGE_OF[element]}", math.prod(tensor.shape)
        else:
            kind, count = "torch.storage.UntypedStorage", tensor.nbytes
        return Persistent(("storage", Global(kind), key, "cpu", count))

    def _sparse(self, tensor: TensorToWrite, encoding: Sparse) -> Call:
        parts = [tensor.part(View.whole(record, tensor.name)) for record in encoding.parts]
        parts[-1].cast_to(tensor.dtype)
        coalesced = [encoding.coalesced] if encoding.layout == "sparse_coo" else []
        data = *map(self._tensor, parts), TorchSize(tensor.shape), *coalesced
        return Call("torch._utils._rebuild_sparse_tensor", (TorchValue(encoding.layout), data))

    def _quantized(self, tensor: TensorToWrite, view: View, encoding: Quantized) -> Call:
        codes, *numbers = encoding.parts
        scheme: tuple[Any, ...]
        if encoding.axis is None:
            scale, zero = fetch([(record, ()) for record in numbers], tensor.name)
            scheme = Global("torch.per_tensor_affine"), float(scale), int(zero)
        else:
            channels = (view.box[encoding.axis],)
            parts = (tensor.part(View.of_box(record, tensor.name, channels)) for record in numbers)
            scheme = Global("torch.per_channel_affine"), *map(self._tensor, parts), view.axes.index(encoding.axis)
        if encoding.packed_bits:
            stored = tensor.part(View.whole(encoding.stored()[0], tensor.name))
        else:
            stored = tensor.part(replace(view, record=codes))
        layout = 0, tensor.shape, c_strides(tensor.shape, 1)
        args = self._storage(stored, encoding.stored_as), *layout, scheme, False, _NO_HOOKS
        return Call("torch._utils._rebuild_qtensor", args)


class _Attributes:
    """Tensors' Python attributes that are plain data. Any other is left out with a warning."""

    def __init__(self) -> None:
        self._trial = TrialPickler()
        self._kept: dict[int, dict[str, Any]] = {}  # a file can give one large state to every tensor

    def of(self, tensor: TensorToWrite) -> dict[str, Any]:
        found = tensor.attributes
        if not found:
            return {}
        if id(found) not in self._kept:
            kept = self._kept[id(found)] = {}
            for key, item in found.items() if isinstance(found, dict) else [("state", found)]:
                if self._trial.admits(key) and self._trial.admits(item):
                    kept[key] = item
                else:
                    kind = "tensor" if is_tensor(item) else type(item).__name__
                    where = f"the attribute {brief(key)} of tensor {tensor.name!r}"
                    warn(f"{where} is a {kind}, and is left out", stacklevel=2)
        return self._kept[id(found)]
