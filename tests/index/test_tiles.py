"""Tensors made of tensors, against numpy."""

import pickle
import random

import numpy as np
import pytest

import lazyckpt
from lazyckpt._engine import stored
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.expansion import Expansion, find_tiles
from lazyckpt._engine.fill import fill
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import as_record, as_view, concatenated, stacked, tiled
from lazyckpt._tensor.tensor import view_of

FLAT = np.arange(1 << 20, dtype=np.int32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiles") / "flat.npz"
    np.savez(path, little=FLAT, big=FLAT[:5000].astype(">i4"))
    return path


@pytest.fixture
def checkpoint(path):
    return lazyckpt.open(path, mmap=False)


@pytest.fixture
def flat(checkpoint):
    return view_of(checkpoint["little"])


def read(tensor):
    view = as_view(tensor)
    out = np.full(view.shape, -1, view.record.dtype.storage_dtype)
    fill([Copy(view, out)])
    return out


def any_index(rng, shape):
    key = [slice(*rng.choices([None, None, *range(-n, n)], k=2), rng.choice([1, 1, 1, 2, -1, -2])) for n in shape]
    key = [part if len(range(n)[part]) and rng.random() < 0.6 else slice(None) for part, n in zip(key, shape)]
    if shape and shape[axis := rng.randrange(len(shape))]:
        some = rng.choices(range(shape[axis]), k=3)
        key[axis] = rng.choice([key[axis], some[0], some, sorted(set(some))])
    if rng.random() < 0.2:
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


def any_shape(rng, size):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size) if size > 1 else tuple(shape)


def any_tensor(rng, checkpoint, shape, depth):
    """A view of that shape, and its values."""
    size, kind = int(np.prod(shape)), rng.randrange(6) if depth else None
    if kind == 0 and shape:
        axis = rng.randrange(len(shape))
        lengths = np.diff([0, *sorted(rng.choices(range(shape[axis] + 1), k=2)), shape[axis]]).tolist()
        parts = [any_tensor(rng, checkpoint, (*shape[:axis], n, *shape[axis + 1 :]), depth - 1) for n in lengths]
        views, arrays = zip(*parts)
        return as_view(concatenated(views, axis)), np.concatenate(arrays, axis)
    if kind == 1 and shape and 0 < shape[-1] < 5:
        views, arrays = zip(*(any_tensor(rng, checkpoint, shape[:-1], depth - 1) for _ in range(shape[-1])))
        return as_view(stacked(views, -1)), np.stack(arrays, -1)
    if kind == 2 and size:
        view, array = any_tensor(rng, checkpoint, any_shape(rng, size), depth - 1)
        return as_view(reshaped(view, shape)), array.reshape(shape)
    if kind == 3:
        view, array = any_tensor(rng, checkpoint, shape[::-1], depth - 1)
        return view.transposed(), array.T
    if kind == 4:
        view, array = any_tensor(rng, checkpoint, shape, depth - 1)
        narrow = as_type(as_record(view), parse_dtype("int8"))
        return as_view(as_type(narrow, parse_dtype("int32"))), array.astype(np.int8).astype(np.int32)
    if kind == 5 and shape:
        view, array = any_tensor(rng, checkpoint, (2 * shape[0], *shape[1:]), depth - 1)
        key = rng.choice([slice(None, None, 2), slice(None, None, -2), rng.choices(range(len(array)), k=shape[0])])
        return view.index(key), array[key]
    start = rng.randrange(100)
    run = view_of(checkpoint[rng.choice(["little", "big"])]).index(slice(start, start + size))
    return as_view(reshaped(run, shape)), FLAT[start : start + size].reshape(shape)


@pytest.mark.parametrize("seed", range(3))
def test_any_slice_of_any_composition(checkpoint, seed):
    rng = random.Random(seed)
    for _ in range(60):
        view, array = any_tensor(rng, checkpoint, any_shape(rng, rng.choice([1, 12, 24, 60, 72])), 3)
        np.testing.assert_array_equal(read(view), array, strict=True)
        for _ in range(3):
            part, expected = view, array
            for _ in range(rng.randint(1, 2)):
                key = any_index(rng, expected.shape)
                part, expected = part.index(key), np.asarray(expected[key])
            find_tiles([part])
            np.testing.assert_array_equal(read(part), expected, strict=True)
            out = np.empty(expected.shape[::-1], np.float64).T
            fill([Copy(part, out, lambda values, into: np.copyto(into, values))])
            np.testing.assert_array_equal(out, expected)


def partitioned(flat):
    """A matrix in flat partitions that end within its rows, and its values."""
    runs = [slice(500_000, 800_001), slice(7, 200_006), slice(300_000, 400_000)]
    record = reshaped(concatenated([flat.index(run) for run in runs]), (600, -1))
    return as_view(record), np.concatenate([FLAT[run] for run in runs]).reshape(600, -1)


def test_parts_land_in_the_result(flat):
    view, array = partitioned(flat)
    out = np.empty_like(array[100:550])
    expansion = Expansion([Copy(view.index(slice(100, 550)), out)])
    assert not expansion.encoded
    assert [np.shares_memory(copy.target, out) for copy in expansion.strided] == [True] * 3


@pytest.mark.parametrize(
    ("key", "elements"),
    [(np.s_[10:12], 2000), (np.s_[10:12, 400:600], 1200), (np.s_[[599, 0, 20]], 3000), (np.s_[7, 5], 1)],
)
def test_a_slice_reads_no_more_than_its_span(checkpoint, flat, key, elements):
    view, array = partitioned(flat)
    read(flat.index(0))
    before = checkpoint.stats.bytes_read
    np.testing.assert_array_equal(read(view.index(key)), array[key])
    assert checkpoint.stats.bytes_read - before <= 4 * elements


def test_a_reshape_has_strides_where_numpy_gives_a_view(flat):
    matrix = as_view(reshaped(flat, (1024, 1024))).index(np.s_[2:8, :64:2])
    assert reshaped(matrix, (2, 3, 4, 8)).encoding is None
    assert reshaped(matrix, (-1,)).encoding is not None


def test_what_a_record_offers(flat, path):
    view, array = partitioned(flat)
    assert {source.name for source in view.record.sources()} == {str(path)}
    assert {checksum.digest for checksum in view.record.checksums()} == {flat.record.checksums()[0].digest}
    assert (bytes(stored.raw(view)), stored.stored_size(view)) == (array.tobytes(), array.nbytes)
    np.testing.assert_array_equal(read(pickle.loads(pickle.dumps(view))), array)


@pytest.mark.parametrize(("start", "cause"), [((2, 3), r"no piece holds .* \(2, 2\)"), ((1, 2), r"overlap.* \(1, 2\)")])
def test_a_gap_or_overlap_is_named_and_blocks_nothing_else(flat, start, cause):
    square = reshaped(flat.index(slice(4)), (2, 2))
    view = as_view(tiled((4, 5), [square] * 4, [(0, 0), (0, 2), (2, 0), start]))
    assert read(view.index(np.s_[:, :2])).tolist() == [[0, 1], [2, 3]] * 2
    with pytest.raises(lazyckpt.FormatError, match=cause):
        read(view.index(np.s_[:, :4]))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda row: concatenated([]), "no tensors"),
        (lambda row: concatenated([row, row.index(None)]), "cannot be concatenated"),
        (lambda row: concatenated([row], 1), "no axis 1"),
        (lambda row: concatenated([row, as_type(as_record(row), parse_dtype("int8"))]), "cannot be joined"),
        (lambda row: stacked([row, row.index(slice(2))]), "one shape"),
        (lambda row: tiled((7,), [row], [(2,)]), "does not fit"),
        (lambda row: reshaped(row, (4, -1)), "cannot take the shape"),
        (lambda row: reshaped(row, (-2, -3)), "cannot take the shape"),
    ],
)
def test_arguments_that_do_not_fit(flat, make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make(flat.index(slice(6)))
