"""What an offloaded module reads: rows of tables, blocks of heads, and the modules that are called."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lazyckpt
from tests.modules.test_offload import LAYER, made, reads, stack  # noqa: F401

# ruff: noqa: F811

ROW = 64 * 4
IDS = torch.tensor([[7, 3, 7], [4000, 0, 3]])


class Table(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.table, self.use = nn.Parameter(torch.randn(4001, 64)), use

    def forward(self, ids):
        return self.use(self.table, ids)


def read_by(checkpoint, call):
    before = checkpoint.stats.bytes_read
    return call(), checkpoint.stats.bytes_read - before


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding(4001, 64, padding_idx=3),
        lambda: nn.EmbeddingBag(4001, 64, padding_idx=3),
        lambda: Table(lambda table, ids: functional.embedding(ids, weight=table)),
        lambda: Table(lambda table, ids: table[ids - 1]),
        lambda: Table(lambda table, ids: table[ids[0], ids[0]]),
        lambda: Table(lambda table, ids: table[ids[0, 0]] + table[-1] + table.data[np.int64(5)]),
        lambda: Table(lambda table, ids: table[[5, 2], 3:9] + table[10:14:2, None, :6]),
        lambda: Table(lambda table, ids: table[ids[:0]]),
        lambda: Table(lambda table, ids: table[torch.arange(4001) == 9]),
        lambda: Table(lambda table, ids: table.index_select(0, ids[1]) + table.narrow(0, 2, 3) + table.select(0, 1)),
    ],
)
def test_a_table_is_read_by_rows(made, reads, build):
    real, checkpoint, model = made(build)
    with checkpoint.offload(model, max_memory=LAYER):
        for _ in range(2):
            result, nbytes = read_by(checkpoint, lambda: model(IDS))
            assert torch.equal(result, real(IDS)) and nbytes < 4 * LAYER and reads["peak"] <= 8 * ROW


@pytest.mark.parametrize("wrong", [-1, 100])
def test_an_id_that_is_out_of_range(made, wrong):
    _, checkpoint, model = made(lambda: nn.Embedding(100, 64))
    with checkpoint.offload(model, max_memory=LAYER), pytest.raises(IndexError):
        model(torch.tensor([1, wrong]))


def test_a_table_that_is_used_whole_must_fit(made):
    _, checkpoint, model = made(lambda: Table(lambda table, ids: table.sum()))
    with checkpoint.offload(model, max_memory=LAYER), pytest.raises(lazyckpt.LimitError, match="all of 'table'"):
        model(IDS)


def test_a_modules_own_matrix_is_read_ahead_and_has_an_address(made, reads):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(64, 64))

        def forward(self, x):
            assert self.matrix.data_ptr() and not self.matrix.is_meta
            return x @ self.matrix

    real, checkpoint, model = made(lambda: nn.Sequential(*(Own() for _ in range(12))))
    x = torch.randn(64)
    with checkpoint.offload(model, max_memory=4 * LAYER):
        assert torch.equal(model(x), real(x))
    assert len(reads["ahead"]) >= 8 and reads["peak"] <= 4 * LAYER


class Language(nn.Module):
    def __init__(self, head, layers=4, words=4001):
        super().__init__()
        self.embed, self.body, self.kind = nn.Embedding(words, 64), stack(layers), head
        if head != "product":
            self.head = nn.Linear(64, words, bias=head == "own")
        if head == "tied":
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.body(self.embed(ids))
        return x @ self.embed.weight.T if self.kind == "product" else self.head(x)


@pytest.mark.parametrize("head", ["own", "tied", "product"])
def test_a_head_larger_than_the_budget_is_computed_in_blocks(made, reads, head):
    real, checkpoint, model = made(lambda: Language(head))
    with checkpoint.offload(model, max_memory=10 * LAYER):
        for _ in range(2):
            torch.testing.assert_close(model(IDS), real(IDS))
    assert reads["peak"] <= 10 * LAYER + 4 * ROW


@pytest.mark.parametrize("share", [0.1, 0.21, 0.25, 0.5, 0.9])
def test_a_pass_reads_about_the_size_less_the_budget(made, reads, share):
    real, checkpoint, model = made(lambda: Language("tied", layers=252, words=4032))
    size = sum(weight.nbytes for weight in real.parameters())
    with checkpoint.offload(model, max_memory=int(share * size)):
        model(IDS), model(IDS)
        reads["bytes"] = 0  # the file's count would include the gaps between such small weights
        for _ in range(4):
            model(IDS)
    assert reads["bytes"] / 4 <= size * (1 - 0.8 * share)


class Mixture(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.mix = name, nn.Linear(64, 64, bias=False)
        self.add_module(name, nn.ModuleList(nn.Linear(64, 64) for _ in range(8)))

    def forward(self, x):
        return sum(getattr(self, self.name)[number](self.mix(x)) for number in x[:8].topk(2).indices.tolist())


@pytest.mark.parametrize("name", ["experts", "branches"])
@pytest.mark.parametrize("layers", [4, 12, 100])
def test_only_the_modules_that_are_called_are_read(made, reads, name, layers):
    real, checkpoint, model = made(lambda: nn.Sequential(*(Mixture(name) for _ in range(6))))
    called = []
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: called.append(path))
    with checkpoint.offload(model, max_memory=layers * LAYER):
        for x in torch.randn(6, 64):
            called.clear(), reads["now"].clear(), reads["ahead"].clear()
            assert torch.equal(model(x), real(x))
            assert {each.rpartition(".")[0] for each in reads["now"] + reads["ahead"] if name in each} <= set(called)
    assert reads["peak"] <= layers * LAYER


def test_the_work_of_a_pass_grows_with_the_number_of_modules(tmp_path):
    def lines_run(count):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(count)))
        lazyckpt.save(model.state_dict(), path := tmp_path / f"{count}.safetensors")
        lines = 0

        def trace(frame, *_):
            nonlocal lines
            lines += 1
            return trace if "offload" in frame.f_code.co_filename else None

        with lazyckpt.open(path).offload(model, max_memory=count * 32):
            model(torch.ones(4))
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                model(torch.ones(4))
            finally:
                sys.settrace(before)
        return lines

    assert lines_run(1600) < 4.4 * lines_run(400)
