import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.api import ranks


@pytest.mark.parametrize("size", [2, 3])
def test_each_rank_reads_its_own_shard(tmp_path, size):
    torch.save(ranks.build().state_dict(), tmp_path / "model.pt")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = []
        for rank in range(size):
            command = [sys.executable, "-m", "tests.api.ranks", str(tmp_path), str(rank), str(size)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2])))
            stack.callback(processes[-1].kill)
        assert [process.wait(300) for process in processes] == [0] * size
    for rank in range(size):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert 1 <= report["fsdp cpu"] == report["fsdp meta"] < 1.1
        assert report["tensor_parallel meta"] < 1.6  # one matrix is split by columns, and costs its span
        assert "holds no part" in report["partial"]
