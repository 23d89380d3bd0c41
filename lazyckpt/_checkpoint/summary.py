"""The facts about a checkpoint that `ls` and a notebook show beside its tensors."""

from typing import Any

from lazyckpt._checkpoint.table import TensorTable
from lazyckpt._display.overview import Overview, foreign_names_in, summarise
from lazyckpt._weights.dequantize import describe


def overview(table: TensorTable, metadata: dict[str, Any]) -> Overview:
    tensors = dict(zip(table.entries, table.tensors()))
    return summarise(table.provenance.name, tensors, metadata, table.indexes(), quantization(table))


def quantization(table: TensorTable) -> str | None:
    """How the weights are quantized, in words. `None` if they are not."""
    return describe(table.model(table.index.metadata))


def foreign_names(table: TensorTable) -> list[str]:
    """The classes and functions that the pickles name, and that lazyckpt has no stand-in for."""
    return foreign_names_in(table.indexes())
