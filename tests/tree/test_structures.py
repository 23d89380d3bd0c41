"""Every function that takes a structure agrees on what a container and a tensor are."""

import argparse
import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import assert_same


@dataclasses.dataclass
class Plain:
    w: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


Named = collections.namedtuple("Named", "w")
#: How to put a value in a container, how to take it out, and the name that it then has.
CONTAINERS = {
    "dict": (lambda w: {"w": w}, lambda node: node["w"], "w"),
    "list": (lambda w: [w], lambda node: node[0], "0"),
    "named tuple": (Named, lambda node: node.w, "0"),
    "namespace": (lambda w: argparse.Namespace(w=w), lambda node: node.w, "w"),
    "dataclass": (Plain, lambda node: node.w, "w"),
    "frozen dataclass": (Frozen, lambda node: node.w, "w"),
}
containers = pytest.mark.parametrize(("wrap", "unwrap", "name"), CONTAINERS.values(), ids=CONTAINERS)
tensors = pytest.mark.parametrize("make", [np.asarray, torch.tensor, jnp.asarray])
VALUES = np.arange(3, dtype="f4")


@pytest.fixture
def lazy(saved):
    return lazyckpt.open(saved({"w": torch.tensor(VALUES)}))["w"]


@containers
@tensors
def test_diff_and_verify_see_every_tensor(wrap, unwrap, name, make):
    a, b = ({"same": VALUES, "in": wrap(make(VALUES + step))} for step in (0, 2))
    assert {key: change.max_abs for key, change in lazyckpt.diff(a, b).changed.items()} == {f"in.{name}": 2}
    assert list(lazyckpt.verify([VALUES, wrap(make(VALUES * np.nan))], finite=True).damaged) == [f"1.{name}"]


@containers
@tensors
@pytest.mark.parametrize("extension", ["safetensors", "pt"])
def test_save_writes_every_tensor(tmp_path, wrap, unwrap, name, make, extension):
    (path,) = lazyckpt.save({"in": wrap(make(VALUES))}, tmp_path / f"model.{extension}")
    assert_same(lazyckpt.open(path)[f"in.{name}"].numpy(), VALUES)


@containers
def test_materialize_fills_and_names_every_tensor(lazy, wrap, unwrap, name):
    buffer = np.zeros(3, "f4")
    assert unwrap(lazyckpt.materialize(wrap(lazy), into=wrap(buffer))) is buffer
    assert_same(buffer, VALUES)
    cast = lazyckpt.materialize(wrap(lazy), dtype=lambda given, _: {name: "float64"}[given])
    assert_same(unwrap(cast), VALUES.astype("f8"))


@containers
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_each_input_of_a_deferred_function_has_its_own_memory(lazy, wrap, unwrap, name, framework):
    def add_in_place(nodes, last):
        first, second = map(unwrap, nodes)
        first *= 10
        second *= 100
        return first + second + last

    shared = wrap(lazy)
    result = lazyckpt.defer(add_in_place, [shared, shared], lazy, shape=(3,), dtype="float32", framework=framework)
    assert_same(result.numpy(), VALUES * 111)


def test_a_tensor_in_a_set_is_not_lost(tmp_path):
    (path,) = lazyckpt.save({"in": {torch.tensor(VALUES)}}, tmp_path / "model.safetensors")
    assert list(lazyckpt.open(path)) == ["in.0"]
