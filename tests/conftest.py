import itertools

import pytest
import torch

from tests.clouds import azure, azurite, gcs  # noqa: F401
from tests.servers import s3, s3_server, s3_tls, s3_tls_server  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long or download models")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def saved(tmp_path):
    """Saves an object with torch and gives the path."""
    numbers = itertools.count()

    def save(obj, **options):
        path = tmp_path / f"model{next(numbers)}.pt"
        torch.save(obj, path, **options)
        return path

    return save


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real language model."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"],
        )
    except Exception as error:
        pytest.skip(f"HuggingFaceTB/SmolLM2-135M-Instruct cannot be fetched: {type(error).__name__}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
