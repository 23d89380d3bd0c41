"""Open a checkpoint, load a part of it, and see how little was read.

python docs/quickstart.py          makes a small model to read
python docs/quickstart.py PATH     reads yours
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import lazyckpt


def save_small_model(folder: str) -> str:
    rng = np.random.default_rng(0)
    layers = [{"weight": rng.random((512, 512), np.float32), "bias": np.zeros(512, np.float32)} for _ in range(16)]
    (path,) = lazyckpt.save({"layers": layers}, Path(folder) / "model.safetensors")
    return path


def look_into(path: str) -> None:
    with lazyckpt.open(path) as checkpoint:
        print(f"{path} holds {len(checkpoint):,} tensors. Opening it read {checkpoint.stats.bytes_read:,} bytes.")

        first = list(checkpoint)[: max(1, min(4, len(checkpoint) // 4))]
        for name, array in checkpoint.select(*first).load().items():
            print(f"  loaded {name}: {array.dtype} {array.shape}")

        if checkpoint.format == "sharded" or not Path(path).is_file():
            size = f"the tensors' {checkpoint.nbytes:,}"
        else:
            size = f"the file's {Path(path).stat().st_size:,}"
        print(f"Read {checkpoint.stats.bytes_read:,} bytes of {size}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            look_into(sys.argv[1] if len(sys.argv) > 1 else save_small_model(scratch))
        except (lazyckpt.CheckpointError, OSError) as error:
            sys.exit(str(error))
