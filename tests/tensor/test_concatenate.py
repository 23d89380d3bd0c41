"""Long loops of `concatenate`, which nest as deep as they are long."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lazyckpt

FOLDS = 2000
VALUES = np.random.default_rng(0).integers(0, 255, (FOLDS + 1, FOLDS // 2 + 1), np.uint8)


@pytest.fixture
def lazy(tmp_path):
    save_file({"w": VALUES}, tmp_path / "source.safetensors")
    return lazyckpt.open(tmp_path / "source.safetensors")["w"]


def append(join, acc, source, n):
    return join([acc, source[n : n + 1, :1]])


def prepend(join, acc, source, n):
    return join([source[n : n + 1, :1], acc])


def surround(join, acc, source, n):
    return join([source[n : n + 1, :1], acc, source[n : n + 1, 1:2], source[n : n + 1, 2:3]])


def alternate(join, acc, source, n):
    if n % 2:
        return join([acc, source[n : n + 1, : acc.shape[1]]], 0)
    return join([source[: acc.shape[0], n // 2 : n // 2 + 1], acc], 1)


def fold(step, join, source):
    acc = source[:1, :1]
    for n in range(1, FOLDS + 1):
        acc = step(join, acc, source, n)
    return acc


@pytest.mark.parametrize("step", [append, prepend, surround, alternate])
def test_a_long_fold_reads_saves_and_pickles(lazy, step, tmp_path):
    acc, expected = fold(step, lazyckpt.concatenate, lazy), fold(step, np.concatenate, VALUES)
    np.testing.assert_array_equal(acc.numpy(), expected, strict=True)
    np.testing.assert_array_equal(acc[::-7].astype("float32").numpy(), expected[::-7])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(acc)).numpy(), expected)
    assert acc.stored_nbytes == expected.nbytes
    lazyckpt.save({"acc": acc}, tmp_path / "out.safetensors")
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["acc"], expected)


def test_a_long_fold_is_saved_with_the_values_at_the_call(lazy, tmp_path):
    scale = np.ones((), np.uint8)
    computed = lazyckpt.defer(np.multiply, lazy[:1, :1], scale)
    acc = lazyckpt.concatenate([fold(append, lazyckpt.concatenate, lazy), computed])
    future = lazyckpt.save_async({"acc": acc}, tmp_path / "out.safetensors")
    scale[...] = 0
    future.result()
    assert load_file(tmp_path / "out.safetensors")["acc"][:, 0].tolist() == [*VALUES[:, 0], VALUES[0, 0]]


def test_doubling_stays_cheap(lazy):
    acc = lazy[0, :3]
    for _ in range(40):
        acc = lazyckpt.concatenate([acc, acc])
    np.testing.assert_array_equal(acc[-3:].numpy(), VALUES[0, :3])
