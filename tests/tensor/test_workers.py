"""Lazy tensors in other processes: Dask and DataLoader."""

import dask.array as da
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster

import lazyckpt
from tests.reference import as_numpy, assert_same


def test_dask_arrays_behave_as_numpy_ones(saved):
    weight = torch.randn(40, 30)
    checkpoint = lazyckpt.open(saved({"w": weight, "half": weight.bfloat16(), "other": weight + 1}))
    before = checkpoint.stats.bytes_read
    array = da.from_array(checkpoint["w"], chunks=(16, 7))
    assert checkpoint.stats.bytes_read == before
    assert array.name == da.from_array(checkpoint["w"], chunks=(16, 7)).name
    assert array.name != da.from_array(checkpoint["other"], chunks=(16, 7)).name
    assert_same((array[3:, [5, 1]] * 2).compute(), weight[3:, [5, 1]] * 2)
    assert_same(da.from_array(checkpoint["w"]).compute(), weight)
    assert_same(da.tril(da.from_array(checkpoint["w"], meta=np.ndarray)).compute(), weight.tril())
    assert_same(da.from_array(checkpoint["half"], chunks=9).compute(), as_numpy(weight.bfloat16()))


def test_dask_workers_read_their_own_ranges(saved):
    weight = torch.randint(100, (1000, 300))
    checkpoint = lazyckpt.open(saved({"w": weight}))
    before = checkpoint.stats.bytes_read
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        assert_same(da.from_array(checkpoint["w"], chunks=(128, -1)).sum(1).compute(), weight.sum(1))
    assert checkpoint.stats.bytes_read == before


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(saved, start):
    rows = torch.randn(50, 8)
    lazy = lazyckpt.open(saved({"rows": rows}))["rows"]
    lazy.torch()  # the workers inherit a checkpoint that is in use
    loader = torch.utils.data.DataLoader(lazy, batch_size=16, num_workers=2, multiprocessing_context=start, timeout=120)
    assert_same(torch.cat(list(loader)), rows)
