"""Copies that are put off, against the same code on real tensors. This needs no vLLM."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

import lazyckpt
from lazyckpt._frameworks.base import execute
from lazyckpt._integrations.vllm.copies import DeferredCopies
from lazyckpt._integrations.vllm.settings import parse_settings
from lazyckpt._modules.unread import Unread


def halves(target, weight):
    target[:4].copy_(weight[4:])
    target[4:].copy_(weight[:4].t().contiguous().t())


def padded(target, weight):
    target[:3] = weight[:3]
    target[3:].fill_(0)


def overwritten(target, weight):
    target.copy_(weight)
    target[2:5, 1:4].copy_(weight[:3, :3])


def rounded_twice(target, weight):
    target.copy_(weight.bfloat16())


def with_an_axis_more(target, weight):
    target[:1].copy_(weight[5])


def computed_from_itself(target, weight):
    target.copy_(weight)
    target.copy_(-torch.exp(target))


def partly_zeroed(target, weight):
    target[:6].copy_(weight[:6])
    target[4:].copy_(weight[:4])
    target[7].zero_()


def reshaped_into_a_copy(target, weight):
    target.copy_(weight)
    return target.t().reshape(-1)


def broadcast(target, weight):
    target.copy_(weight[2])


def changed_afterwards(target, weight):
    target.copy_(weight)
    weight += 1


def transposed_in_place(target, weight):
    (alias := target[:6]).copy_(weight[:6])
    alias.data = alias.t()


def seen_by_numpy(target, weight):
    target.copy_(weight)
    return torch.tensor(target.numpy().tolist())


def seen_as_a_list(target, weight):
    target.copy_(weight)
    return torch.tensor(target.tolist())


def given_as_data(target, weight):
    target.data = weight


DEFERRED = [halves, padded, overwritten, rounded_twice, with_an_axis_more]
OTHERS = [computed_from_itself, partly_zeroed, reshaped_into_a_copy, broadcast, changed_afterwards]
OTHERS += [transposed_in_place, seen_by_numpy, seen_as_a_list, given_as_data]


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("load", DEFERRED + OTHERS)
def test_the_result_is_that_of_copying_at_once(load, context, saved):
    weight, expected, target = torch.randn(8, 6), torch.ones(8, 6), torch.ones(8, 6)
    checkpoint, copies = lazyckpt.open(saved({"w": weight}), mmap=False), DeferredCopies()
    opened = checkpoint.stats.bytes_read
    with context(), copies.noting():
        result = load(target, Unread(checkpoint["w"]))
    assert load not in DEFERRED or checkpoint.stats.bytes_read == opened
    execute(copies.take_tasks())
    expected_result = load(expected, weight)
    assert torch.equal(target, expected)
    assert result is None or torch.equal(result, expected_result)


def test_memory_is_filled_before_its_address_is_given_out(saved):
    weight, target, copies = torch.randn(8), torch.zeros(8), DeferredCopies()
    seen = target.numpy()
    with copies.noting():
        target.copy_(Unread(lazyckpt.open(saved({"w": weight}))["w"]))
        assert not seen.any()
        target.data_ptr()
        assert seen.tolist() == weight.tolist()


def test_a_copy_to_the_meta_device_is_counted_and_reads_nothing(saved):
    checkpoint, copies = lazyckpt.open(saved({"w": torch.randn(2, 6)}), mmap=False), DeferredCopies()
    target, opened = torch.empty(8, 6, device="meta"), checkpoint.stats.bytes_read
    with copies.noting():
        for start in (0, 0, 4):
            target[start : start + 2].copy_(Unread(checkpoint["w"]))
    execute(copies.take_tasks())
    assert (copies.bytes_written(target), checkpoint.stats.bytes_read) == (target.nbytes // 2, opened)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"sorce": "a"}, "unknown key 'sorce'"), ({"dequantize": "no"}, "dequantize"), ([], "must be a dict")],
)
def test_bad_settings(extra, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parse_settings(extra)


def test_the_entry_point_imports_nothing_heavy():
    code = "import sys, lazyckpt._integrations.vllm; assert not {'torch', 'vllm', 'fsspec'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
