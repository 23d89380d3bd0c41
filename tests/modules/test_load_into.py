import copy
import gc
import random
import warnings
from itertools import cycle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lazyckpt
from lazyckpt._checkpoint.checkpoint import table_of
from tests.reference import assert_all_same, assert_same


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.rnn = nn.Embedding(11, 6), nn.BatchNorm1d(6), nn.GRU(6, 6)
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.head.bias.note = "kept"
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)))[0])


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.fixture
def trained():
    model = Model()
    model(torch.arange(5))
    return model


def test_in_place(saved, trained):
    model = Model()
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    loss = model(torch.arange(5)).sum()
    assert lazyckpt.open(saved(trained.state_dict())).load_into(model) == ([], [], [])
    assert_all_same(model.state_dict(), trained.state_dict())
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("build", [Model, lambda: on_meta(Model)])
def test_storage_stays_resizable(saved, trained, build):
    model = build()
    lazyckpt.open(saved(trained.state_dict())).load_into(model)
    assert all(tensor.untyped_storage().resizable() for tensor in model.state_dict().values())


def test_meta_keeps_ties_attributes_and_gradients(saved, trained):
    model = on_meta(Model)
    with warnings.catch_warnings(action="error"):
        assert lazyckpt.open(saved(trained.state_dict())).load_into(model).still_meta == ["scratch"]
    assert model.head.weight is model.embed.weight
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in trained.parameters()]
    assert (type(model.head.bias), model.head.bias.note) == (nn.Parameter, "kept")
    assert_same(model(torch.arange(5)), trained(torch.arange(5)))


def test_types(saved, trained):
    checkpoint, expected = lazyckpt.open(saved(trained.state_dict())), trained.bfloat16().state_dict()
    for model, options in [
        (Model().bfloat16(), {}),
        (on_meta(Model).bfloat16(), {}),
        (on_meta(Model), {"dtype": "bfloat16"}),
        (on_meta(Model), {"dtype": lambda name, lazy: torch.bfloat16 if lazy.ndim else None}),
    ]:
        checkpoint.load_into(model, **options)
        assert_all_same(model.state_dict(), expected)


@pytest.mark.parametrize("dropped", ["head.weight", "embed.weight"])
@pytest.mark.parametrize("build", [Model, lambda: on_meta(Model)])
def test_one_name_satisfies_a_tied_group(tmp_path, trained, dropped, build):
    save_file({k: v for k, v in trained.state_dict().items() if k != dropped}, tmp_path / "model.safetensors")
    model = build()
    assert lazyckpt.open(tmp_path).load_into(model).missing_keys == []
    assert_all_same(model.state_dict(), trained.state_dict())


def test_ties_through_storage_and_conflicting_values(saved):
    def build():
        model = nn.ParameterDict({"a": torch.zeros(3)})
        model["b"] = nn.Parameter(model["a"].detach())
        return model

    for model in (build(), on_meta(build)):
        lazyckpt.open(saved({"a": torch.ones(3), "b": torch.full((3,), 2.0)})).load_into(model)
        assert (model["a"].data_ptr(), model["a"].tolist()) == (model["b"].data_ptr(), [2, 2, 2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("rnn.bias_hh_l0"), "missing from the checkpoint: 'rnn.bias_hh_l0'"),
        (lambda state: state.update(extra=torch.ones(1)), "not in the module: 'extra'"),
        (lambda state: state.update({"head.bias": torch.ones(3)}), "size mismatch for head.bias"),
        (lambda state: state.update({"head.bias": torch.ones(11, device="meta")}), "'head.bias'.*meta device"),
    ],
)
def test_nothing_is_written_before_all_is_checked(saved, trained, change, cause):
    state, model = trained.state_dict(), Model()
    change(state)
    before, checkpoint = copy.deepcopy(model.state_dict()), lazyckpt.open(saved(state))
    with pytest.raises(lazyckpt.CheckpointError, match=f"(?s)model0.pt.*{cause}"):
        checkpoint.load_into(model)
    assert_all_same(model.state_dict(), before)


def test_partial_loads_read_only_what_fits(saved, trained):
    checkpoint = lazyckpt.open(saved({"head.bias": trained.head.bias, "big": torch.ones(500_000), "epoch": 3}))
    expected = Model().load_state_dict(torch.load(table_of(checkpoint).provenance.name), strict=False)
    model = on_meta(Model)
    result = checkpoint.load_into(model, strict=False)
    assert result[:2] == tuple(expected)
    assert ("embed.weight" in result.still_meta, "head.bias" in result.still_meta) == (True, False)
    assert_same(model.head.bias, trained.head.bias)
    assert checkpoint.stats.bytes_read < 500_000


def test_errors_say_what_to_do(saved, trained):
    checkpoint = lazyckpt.open(saved({"epoch": 1, "state_dict": trained.state_dict()}))
    with pytest.raises(RuntimeError, match=r"try under\('state_dict'\)"):
        checkpoint.load_into(Model())
    with pytest.raises(RuntimeError, match="left on the meta device: 'norm.weight', 'norm.bias'"):
        checkpoint.under("state_dict").load_into(on_meta(Model), device={"": "cpu", "norm": "meta"})
    with pytest.raises(TypeError, match="not a dict"):
        checkpoint.load_into({})
    freed = Model()
    freed.head.bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'head.bias' has been freed"):
        checkpoint.under("state_dict").load_into(freed)


class Versioned(nn.Linear):
    _version = 7
    extra = seen = None

    def get_extra_state(self):
        return {"step": 5, "scale": torch.arange(3.0), "type": torch.float16}

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("nest", [lambda state: {"model": state}, lambda state: {"outer": {"model": state}}, None])
def test_extra_state_and_versions_through_under(saved, nest):
    source = nn.Sequential(Versioned(2, 2))
    whole = nest(source.state_dict()) if nest else nn.ModuleDict({"model": source}).state_dict()
    checkpoint = lazyckpt.open(saved(whole)).under("outer.model" if "outer" in whole else "model")
    model = nn.Sequential(Versioned(2, 2))
    model[0].register_load_state_dict_pre_hook(lambda module, state, prefix, own, *_: setattr(module, "seen", own))
    assert checkpoint.load_into(model) == ([], [], [])
    extra = model[0].extra
    assert (model[0].seen, extra["step"], extra["scale"].tolist()) == ({"version": 7}, 5, [0, 1, 2])
    assert (type(extra["scale"]), type(extra["type"])) == (torch.Tensor, torch.dtype)
    refused = nn.Sequential(Versioned(2, 2), nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="missing"):
        checkpoint.load_into(refused)
    assert refused[0].extra is None


def test_an_old_batch_norm_may_lack_its_counter(saved):
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        lazyckpt.open(saved(state)).load_into(nn.BatchNorm1d(2))
    state._metadata[""]["version"] = 1
    for model in (nn.BatchNorm1d(2), on_meta(lambda: nn.BatchNorm1d(2))):
        assert lazyckpt.open(saved(state)).load_into(model) == ([], [], [])
        assert model.num_batches_tracked == 0


class Converting(nn.Linear):
    """Does what loading code in the wild does: renames, computes, keeps values, and uses what it has loaded."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = torch.cat([state.pop(prefix + "top"), state.pop(prefix + "bottom").t() * 2])
        state[prefix + "bias"].add_(1)
        self.kept = state.pop(prefix + "kept")
        super()._load_from_state_dict(state, prefix, *rest)
        self.total = self.weight.sum() + self.bias.data.sum()


@pytest.mark.parametrize("build", [lambda: Converting(3, 4), lambda: on_meta(lambda: Converting(3, 4))])
def test_a_modules_own_loading_code(saved, build):
    path = saved({"top": torch.randn(2, 3), "bottom": torch.randn(3, 2), "bias": torch.randn(4), "kept": torch.ones(2)})
    expected, model = Converting(3, 4), build()
    expected.load_state_dict(torch.load(path))
    assert lazyckpt.open(path).load_into(model) == ([], [], [])
    assert_all_same(model.state_dict(), expected.state_dict())
    assert (model.total, type(model.kept), model.kept.tolist()) == (expected.total, torch.Tensor, [1, 1])


def test_post_hooks_see_the_values_and_may_excuse_names(saved):
    model, seen = nn.Linear(1, 1), []

    def hook(module, keys):
        keys.missing_keys.remove("bias")
        seen.append(module.weight.item())

    model.register_load_state_dict_post_hook(hook)
    assert lazyckpt.open(saved({"weight": torch.full((1, 1), 5.0)})).load_into(model).missing_keys == []
    assert seen[-1] == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("source", "build"),
    [
        (lambda: nn.Linear(3, 4), lambda: nn.LazyLinear(4)),
        (lambda: nn.utils.weight_norm(nn.Linear(3, 4)), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))),
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), None),
        (lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4))), None),
        pytest.param(
            lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 4))),
            None,
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
        ),
    ],
    ids=["lazy", "weight_norm", "spectral_norm", "quantized", "scripted"],
)
def test_torchs_special_modules(saved, source, build):
    trained, model, sample = source().eval(), (build or source)().eval(), torch.randn(2, 3)
    assert lazyckpt.open(saved(trained.state_dict())).load_into(model) == ([], [], [])
    assert_same(model(sample), trained(sample))


def test_sparse_buffers_pickled_modules_and_the_swap_flag(saved, trained):
    holders = [nn.Module(), nn.Module()]
    for holder in holders:
        holder.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
    lazyckpt.open(saved(holders[0].state_dict())).load_into(holders[1])
    assert_same(holders[1].graph.to_dense(), holders[0].graph.to_dense())
    source, model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        lazyckpt.open(saved(source)).load_into(model)
        assert torch.__future__.get_swap_module_params_on_conversion()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_all_same(model.state_dict(), source.state_dict())


def test_load_state_dict_takes_a_checkpoint(saved, trained):
    model = Model()
    model.load_state_dict(lazyckpt.open(saved(trained.state_dict())))
    assert_all_same(model.state_dict(), trained.state_dict())


class Gathering(nn.Linear):
    """As under FSDP1, its weight is in place only between its hooks, in memory that all such modules use."""

    def __init__(self, room, events):
        super().__init__(2, 2, bias=False)
        self.weight.data, self.events = room, events
        self.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: events.append(prefix))
        self.register_load_state_dict_post_hook(lambda module, keys: events.append(module.weight.tolist()))


@pytest.mark.parametrize("extra", [{}, {"1.extra": torch.ones(1)}])
def test_paired_hooks_run_once_in_torchs_order(saved, extra):
    def build():
        room, events = torch.zeros(2, 2), []
        model = nn.Sequential(nn.Linear(2, 2), Gathering(room, events), Gathering(room, events), nn.Linear(2, 2))
        for module in (model[0], model[3], model):
            module.register_load_state_dict_post_hook(lambda module, keys: events.append(len(keys.unexpected_keys)))
        return model, events

    (model, events), (reference, expected) = build(), build()
    state = {name: torch.randn(tensor.shape) for name, tensor in model.state_dict().items()} | extra
    result = lazyckpt.open(saved(state)).load_into(model, strict=not extra)
    assert result[:2] == tuple(reference.load_state_dict(state, strict=False))
    assert events == expected
    assert_all_same(model.state_dict(), reference.state_dict())


def test_unpaired_hooks_keep_one_read(tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model[1].register_load_state_dict_pre_hook(lambda *_: None)
    model[2].register_load_state_dict_post_hook(lambda *_: None)
    checkpoint = lazyckpt.open(tmp_path / "model.safetensors")
    before = checkpoint.stats.requests
    checkpoint.load_into(model)
    assert checkpoint.stats.requests - before == 1


@pytest.mark.parametrize("seed", range(12))
def test_the_last_of_overlapping_targets_wins(saved, seed):
    chance = random.Random(seed)
    keys = [
        tuple(slice(start := chance.randrange(6), start + chance.randint(1, 3), chance.randint(1, 2)) for _ in "xy")
        if seed % 2
        else slice(start := chance.randrange(6), start + 2)
        for _ in range(6)
    ]
    expected = torch.zeros(8, 8)
    state = {f"p{n}": torch.randn(expected[key].shape) for n, key in enumerate(keys)}
    for key, values in zip(keys, state.values()):
        expected[key] = values
    checkpoint = lazyckpt.open(saved(dict(reversed(state.items()))))
    for kinds in ([torch.asarray], [np.asarray], [torch.asarray, np.asarray]):
        memory = torch.zeros(8, 8)
        targets = [kind(memory[key]) for key, kind in zip(keys, cycle(kinds))]
        lazyckpt.materialize([checkpoint[name] for name in state], into=targets)
        assert_same(memory, expected)
    for hook in (lambda *_: None, lambda module, state, *_: state.update(p1=state["p1"].clone())):
        memory = torch.zeros(8, 8)
        model = nn.ParameterDict([(name, memory[key]) for name, key in zip(state, keys)])
        model.register_load_state_dict_pre_hook(hook)
        checkpoint.load_into(model)
        assert_same(memory, expected)


def test_interleaved_targets_share_one_read(tmp_path):
    save_file({"a": torch.ones(4, 2), "b": torch.zeros(4, 2)}, tmp_path / "model.safetensors")
    checkpoint, fused = lazyckpt.open(tmp_path / "model.safetensors"), torch.empty(4, 4)
    before = checkpoint.stats.requests
    lazyckpt.materialize(checkpoint, into={"a": fused[:, :2], "b": fused[:, 2:]})
    assert (fused.tolist(), checkpoint.stats.requests - before) == ([[1, 1, 0, 0]] * 4, 1)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("max_memory", [16, 64, "1GiB"])
def test_a_stream_gives_each_name_its_own_array(saved, framework, max_memory):
    for _, array in lazyckpt.open(saved(dict.fromkeys("abcde", torch.ones(4)))).stream(
        framework, max_memory=max_memory
    ):
        array *= 2
        assert array.tolist() == [2] * 4


def test_the_collector_is_left_as_it_was(saved, trained):
    checkpoint = lazyckpt.open(saved(trained.state_dict()))
    with pytest.raises(RuntimeError, match="missing"):
        checkpoint.load_into(nn.Linear(1, 1))
    assert gc.isenabled()
    gc.disable()
    try:
        checkpoint.load_into(Model())
        assert not gc.isenabled()
    finally:
        gc.enable()
