"""The class that vLLM is given.

Every vLLM that finds lazyckpt installed imports this module. So all else is imported only once the format is chosen.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from lazyckpt._integrations.vllm.weights import ModelWeights


class LazyckptModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """The default loader that it extends finds and downloads a model's own files."""

    def __init__(self, load_config: Any) -> None:
        from lazyckpt._integrations.vllm.settings import parse_settings

        self.settings = parse_settings(load_config.model_loader_extra_config)
        self._opened: ModelWeights | None = None
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))

    def _open(self, model_config: Any, model: "Module | None") -> "ModelWeights":
        from lazyckpt._integrations.vllm.weights import ModelWeights

        return ModelWeights(self, model_config, model)

    def download_model(self, model_config: Any) -> None:
        if self.settings.source is None:
            super().download_model(model_config)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> "Module":
        self._opened = self._open(model_config, None)
        try:
            self._opened.reconcile_tying()
            return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        finally:
            self._opened = None

    def load_weights(self, model: "Module", model_config: Any) -> None:
        from lazyckpt._integrations.vllm.loading import load

        self._init_ep_weight_filter(model, model_config)
        load(model, self._opened or self._open(model_config, model), self.local_expert_ids)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: "Module", *, is_checkpoint_format: bool = True
    ) -> None:
        from lazyckpt._integrations.vllm.loading import reload

        if is_checkpoint_format:
            reload(model, self._open(model_config, model), self.load_config.device or vllm_config.device_config.device)
        else:
            super().reload_model(vllm_config, model_config, model, is_checkpoint_format=False)

    def get_all_weights(self, model_config: Any, model: "Module") -> "Iterator[tuple[str, Tensor]]":
        return self._open(model_config, model).unread(model)
