"""`lazyckpt.torch.StorageReader` on two ranks. One launch runs all the cases of reader_ranks.py."""

import json

import pytest

from tests.distributed import reader_ranks
from tests.distributed.launching import run_ranks
from tests.endpoint import Endpoint

pytestmark = pytest.mark.slow
SIZE = 2


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    reader_ranks.write_inputs(folder)
    with Endpoint(folder) as server:
        statuses = run_ranks(lambda rank: ["-m", reader_ranks.__name__, folder, rank, SIZE, server.url], SIZE)
    assert statuses == [0] * SIZE
    return folder, server.log


@pytest.mark.parametrize("case", [case.__name__ for case in reader_ranks.CASES])
def test_on_every_rank(launch, case):
    failures = "".join(json.loads((launch[0] / f"{rank}.json").read_text())[case] for rank in range(SIZE))
    assert not failures, failures


@pytest.mark.parametrize("name", [f"{name}.safetensors" for name in reader_ranks.SPLITS])
def test_the_server_sends_the_file_once(launch, name):
    folder, log = launch
    assert 0.99 < sum(seen.sent for seen in log if seen.key == name) / (folder / name).stat().st_size <= 1.1
