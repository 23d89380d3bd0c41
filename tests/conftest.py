import itertools

import pytest
import torch

from tests.servers import s3, s3_server  # noqa: F401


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
