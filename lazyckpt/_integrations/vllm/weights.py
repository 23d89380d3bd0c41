"""The checkpoints that one of vLLM's models is loaded from."""

import json
import os
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch.nn import Module
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import open
from lazyckpt._integrations.vllm.settings import Settings
from lazyckpt._model.config import quantization_of
from lazyckpt._model.transformers_names import as_saved
from lazyckpt._modules.state import as_unread
from lazyckpt._storage.urls import share_options

#: The model argument that each model was first loaded with. A reload's `weights_path` shows only as a change of it.
_first_paths: "WeakKeyDictionary[Module, str]" = WeakKeyDictionary()


class ModelWeights:
    """The files stay open for as long as anything refers to them, since vLLM may keep a tensor to load it later."""

    def __init__(self, loader: Any, model_config: Any, model: Module | None) -> None:
        """`model` is `None` if it has yet to be built."""
        self._loader, self.model_config = loader, model_config
        self.settings = _settings_for(loader.settings, model_config, model)
        self.shows_progress: bool = loader.load_config.use_tqdm_on_load
        self._view: Checkpoint | None = None

    def view(self, model: Module | None) -> Checkpoint:
        """The model's main checkpoint."""
        if self._view is None:
            config = self.model_config
            patterns = getattr(model, "allow_patterns_overrides", None)
            own = self._loader.Source(config.model, config.revision, allow_patterns_overrides=patterns)
            stated = self._stated_config()
            view = self.settings.view(self.settings.source or self._files_of(own), config.dtype, stated)
            with blame(table_of(view).provenance.name):
                _check_quantization(view, stated, self.settings)
            self._view = view
        return self._view

    def unread(self, model: Module, local_experts: set[int] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Open the checkpoints, and give what a model's `load_weights` takes."""
        _first_paths.setdefault(model, self.model_config.model)
        view = self.view(model)
        state = as_unread(view)
        if view.format not in ("safetensors", "sharded"):  # vLLM knows a model by the names that it is published with
            state = as_saved(state, self._stated_config())
        parts = [(state, "", getattr(model, "is_unused_checkpoint_weight", None))]
        for source in getattr(model, "secondary_weights", ()):
            parts.append((as_unread(open(self._files_of(source))), source.prefix, source.is_unused_weight))
        # By name, as safetensors has it: a reload holds each layer that has begun until the rest of it has come.
        # None is kept here, since one that vLLM computes with keeps its values.
        return (
            (prefix + name, state.pop(name))
            for state, prefix, is_unused in parts
            for name in sorted(state)
            if not (is_unused and is_unused(name)) and not should_skip_weight(name, local_experts)
        )

    def reconcile_tying(self) -> None:
        """Before the model is built, give it a head of its own if the config ties one that the checkpoint has.

        vLLM does the same, and ties them again if they prove equal. But it looks only in the model's own safetensors.
        """
        config = self.model_config
        claims_tie = config.word_embeddings_untied_by_checkpoint or getattr(config.hf_config, "tie_word_embeddings", 0)
        if claims_tie and config.runner_type != "draft":
            has_head = any(name.endswith("lm_head.weight") for name in self.view(None))
            config.word_embeddings_untied_by_checkpoint = has_head
            config.hf_config.tie_word_embeddings = config.hf_config.get_text_config().tie_word_embeddings = not has_head
            if self.settings.source is None:
                self._view = None  # the model may choose among its own files

    def _stated_config(self) -> dict[str, Any]:
        return json.loads(self.model_config.hf_config.to_json_string())

    def _files_of(self, source: Any) -> str | list[str]:
        """The safetensors that the default loader would read, once it has downloaded them, or else their folder."""
        path, patterns = source.model_or_path, source.allow_patterns_overrides
        try:
            folder, files, are_safetensors, _ = self._loader._prepare_weights(
                path, source.subfolder, source.revision, source.fall_back_to_pt, patterns
            )
        except RuntimeError:  # it knows none of the files
            if patterns or not os.path.isdir(path):
                raise
            return os.path.join(path, source.subfolder or "")
        if not are_safetensors and not patterns:
            return folder
        return files[0] if len(files) == 1 else sorted(files)


def _settings_for(settings: Settings, model_config: Any, model: Module | None) -> Settings:
    """vLLM passes on the same settings for a draft model, and for a reload from another path."""
    path = model_config.model
    if model_config.runner_type == "draft":
        speculation = get_current_vllm_config().speculative_config
        if not speculation or not (speculation.draft_load_config or speculation.target_model_config.model == path):
            return Settings()
    if model is None or _first_paths.get(model, path) == path:
        return settings
    _first_paths[model] = ""  # from now on, the first path too can only have come as a `weights_path`
    if settings.deltas or settings.lora is not None:
        raise ValueError(f"`deltas` and `lora` were given for other weights than {path!r}, so it cannot be reloaded")
    options = dict(settings.open_options)
    if isinstance(settings.source, str) and not share_options(settings.source, path):
        options.pop("storage_options", None)
    is_on_hub = "://" not in path and not os.path.exists(path)
    return replace(settings, source=None if is_on_hub else path, open_options=options)


def _check_quantization(view: Checkpoint, stated: dict[str, Any], settings: Settings) -> None:
    """vLLM builds its layers from the model argument's config, and would take any codes for the ones it expects."""
    expected = quantization_of(stated)
    if settings.dequantize and expected:
        raise CheckpointError(
            "it is to be dequantized, but the model's config is quantized; name the unquantized model, or pass "
            """--hf-overrides '{"quantization_config": null}'"""
        )
    if settings.source is None or not (config := view.config):
        return
    ours, theirs = ((each or {}).get("quant_method") for each in (quantization_of(config), expected))
    if ours and ours != theirs:
        raise CheckpointError(
            f"it is quantized by {ours}, and the model's config {f'says {theirs}' if theirs else 'is not quantized'}; "
            'name a model that is quantized alike, or pass "dequantize": true with an unquantized one'
        )
