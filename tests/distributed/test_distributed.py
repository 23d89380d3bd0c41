import json

import pytest
import torch

from tests.distributed import ranks
from tests.distributed.launching import run_ranks


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_each_rank_reads_its_own_shard(tmp_path, size):
    torch.save(ranks.build().state_dict(), tmp_path / "model.pt")
    assert run_ranks(lambda rank: ["-m", "tests.distributed.ranks", tmp_path, rank, size], size) == [0] * size
    for rank in range(size):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert 1 <= report["fsdp cpu"] == report["fsdp meta"] < 1.1
        assert report["tensor_parallel meta"] < 1.6  # one matrix is split by columns, and costs its span
        assert "holds no part" in report["partial"]
