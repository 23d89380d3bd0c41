"""Exits, forks and limits, each in a process of its own, which must end in time."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import lazyckpt
from lazyckpt._base.threads import Background

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and RLIMIT_AS")

#: A stream whose second tensor is still being read, for as long as `gate` is shut in this process.
STREAM = """
import atexit, os, signal, sys, threading
atexit.register(lambda: at_exit())
at_exit = lambda: None
import lazyckpt, numpy as np
from lazyckpt._base.threads import pause
parent, gate, entered = os.getpid(), threading.Event(), threading.Event()

def slow(values):
    entered.set()
    while os.getpid() == parent and not gate.is_set():
        pause(0.01)
    return values

def start():
    ck = lazyckpt.open(sys.argv[1])
    tensors = {"a": ck["a"], "b": lazyckpt.defer(slow, ck["b"]), "c": ck["c"]}
    stream = lazyckpt.Checkpoint(tensors).stream(max_memory=2 * ck["a"].nbytes)
    next(stream)
    entered.wait()
    return stream

def finish(stream):
    print([(name, float(array.mean())) for name, array in stream], flush=True)
"""
REST = "[('b', 1.0), ('c', 2.0)]\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hangs") / "model.safetensors"
    save_file({name: np.full(1 << 22, n, np.float32) for n, name in enumerate("abc")}, path)
    return path


def run(code, path):
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("stream = start()", 0),
        ("def f():\n stream = start()\n 1 / 0\nf()", 1),
        ("def f():\n stream = start()\n raise KeyboardInterrupt\nf()", -2),
        ("pause = lambda _: threading.Event().wait()\nlazyckpt._base.threads._WAIT_AT_EXIT = 0.1\nstream = start()", 0),
    ],
    ids=["unfinished", "exception", "interrupt", "deaf"],
)
def test_a_stream_lets_the_process_end(path, code, status):
    assert run(STREAM + code, path).returncode == status


def test_an_exit_handler_finishes_a_stream(path):
    assert run(STREAM + "stream = start()\nat_exit = lambda: (gate.set(), finish(stream))", path).stdout == REST


@pytest.mark.parametrize(("child", "output"), [("finish(stream)", REST), ("stream.close()", "")])
def test_a_child_takes_over_a_stream(path, child, output):
    code = f"stream = start()\nif not os.fork():\n signal.alarm(20)\n {child}\n sys.exit()\n"
    assert run(STREAM + code + "assert not os.wait()[1]\ngate.set()\nfinish(stream)", path).stdout == output + REST


def test_a_call_may_be_cancelled_from_its_own_thread():
    made = threading.Event()
    call = Background(lambda: (made.wait(), call.cancel()))
    made.set()
    assert call.done.wait(10)


def test_a_thread_that_cannot_start_is_a_clear_error(path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    checkpoint = lazyckpt.open(path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="lazyckpt needs threads"):
        patch.setattr(threading.Thread, "start", refuse)
        dict(checkpoint.stream(max_memory="32MiB"))
    assert [np.unique(array).tolist() for _, array in checkpoint.stream(max_memory="32MiB")] == [[0], [1], [2]]


def test_limited_address_space_gives_values_or_a_memory_error(path):
    code = """
import os, resource, signal, sys
import lazyckpt
lazyckpt.open(sys.argv[1])["a"][:2].numpy()
for room in (4, 12, 40, 100, 150, 200, 400, 4000):
    if not os.fork():
        signal.alarm(20)
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (room << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            ck = lazyckpt.open(sys.argv[1])
            for arrays in (ck.load().items(), ck.stream(max_memory="32MiB"), [(n, ck[n].numpy()) for n in ck]):
                assert [(array.min(), array.max()) for _, array in arrays] == [(0, 0), (1, 1), (2, 2)]
            print("right", flush=True)
        except MemoryError:
            print("refused", flush=True)
        os._exit(0)
    assert not os.wait()[1]
"""
    result = run(code, path)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "right"), result.stderr


@pytest.mark.slow
def test_a_child_casts_after_its_parent(path):
    code = """
import os, signal, sys
import lazyckpt, torch
torch.set_num_threads(2)
part = lazyckpt.Checkpoint({"b": lazyckpt.open(sys.argv[1])["b"][: 1 << 18]})
cast = lambda: part.load("torch", dtype="float16")["b"].numpy().min()
print(cast(), flush=True)
if not os.fork():
    signal.alarm(20)
    print(cast(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(code, path).stdout.split() == ["1.0", "1.0"]
