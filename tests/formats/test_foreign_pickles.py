"""Arrays and names that other libraries pickle in ways of their own."""

import io
import pickle

import dill
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import assert_all_same
from tests.samples.torch_formats import saved

ARRAYS = {"small": np.arange(6, dtype="f4").reshape(2, 3), "large": np.arange(300_000, dtype="i4").reshape(-1, 100)}


def written(save, *args, **kwargs):
    buffer = io.BytesIO()
    save(buffer, *args, **kwargs)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_jax_arrays(protocol):
    arrays = {name: jnp.asarray(array) for name, array in ARRAYS.items()} | {"half": jnp.ones(2, jnp.bfloat16)}
    ck = lazyckpt.open(pickle.dumps(arrays, protocol))
    assert ck.stats.bytes_read < 200_000
    assert_all_same(ck.load(), {name: np.asarray(array) for name, array in arrays.items()})


def test_a_frozen_dict_of_flax_has_the_names_of_its_dict():
    inner = pickle.dumps(ARRAYS, 2)[2:-1]
    ck = lazyckpt.open(b"\x80\x02cflax.core.frozen_dict\nFrozenDict\n" + inner + b"\x85R.")
    assert list(ck) == list(ck.tree) == list(ARRAYS)


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_dill_pickled(protocol):
    layer = torch.nn.Linear(2, 2)
    layer.register_buffer("grid", torch.ones(2), persistent=False)
    plain = [{1, 2}, frozenset("a"), slice(1, 2), bytearray(b"x"), 1j]
    ck = lazyckpt.open(saved({**ARRAYS, "layer": layer, "plain": plain}, pickle_module=dill, pickle_protocol=protocol))
    assert list(ck) == [*ARRAYS, "layer.weight", "layer.bias"] and ck.tree["plain"] == plain
    assert_all_same(ck.select(*ARRAYS).load(), ARRAYS)


def test_a_dict_in_an_npy():
    ck = lazyckpt.open(written(np.save, {**ARRAYS, "step": 7}))
    assert (ck.format, ck.tree["step"]) == ("npy", 7) and ck.stats.bytes_read < 200_000
    assert_all_same(ck.load(), ARRAYS)


def test_arrays_of_arrays_are_named_by_position():
    ragged = np.empty((2, 2), object, order="F")
    for n, position in enumerate(np.ndindex(2, 2)):
        ragged[position] = np.arange(n)
    expected = {f"{row}.{column}": ragged[row, column] for row, column in np.ndindex(2, 2)}
    assert_all_same(lazyckpt.open(written(np.save, ragged)).load(), expected)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_dicts_in_an_npz(save):
    ck = lazyckpt.open(written(save, params=ARRAYS, config={"rate": 0.5}, step=np.arange(2)))
    assert list(ck) == ["params.small", "params.large", "step"] and ck.tree["config"] == {"rate": 0.5}
    assert_all_same(ck.under("params").load(), ARRAYS)
    assert lazyckpt.verify(ck)


def test_a_damaged_pickle_in_an_npz_blocks_no_other_member():
    data = written(np.savez, params={"w": ARRAYS["small"]}, step=np.arange(2)).replace(b"multiarray", b"multiarrax")
    with pytest.warns(UserWarning, match="objects in 'params' are not read"):
        assert list(lazyckpt.open(data)) == ["step"]


def _reconstruct_persistent_obj(meta):
    raise AssertionError("it was run")


class Persistent(torch.nn.Sequential):
    def __reduce__(self):
        return _reconstruct_persistent_obj, ({"type": "class", "module_src": "pass", "state": vars(self)},), None


def test_modules_that_rebuild_themselves_as_in_stylegan():
    model = Persistent(Persistent(torch.nn.Linear(2, 3)), torch.nn.BatchNorm1d(3))
    data = pickle.dumps({"G": model}, 2).replace(
        f"{__name__}\n_reconstruct".encode(), b"torch_utils.persistence\n_reconstruct"
    )
    assert_all_same(lazyckpt.open(data).under("G").load("torch"), model.state_dict())
