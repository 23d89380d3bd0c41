import os

import pytest
import torch

from lazyckpt._base.tuning import tuning
from tests.endpoint import Endpoint, Hub
from tests.servers import aim_at


@pytest.fixture
def folder(tmp_path):
    """What `endpoint` serves as the bucket named models."""
    (path := tmp_path / "served" / "models").mkdir(parents=True)
    return path


@pytest.fixture(scope="session")
def lasting_endpoint():
    """One address for all tests, since a new one needs a new botocore client, which is slow to make."""
    with Endpoint(os.devnull) as server:
        yield server


@pytest.fixture
def endpoint(lasting_endpoint, folder, monkeypatch):
    monkeypatch.setattr(tuning, "first_retry_pause", 0.001)
    aim_at(lasting_endpoint.url, monkeypatch)
    lasting_endpoint.reset(folder.parent)
    yield lasting_endpoint
    lasting_endpoint.drop_connections()


@pytest.fixture
def hub(endpoint):
    """The Hub, whose main branch is `folder` and whose files come from `endpoint`."""
    with Endpoint(endpoint.root) as server:
        server.intercept = server.repository = Hub(endpoint, {"main": "models"})
        server.options = {"endpoint": server.url, "token": "hf_secrettoken"}
        yield server


@pytest.fixture
def weights(folder):
    """The tensors of `folder`/last.pt."""
    tensors = {"a": torch.randn(600, 500), "b": torch.randn(300, 400), "c": torch.arange(5)}
    torch.save(tensors, folder / "last.pt")
    return tensors
