"""`group=`, over gloo. Starting ranks is slow, so one launch runs all the cases of group_ranks.py."""

import json

import pytest

from tests.distributed import group_ranks
from tests.distributed.launching import run_ranks
from tests.endpoint import Endpoint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
SIZE = 3


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    group_ranks.write_inputs(folder)
    with Endpoint(folder) as server:
        statuses = run_ranks(lambda rank: ["-m", "tests.distributed.group_ranks", folder, rank, SIZE, server.url], SIZE)
    return folder, server.log, statuses


@pytest.mark.parametrize("case", group_ranks.CASES)
def test_on_every_rank(launch, case):
    reports = [json.loads((launch[0] / f"{rank}.json").read_text()) for rank in range(SIZE)]
    failures = "".join(report.get(case, "it did not finish\n") for report in reports)
    assert not failures, failures


def test_the_ranks_exit(launch):
    assert launch[2] == [0] * SIZE


@pytest.mark.parametrize("name", ["replicas.safetensors", "replicas.pt", "columns.safetensors", "rows.safetensors"])
def test_the_server_sends_the_file_once(launch, name):
    folder, log, _ = launch
    assert 0.99 < sum(seen.sent for seen in log if seen.key == name) / (folder / name).stat().st_size <= 1.1
