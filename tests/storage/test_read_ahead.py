"""Loops over remote checkpoints: few requests, bounded waste, and the same results and errors as without them."""

import json
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import lazyckpt

URL = "s3://models/model.safetensors"
SIZE = 64 * 64 * 2


def experts(count):
    """Tensors with the names and the size of those in the benchmarks' Many."""
    values = np.random.default_rng(0).integers(-999, 999, (count, 64, 64), np.int16)
    parts = ("gate", "up", "down")
    return {
        f"model.layers.{n // 750}.mlp.experts.{n // 3 % 250}.{parts[n % 3]}_proj.weight": values[n]
        for n in range(count)
    }


@pytest.fixture
def saved(endpoint, folder):
    tensors = experts(300)
    save_file(tensors, folder / "model.safetensors")
    return dict(sorted(tensors.items()))


def fetched(checkpoint):
    """Its stats, once nothing is on its way."""
    deadline = time.monotonic() + 20
    while any(thread.name == "lazyckpt" for thread in set(threading.enumerate()) - fetched.earlier):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return checkpoint.stats


@pytest.fixture(autouse=True)
def ignore_earlier_threads():
    fetched.earlier = set(threading.enumerate())


def read(checkpoint, names, expected):
    """Check each tensor, and give the requests and bytes that the loop took."""
    before = fetched(checkpoint)
    for name in names:
        assert np.array_equal(checkpoint[name].numpy(), expected[name]), name
    after = fetched(checkpoint)
    return after.requests - before.requests, after.bytes_read - before.bytes_read


def test_a_loop_over_3000_small_tensors_takes_few_requests(endpoint, folder):
    tensors = experts(3000)
    save_file(tensors, folder / "model.safetensors")
    with lazyckpt.safe_open(URL, "pt") as file:
        results = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert len(endpoint.log) < 100
    assert all(np.array_equal(results[name].numpy(), tensors[name]) for name in tensors)


@pytest.mark.parametrize("order", [list, sorted])
def test_a_torch_file_in_saved_or_sorted_order(endpoint, folder, order):
    tensors = experts(600)
    torch.save({name: torch.tensor(array) for name, array in tensors.items()}, folder / "last.pt")
    with lazyckpt.open("s3://models/last.pt") as ck:
        requests, nbytes = read(ck, order(ck), tensors)
    assert requests < 100
    assert nbytes <= 2 * 600 * SIZE


def test_views(saved):
    with lazyckpt.open(URL) as ck:
        assert read(under := ck.under("model"), under, {name[6:]: saved[name] for name in saved})[0] < 20
        assert read(upper := ck.rename(str.upper), upper, {name.upper(): saved[name] for name in saved})[0] < 20


@pytest.mark.parametrize("through_view", [True, False])
def test_a_selection_fetches_nothing_outside_it(endpoint, folder, through_view):
    tensors = {f"{n:02}.small": array for n, array in enumerate(experts(30).values())}
    unwanted = {f"{n:02}.large": np.zeros(16 * SIZE, np.int16) for n in range(30)}  # too large to be read through
    save_file(tensors | unwanted, folder / "model.safetensors")
    with lazyckpt.open(URL) as ck:
        source, names = ck.select("*.small") if through_view else ck, list(tensors)
        early, late = read(source, names[:10], tensors)[1], read(source, names[10:], tensors)[1]
    assert early > 10 * SIZE
    assert early + late == 30 * SIZE


def test_shards(endpoint, folder):
    tensors = dict(sorted(experts(600).items()))
    files = {name: f"part-{n // 200}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with lazyckpt.open("s3://models/") as ck:
        assert read(ck, ck, tensors)[0] < 40


def test_zero_turns_it_off(saved):
    with lazyckpt.open(URL, read_ahead=0) as ck:
        assert read(ck, list(saved)[100:130], saved) == (30, 30 * SIZE)


@pytest.mark.parametrize("size", [-1, "lots"])
def test_a_bad_size_is_refused(saved, size):
    with pytest.raises(ValueError, match="size"):
        lazyckpt.open(URL, read_ahead=size)


def test_a_local_file_is_not_read_ahead(saved, folder):
    with lazyckpt.open(folder / "model.safetensors", mmap=False) as ck:
        assert read(ck, list(saved)[:30], saved) == (30, 30 * SIZE)


def test_one_read_random_reads_and_slices_fetch_nothing_extra(saved):
    names = list(saved)[50:]
    with lazyckpt.open(URL) as ck:
        assert read(ck, names[:1], saved) == (1, SIZE)
        assert read(ck, random.Random(0).sample(names, 100), saved) == (100, 100 * SIZE)
        before = ck.stats.bytes_read
        for name in names[:30]:
            assert np.array_equal(ck[name][:32].numpy(), saved[name][:32])
        assert fetched(ck).bytes_read - before == 30 * SIZE // 2


@pytest.mark.parametrize("seed", range(3))
def test_waste_never_exceeds_use(saved, seed):
    generator, names, used, total = random.Random(seed), list(saved), 0, 0
    with lazyckpt.open(URL) as ck:
        for _ in range(12):  # loops that break off
            start = generator.randrange(len(names))
            for name in names[start : start + generator.choice([2, 4, 5, 9, 30])]:
                used, total = used + SIZE, total + read(ck, [name], saved)[1]
                assert total <= 2 * used
    assert total > used


def test_the_window_grows_up_to_read_ahead(saved):
    ahead, lead = 0, []
    with lazyckpt.open(URL, read_ahead=20 * SIZE) as ck:
        for name in list(saved)[50:150]:
            ahead += read(ck, [name], saved)[1] - SIZE
            lead.append(ahead // SIZE)
    assert lead[:4] == [0, 0, 0, 4]
    assert 15 < max(lead) <= 20


def test_results_are_the_callers_own(saved):
    with lazyckpt.open(URL) as ck:
        for name in list(saved)[:40]:
            ck[name].torch().zero_()
        assert all(np.array_equal(ck[name].torch(), saved[name]) for name in list(saved)[39::-1])


@pytest.mark.parametrize("period", [1, 7, 100])
def test_a_loop_may_change_what_it_asks_for(saved, period):
    with lazyckpt.open(URL) as ck:
        for n, name in enumerate(saved):
            as_numpy = n // period % 2
            result = ck[name].numpy() if as_numpy else ck[name].torch(dtype="float32")
            assert result.dtype == (np.int16 if as_numpy else torch.float32)
            assert np.array_equal(result, saved[name])
        assert ck.stats.requests < 100


def test_threads_share_a_loop(saved):
    with lazyckpt.open(URL) as ck, ThreadPoolExecutor(4) as pool:
        read(ck, list(saved)[:10], saved)
        assert all(pool.map(lambda name: np.array_equal(ck[name].numpy(), saved[name]), list(saved)[10:]))


def test_a_closed_checkpoint_gives_nothing_that_it_had_fetched(saved):
    names = list(saved)
    with lazyckpt.open(URL) as ck:
        read(ck, names[:40], saved)
    with pytest.raises(lazyckpt.CheckpointError, match="closed"):
        ck[names[40]].numpy()


def test_a_replaced_file_is_an_error_that_names_the_tensor_asked_for(saved, folder):
    names = list(saved)
    with lazyckpt.open(URL) as ck:
        read(ck, names[:40], saved)
        save_file({name: -array for name, array in saved.items()}, folder / "new")
        os.replace(folder / "new", folder / "model.safetensors")
        with pytest.raises(lazyckpt.SourceChangedError) as caught:
            for name in names[40:]:
                assert np.array_equal(ck[name].numpy(), saved[name])
        assert name in str(caught.value)


def test_pickles_made_within_a_loop(saved):
    names = list(saved)
    with lazyckpt.open(URL) as ck:
        read(ck, names[:40], saved)
        tensor, whole = pickle.dumps(ck[names[40]]), pickle.dumps(ck)
    assert len(tensor) < SIZE
    assert np.array_equal(pickle.loads(tensor).numpy(), saved[names[40]])
    with pickle.loads(whole) as copy:
        assert read(copy, names, saved)[0] < 20


FORK_AND_EXIT = """
import os, sys, lazyckpt
ck, local = lazyckpt.open(sys.argv[1]), lazyckpt.open(sys.argv[2])
names = list(ck)[100:]
for name in names[:4]:
    ck[name].numpy()
input()  # until the server has stalled the request that runs ahead
if not os.fork():
    sys.exit(not all((ck[name].numpy() == local[name].numpy()).all() for name in names[4:]))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_stalled_fetch_holds_up_neither_a_forked_child_nor_the_exit(saved, endpoint, folder):
    stalled = threading.Event()

    def stall_the_first_batch(exchange):
        first, last = map(int, exchange.headers["Range"].removeprefix("bytes=").split("-"))
        if last + 1 - first == 4 * SIZE and not stalled.is_set():
            stalled.set()
            exchange.stall()

    endpoint.intercept = stall_the_first_batch
    arguments = [f"{endpoint.url}/models/model.safetensors", folder / "model.safetensors"]
    with subprocess.Popen([sys.executable, "-c", FORK_AND_EXIT, *arguments], stdin=subprocess.PIPE) as process:
        try:
            assert stalled.wait(60)
            process.communicate(b"\n", timeout=12)  # a stalled request is tried again after 15 seconds
        finally:
            process.kill()
    assert process.returncode == 0
