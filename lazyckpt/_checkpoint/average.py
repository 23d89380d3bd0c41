"""`lazyckpt.average`."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint import run
from lazyckpt._checkpoint.checkpoint import Checkpoint, model_of, table_of, transformed, with_table
from lazyckpt._checkpoint.open import checkpoint_of, new_open_state, open_target
from lazyckpt._checkpoint.table import TensorTable
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.opening import open_source
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._index.records import Record
from lazyckpt._model.config import with_dtype
from lazyckpt._model.files import Changes
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._weights.average import averaged, checked_weights


def average(
    checkpoints: Iterable[Any] | str | os.PathLike[str],
    *,
    weights: Iterable[float] | None = None,
    last: int | None = None,
    dtype: Any = None,
    limits: Limits | None = None,
    **options: Any,
) -> Checkpoint:
    """The weighted mean of checkpoints, as a view: `sum(weight * tensor) / sum(weights)`, as in `numpy.average`.

    Each of `checkpoints` is a `Checkpoint`, a dict of tensors, or anything that `open` takes, and `limits` and
    `options` are those of `open`. With `last`, give the folder of a run, to average its last so many checkpoints.
    Weights may be negative. Names and shapes must agree, and nothing may be quantized.

    Sums are in float32 or wider, and are rounded once, to `dtype` or else to each tensor's type in the last checkpoint.
    That one also gives the tensors that are not floats, the plain values, the config and the companion files.
    """
    target = None if dtype is None else parse_dtype(dtype)
    if target and not is_wide_float(target):
        raise ValueError(f"an average is bfloat16, float16, float32 or float64, and not {target.name}")
    inputs = open_inputs(checkpoints, last, new_open_state(**options), limits or Limits())
    factors = checked_weights(weights, len(inputs))
    names = [table_of(each).provenance.name if each.format else f"checkpoints[{n}]" for n, each in enumerate(inputs)]
    models = run_parallel(model_of, inputs, CONCURRENT_FILES)
    records = averaged(list(zip(names, models)), factors, target)
    config = models[-1].files.config if target else None
    view = transformed(inputs[-1], Changes(records, with_dtype(config, target.name) if target and config else None))
    table = table_of(view)
    index = replace(table.index, tree=_tree_of(records, models[-1].records, table_of(inputs[-1])))
    provenance = replace(table.provenance, name=f"the average of {names[-1]} and {len(inputs) - 1} more")
    return with_table(view, replace(table, index=index, provenance=provenance))


def open_inputs(checkpoints: Any, last: int | None, open_state: OpenState, limits: Limits) -> list[Checkpoint]:
    """The checkpoints that the arguments of `average` stand for."""

    def opened(source: Any) -> Checkpoint:
        if isinstance(source, Mapping):
            return source if isinstance(source, Checkpoint) else Checkpoint(source)
        return checkpoint_of(*open_source(source, open_state, limits), limits)

    is_path = isinstance(checkpoints, str | os.PathLike)
    if last is not None:
        if not is_path:
            raise ValueError("last takes checkpoints from one folder of a run; give that folder alone")
        if operator.index(last) < 1:
            raise ValueError(f"last is a number of checkpoints, and cannot be {last}")
        members = run.latest(location_of(os.fsdecode(checkpoints), open_state), last, limits)
        return run_parallel(lambda member: open_target(member, limits), members, CONCURRENT_FILES)
    if is_path or isinstance(checkpoints, Mapping | bytes):
        raise TypeError("an average takes several checkpoints, or else the folder of a run with last=N or --last N")
    if not (sources := list(checkpoints)):
        raise ValueError("there is no checkpoint to average")
    return run_parallel(opened, sources, CONCURRENT_FILES)


def _tree_of(means: Mapping[str, Record], own: Mapping[str, Record], last: TensorTable) -> Any:
    """The last checkpoint's structure, with the means for leaves. There is none if one leaf has two different means."""
    new = {own[name]: mean for name, mean in means.items()}
    if last.index.tree is msgspec.UNSET or any(new[own[name]] is not mean for name, mean in means.items()):
        return msgspec.UNSET

    def leaf(value: Any) -> Any:
        return new.get(value, value) if isinstance(value, Record) else value

    return Rebuilder(leaf, keys=True, limits=last.provenance.limits)(last.index.tree)
