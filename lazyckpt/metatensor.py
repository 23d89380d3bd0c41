"""metatensor's own objects from any source, reading only the blocks that are asked for."""

from collections.abc import Mapping as _Mapping
from typing import Any as _Any

import numpy as _np

from lazyckpt._base.errors import FormatError as _FormatError
from lazyckpt._base.errors import blame as _blame
from lazyckpt._base.errors import require as _require
from lazyckpt._checkpoint.checkpoint import table_of as _table_of
from lazyckpt._checkpoint.open import open as _open
from lazyckpt._tensor.materialize import materialize as _materialize

__all__ = ["load"]


def load(source: _Any, *, keys: _Mapping[str, _Any] | None = None, **options: _Any) -> _Any:
    """The `metatensor.TensorMap` in a file. A file of one `TensorBlock`, or of `Labels`, gives that.

    `keys` maps a dimension of the keys to a value or a list of values. Only the blocks that match in
    every dimension named are read. `source` and the other options are those of `lazyckpt.open`.
    """
    package = _require("metatensor", "metatensor")
    with _open(source, format="metatensor", **options) as checkpoint, _blame(_table_of(checkpoint).provenance.name):
        tree = checkpoint.tree
        if isinstance(tree, dict) and "keys" in tree:
            labels = tree["keys"].numpy()
            rows = _matching(labels, keys or {})
            tree = {**tree, "keys": labels[rows], "blocks": [tree["blocks"][row] for row in rows]}
        elif keys:
            raise ValueError(
                f"{_table_of(checkpoint).provenance.name} is not a TensorMap, so it has no keys to select by"
            )
        arrays = _materialize(tree)
        try:
            return _build(package, arrays)
        except (package.MetatensorError, ValueError, TypeError) as error:
            raise _FormatError(f"metatensor refuses it: {error}") from None


def _matching(labels: _np.ndarray, keys: _Mapping[str, _Any]) -> _np.ndarray:
    names = labels.dtype.names or ()
    chosen = _np.ones(len(labels), bool)
    for name, wanted in keys.items():
        if name not in names:
            raise ValueError(f"the keys have no dimension {name!r}; they have {', '.join(map(repr, names))}")
        values = _np.asarray(list(wanted) if isinstance(wanted, set | frozenset) else wanted)
        if values.size and values.dtype.kind not in "iu":
            raise TypeError(f"the values of the key {name!r} are integers, not {wanted!r}")
        chosen &= _np.isin(labels[name], values)
    return _np.flatnonzero(chosen)


def _build(package: _Any, node: _Any) -> _Any:
    if isinstance(node, _np.ndarray):
        names = list(node.dtype.names or ())
        return package.Labels(names, _np.ndarray((len(node), len(names)), _np.int32, node.tobytes()).copy())
    if "keys" in node:
        tensor = package.TensorMap(_build(package, node["keys"]), [_build(package, each) for each in node["blocks"]])
        for name, value in node.get("info", {}).items():
            tensor.set_info(name, value)
        return tensor
    block = package.TensorBlock(
        node["values"],
        _build(package, node["samples"]),
        [_build(package, labels) for labels in node["components"]],
        _build(package, node["properties"]),
    )
    for parameter, gradient in node["gradients"].items():
        block.add_gradient(parameter, _build(package, gradient))
    return block
