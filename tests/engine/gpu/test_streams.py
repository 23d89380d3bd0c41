"""What depends on a thread's current device and stream. Each test that takes `gpu` also runs on a real one."""

import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lazyckpt
from lazyckpt._engine.gpu import registry
from lazyckpt._engine.gpu.copier import StreamCopier
from tests.distributed.launching import LOOPBACK
from tests.engine.gpu.copiers import SMALL, LateDeviceCopier, gpu, simulated  # noqa: F401
from tests.reference import assert_same

# ruff: noqa: F811


@pytest.fixture
def spare_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.new_group(backend="gloo")
    dist.destroy_process_group()


def save_and_wait(*arguments, **options):
    return lazyckpt.save_async(*arguments, **options).result()


@pytest.mark.parametrize("save", [lazyckpt.save, save_and_wait])
@pytest.mark.parametrize("form", ["plain", "input", "closure", "group"])
def test_a_save_waits_for_the_callers_stream(gpu, tmp_path, request, save, form):
    weight = torch.zeros(1000, device=gpu.device)
    forms = {
        "input": lazyckpt.defer(torch.clone, weight, framework="torch"),
        "closure": lazyckpt.defer(lambda: weight.clone(), shape=[1000], dtype="float32"),
    }
    group = request.getfixturevalue("spare_group") if form == "group" else None
    with gpu.on_side_stream():
        gpu.later(lambda: weight.add_(1))
        save({"w": forms.get(form, weight)}, tmp_path / "a.pt", group=group)
    assert_same(torch.load(tmp_path / "a.pt")["w"], torch.ones(1000))


def test_save_async_leaves_out_the_work_that_follows_it(gpu, tmp_path):
    weight = torch.zeros(1000, device=gpu.device)
    with gpu.on_side_stream():
        gpu.later(lambda: weight.add_(1))
        saving = lazyckpt.save_async({"w": weight}, tmp_path / "a.pt")
        weight.add_(1)
    assert_same(torch.load(*saving.result())["w"], torch.ones(1000))


def test_a_load_waits_for_the_callers_stream(gpu, saved):
    weight, target = torch.randn(1000), torch.empty(1000, device=gpu.device)
    with gpu.on_side_stream():
        gpu.later(target.zero_)
        lazyckpt.materialize(lazyckpt.open(saved(weight))[""], into=target)
    assert_same(target.cpu(), weight)


def test_offload(gpu, saved):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))

    reference, sample = build(), torch.randn(4, 256, device=gpu.device)
    checkpoint = lazyckpt.open(saved(reference.state_dict()))
    with torch.device("meta"):
        model = build()
    with torch.no_grad(), checkpoint.offload(model, max_memory="1MB", device=gpu.device):
        for _ in range(2):
            torch.testing.assert_close(model(sample), reference.to(gpu.device)(sample))


def test_offloaded_weights_are_recorded_on_each_stream_that_uses_them(simulated, saved):
    class Checking(torch.nn.Linear):
        def forward(self, x):
            use = self.weight.untyped_storage(), simulated.runtime.current_stream()
            assert use in [(storage(), stream) for storage, stream in simulated.used]
            return super().forward(x)

    model = torch.nn.Sequential(*(Checking(256, 256) for _ in range(8)))
    with lazyckpt.open(saved(model.state_dict())).offload(model, max_memory="1MB", device=simulated.device):
        for _ in range(3):  # each pass uses weights that the one before read ahead
            with simulated.runtime.stream(simulated.runtime.Stream()):
                model(torch.ones(256))


@pytest.mark.slow
def test_from_pretrained(gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    from lazyckpt.transformers import from_pretrained
    from tests.integrations.pretrained import TOKENS, assert_same_model, tiny_config

    transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=gpu.device)
    with gpu.on_side_stream():
        model = from_pretrained(transformers.AutoModelForCausalLM, tmp_path, device_map=gpu.device)
    assert_same_model(model, reference, {"input_ids": TOKENS.to(gpu.device)})


def test_a_load_to_one_device_opens_no_context_on_another(simulated, saved):
    weight = torch.randn(10 * SMALL)
    lazy = lazyckpt.open(saved(weight))[""]
    for tensor in (lazy, lazyckpt.defer(np.copy, lazy)):  # through the pool, and past it
        assert_same(tensor.torch("cpu:1"), weight)
    assert simulated.runtime.contexts == {1}


def test_the_views_of_pinned_memory_outlast_the_copies(simulated, saved, monkeypatch):
    lazy, views, alive = lazyckpt.open(saved(torch.randn(2 * SMALL)))[""], [], []
    frombuffer, drain = torch.frombuffer, LateDeviceCopier.drain

    def noting(*arguments, **options):
        views.append(weakref.ref(view := frombuffer(*arguments, **options)))
        return view

    monkeypatch.setattr(torch, "frombuffer", noting)
    monkeypatch.setattr(LateDeviceCopier, "drain", lambda self: (drain(self), alive.extend(each() for each in views)))
    lazy.torch("cpu:0")
    assert alive and all(view is not None for view in alive)


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_group_without_a_cpu_backend_uses_the_callers_device(simulated, spare_group, tmp_path, monkeypatch, kind):
    asked, used, all_gather, runtime = set(), set(), dist.all_gather, simulated.runtime

    def copier_for(device):
        asked.add(device.type)
        return StreamCopier(torch.device("cpu", device.index), runtime)

    def noting(*arguments, **options):
        used.add(runtime.current_device())
        return all_gather(*arguments, **options)

    monkeypatch.setattr(registry, "copier_for", copier_for)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: f"{kind}:ccl")
    monkeypatch.setattr(dist, "all_gather", noting)
    with runtime.device(1):
        save_and_wait({"w": np.ones(3)}, tmp_path / "a.pt", group=spare_group)
    assert (asked, used) == ({kind}, {1})


def test_a_number_means_a_device_of_the_accelerator(saved, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    with pytest.raises(RuntimeError, match="no device 'xpu:99'"):
        lazyckpt.open(saved(torch.ones(1))).load("torch", device=99)


def test_the_last_collectives_are_not_left_for_gloo_to_free(spare_group, tmp_path, monkeypatch):
    """Its thread would need the GIL for that, and abort the process if Python were exiting."""
    works, all_gather = [], dist.all_gather

    def noting(*arguments, **options):
        works.append(weakref.ref(work := all_gather(*arguments, **options)))
        return work

    monkeypatch.setattr(dist, "all_gather", noting)
    lazyckpt.save({"w": np.ones(3)}, tmp_path / "a.pt", group=spare_group)
    assert works[-1]() is not None and works[0]() is None
