"""A checkpoint with deltas wherever any other goes: to a device, through a cloud, and into transformers."""

import pytest
import torch

import lazyckpt
from tests.engine.gpu.copiers import rig  # noqa: F401
from tests.reference import on_host
from tests.weights.deltas import assert_same_bits, stepped
from tests.weights.test_deltas import KINDS, Run, unpacked  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("buffer_size", [1 << 16])
def test_a_tensor_of_many_buffers_goes_to_a_device_in_order(tmp_path, rig, buffer_size, unpacked):
    tensors = {"large": torch.randn(5, buffer_size // 3), "small": torch.randn(7)}
    run = Run(tmp_path, KINDS["xor"], KINDS["xor"], tensors=tensors)
    assert_same_bits(on_host(run.view.load("torch", device=rig.device)), run.last)
    assert sum(unpacked) == 2 * run.base.nbytes
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.Checkpoint(run.last).apply_delta(*run.deltas)["large"].torch(rig.device)


def test_many_small_tensors_take_few_requests_on_s3(s3):
    states = [{f"experts.{n}": torch.randn(32, 32).bfloat16() for n in range(300)}]
    lazyckpt.save(states[0], f"{s3.url}/base/")
    deltas = [f"{s3.url}/weight_v{step:06}/" for step in (1, 2)]
    view = lazyckpt.open(f"{s3.url}/base")
    for step, delta in enumerate(deltas):
        states.append(stepped(states[-1], step))
        lazyckpt.save(states[-1], delta, base=view)
        view = view.apply_delta(delta)
    with pytest.raises(FileExistsError, match="cannot replace"):
        lazyckpt.save(states[0], deltas[0], base=states[1])
    with lazyckpt.open(f"{s3.url}/base") as base:
        assert_same_bits(base.apply_delta(*deltas).load("torch"), states[-1])
        assert base.stats.requests < 25


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_from_pretrained(tmp_path, kind):
    from transformers import AutoModelForCausalLM

    import lazyckpt.transformers
    from tests.integrations.pretrained import assert_same_model, tiny_config

    for name in ("old", "new"):
        AutoModelForCausalLM.from_config(tiny_config(kind)).save_pretrained(tmp_path / name)
    lazyckpt.convert(tmp_path / "new", tmp_path / "delta", base=tmp_path / "old")
    view = lazyckpt.open(tmp_path / "old").apply_delta(tmp_path / "delta")
    model = lazyckpt.transformers.from_pretrained(AutoModelForCausalLM, view)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path / "new"))
