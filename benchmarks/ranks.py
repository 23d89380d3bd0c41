"""Dense as ZeRO-3 of 8 ranks, to safetensors: each converter is a process of its own, as its users run it.

The files have no optimizer moments, which would treble their size. Neither converter reads those.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from benchmarks import inputs
from benchmarks.harness import Entrant, race
from tests.formats.deepspeed.layout import save_stage_3

RANKS = 8
OUT = inputs.FOLDER / "ranks-out"

#: Runs a module or a script, and then prints the peak resident size of the whole process.
_MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))
del sys.argv[0]
(runpy.run_path if sys.argv[0].endswith('.py') else runpy.run_module)(sys.argv[0], run_name='__main__')
"""


def checkpoint(layers: int) -> tuple[Path, int]:
    """The folder, and the digest of its weights in float32."""
    folder = inputs.FOLDER / f"zero3-{layers}-layers"
    if not (digest := folder / "digest").exists():
        shutil.rmtree(folder, ignore_errors=True)
        dense = load_file(inputs.path("dense", "safetensors"))
        names = [name for name in inputs.dense_shapes() if ".layers." not in name or int(name.split(".")[2]) < layers]
        save_stage_3(folder, {name: dense[name] for name in names}, RANKS, moments=False)
        digest.write_text(str(inputs.digest((name, dense[name].float()) for name in names)))
    return folder, int(digest.read_text())


def run(turns: int, layers: int = 22) -> None:
    folder, expected = checkpoint(layers)
    peaks: dict[str, int] = {}

    def before() -> None:
        shutil.rmtree(OUT, ignore_errors=True)
        OUT.mkdir()
        os.sync()
        for file in folder.glob("*/*.pt"):
            inputs.warm(file)

    def entrant(name: str, *arguments: object, needs: str | None = None) -> Entrant:
        def convert() -> None:
            command = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
            done = subprocess.run(command, env=os.environ | {"DS_ACCELERATOR": "cpu"}, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{name} failed:\n{done.stderr}")
            for path in OUT.glob("*.safetensors"):  # as lazyckpt has done already
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            peaks[name] = max(peaks.get(name, 0), 1024 * int(done.stdout.split()[-1]))

        return Entrant(name, convert, needs, before)

    def is_right(_: None) -> bool:
        return sum(inputs.digest(load_file(path).items()) for path in OUT.glob("*.safetensors")) == expected

    package = importlib.util.find_spec("deepspeed")
    script = package and Path(str(package.origin)).parent / "utils" / "zero_to_fp32.py"
    entrants = [
        entrant("`lazyckpt convert`", "lazyckpt", "convert", folder, OUT / "model.safetensors"),
        entrant("`zero_to_fp32.py`, sync", script, folder, OUT, "--safe_serialization", needs="deepspeed"),
    ]
    try:
        race(f"ZeRO-3 of {RANKS} ranks to safetensors, warm", entrants, is_right, turns, 2 * inputs.DENSE_ROOM)
    finally:
        shutil.rmtree(OUT, ignore_errors=True)
    print("\n| Converter | Peak memory of the whole process |\n|---|--:|")
    for name, peak in peaks.items():
        print(f"| {name} | {peak / 1e6:,.0f} MB |")
