"""Pieces of a distributed checkpoint that were saved as a tensor subclass."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

import lazyckpt
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Wrapper(torch.Tensor):
    def __new__(cls, tensor):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype)
        wrapper._tensor, wrapper._precomputed_scale = tensor, torch.ones(())
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(*tree_map_only(Wrapper, lambda each: each._tensor, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result)


class WeightWithDynamicFloat8CastTensor(Wrapper):
    """Has the name and the state of torchao's class."""


def test_a_weight_that_is_trained_in_float8_is_read_as_the_plain_weight(tmp_path):
    weight = torch.randn(6, 4)
    dcp.save({"w": WeightWithDynamicFloat8CastTensor(weight)}, checkpoint_id=tmp_path, no_dist=True)
    assert b"Float8CastTensor" in next(tmp_path.glob("*.distcp")).read_bytes()
    assert_same(lazyckpt.open(tmp_path)["w"].torch(), weight)
    assert_same(lazyckpt.open(tmp_path)["w"][2:, 1].torch(), weight[2:, 1])


def test_any_other_wrapper_is_named(tmp_path):
    dcp.save({"w": Wrapper(torch.randn(6, 4))}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(lazyckpt.CheckpointError, match="Wrapper, whose values"):
        lazyckpt.open(tmp_path).load()
