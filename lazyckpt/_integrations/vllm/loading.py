"""Filling a model: its own `load_weights` runs on unread tensors, and the reads follow."""

import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from lazyckpt._base.errors import blame
from lazyckpt._checkpoint.checkpoint import table_of
from lazyckpt._distributed import execute_in, joining
from lazyckpt._integrations.filling import read_all
from lazyckpt._integrations.vllm.copies import DeferredCopies
from lazyckpt._integrations.vllm.unfilled import check_filled
from lazyckpt._integrations.vllm.weights import ModelWeights
from lazyckpt._tensor.tensor import view_of

logger = init_logger("vllm.lazyckpt")


def load(model: Module, weights: ModelWeights, local_experts: set[int] | None) -> None:
    _fill(model, weights, weights.unread(model, local_experts), tied=())


def reload(model: Module, weights: ModelWeights, device: Any) -> None:
    tensors = weights.unread(model)  # first, so that a source which cannot be opened leaves the model as it is
    # vLLM may give the model new parameters for the length of a reload, and those are not tied.
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    start_reload(model)
    try:
        _fill(model, weights, tensors, tied)
    finally:
        finish_reload(model, weights.model_config, torch.device(device))


def _fill(
    model: Any, weights: ModelWeights, tensors: Iterable[tuple[str, torch.Tensor]], tied: Collection[str]
) -> None:
    began, view = time.perf_counter(), weights.view(model)
    name = table_of(view).provenance.name
    before = {key: (each, each.data) for key, each in model.named_parameters() if key not in tied}
    copies, current = DeferredCopies(), ""

    def followed() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for item in tensors:
            current = item[0]
            yield item

    try:
        with copies.noting():
            reported = model.load_weights(followed())
            reported = None if reported is None else set(reported)  # it may be a generator
    except Exception as error:  # many of vLLM's loaders merely assert
        error.add_note(f"lazyckpt had got as far as the tensor {current!r} of {name}.")
        raise
    # Only now do the ranks wait for each other, since a model's loading may have collectives of its own.
    group = get_tp_group()
    with joining(group.cpu_group if weights.settings.is_remote and group.world_size > 1 else None) as ranks:
        with blame(name):
            check_filled(model, weights, before, copies, reported)
        # With expert parallelism the ranks want different tensors. It is the checkpoint that must be the same.
        execute_in(ranks, copies.take_tasks(), map(view_of, view.values()), enable_tqdm(weights.shows_progress))
    read_all(model, progress=False)
    logger.info("Loading weights from %s took %.2f seconds", name, time.perf_counter() - began)
