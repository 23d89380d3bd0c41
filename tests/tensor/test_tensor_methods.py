"""A lazy tensor in a tensor's place, against torch."""

import collections
import math
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lazyckpt


@pytest.fixture
def pair(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "cube": torch.randn(4, 6, 5, generator=generator),
        "turned": torch.randn(6, 1, 8, generator=generator).permute(2, 1, 0)[1:7],
        "narrow": torch.randn(12, 3, generator=generator).bfloat16(),
        "integers": torch.arange(24).reshape(2, 3, 4),
        "broadcast": torch.arange(3.0).expand(4, 3),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    torch.save(tensors, tmp_path / "a.pt")
    with lazyckpt.open(tmp_path / "a.pt") as checkpoint:
        yield checkpoint, tensors


def same(found, expected):
    return type(found) is torch.Tensor and found.dtype == expected.dtype and torch.equal(found, expected)


def some_shape(rng, size):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, (size or 3) + 1) if size % n == 0]))
        size //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rng.choice([size, -1]))
    return shape


def some_call(rng, shape):
    """A method and its arguments, which are now and then invalid."""
    rank = len(shape)
    dim, other = (
        rng.randint(-rank - 1, rank) if rng.random() < 0.1 else rng.randint(-rank, max(rank - 1, 0)) for _ in "ab"
    )
    size = shape[dim] if -rank <= dim < rank else 1
    cut = rng.randint(0, size)
    return rng.choice(
        [
            ("permute", rng.sample(range(rank), rank)),
            ("transpose", dim, other),
            ("t",),
            ("narrow", dim, rng.randint(-size, size), rng.randint(1, max(size, 1))),
            ("select", dim, rng.randint(-size, size)),
            ("chunk", rng.randint(0, 4), dim),
            ("split", rng.randint(0, 4), dim),
            ("split", [cut, size - cut], dim),
            ("unbind", dim),
            ("squeeze",),
            ("squeeze", dim),
            ("squeeze", (dim, other)),
            ("unsqueeze", dim),
            ("reshape", some_shape(rng, math.prod(shape))),
            ("reshape", *some_shape(rng, math.prod(shape))),
            ("flatten", dim, other),
            ("flatten",),
            ("__getitem__", slice(rng.randrange(2), None, rng.randint(1, 3))),
            ("__getitem__", [rng.randrange(shape[0]) for _ in range(3)] if rank and shape[0] else ...),
        ]
    )


def step(rng, lazy, real):
    if (choice := rng.random()) < 0.08:
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        return lazy.astype(dtype), real.to(dtype)
    if choice < 0.14 and real.numel() < 2000:
        axis = rng.randint(-real.ndim - 1, real.ndim)
        return lazyckpt.stack([lazy, lazy], axis), torch.stack([real, real], axis)
    if choice < 0.22 and real.ndim and real.numel() < 2000:
        axis = rng.randrange(-real.ndim, real.ndim)
        return (
            lazyckpt.concatenate([*lazy.chunk(2, axis)[::-1], lazy], axis),
            torch.cat([*real.chunk(2, axis)[::-1], real], axis),
        )
    method, *arguments = some_call(rng, real.shape)
    try:
        expected = getattr(real, method)(*arguments)
    except (RuntimeError, IndexError):
        with pytest.raises((ValueError, IndexError)):
            getattr(lazy, method)(*arguments)
        return lazy, real
    found = getattr(lazy, method)(*arguments)
    if not isinstance(expected, tuple):
        return found, expected
    assert [part.shape for part in found] == [part.shape for part in expected]
    return rng.choice(list(zip(found, expected)) or [(lazy, real)])


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_is_lazy_and_agrees_with_torch(pair, seed):
    checkpoint, tensors = pair
    rng = random.Random(seed)
    for _ in range(150):
        name = rng.choice(list(tensors))
        lazy, real, before = checkpoint[name], tensors[name], checkpoint.stats
        for _ in range(rng.randint(1, 9)):
            lazy, real = step(rng, lazy, real)
            assert type(lazy) is lazyckpt.LazyTensor
            assert (lazy.size(), lazy.dim(), lazy.element_size()) == (real.size(), real.dim(), real.element_size())
            assert lazy.is_floating_point() == real.is_floating_point()
        assert checkpoint.stats == before
        assert same(lazy.torch(), real)
        assert lazy.tolist() == real.tolist() == lazy.numpy().astype(float).tolist()


def test_a_long_chain(pair):
    lazy = pair[0]["cube"]
    for _ in range(100):
        lazy = lazy.unsqueeze(1).squeeze(1).view(-1, 5).view(4, 6, 5)[None].squeeze(0)
    for _ in range(100):
        lazy = lazy.unsqueeze(1).squeeze(1)
    assert same(lazy.torch(), pair[1]["cube"])


def test_a_slice_of_a_result_reads_only_its_span(tmp_path):
    values = torch.arange(1 << 18, dtype=torch.float32).reshape(512, 512)
    save_file({"a": values}, tmp_path / "a.safetensors")
    torch.save({"b": -values}, tmp_path / "b.pt")
    a, b = lazyckpt.open(tmp_path / "a.safetensors"), lazyckpt.open(tmp_path / "b.pt")
    before = a.stats.bytes_read, b.stats.bytes_read
    fused = lazyckpt.stack([b["b"], a["a"]]).astype("float64").view(8, -1, 512)
    assert same(fused[5, :4].torch(), values[128:132].double())
    assert (a.stats.bytes_read - before[0], b.stats.bytes_read - before[1]) == (4 * 512 * 4, 0)


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_results_are_saved_and_pickled(pair, tmp_path, suffix):
    def made(tensors, cat, cast):
        cube = tensors["cube"]
        return {"a": cast(cube), "b": cube.permute(2, 0, 1).flatten(1), "c": cat([cube, cube], 1), "d": cube.view(-1)}

    lazy = made(pair[0], lazyckpt.concatenate, lambda tensor: tensor.astype("float16"))
    lazyckpt.save(pickle.loads(pickle.dumps(lazy)), path := tmp_path / f"out.{suffix}")
    found = torch.load(path) if suffix == "pt" else load_file(path)
    assert all(same(found[name], real) for name, real in made(pair[1], torch.cat, torch.Tensor.half).items())


def test_what_cannot_be_joined(pair):
    checkpoint, _ = pair
    with pytest.raises(TypeError, match="cast one"):
        lazyckpt.concatenate([checkpoint["narrow"], checkpoint["broadcast"]])
    with pytest.raises(ValueError, match="one shape"):
        lazyckpt.stack([checkpoint["cube"], checkpoint["turned"]])
    with pytest.raises(TypeError, match=r"tensors\[1\]"):
        lazyckpt.stack([checkpoint["cube"], "cube"])
    with pytest.raises(ValueError, match="no tensors"):
        lazyckpt.stack([])


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.to(torch.float64),
        lambda t: t.to("cpu", torch.int32, non_blocking=True),
        lambda t: t.to(device=None, dtype=None),
        lambda t: t.to(torch.zeros(1, dtype=torch.float16)),
        lambda t: t.cpu(),
        lambda t: t.float(),
        lambda t: t.half(),
        lambda t: t.bfloat16(),
    ],
)
def test_methods_that_read(pair, call):
    checkpoint, tensors = pair
    assert all(same(call(checkpoint[name]), call(real)) for name, real in tensors.items())


def test_numbers_and_layouts(pair):
    checkpoint, tensors = pair
    for name in ("cube", "narrow", "integers", "scalar"):
        found, expected = checkpoint[name].flatten()[-1:].item(), tensors[name].flatten()[-1:].item()
        assert (type(found), found) == (type(expected), expected)
    with pytest.raises(ValueError, match="one element"):
        checkpoint["cube"].item()
    assert checkpoint["cube"][None].to(memory_format=torch.channels_last).stride()[1] == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors(tmp_path):
    dense = torch.arange(12.0).reshape(3, 4)
    torch.save({"s": dense.to_sparse(), "q": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)}, tmp_path / "a.pt")
    checkpoint = lazyckpt.open(tmp_path / "a.pt")
    assert checkpoint["s"].to(torch.float64).is_sparse and checkpoint["q"].cpu().is_quantized
    for lazy in checkpoint.values():
        assert same(lazy.t().reshape(2, 6).torch(), dense.t().reshape(2, 6))
    assert same(checkpoint["q"].astype("float32").torch(), dense)


def test_questions_of_shape_and_type_read_nothing(pair):
    checkpoint, tensors = pair
    before = checkpoint.stats
    for name, real in tensors.items():
        lazy = checkpoint[name]
        assert same(torch.zeros_like(lazy), torch.zeros_like(real))
        assert same(torch.ones_like(input=lazy, dtype=torch.int8), torch.ones_like(real, dtype=torch.int8))
        assert same(torch.full_like(lazy, 3), torch.full_like(real, 3))
        assert same(torch.ones(2).type_as(lazy), torch.ones(2).type_as(real))
        assert torch.empty_like(lazy).stride() == torch.empty(real.shape).stride()
        assert torch.empty_like(lazy, device="meta").is_meta and lazy.to("meta").shape == real.shape
        assert (np.shape(lazy), np.size(lazy), torch.numel(lazy)) == (real.shape, real.numel(), real.numel())
    assert torch.randn_like(checkpoint["cube"]).std() > 0.5
    assert checkpoint.stats == before


def test_numpys_functions_still_give_arrays(pair):
    lazy, array = pair[0]["turned"], pair[1]["turned"].numpy()
    for call in (
        np.transpose,
        lambda a: np.squeeze(a, axis=1),
        lambda a: np.moveaxis(a, 0, 2),
        lambda a: np.reshape(a, -1, order="F"),
        lambda a: np.concatenate(collections.deque([a, a])),
    ):
        assert type(found := call(lazy)) is np.ndarray and np.array_equal(found, call(array))


def test_other_methods_say_to_read_first(pair):
    lazy = pair[0]["cube"]
    for name in ("sum", "contiguous", "device", "mul_"):
        with pytest.raises(AttributeError, match=rf"'{name}'; call \.torch\(\)"):
            getattr(lazy, name)
    with pytest.raises(TypeError, match=r"\.torch\(\)"):
        lazy.view(torch.int32)


def test_equality_is_of_values_and_keys_are_by_identity(pair, tmp_path):
    a, b = pair[0], lazyckpt.open(tmp_path / "a.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(a[name] == a.select(name)[name] for name in a)
        assert a["cube"][1:3][0] == a["cube"].select(0, 1) and a["cube"] == a["cube"].T.T
        first, second, target = a["cube"], a["cube"], torch.empty(4, 6, 5)
        assert len({first, second, b["cube"]}) == 3
        results = lazyckpt.materialize([first, second, b["cube"]], "torch", into=[target, None, None])
        assert results[0] is target and results[1] is not target and same(results[1], target)
    assert a == b and dict(a) == dict(b) and a == dict(reversed(list(b.items()))) and a.tree == b.tree
    assert a != b.select(exclude="cube") and a != {**b, "scalar": b["cube"][0, 0, 0]}
    for other in (a["cube"][1:], a["cube"][::-1], a["cube"].astype("float16"), a["cube"].flatten()):
        assert (a["cube"] == other) is False and (a["cube"] != other) is True
    assert a["narrow"] == b["narrow"].astype("float32")
    with pytest.raises(TypeError, match="lazyckpt.diff"):
        _ = a == pair[1]


def test_equality_reads_in_parts_and_stops_at_a_difference(saved):
    values = torch.zeros(24, 2**19)
    values[3, 3] = torch.nan
    first, same_values = (lazyckpt.open(saved(values)) for _ in range(2))
    values[-1, -1] = 1
    late = lazyckpt.open(saved(values))
    values[0, 0] = 1
    early = lazyckpt.open(saved(values))
    assert first == same_values and first != late and first != early
    assert early.stats.bytes_read < values.nbytes / 4
    before = late.stats
    assert first[""] != late[""][1:] and late.stats == before


def test_accelerate_offloads_from_a_checkpoint(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def build():
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2))

    saved, inputs = build(), torch.randn(3, 4)
    save_file(saved.state_dict(), tmp_path / "a.safetensors")
    model = accelerate.cpu_offload(build(), "cpu", state_dict=lazyckpt.open(tmp_path / "a.safetensors"))
    assert torch.equal(model(inputs), saved(inputs)) and model[0].weight.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_transformers_takes_lazy_tensors(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    cls, config = getattr(transformers, f"{kind}ForCausalLM"), getattr(transformers, f"{kind}Config")
    saved, tokens = cls(config(vocab_size=50, num_hidden_layers=2, **sizes)).eval(), torch.arange(6)[None]
    saved.save_pretrained(tmp_path)
    model = cls.from_pretrained(None, config=config.from_pretrained(tmp_path), state_dict=dict(lazyckpt.open(tmp_path)))
    assert torch.equal(model(tokens).logits, saved(tokens).logits)
