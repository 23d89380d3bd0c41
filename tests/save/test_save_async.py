import gc
import io
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import lazyckpt


def held_back():
    """An executor that stops a save until the event is set."""
    go = threading.Event()
    return go, ThreadPoolExecutor(1, initializer=go.wait, initargs=[60])


def test_it_saves_what_there_was_at_the_call(tmp_path):
    def state():
        weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
        weight.note = ["first"]
        others = {"turned": torch.eye(2, 3).bfloat16().T, "sparse": torch.eye(3).to_sparse(), "array": np.arange(3)}
        return {"w": weight, "tied": weight.detach(), **others, "loop": {"losses": [0.5], "seen": {1}}}

    go, executor = held_back()
    live = state()
    future = lazyckpt.save_async(live, tmp_path / "a.pt", executor=executor)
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
    go, executor = held_back()
    future = lazyckpt.save_async({"a": array, "b": array}, tmp_path / "a.safetensors", executor=executor, tied="drop")
    array.delete()
    go.set()
    assert {name: each.tolist() for name, each in load_file(*future.result()).items()} == {"a": [0, 1, 2, 3]}


@pytest.mark.parametrize("second", [lazyckpt.save, lambda *args: lazyckpt.save_async(*args).result()])
def test_a_second_save_to_the_same_place_waits(tmp_path, monkeypatch, second):
    go, executor = held_back()
    monkeypatch.chdir(tmp_path)
    first = lazyckpt.save_async({"w": np.zeros(2)}, "model.safetensors", executor=executor)
    monkeypatch.chdir(tmp_path.parent)
    lazyckpt.save_async({"w": np.ones(2)}, tmp_path / "elsewhere.npz").result()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(second, {"w": np.ones(2)}, tmp_path)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        go.set()
        waiting.result()
    assert first.done() and load_file(tmp_path / "model.safetensors")["w"].all()


def test_what_save_would_refuse_is_raised_at_the_call_and_frees_the_place(tmp_path):
    path = tmp_path / "a.safetensors"
    with pytest.raises(TypeError, match="colour"):
        lazyckpt.save_async({}, path, colour=1)
    with pytest.raises(TypeError, match="'w' is an array of objects"):
        lazyckpt.save_async({"w": np.array([None])}, path)
    with pytest.raises(TypeError, match="holds only tensors"):
        lazyckpt.save_async({"epoch": 1}, path)
    with pytest.raises(TypeError, match="object"):
        lazyckpt.save_async({"what": object()}, tmp_path / "a.pt")
    assert lazyckpt.save_async({"w": np.ones(1)}, path).result() == [str(path)]
    with pytest.raises(FileExistsError):
        lazyckpt.save_async({"w": np.ones(1)}, path, overwrite=False)


def test_an_error_that_nobody_asked_for_is_raised_by_the_next_call(tmp_path, caplog):
    path, failing = tmp_path / "a.safetensors", {"w": lazyckpt.defer(lambda _: 1 / 0, np.ones(1))}
    assert isinstance(lazyckpt.save_async(failing, path).exception(), ZeroDivisionError)
    assert "ZeroDivisionError" in caplog.text and str(path) in caplog.text
    with pytest.raises(ZeroDivisionError):
        lazyckpt.save_async(failing, path).result()
    wait([lazyckpt.save_async(failing, path)])
    with pytest.raises(ZeroDivisionError, match="a.safetensors"):
        lazyckpt.save_async({"w": np.ones(1)}, tmp_path / "b.safetensors")
    assert lazyckpt.save_async({"w": np.ones(1)}, path).result() == [str(path)]


GLOBAL = np.zeros(4)


@pytest.mark.parametrize("container", [dict, lazyckpt.Checkpoint])
def test_all_that_a_defer_depends_on_is_in_the_snapshot(tmp_path, container):
    class Holder:
        def add(self, values):
            return values + self.live

    lazyckpt.save({"w": np.arange(4.0)}, tmp_path / "base.npz")
    stored, live, tensor, scale = lazyckpt.open(tmp_path / "base.npz")["w"], np.ones(4), torch.ones(4).double(), 2
    holder, settings, defer = Holder(), {"scale": 3}, lazyckpt.defer
    holder.live, GLOBAL[:] = live, 1
    direct = defer(np.add, stored, live)
    tensors = {
        "direct": direct,
        "nested": defer(np.negative, direct[::-1]),
        "joined": lazyckpt.concatenate([stored, direct[1:]]).reshape(7, 1).astype("float32")[2:],
        "torch": defer(torch.add, stored, tensor, framework="torch"),
        "containers": defer(lambda values, rest: values + rest["live"][0], stored, {"live": [live]}),
        "closure": defer(lambda values: values * scale + live, stored),
        "default": defer(lambda values, live=live: values + live, stored),
        "global": defer(lambda values: values + GLOBAL, stored),
        "partial": defer(partial(np.add, live), stored),
        "method": defer(holder.add, stored)[1:],
        "object": defer(lambda _, holder: holder.live, stored, holder),
        "settings": defer(lambda values: values * settings["scale"], stored),
    }
    expected = {name: each.numpy().tolist() for name, each in tensors.items()}
    go, executor = held_back()
    future = lazyckpt.save_async(container(tensors), tmp_path / "a.safetensors", executor=executor)
    live[:] = tensor[:] = GLOBAL[:] = scale = settings["scale"] = 9
    go.set()
    assert {name: each.tolist() for name, each in load_file(*future.result()).items()} == expected


def test_lazy_tensors_are_read_in_the_background_though_their_checkpoint_is_closed(tmp_path):
    lazyckpt.save({"w": np.ones(100_000)}, tmp_path / "base.safetensors")
    (go, executor), live = held_back(), np.ones(1)
    with lazyckpt.open(tmp_path / "base.safetensors") as checkpoint:
        tensors = {"w": checkpoint["w"], "sum": lazyckpt.defer(lambda values: np.add(values, live), checkpoint["w"])}
        future = lazyckpt.save_async(tensors, tmp_path / "a.safetensors", executor=executor)
    assert checkpoint.stats.bytes_read < 100_000
    go.set()
    assert {name: each.mean() for name, each in load_file(*future.result()).items()} == {"w": 1, "sum": 2}
    with pytest.raises(lazyckpt.CheckpointError, match="closed"):
        checkpoint["w"].numpy()


def test_the_values_of_a_metatensor_block_are_in_the_snapshot(tmp_path):
    metatensor = pytest.importorskip("metatensor")
    block = metatensor.TensorBlock(
        np.ones((2, 3)), metatensor.Labels.range("s", 2), [], metatensor.Labels.range("p", 3)
    )
    go, executor = held_back()
    future = lazyckpt.save_async(block, tmp_path / "a.mts", executor=executor)
    block.values[:] = 0
    go.set()
    assert metatensor.load_block(*future.result()).values.all()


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
import atexit, multiprocessing, sys, time, numpy as np, lazyckpt
from concurrent.futures import ThreadPoolExecutor

def slowly(values, divisor):
    time.sleep(0.2)
    return values * (1 / divisor)

def save(name, divisor=1, **options):
    return lazyckpt.save_async({"w": lazyckpt.defer(slowly, np.ones(3), divisor)}, name + ".safetensors", **options)

log = open("log", "w")
atexit.register(log.write, "buffered")
atexit.register(print, "handled")
save("slow", executor=ThreadPoolExecutor())
"""
FORKED = "(child := multiprocessing.get_context('fork').Process(target=save, args=['x', 0])).start(); child.join()"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("save('x', 0)", 120),
        ("save('x', 0); sys.exit(0)", 120),
        ("atexit.register(save, 'x', 0)", 120),
        ("atexit.register(save, 'slow'); atexit.register(save('x', 0).exception)", 0),
        pytest.param(
            f"save('slow').result(); {FORKED}; sys.exit(child.exitcode)",
            1,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it forks"),
        ),
    ],
)
def test_the_process_finishes_its_saves_and_exits_with_their_status(tmp_path, ending, status):
    ended = subprocess.run([sys.executable, "-c", EXITING + ending], cwd=tmp_path, capture_output=True, text=True)
    assert "x.safetensors has failed" in ended.stderr and "ZeroDivisionError" in ended.stderr
    assert (ended.returncode, ended.stdout, (tmp_path / "log").read_text()) == (status, "handled\n", "buffered")
    assert {path.stem: load_file(path)["w"].sum() for path in tmp_path.glob("*.safetensors")} == {"slow": 3}
