"""Dense into vLLM's Llama, beside vLLM's own loaders. It runs in the environment that `.ci/vllm-env` makes."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import inputs
from benchmarks.harness import Entrant, race

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".ci/vllm/bin/python"


def run(turns: int) -> None:
    if PYTHON.exists():
        subprocess.run([PYTHON, "-m", "benchmarks.serving", str(turns)], cwd=ROOT, check=True)
    else:
        print("\nThe races in vLLM are skipped: run .ci/vllm-env first.")


class Loaders:
    """Each turn fills a new model, which is built before the clock starts."""

    def __init__(self, config: Any) -> None:
        self._config, self._model = config, None

    def build(self) -> None:
        from vllm.model_executor.model_loader.utils import initialize_model

        self._config.compilation_config.static_forward_context.clear()  # which has the last model's layers
        self._model = initialize_model(self._config)

    def load(self, load_format: str, url: str = "", **extra: Any) -> Any:
        from vllm.model_executor.model_loader import get_model_loader

        model, self._model = self._model, None
        self._config.model_config.model_weights = url  # where vLLM puts a model argument that is in a bucket
        settings = replace(self._config.load_config, load_format=load_format, model_loader_extra_config=extra)
        with mock.patch.dict(os.environ):  # Run:ai's loader leaves its settings there
            get_model_loader(settings).load_weights(model, self._config.model_config)
        return model

    def entrant(self, name: str, load_format: str, **options: Any) -> Entrant:
        return Entrant(name, partial(self.load, load_format, **options), before=self.build)


def main(turns: int, scratch: Path) -> None:
    from benchmarks.pretrained import URL, dense_llama
    from benchmarks.remote import shaped
    from tests.integrations.vllm import engine

    dense, folder = dense_llama(), scratch / "model"
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(dense / "model.safetensors")
    stated = json.loads((dense / "config.json").read_text()) | {"architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(stated))
    inputs.warm(dense / "model.safetensors")
    engine.join(0, 1, scratch)
    with engine.configured(folder, "auto", None, "alone") as config:
        loaders = Loaders(config)
        loaders.build()
        expected = inputs.digest(loaders.load("auto").named_parameters())

        def is_right(model: Any) -> bool:
            return inputs.digest(model.named_parameters()) == expected

        entrants = [loaders.entrant("lazyckpt", "lazyckpt"), loaders.entrant("vLLM's default loader", "auto")]
        race("Dense into vLLM's Llama, from a cached file", entrants, is_right, turns, inputs.DENSE_ROOM)
        entrants = [
            loaders.entrant("lazyckpt", "lazyckpt", source=URL),
            loaders.entrant("`runai_streamer`", "runai_streamer", url=URL),
            loaders.entrant("`runai_streamer`, concurrency 32", "runai_streamer", url=URL, concurrency=32),
        ]
        with shaped():
            race("Dense into vLLM's Llama, from shaped S3", entrants, is_right, turns, inputs.DENSE_ROOM)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), Path(scratch))
