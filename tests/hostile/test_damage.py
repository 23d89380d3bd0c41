"""Whatever is done to a file, it is refused with a CheckpointError or its reads stay inside it."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import lazyckpt
from tests.hostile.exercise import REFUSALS, assemble, exercise, opened, parts
from tests.hostile.fuzz import write_seeds
from tests.reference import assert_same
from tests.samples.deltas import delta_samples
from tests.samples.everything import samples

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = samples() | delta_samples()


def values_of(checkpoint):
    """The type, shape and bytes of each tensor, or `None` for one that is refused."""
    values = dict.fromkeys(checkpoint)
    for name in values:
        with suppress(*REFUSALS):
            array = checkpoint[name].numpy()
            values[name] = array.dtype, array.shape, array.tobytes()
    return values


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_file_gives_the_right_values_or_an_error(name, tmp_path):
    original = parts(SAMPLES[name])
    first = next(iter(original))
    with opened(assemble(original, first, original[first], tmp_path)) as checkpoint:
        expected = values_of(checkpoint)
    assert any(expected.values())
    # A single file is cut as a whole. Each file of a folder is cut in turn.
    for part in [None] if None in original else original:
        data = original[part]
        for length in range(0, len(data), 1 if part == first else 7):
            source = assemble(original, part, data[:length], tmp_path)
            if not exercise(source, thorough=False):
                continue
            with opened(source) as checkpoint:
                found = values_of(checkpoint)
            assert found.keys() == expected.keys(), (part, length)
            for key, value in found.items():
                assert value in (None, expected[key]), (part, length, key)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_flip_each_byte(name, tmp_path):
    original, refused = parts(SAMPLES[name]), 0
    for part, data in original.items():
        for at in range(len(data)):
            if data[max(0, at - 16) : at + 16].strip(b"\0Z"):  # not deep within padding
                flipped = data[:at] + bytes([data[at] ^ (0xFF, 0x01, 0x80, 0x10)[at % 4]]) + data[at + 1 :]
                refused += not exercise(assemble(original, part, flipped, tmp_path), at % 16 == 0)
    assert refused


@pytest.mark.parametrize("name", ["delta xor", "delta overwrite"])
def test_a_flipped_frame_gives_the_right_values_or_an_error(name, tmp_path):
    original = SAMPLES[name]
    part, data = list(original.items())[1]
    expected, refused = values_of(opened(assemble(original, part, data, tmp_path))), 0
    for at in range(8 + int.from_bytes(data[:8], "little"), len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        found = values_of(opened(assemble(original, part, flipped, tmp_path)))
        assert all(found[key] in (None, expected[key]) for key in expected), at
        refused += None in found.values()
    assert refused


@pytest.mark.slow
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
