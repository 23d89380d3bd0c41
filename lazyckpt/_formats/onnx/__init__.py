"""ONNX models: a protocol buffer of graphs, whose tensors are inside it or in files beside it."""

import re
from collections.abc import Iterator
from typing import Any

from lazyckpt._base.errors import FormatError, LimitError, blame
from lazyckpt._base.limits import enforce
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.fields import Fields
from lazyckpt._formats.onnx import wire
from lazyckpt._formats.onnx.tensors import Repeated, Tensor, listed_numbers, read_tensor
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._index.encodings.unreadable import unreadable
from lazyckpt._index.records import Blob, Index, Record, checked_shape
from lazyckpt._storage.source import Source, cut_short
from lazyckpt._tree.names import unique

# There is no magic number. The first field is the IR version, and the second is one that a model may have next.
_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")

# The fields of each kind of message, by number.
_MODEL_NUMBERS = {1: "ir_version", 5: "model_version"}
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_MODEL_GRAPH, _MODEL_OPSET, _MODEL_PROPERTY, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 8, 14, 20, 25
_TRAINING_GRAPHS = (1, 2)
_FUNCTION_NODE = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE = 1, 5, 15
_NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 2, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_TENSORS, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_SPARSE = 1, (5, 10), (6, 11), (22, 23)
_ATTRIBUTE_NUMBERS = {2: "value_float", 3: "value_int", 7: "value_floats", 8: "value_ints"}
_SPARSE_PARTS, _SPARSE_DIMS = {1: "values", 2: "indices"}, 3

Named = tuple[str, Tensor]


def matches(probe: Probe) -> bool:
    return _START.match(probe.head) is not None


def read_index(probe: Probe) -> Index:
    model = _GraphWalk(probe)
    try:
        found = model.read()
    except RecursionError:
        raise LimitError("the graphs are nested too deeply for Python's recursion limit") from None
    files = _open_files(probe, {tensor.external.get("location", "") for _, tensor in found if tensor.is_external})
    nothing = Blob(probe.source, 0, 0)
    records: dict[str, Record] = {}
    clashes: dict[str, int] = {}
    remarks: list[str] = []
    for name, tensor in found:
        with blame(None, name):
            try:
                external = _external_range(tensor, files) if tensor.is_external else None
            except FormatError as error:
                remarks.append(str(error))
                record = unreadable(str(error), checked_shape(tensor.dims), nothing, tensor.type_name)
            else:
                record = tensor.record(external, nothing)
        records[unique(name, records, clashes)] = record
    return Index("onnx", records, model.metadata, remarks=tuple(dict.fromkeys(remarks)))


class _GraphWalk:
    """One walk through the file, which skips the tensors' data."""

    def __init__(self, probe: Probe) -> None:
        self.metadata: dict[str, Any] = {}
        self._fields = Fields(probe)
        self._limits = probe.limits
        self._count = 0

    def read(self) -> list[Named]:
        fields, metadata, has_graph = self._fields, self.metadata, False
        found: list[Named] = []
        for number, kind, value in wire.message(fields, fields.probe.source.size):
            if kind == wire.VARINT and number in _MODEL_NUMBERS:
                metadata[_MODEL_NUMBERS[number]] = value
            elif kind != wire.SIZED:
                continue
            elif number in _MODEL_TEXTS:
                metadata[_MODEL_TEXTS[number]] = fields.text(value)
            elif number == _MODEL_PROPERTY:
                metadata.setdefault("metadata_props", {}).update([wire.pair(fields, value)])
            elif number == _MODEL_OPSET:
                metadata.setdefault("opset_import", {}).update([self._opset(value)])
            elif number == _MODEL_GRAPH:
                found += self._graph(value, 1)
                has_graph = True
            elif number == _MODEL_FUNCTION:
                found += (each for size in self._sizes(value, (_FUNCTION_NODE,)) for each in self._node(size, 1))
            elif number == _MODEL_TRAINING:
                found += (each for size in self._sizes(value, _TRAINING_GRAPHS) for each in self._graph(size, 1))
        if not has_graph:
            raise FormatError("it starts as an ONNX model, but has no graph; it may be truncated")
        return found

    def _sizes(self, length: int, numbers: tuple[int, ...]) -> Iterator[int]:
        """Stops at each of a message's inner messages that has one of the numbers."""
        fields = wire.message(self._fields, length)
        return (value for number, kind, value in fields if kind == wire.SIZED and number in numbers)

    def _opset(self, length: int) -> tuple[str, int]:
        domain, version = "", 0
        for _, kind, value in wire.message(self._fields, length):
            if kind == wire.SIZED:
                domain = self._fields.text(value)
            else:
                version = value
        return domain, version

    def _graph(self, length: int, depth: int) -> list[Named]:
        """Read a graph's initializers, and then the tensors of its nodes."""
        enforce(self._limits, "max_depth", depth, "the depth of nesting")
        initializers: list[Named] = []
        in_nodes: list[Named] = []
        for number, kind, value in wire.message(self._fields, length):
            if (number, kind) == (_GRAPH_NODE, wire.SIZED):
                in_nodes += self._node(value, depth)
            elif (number, kind) == (_GRAPH_INITIALIZER, wire.SIZED):
                tensor = self._counted(read_tensor(self._fields, value))
                initializers.append((tensor.name, tensor))
            elif (number, kind) == (_GRAPH_SPARSE, wire.SIZED):
                parts = self._sparse(value)
                name = parts[".values"].name if ".values" in parts else ""
                initializers += ((name + suffix, tensor) for suffix, tensor in parts.items())
        return initializers + in_nodes

    def _node(self, length: int, depth: int) -> list[Named]:
        """Read a node's tensors. A constant is named after its output, any other after the output and the attribute."""
        output, operator, attributes = None, "", []
        for number, kind, value in wire.message(self._fields, length):
            if (number, kind) == (_NODE_OUTPUT, wire.SIZED) and output is None:
                output = self._fields.text(value)
            elif (number, kind) == (_NODE_OPERATOR, wire.SIZED):
                operator = self._fields.text(value)
            elif (number, kind) == (_NODE_ATTRIBUTE, wire.SIZED):
                attribute = self._attribute(value, depth)
                if attribute.tensors or attribute.in_graphs or attribute.name.startswith("value_"):
                    attributes.append(attribute)
        found: list[Named] = []
        for attribute in attributes:
            name = (output or "") if operator == "Constant" else f"{output or ''}.{attribute.name}"
            if operator == "Constant" and attribute.name in _ATTRIBUTE_NUMBERS.values():
                numbers = attribute.numbers.get(attribute.name) or Repeated(self._fields)
                tensor = listed_numbers(numbers, "float" in attribute.name, not attribute.name.endswith("s"))
                found.append((name, self._counted(tensor)))
            found += ((name + suffix, tensor) for suffix, tensor in attribute.tensors)
            found += attribute.in_graphs
        return found

    def _attribute(self, length: int, depth: int) -> "_Attribute":
        attribute = _Attribute()
        for number, kind, value in wire.message(self._fields, length):
            if number in _ATTRIBUTE_NUMBERS:
                attribute.numbers.setdefault(_ATTRIBUTE_NUMBERS[number], Repeated(self._fields)).add(kind, value)
            elif kind != wire.SIZED:
                continue
            elif number == _ATTRIBUTE_NAME:
                attribute.name = self._fields.text(value)
            elif number in _ATTRIBUTE_TENSORS:
                attribute.tensors.append(("", self._counted(read_tensor(self._fields, value))))
            elif number in _ATTRIBUTE_SPARSE:
                attribute.tensors += self._sparse(value).items()
            elif number in _ATTRIBUTE_GRAPHS:
                attribute.in_graphs += self._graph(value, depth + 1)
        return attribute

    def _sparse(self, length: int) -> dict[str, Tensor]:
        """A sparse tensor's values, indices and shape, each as a tensor, by the suffix of its name."""
        parts, shape = {}, Repeated(self._fields)
        for number, kind, value in wire.message(self._fields, length):
            if number == _SPARSE_DIMS:
                shape.add(kind, value)
            elif kind == wire.SIZED and number in _SPARSE_PARTS:
                parts[f".{_SPARSE_PARTS[number]}"] = self._counted(read_tensor(self._fields, value))
        return parts | {".shape": self._counted(listed_numbers(shape, are_floats=False, is_scalar=False))}

    def _counted(self, tensor: Tensor) -> Tensor:
        self._count += 1
        enforce(self._limits, "max_tensors", self._count, "the number of tensors")
        return tensor


class _Attribute:
    def __init__(self) -> None:
        self.name = ""
        self.numbers: dict[str, Repeated] = {}
        self.tensors: list[Named] = []  # each with an ending for its name
        self.in_graphs: list[Named] = []


def _open_files(probe: Probe, names: set[str]) -> dict[str, Source | str]:
    """Open the external files. A file that fails gives the reason instead, and blocks only its own tensors."""
    if not names:
        return {}
    if probe.source.location is None:
        return dict.fromkeys(names, "its data is in another file, so the model must be opened by its path")
    siblings = Siblings(probe.source, probe.limits)
    found: dict[str, Sibling] = {}
    causes: dict[str, str] = {}
    for name in names:
        try:
            found[name] = siblings.find(name)
        except FormatError as error:
            causes[name] = str(error)

    siblings.pin()

    def opened(name: str) -> Source | str:
        try:
            return found[name].open()
        except (FileNotFoundError, IsADirectoryError):
            return f"the file with its data, {found[name].location.name}, is missing"

    return causes | dict(zip(found, run_parallel(opened, list(found), CONCURRENT_FILES)))


def _external_range(tensor: Tensor, files: dict[str, Source | str]) -> Blob:
    file = files[tensor.external.get("location", "")]
    if isinstance(file, str):
        raise FormatError(file)
    offset, length = tensor.external.get("offset", "0"), tensor.external.get("length")
    if not all(re.fullmatch("[0-9]{1,19}", number) for number in (offset, length or "0")):
        raise FormatError("the offset or the length of its external data is not a number")
    start = int(offset)
    size = max(0, file.size - start) if length is None else int(length or 0)
    if start + size > file.size:
        with blame(file.name):
            raise cut_short(start + size, file.size)
    return Blob(file, start, size)
