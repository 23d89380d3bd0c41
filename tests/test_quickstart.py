import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

QUICKSTART = Path(__file__).parent.parent / "docs" / "quickstart.py"
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.mark.parametrize("own_file", [False, True])
def test_it_reads_a_small_part_without_torch(saved, own_file):
    path = [saved([torch.ones(10_000, dtype=torch.bfloat16) for _ in range(20)])] if own_file else []
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, QUICKSTART, *path], text=True)
    read, size = (
        int(n.replace(",", "")) for n in re.search(r"Read (\S+) bytes of the file's (\S+)\.", output).groups()
    )
    assert size / 10 < read < size / 4
