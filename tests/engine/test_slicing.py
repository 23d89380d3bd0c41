import random
import tracemalloc

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.source import Costs
from tests.reference import NUMERIC, as_numpy, assert_same, random_tensor


def random_view(rng):
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 5, 5, 7, 9]) for _ in range(rng.randrange(5))]
    dtype = rng.choice(NUMERIC)
    if rng.random() < 0.5:
        order = rng.sample(range(len(shape)), len(shape))
        return random_tensor(shape, dtype).permute(order if rng.random() < 0.5 else sorted(order))
    strides, offset = [rng.choice([0, 1, 2, 5, 11, 60]) for _ in shape], rng.randrange(9)
    size = offset + 1 + sum(length * stride for length, stride in zip(shape, strides))
    tensor = random_tensor((size,), dtype).as_strided(shape, strides, offset)
    return torch._neg_view(tensor) if dtype in ("int16", "int64") else tensor


def random_index(rng, shape):
    def bound(length):
        return rng.choice([None, None, rng.randint(-length - 2, length + 2)])

    items, listed = [], False
    for length in shape:
        kind = rng.random()
        if kind < 0.2 and length:
            items.append(rng.randrange(-length, length))
        elif kind < 0.45 and length and not listed:
            positions = [rng.randrange(-length, length) for _ in range(rng.randrange(7))]
            items.append(
                rng.choice([positions, sorted({p % length for p in positions}), np.array(positions, np.int32)])
            )
            listed = True
        else:
            items.append(slice(bound(length), bound(length), rng.choice([None, None, 2, 3, -1, -2, 100])))
    first, last = sorted(rng.randint(0, len(items)) for _ in range(2))
    items = rng.choice([items, items[:last], [*items[:first], ..., *items[last:]]])
    if rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_indexes_agree_with_numpy(saved, monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 4:  # so that small tensors are cut and merged as large ones are
        monkeypatch.setattr(LocalFile, "costs", Costs(rng.choice([0, 8, 64]), rng.choice([16, 100, 999]), 2, 512))
    tensors = [random_view(rng) for _ in range(60)]
    checkpoint = lazyckpt.open(saved(tensors))
    slices, expected = [], []
    for tensor, whole in list(zip(tensors, checkpoint.tree)) * 4:
        lazy, array = whole, as_numpy(tensor)
        for _ in range(rng.randrange(4)):
            index = random_index(rng, array.shape)
            try:
                lazy = lazy[index]
            except IndexError as error:
                assert "torch does not" in str(error)
                continue
            array = np.asarray(array[index])
            if rng.random() < 0.25:
                lazy, array = lazy.T, array.T
        assert (lazy.shape, lazy.nbytes, lazy.dtype) == (array.shape, array.nbytes, array.dtype)
        for got in (lazy.numpy(), lazy.numpy(copy=True), as_numpy(lazy.torch()), as_numpy(lazy.torch(copy=False))):
            assert_same(got, array)
        if not tensor.is_neg():
            assert lazy.raw() == array.tobytes()
        if array.dtype.kind in "iu":
            assert_same(as_numpy(lazy.torch(dtype="float64")), array.astype(np.float64))
        slices.append(lazy)
        expected.append(array)
    for got, array in zip(lazyckpt.materialize(slices), expected, strict=True):
        assert_same(got, array)


def test_an_index_is_refused_exactly_when_numpy_and_torch_place_its_axis_differently(saved):
    rng, tensor = random.Random(0), torch.arange(3 * 4 * 5 * 6).reshape(3, 4, 5, 6)
    lazy, refused = lazyckpt.open(saved(tensor))[""], 0
    for _ in range(400):
        index = [rng.choice([1, slice(None)]) for _ in range(4)]
        index[rng.randrange(4)] = [2, 0]
        index.insert(rng.randrange(5), rng.choice([None, ...]))
        index = tuple(index)
        if np.array_equal(tensor.numpy()[index], tensor[index].numpy()):
            assert_same(lazy[index].numpy(), tensor[index])
        else:
            refused += 1
            with pytest.raises(IndexError, match="torch does not"):
                lazy[index]
    assert refused > 20


@pytest.mark.parametrize(
    "index",
    [
        3,
        -4,
        (0, 0, 0),
        [0, 3],
        ([0], [0]),
        True,
        [True, False, True],
        np.ones(2, np.uint8),
        [[0]],
        1.0,
        "a",
        (..., ...),
    ],
)
def test_bad_indexes(saved, index):
    with pytest.raises(IndexError):
        lazyckpt.open(saved(torch.ones(3, 4)))[""][index]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    array = np.random.default_rng(0).integers(0, 2**31, (512, 32768), np.int32)  # 64 MiB, in rows of 128 KiB
    path = tmp_path_factory.mktemp("large") / "model.pt"
    torch.save({"w": torch.from_numpy(array)}, path)
    return path, array


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("index", "most_bytes", "most_requests"),
    [
        (np.s_[100:108], 8 << 17, 2),
        (np.s_[::64], 8 << 17, 9),
        (np.s_[[500, 3, 4, 500]], 3 << 17, 3),
        (np.s_[:, 100:200], 512 * 400, 513),  # gaps worth skipping
        (np.s_[:, ::1000], 512 << 17, 10),  # gaps that are not
    ],
)
def test_a_slice_reads_what_it_needs(large, mmap, index, most_bytes, most_requests):
    path, array = large
    checkpoint = lazyckpt.open(path, mmap=mmap)
    before, part = checkpoint.stats, checkpoint["w"][index]
    assert checkpoint.stats == before
    assert before.bytes_read < 3000
    assert_same(part.numpy(), array[index])
    assert checkpoint.stats.bytes_read - before.bytes_read <= most_bytes + 600  # and the member's zip header
    assert checkpoint.stats.requests - before.requests <= most_requests


def test_a_slice_never_allocates_the_whole_tensor(large, monkeypatch):
    from lazyckpt._engine import memory
    from lazyckpt._storage import pages

    sizes, allocate = [], pages.allocate
    for module in (pages, memory):
        monkeypatch.setattr(module, "allocate", lambda size, phase=0: sizes.append(size) or allocate(size, phase))
    tracemalloc.start()
    lazyckpt.open(large[0])["w"][:, ::1000].numpy(copy=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(*sizes, peak) <= 10 << 20
