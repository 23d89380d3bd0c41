import gc
import io
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import lazyckpt


def held_back():
    """A `dtype` that stops a save until the event is set."""
    go = threading.Event()
    return go, lambda name, tensor: None if go.wait(60) else pytest.fail("never released")


def test_it_saves_what_there_was_at_the_call(tmp_path):
    def state():
        weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
        weight.note = ["first"]
        others = {"turned": torch.eye(2, 3).bfloat16().T, "sparse": torch.eye(3).to_sparse(), "array": np.arange(3)}
        return {"w": weight, "tied": weight.detach(), **others, "loop": {"losses": [0.5], "seen": {1}}}

    go, dtype = held_back()
    live = state()
    future = lazyckpt.save_async(live, tmp_path / "a.pt", dtype=dtype)
    for tensor in (live["tied"], live["turned"], live["sparse"], live["array"]):
        tensor *= 0
    live["w"].note.clear(), live["loop"]["losses"].clear(), live["loop"]["seen"].clear()
    assert not future.done() and not future.cancel()
    go.set()
    assert future.result() == [str(tmp_path / "a.pt")]
    lazyckpt.save(state(), tmp_path / "b.pt")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    found = torch.load(tmp_path / "a.pt")
    assert found["w"].data_ptr() == found["tied"].data_ptr() and found["w"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_jax_arrays_may_be_deleted_and_ties_dropped(tmp_path):
    array = pytest.importorskip("jax.numpy").arange(4.0)
    go, dtype = held_back()
    future = lazyckpt.save_async({"a": array, "b": array}, tmp_path / "a.safetensors", dtype=dtype, tied="drop")
    array.delete()
    go.set()
    assert {name: each.tolist() for name, each in load_file(*future.result()).items()} == {"a": [0, 1, 2, 3]}


@pytest.mark.parametrize("second", [lazyckpt.save, lambda *args: lazyckpt.save_async(*args).result()])
def test_a_second_save_to_the_same_place_waits(tmp_path, monkeypatch, second):
    go, dtype = held_back()
    monkeypatch.chdir(tmp_path)
    first = lazyckpt.save_async({"w": np.zeros(2)}, "model.safetensors", dtype=dtype)
    monkeypatch.chdir(tmp_path.parent)
    lazyckpt.save_async({"w": np.ones(2)}, tmp_path / "elsewhere.npz").result()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(second, {"w": np.ones(2)}, tmp_path)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        go.set()
        waiting.result()
    assert first.done() and load_file(tmp_path / "model.safetensors")["w"].all()


def test_errors_are_kept_and_logged_and_free_the_place(tmp_path, caplog):
    path = tmp_path / "a.safetensors"
    with pytest.raises(TypeError, match="colour"):
        lazyckpt.save_async({}, path, colour=1)
    with pytest.raises(TypeError, match="'w' is an array of objects"):
        lazyckpt.save_async({"w": np.array([None])}, path)
    assert "holds only tensors" in str(lazyckpt.save_async({"epoch": 1}, path).exception())
    assert "holds only tensors" in caplog.text and str(path) in caplog.text
    assert lazyckpt.save_async({"w": np.ones(1)}, path).result() == [str(path)]


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_the_snapshot_is_freed_without_the_collector(tmp_path, name):
    copies = []
    gc.disable()
    try:
        state = {"model": {"w": torch.ones(3)}}
        future = lazyckpt.save_async(state, tmp_path / name, dtype=lambda _, each: copies.append(weakref.ref(each)))
        future.result()
        assert [each() for each in copies] == [None]
    finally:
        gc.enable()


def test_a_checkpoint_to_an_open_file(tmp_path):
    lazyckpt.save({"w": np.ones(1)}, tmp_path / "a.safetensors", metadata={"run": "7"})
    lazyckpt.save_async(lazyckpt.open(tmp_path / "a.safetensors"), file := io.BytesIO(), format="safetensors").result()
    assert file.getvalue() == (tmp_path / "a.safetensors").read_bytes()


EXITING = """
import atexit, time, numpy as np, lazyckpt
from concurrent.futures import ThreadPoolExecutor

slowly, tensors = lambda *_: time.sleep(0.2), {"w": np.ones(3)}
lazyckpt.save_async(tensors, "slow.safetensors", dtype=slowly, executor=ThreadPoolExecutor())
lazyckpt.save_async(tensors, "missing.safetensors", dtype=lambda *_: slowly() or 1 / 0)
atexit.register(lazyckpt.save_async, tensors, "last.safetensors", dtype=slowly)
"""


def test_the_process_finishes_it_before_exiting(tmp_path):
    ended = subprocess.run([sys.executable, "-c", EXITING], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "missing.safetensors has failed" in ended.stderr and "ZeroDivisionError" in ended.stderr
    assert {path.stem: load_file(path)["w"].sum() for path in tmp_path.iterdir()} == {"slow": 3, "last": 3}
