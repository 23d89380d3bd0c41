"""An offloaded module behaves as an ordinary one whose weights are frozen."""

import copy
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed

from tests.modules.test_offload import (  # noqa: F401
    LAYER,
    Attending,
    Borrowing,
    Recurrent,
    Tied,
    convolving,
    least_budget,
    made,
    reads,
    stack,
)

# ruff: noqa: F811


def gradient(model, x):
    x = x.clone().requires_grad_()
    model(x).float().square().sum().backward()
    return x.grad


def headed():
    return nn.Sequential(stack(3), nn.Linear(64, 1000))


@pytest.mark.parametrize("build", [stack, headed, Borrowing, Attending, Recurrent, convolving])
def test_gradients_reach_the_inputs_within_the_budget(made, reads, build):
    real, checkpoint, model = made(build)
    x, budget = torch.randn(2, 5, 64), 2 * least_budget(checkpoint, model)
    with checkpoint.offload(model, max_memory=budget):
        assert not model(x).requires_grad
        for _ in range(2):
            torch.testing.assert_close(gradient(model, x), gradient(real, x), rtol=1e-4, atol=1e-4)
        assert all(weight.grad is None for weight in model.parameters())
    assert reads["peak"] <= budget


@pytest.mark.parametrize("how", ["hook", "second order", "reentrant", "not reentrant"])
def test_other_ways_to_a_gradient(made, how):
    real, checkpoint, model = made(lambda: nn.Sequential(stack(3), nn.Tanh(), stack(3)))
    x = torch.randn(3, 64, requires_grad=True)

    def find(module):
        x.grad, seen = None, []
        module[2][1].register_forward_hook(lambda _, inputs, output: seen.append(output))
        if how == "hook":
            result = module(x).sum() + seen[0].square().sum()
        elif how == "second order":
            result = torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum()
        else:
            result = recomputed(module, x, use_reentrant=how == "reentrant").sum()
        result.backward()
        return x.grad

    with checkpoint.offload(model, max_memory=2 * LAYER):
        torch.testing.assert_close(find(model), find(real))


def test_a_saved_input_that_is_changed_is_an_error(made):
    _, checkpoint, model = made(lambda: nn.Sequential(*(nn.Conv1d(32, 32, 3) for _ in range(4))))
    with checkpoint.offload(model, max_memory="13kB"):
        x = torch.randn(32, 20, requires_grad=True) * 2
        result = model(x)
        x.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_parameters_that_are_singled_out_are_trained(made):
    real, checkpoint, model = made(stack)
    x = torch.randn(3, 64)
    for each in (real, model):
        each.requires_grad_(False)[2].requires_grad_()
    with pytest.warns(UserWarning, match="'2.weight'.*are frozen like the rest"):
        checkpoint.offload(model, max_memory=LAYER).remove()
    with checkpoint.offload(model, max_memory=3 * LAYER):
        model(x).sum().backward(), real(x).sum().backward()
        assert torch.equal(model[2].weight.grad, real[2].weight.grad)
        with pytest.raises(RuntimeError, match="cannot be trained"):
            model.requires_grad_()


@pytest.mark.parametrize("needs_grad", [False, True])
def test_autocast_keeps_no_copies(made, needs_grad):
    real, checkpoint, model = made(stack)
    x, casts = torch.randn(3, 64), []

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and result.shape == (64, 64):
                casts.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            return result

    with checkpoint.offload(model, max_memory=2 * LAYER), torch.set_grad_enabled(needs_grad), torch.autocast("cpu"):
        with Casts():
            result = model(x.clone().requires_grad_())
        assert len(casts) >= 12 and all(cast.expired() for cast in casts)
        assert torch.equal(result, real(x))
        if needs_grad:
            assert torch.equal(gradient(model, x), gradient(real, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data[:10].zero_(),
        lambda weight: weight.data[3][5:].data.fill_(1),
        lambda weight: weight.data[:, 2].mul_(2),
        lambda weight: weight.data.view(-1).__setitem__(0, 1),
        lambda weight: weight.T.chunk(2)[1].zero_(),
        lambda weight: nn.init.zeros_(weight.contiguous()),
        lambda weight: torch.add(torch.ones(64), 1, out=weight.data[0]),
        lambda weight: np.copyto(weight.detach().numpy(), 0),
        lambda weight: np.copyto(weight.data[:2].numpy(), 0),
    ],
)
def test_a_change_through_a_view_is_refused(made, mode, change):
    real, checkpoint, model = made(stack)
    x = torch.randn(64)
    with checkpoint.offload(model, max_memory=2 * LAYER), mode():
        with pytest.raises((RuntimeError, ValueError), match="would be lost|read-only"):
            change(model[4].weight)
        assert torch.equal(model[4].weight, real[4].weight) and torch.equal(model(x), real(x))
        for own in (model[4].weight[:2].clone(), model[4].weight[[1, 2]], copy.deepcopy(model[4].weight[:2])):
            assert type(own) is torch.Tensor and not own.zero_().any()


def test_a_change_to_a_resident_weight_lasts(made):
    real, checkpoint, model = made(stack)
    x = torch.randn(64)
    with checkpoint.offload(model, max_memory="1MB"):
        for each in (real, model):
            each[4].weight.data[:10].zero_()
        assert torch.equal(model(x), real(x))


def test_a_batch_that_is_not_contiguous_rounds_as_in_memory(made):
    real, checkpoint, model = made(stack)
    x = torch.randn(4, 9, 64)[:, -1:]
    with checkpoint.offload(model, max_memory=2 * LAYER), torch.no_grad():
        assert torch.equal(model(x), real(x)) and not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("build", [Tied, Borrowing])
def test_compiling_gives_the_same_values(made, build):
    real, checkpoint, model = made(build)
    x = torch.randn(2, 5, 64)

    def around(x):
        return model(x).sin() + model.body[1].weight.T[0].sum()

    with checkpoint.offload(model, max_memory=6 * LAYER), torch.no_grad():
        for _ in range(2):
            assert torch.equal(torch.compile(model, backend="aot_eager")(x), model(x))
            torch.testing.assert_close(torch.compile(around, backend="aot_eager")(x), around(x))
        torch.testing.assert_close(model(x), real(x))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("is_running", [False, True])
def test_a_forked_child_works_or_raises(made, is_running):
    real, checkpoint, model = made(stack)
    x, reached, go_on = torch.randn(64), threading.Event(), threading.Event()
    expected = real(x)
    with checkpoint.offload(model, max_memory=4 * LAYER):
        hook = model[5].register_forward_hook(lambda *_: (reached.set(), is_running and go_on.wait(), None)[-1])
        (thread := threading.Thread(target=model, args=(x,))).start()
        reached.wait() if is_running else thread.join()
        if not (child := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60), hook.remove()
                status = 0 if torch.equal(model(x), expected) else 1
            except RuntimeError as error:
                status = 2 if "was forked while" in str(error) else 1
            finally:
                os._exit(status)
        go_on.set(), thread.join()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (2 if is_running else 0)
        assert torch.equal(model(x), expected)


@pytest.mark.slow
def test_generate_with_a_static_cache(tmp_path):
    transformers = pytest.importorskip("transformers")
    from lazyckpt.transformers import from_pretrained
    from tests.integrations.pretrained import TOKENS, tiny_config

    real = transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).eval()
    real.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in real.parameters())
    model = from_pretrained(transformers.AutoModelForCausalLM, tmp_path, offload=size // 2)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    compiling = transformers.CompileConfig(backend="aot_eager", mode=None)
    compiling._compile_all_devices = True  # as on a GPU
    result = model.generate(TOKENS, compile_config=compiling, disable_compile=False, **options)
    assert torch.equal(result, real.generate(TOKENS, **options))


@pytest.mark.slow
def test_a_lora_trains_as_on_the_model_in_memory(smollm, reads):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    from lazyckpt.transformers import from_pretrained

    batch = transformers.AutoTokenizer.from_pretrained(smollm)("Lazy loaders read late.", return_tensors="pt")

    def losses(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
        found = []
        for _ in range(3):
            loss = model(**batch, labels=batch.input_ids).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            found.append(loss.item())
        return found

    expected = losses(transformers.AutoModelForCausalLM.from_pretrained(smollm))
    assert losses(from_pretrained(transformers.AutoModelForCausalLM, smollm, offload="100MB")) == expected
    assert expected[-1] < expected[0] and reads["peak"] <= 100e6
