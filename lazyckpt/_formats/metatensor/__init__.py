"""metatensor's files: a TensorMap or TensorBlock is an npz of known members, and Labels are one npy."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats import npy, npz, text
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index, Record, Shape

_GRADIENT = re.compile(r"(.*)gradients/([^/]+)/samples", re.DOTALL)


def are_labels(dtype: np.dtype, shape: Shape) -> bool:
    """Whether an array of this native type is a matrix of int32 with named columns."""
    names = dtype.names
    return len(shape) == 1 and names is not None and dtype == np.dtype([(name, "i4") for name in names])


def _has_labels(header: npy.ArrayHeader) -> bool:
    return header.dtype is not None and are_labels(header.dtype.storage_dtype, header.shape)


def matches(probe: Probe) -> bool:
    if npy.matches(probe):
        return _has_labels(npy.read_header(probe))
    members = probe.archive.members if probe.archive else {}
    if b"keys.npy" in members:
        has_blocks = b"blocks/0/values.npy" in members or b"blocks/0/values/data.npy" in members
        if has_blocks or members.keys() <= {b"keys.npy", b"info.json"}:
            (keys,) = npz.read_headers(probe, [members[b"keys.npy"]])
            return _has_labels(keys) and (has_blocks or keys.shape == (0,))
    if members.keys() >= {b"values.npy", b"samples.npy", b"properties.npy"}:
        return all(map(_has_labels, npz.read_headers(probe, [members[b"samples.npy"], members[b"properties.npy"]])))
    return False


def read_index(probe: Probe) -> Index:
    archive = probe.archive
    if archive is None:
        return replace(npy.read_index(probe), format="metatensor")
    index = npz.read_index(probe)
    try:
        tree = assemble(index.records, probe.limits)
    except FormatError as error:
        raise FormatError(f"{error}; format='npz' opens its members as they are") from None
    except RecursionError:
        raise LimitError("the gradients are nested too deeply for Python's recursion limit") from None
    info = {}
    if member := archive.members.get(b"info.json"):
        info = text.decode_json(archive.read([member])[0], dict[str, str], "info.json")
    if info and "keys" in tree:
        tree["info"] = dict(info)
    return replace(index, format="metatensor", metadata=info, tree=tree)


def assemble(members: Mapping[str, Any], limits: Limits, strict: bool = False) -> dict[str, Any]:
    """Arrange members, which have a `shape` and a `DType`, as a map or a block, and check that their shapes agree.

    Unless `strict`, members that lie outside the blocks are passed over.
    """
    assembler = _Assembler(members, limits)
    tree: dict[str, Any]
    if "keys" in members and "values" not in members:
        keys = assembler.labels("keys", None)
        tree = {"keys": keys, "blocks": [assembler.block(f"blocks/{n}/", None, 1) for n in range(keys.shape[0])]}
    else:
        tree = assembler.block("", None, 1)
    for name in assembler.unused:
        if strict or name.startswith(("blocks/", "gradients/", "components/")):
            raise FormatError(f"the member {name!r} belongs to no block")
    return tree


class _Assembler:
    def __init__(self, records: Mapping[str, Any], limits: Limits) -> None:
        self.unused: dict[str, Record] = dict(records)
        self._limits = limits
        self._is_old = "blocks/0/values/data" in records
        self._parameters: dict[str, list[str]] = {}
        for name in records:
            if name.endswith("/samples") and (found := _GRADIENT.fullmatch(name)):
                self._parameters.setdefault(found[1], []).append(found[2])

    def block(self, prefix: str, properties: Record | None, depth: int) -> dict[str, Any]:
        """Assemble one block. A gradient is given its parent's properties."""
        enforce(self._limits, "max_depth", depth, "the depth of nesting")
        own = prefix + "values/" if self._is_old and properties is None else prefix
        name = own + ("data" if self._is_old else "values")
        values = self._take(name)
        if len(values.shape) < 2 or (properties and properties.shape[0] != values.shape[-1]):
            raise FormatError(f"the shape {values.shape} of {name!r} does not fit its samples and properties")
        properties = properties or self.labels(own + "properties", values.shape[-1])
        return {
            "values": values,
            "samples": self.labels(own + "samples", values.shape[0]),
            "components": [self.labels(f"{own}components/{n}", rows) for n, rows in enumerate(values.shape[1:-1])],
            "properties": properties,
            "gradients": {
                parameter: self.block(f"{prefix}gradients/{parameter}/", properties, depth + 1)
                for parameter in self._parameters.get(prefix, ())
            },
        }

    def _take(self, name: str) -> Record:
        if name not in self.unused:
            raise FormatError(f"the member {name!r} is missing")
        return self.unused.pop(name)

    def labels(self, name: str, rows: int | None) -> Record:
        record = self._take(name)
        if not are_labels(record.dtype.storage_dtype, record.shape):
            raise FormatError(f"the member {name!r} does not hold labels")
        if rows not in (None, record.shape[0]):
            raise FormatError(f"the labels {name!r} have {record.shape[0]:,} rows for an axis of {rows:,}")
        return record
