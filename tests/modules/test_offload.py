"""`Checkpoint.offload`, against the same modules with their weights loaded."""

import copy
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lazyckpt
from lazyckpt._modules.offload.hooks import offload
from lazyckpt._modules.offload.sharing import SharedBudget
from lazyckpt._tensor import materialize

LAYER = 64 * 64 * 4


def stack(count=12):
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(count)))


@pytest.fixture
def made(tmp_path):
    """From a function that builds a module: a real one, its checkpoint, and one on the meta device."""

    def make(build):
        torch.manual_seed(0)
        real = build().eval()
        torch.save(real.state_dict(), tmp_path / "a.pt")
        with torch.device("meta"):
            return real, lazyckpt.open(tmp_path / "a.pt"), build().eval()

    return make


@pytest.fixture
def reads(monkeypatch):
    """The names that were read, by whether the caller waited for them, and the most bytes that were alive."""
    read, alive = materialize.read, []
    seen = {"now": [], "ahead": [], "peak": 0, "bytes": 0}

    def watched(items, *args, **options):
        results = read(items, *args, **options)
        seen["now" if threading.current_thread().name != "lazyckpt" else "ahead"] += [view.name for view in items.views]
        seen["bytes"] += sum(result.nbytes for result in results)
        alive.extend((weakref.ref(result.untyped_storage()), result.nbytes) for result in results)
        seen["peak"] = max(seen["peak"], sum(size for storage, size in alive if storage() is not None))
        return results

    monkeypatch.setattr(materialize, "read", watched)
    return seen


def least_budget(checkpoint, model):
    with pytest.raises(lazyckpt.LimitError, match="needs") as error:
        checkpoint.offload(model, max_memory=1)
    return int(re.search(r"max_memory=(\d+)", str(error.value))[1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(200, 64), stack(3), nn.Linear(64, 200, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.body(self.body(self.embed(x.argmax(-1)))))


class Borrowing(nn.Module):
    """It calls none of its children."""

    def __init__(self):
        super().__init__()
        self.body = stack(5)
        self.more = nn.ParameterList(nn.Parameter(torch.randn(64, 64)) for _ in range(3))
        self.register_buffer("table", torch.randn(300, 64))

    def forward(self, x):
        a, b, c, d, e = (layer.weight for layer in self.body)
        x = nn.functional.linear(x.to(a.device, a.dtype), weight=a) @ b.T + c.data[3] + d.detach().sum(0)
        x = x.type_as(e) * e.tolist()[1][2] + torch.cat([e])[0] + self.table[7]
        for weight in self.more:
            x = torch.einsum("...i,ij->...j", x, weight)
        return x


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.MultiheadAttention(64, 4, batch_first=True) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, x, x)[0]
        return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(64, 64), nn.GRU(64, 64)

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


def convolving():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3))
    return nn.Sequential(nn.Conv1d(5, 32, 3), nn.BatchNorm1d(32), nn.ReLU(inplace=True), normed, nn.Conv1d(32, 32, 3))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 3)


@pytest.mark.parametrize("build", [stack, Tied, Borrowing, Attending, Recurrent, convolving, encoder])
@pytest.mark.parametrize("room", [1, 2.5, 100])
def test_outputs_are_the_loaded_modules(made, reads, build, room):
    real, checkpoint, model = made(build)
    x, budget = torch.randn(2, 5, 64), int(room * least_budget(checkpoint, model))
    with torch.no_grad():
        expected = real(x)
    before = checkpoint.stats
    with checkpoint.offload(model, max_memory=budget):
        assert checkpoint.stats == before and all(parameter.is_meta for parameter in model.parameters())
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with mode():
                # torch has fused kernels for attention, which round otherwise and take only plain tensors.
                exact = {} if build in (Attending, encoder) else {"rtol": 0, "atol": 0}
                if build is Recurrent and mode is torch.enable_grad:
                    expected = real.requires_grad_(False)(x)  # which takes another kernel
                torch.testing.assert_close(model(x), expected, **exact)
    assert 0 < reads["peak"] <= budget
    assert all(type(each) is nn.Parameter and each.device.type == "meta" for each in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    checkpoint.load_into(model)
    assert torch.equal(model(x), real.requires_grad_()(x))


def test_the_order_is_learnt_and_a_fixed_set_stays(made, reads):
    class Shuffled(nn.Sequential):
        def forward(self, x):
            for number in (7, 2, 9, 0, 11, 4, 2, 1, 10, 3, 8, 5):
                x = self[number](x)
            return x

    real, checkpoint, model = made(lambda: Shuffled(*stack()))
    x = torch.randn(3, 64)
    with checkpoint.offload(model, max_memory=7 * LAYER):
        model(x), model(x)
        resident = {name for name, parameter in model.named_parameters() if not parameter.is_meta}
        reads["now"].clear(), reads["ahead"].clear()
        for _ in range(5):
            assert torch.equal(model(x), real(x))
    assert len(resident) >= 4 and not reads["now"] and reads["peak"] <= 7 * LAYER
    assert set(reads["ahead"]) - resident == set(checkpoint) - resident - {"6.weight"}
    assert len(reads["ahead"]) <= 5 * (12 - len(resident)) + 3


def test_an_order_that_changes_with_each_pass(made, reads):
    real, checkpoint, model = made(stack)
    x = torch.randn(64)
    with checkpoint.offload(model, max_memory=5 * LAYER):
        for number in torch.randint(12, (150,)).tolist():
            assert torch.equal(model[number](x), real[number](x))
    assert reads["peak"] <= 5 * LAYER


def test_fused_experts_are_cast_and_read_one_by_one(tmp_path, reads):
    experts = {f"{number}.w": torch.randn(64, 64).bfloat16() for number in range(8)}
    save_file(experts, tmp_path / "a.safetensors")
    saved = lazyckpt.open(tmp_path / "a.safetensors")
    fused = {name: lazyckpt.stack([tensor.t() for tensor in saved.values()]) for name in "abc"}
    model = nn.ParameterDict({name: nn.Parameter(torch.empty(8, 64, 64, device="meta")) for name in "abc"})
    with lazyckpt.Checkpoint(fused).offload(model, max_memory=16 * LAYER, dtype="float64"):
        for number, expert in enumerate(experts.values()):
            assert model["b"].dtype == torch.float64 and torch.equal(model["b"][number], expert.t().double())
    assert len(reads["now"]) == 8 and not reads["ahead"] and reads["peak"] == 2 * LAYER


def test_a_small_budget_says_what_is_needed_and_changes_nothing(made):
    real, checkpoint, _ = made(Tied)
    weight = real.embed.weight
    with pytest.raises(lazyckpt.LimitError, match=r"'body.0' needs 16.4 kB; pass max_memory=16384"):
        checkpoint.offload(real, max_memory="15kB")
    assert real.embed.weight is weight and "forward" not in vars(real)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_it_usable(made, reads, failure):
    real, checkpoint, model = made(stack)
    x, failing = torch.randn(64), [failure]

    def forward(x):
        if failing:
            raise failing.pop()
        return nn.Linear.forward(model[5], x)

    model[5].forward = forward
    with checkpoint.offload(model, max_memory=2 * LAYER):
        with pytest.raises(failure):
            model(x)
        assert torch.is_grad_enabled() and all(parameter.is_meta for parameter in model.parameters())
        assert torch.equal(model(x), real(x))
    assert model[5].forward is forward


def test_a_failed_read_is_raised_and_tried_again(made, monkeypatch):
    real, checkpoint, model = made(stack)
    read, x = materialize.read, torch.randn(64)

    def failing(items, **options):
        if any(view.name == "6.weight" for view in items.views):
            raise OSError("no route")
        return read(items, **options)

    with checkpoint.offload(model, max_memory=3 * LAYER):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="no route"):
            patch.setattr(materialize, "read", failing)
            model(x)
        assert torch.equal(model(x), real(x))


def test_changes_are_kept_or_refused(made):
    real, checkpoint, model = made(convolving)
    x = torch.randn(2, 5, 64)
    with checkpoint.offload(model, max_memory=least_budget(checkpoint, model)), torch.no_grad():
        for each in (real, model):
            each.train()(x), each.eval().to("cpu").float()
        assert torch.equal(model[1].running_mean, real[1].running_mean)
        for change in (lambda w: w.mul_(2), lambda w: w.data.zero_(), lambda w: w.__setitem__(0, 1)):
            with pytest.raises(RuntimeError, match="'4.weight' is offloaded, and so cannot be changed"):
                change(model[4].weight)
            assert torch.equal(model[4].weight, real[4].weight)
        for call in (model[4].half, model[4].weight.data_ptr, lambda: copy.deepcopy(model)):
            with pytest.raises(RuntimeError, match="offloaded"):
                call()
        assert torch.equal(model(x), real(x))
        kept = model.state_dict()["4.weight"]
        assert kept.is_meta and torch.equal(kept, real[4].weight)
    with pytest.raises(RuntimeError, match="no longer offloaded"):
        kept.sum()


def test_names_are_matched_as_by_load_into(made):
    real, checkpoint, model = made(Tied)
    x, part = torch.randn(3, 64), checkpoint.select(exclude=["head.*", "body.1.*"])
    with pytest.raises(RuntimeError, match="missing from the checkpoint: 'body.1.weight'"):
        part.offload(model, max_memory="60kB")
    with pytest.raises(RuntimeError, match="no values for 'body.1.weight'"):
        part.offload(model, max_memory="60kB", strict=False)
    model.body[1] = real.body[1]
    with part.offload(model, max_memory="60kB", strict=False, device="cpu"):
        assert model.head.weight is model.embed.weight and torch.equal(model(x), real(x))
        with pytest.raises(ValueError, match="offloaded already"):
            checkpoint.offload(model, max_memory="60kB")


def test_a_real_module_gives_up_its_weights(made):
    real, checkpoint, _ = made(stack)
    model, x = stack(), torch.randn(64)
    old = weakref.ref(model[3].weight)
    checkpoint.offload(model, max_memory=3 * LAYER)
    assert old() is None and torch.equal(model(x), real(x))


def test_threads_take_turns(made, reads):
    real, checkpoint, model = made(stack)
    inputs = torch.randn(12, 64)
    with checkpoint.offload(model, max_memory=4 * LAYER), ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(model, inputs), map(real, inputs)))
    assert reads["peak"] <= 4 * LAYER


def test_from_s3_with_a_cache(made, s3, tmp_path):
    real, _, model = made(stack)
    checkpoint, x = lazyckpt.open(s3.put(tmp_path / "a.pt"), cache=tmp_path / "cache"), torch.randn(64)
    with checkpoint.offload(model, max_memory=3 * LAYER):
        assert torch.equal(model(x), real(x))
        s3.fs.rm(f"{s3.url}/a.pt")
        assert torch.equal(model(x), real(x))


@pytest.mark.slow
def test_a_published_model_generates(smollm):
    transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    real = transformers.AutoModelForCausalLM.from_pretrained(smollm)
    prompt = transformers.AutoTokenizer.from_pretrained(smollm)("The capital of France is", return_tensors="pt")
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(real.config).eval()
    model.tie_weights()
    with lazyckpt.open(smollm).offload(model, max_memory="100MB"):
        assert torch.equal(model(**prompt).logits, real(**prompt).logits)
        options = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(model.generate(**prompt.to(model.device), **options), real.generate(**prompt, **options))
        assert sum(each.nbytes for each in model.parameters() if not each.is_meta) < 100e6


class Changing(nn.Linear):
    def __init__(self, change):
        super().__init__(64, 64, bias=False)
        self.register_buffer("table", torch.rand(300, 64))  # a small one would be resident
        self.change = change

    def forward(self, x):
        self.change(self)
        return super().forward(x) + self.table.data[0] * self.table[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("change", "is_lost"),
    [
        (lambda self: self.weight.data.mul_(2), True),
        (lambda self: self.table.data[0].zero_(), True),
        (lambda self: setattr(self.weight, "data", self.weight.data * 2), True),
        (lambda self: setattr(self.weight, "data", self.weight.data.to("cpu")), False),
    ],
)
def test_a_change_through_data_is_not_lost_in_silence(made, mode, change, is_lost):
    real, checkpoint, model = made(lambda: nn.Sequential(*(Changing(change) for _ in range(4))))
    x = torch.rand(2, 64)
    with checkpoint.offload(model, max_memory=least_budget(checkpoint, model)), mode():
        if is_lost:
            with pytest.raises(RuntimeError, match="the change would be lost"):
                model(x)
        else:
            result = model(x)
            assert type(result) is torch.Tensor
            torch.testing.assert_close(result, real(x))


def large_stack():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(6)))


def maps_of(path):
    with open("/proc/self/maps") as maps:
        return sum(str(path) in line for line in maps)


@pytest.mark.skipif(sys.platform != "linux", reason="weights are mapped on Linux alone")
@pytest.mark.parametrize(
    ("name", "options", "is_mapped"),
    [("b.safetensors", {}, True), ("b.safetensors", {"mmap": False}, False), ("b.pt", {}, False)],
)
def test_large_weights_of_safetensors_pass_through_as_maps(tmp_path, name, options, is_mapped):
    real, model = large_stack().bfloat16(), large_stack().bfloat16()
    sample, counts, path = torch.randn(3, 1024).bfloat16(), [], tmp_path / name
    lazyckpt.save(real.state_dict(), path)
    model[-1].register_forward_pre_hook(lambda *_: counts.append(maps_of(path)))
    with lazyckpt.open(path, **options).offload(model, max_memory="6MiB"):
        for _ in range(3):
            assert torch.equal(model(sample), real(sample))
    assert bool(max(counts)) == is_mapped and max(counts) <= 3
    assert not maps_of(path)


@pytest.mark.parametrize("moment", ["between passes", "within a pass", "before backward"])
@pytest.mark.parametrize("name", ["b.pt", "b.safetensors"])
def test_a_file_that_is_written_over(tmp_path, name, moment):
    real, model, path = large_stack().bfloat16(), large_stack().bfloat16(), tmp_path / name
    lazyckpt.save(real.state_dict(), path)
    sample = torch.ones(1024, dtype=torch.bfloat16, requires_grad=True)

    def overwrite(*_):
        torch.save(large_stack().state_dict(), path)

    with lazyckpt.open(path).offload(model, max_memory="4MiB"):
        result = model(sample)
        if moment == "within a pass":
            model[1].register_forward_hook(overwrite)
        else:
            overwrite()
        with pytest.raises(lazyckpt.SourceChangedError):
            result.sum().backward() if moment == "before backward" else model(sample)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("padding", range(0, 64, 24))
def test_outputs_do_not_depend_on_where_the_file_has_its_weights(tmp_path, dtype, padding):
    def build():
        return nn.Sequential(*(nn.Linear(1031, 1031, bias=False, dtype=dtype) for _ in range(4)))

    real, model = build(), build()
    save_file(real.state_dict(), tmp_path / "a.safetensors", {"padding": "." * padding})
    with lazyckpt.open(tmp_path / "a.safetensors").offload(model, max_memory=2 * real[0].weight.nbytes):
        for sample in (torch.randn(1031, dtype=dtype), torch.randn(5, 1031, dtype=dtype)):
            assert torch.equal(model(sample), real(sample))


class Coder(nn.Module):
    """It is called through a method of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second = stack(3), stack(3)

    def decode(self, x):
        return self.second(self.first(x))


@pytest.mark.parametrize(("layers", "again"), [(8, 6 + 12 + 2), (14, 6 + 12 + 2), (20, 0)])
def test_modules_that_share_a_budget_take_turns_in_it(tmp_path, reads, layers, again):
    budget, x = SharedBudget(layers * LAYER), torch.randn(64)
    real, ours = ([Coder(), stack(12), stack(2)] for _ in range(2))
    for number, (source, module) in enumerate(zip(real, ours)):
        torch.save(source.state_dict(), tmp_path / f"{number}.pt")
        offload(lazyckpt.open(tmp_path / f"{number}.pt"), None, dict, module, budget, True, None, None)

    def run(coder, large, small):
        return small(large(coder.decode(x)))

    assert torch.equal(run(*ours), run(*real))
    before = len(reads["now"] + reads["ahead"])
    assert torch.equal(run(*ours), run(*real))
    assert again - 2 <= len(reads["now"] + reads["ahead"]) - before <= again * 1.5
    assert reads["peak"] <= layers * LAYER
    with pytest.raises(RuntimeError, match="would be lost"):
        ours[2][0].weight.data.zero_()
