"""Whatever is done to a file, it is refused with a CheckpointError or its reads stay inside it."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lazyckpt
from tests.hostile.exercise import assemble, exercise, parts
from tests.hostile.fuzz import write_seeds
from tests.reference import assert_same
from tests.samples.everything import samples

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", samples())
def test_cut_at_every_length(name, tmp_path):
    original = parts(samples()[name])
    part, data = next(iter(original.items()))
    assert exercise(assemble(original, part, data, tmp_path))
    opened = [exercise(assemble(original, part, data[:length], tmp_path), False) for length in range(len(data))]
    assert not all(opened)


@pytest.mark.parametrize("name", samples())
def test_flip_each_byte(name, tmp_path):
    original, refused = parts(samples()[name]), 0
    for part, data in original.items():
        for at in range(len(data)):
            if data[max(0, at - 16) : at + 16].strip(b"\0Z"):  # not deep within padding
                flipped = data[:at] + bytes([data[at] ^ (0xFF, 0x01, 0x80, 0x10)[at % 4]]) + data[at + 1 :]
                refused += not exercise(assemble(original, part, flipped, tmp_path), at % 16 == 0)
    assert refused


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris is not installed")
def test_a_short_seeded_fuzz_of_each_format(tmp_path):
    write_seeds(tmp_path)

    def fuzz(format):
        command = [sys.executable, "-m", "tests.hostile.fuzz", format, tmp_path, "-seed=1", "-runs=500"]
        # Through a shell's fork, or libFuzzer would take this process's peak memory for its own.
        command = ["sh", "-c", '"$@"; exit $?', "sh", *command]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, errors="replace")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(fuzz, sorted(folder.name for folder in tmp_path.iterdir())):
            assert (result.returncode, "Done 500 runs" in result.stderr) == (0, True), (
                result.stdout + result.stderr[-3000:]
            )


@pytest.mark.parametrize("as_bytes", [False, True])
def test_closing_under_sixteen_readers(saved, as_bytes):
    tensors = {str(n): torch.randn(300_000) for n in range(8)}
    path = saved(tensors)

    def read(checkpoint, n):
        name = str(n % 8)
        ways = [checkpoint[name].numpy, checkpoint[name].torch, lambda: checkpoint.load()[name]]
        with pytest.raises(lazyckpt.CheckpointError, match="closed"):
            while True:
                assert_same(ways[n % 3](), tensors[name])

    with ThreadPoolExecutor(16) as pool:
        for turn in range(10):
            checkpoint = lazyckpt.open(path.read_bytes() if as_bytes else path)
            futures = [pool.submit(read, checkpoint, n) for n in range(16)]
            while checkpoint.stats.requests < 3 + 5 * turn:
                pass
            checkpoint.close()
            with open(__file__, "rb"):  # takes the descriptor that was let go
                for future in futures:
                    future.result()
