"""Requests and bytes, as the server counts them."""

import threading

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import lazyckpt
from tests.reference import assert_all_same, assert_same


def spent(checkpoint, endpoint, before=(0, 0)):
    assert (checkpoint.stats.requests, checkpoint.stats.bytes_read) == endpoint.totals
    return endpoint.totals[0] - before[0], endpoint.totals[1] - before[1]


@pytest.fixture(params=["pt", "safetensors"])
def publish(request, folder, endpoint):
    def publish(tensors):
        (torch.save if request.param == "pt" else save_file)(tensors, folder / f"model.{request.param}")
        return lazyckpt.open(f"s3://models/model.{request.param}")

    return publish


def test_many_small_tensors(publish, endpoint, folder):
    tensors = {f"model.layers.{n // 100}.mlp.experts.{n % 100}.weight": torch.randn(16, 32) for n in range(6000)}
    checkpoint = publish(tensors)
    assert len([tensor.shape for tensor in checkpoint.values()]) == len(tensors)
    requests, nbytes = opened = spent(checkpoint, endpoint)
    (path,) = folder.iterdir()
    assert requests == (4 if path.suffix == ".pt" else 2)
    assert nbytes < path.stat().st_size - checkpoint.nbytes + 300_000
    loaded = checkpoint.load("torch")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())
    assert spent(checkpoint, endpoint, opened)[0] == 2


def test_layers_and_rows_of_a_dense_model(publish, endpoint):
    tensors = {"embed": torch.randn(4000, 1024)}
    tensors |= {f"layers.{n}.{part}": torch.randn(256, 256) for n in range(22) for part in "qkv"}
    checkpoint = publish(tensors)
    assert spent(checkpoint, endpoint)[1] < 512_000
    before, part = endpoint.totals, checkpoint.select("layers.{4..7}.*")
    assert_all_same(part.load("torch"), {name: tensors[name] for name in part})
    requests, nbytes = spent(checkpoint, endpoint, before)
    assert requests == 1 and nbytes < part.nbytes * 1.02
    # The second has the widest gaps that are still read.
    for rows in ([3999, 7, 1500, 900, 2100, 2800, 400, 3300], list(range(23, 200, 25))):
        before = endpoint.totals
        assert_same(checkpoint["embed"][rows].numpy(), tensors["embed"][rows])
        requests, nbytes = spent(checkpoint, endpoint, before)
        assert requests <= 9 and nbytes < 1_000_000


@pytest.mark.parametrize("shape", [(3000, 1000), (48, 100_000)])
def test_a_column_costs_few_requests_and_no_more_than_its_span(publish, endpoint, shape):
    weight = torch.randn(shape)
    checkpoint = publish({"w": weight})
    before = endpoint.totals
    assert_same(checkpoint["w"][:, 100:108].numpy(), weight[:, 100:108])
    requests, nbytes = spent(checkpoint, endpoint, before)
    assert requests <= 4 and nbytes <= weight.nbytes


def test_a_folder_takes_one_listing_and_only_the_shards_needed(endpoint, folder):
    tensors = {f"layers.{n}.weight": torch.randn(20, 50) for n in range(12)}
    (folder / "llama").mkdir()
    save_torch_state_dict(tensors, folder / "llama", max_shard_size=8500)
    for url in ("s3://models/llama", "s3://models/llama/", "s3://models/llama/model.safetensors.index.json"):
        endpoint.log.clear()
        checkpoint = lazyckpt.open(url)
        assert list(checkpoint) == list(tensors)
        assert spent(checkpoint, endpoint)[0] == 2 and sum(seen.is_listing for seen in endpoint.log) == 1
        assert_same(checkpoint["layers.5.weight"].numpy(), tensors["layers.5.weight"])
        assert {seen.key for seen in endpoint.log[2:]} == {"models/llama/model-00003-of-00006.safetensors"}
    endpoint.page = 2
    endpoint.log.clear()
    checkpoint = lazyckpt.open("s3://models/llama")
    assert spent(checkpoint, endpoint)[0] == 5
    together = threading.Barrier(6, timeout=60)
    endpoint.then(*[lambda exchange: together.wait()] * 6)
    assert_all_same(checkpoint.load("torch"), tensors)
    assert not together.broken
