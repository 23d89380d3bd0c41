"""What an adapter changes besides the weights: the model's config, tokenizer, chat template and processor."""

import re
from collections.abc import Mapping

from lazyckpt._base.errors import CheckpointError
from lazyckpt._base.warnings import warn
from lazyckpt._model.config import Config, parse_config, untied, with_vocabulary_size
from lazyckpt._model.files import Model
from lazyckpt._model.names import ADAPTER_CONFIG
from lazyckpt._storage.source import Source
from lazyckpt._weights.lora.settings import LoraSettings
from lazyckpt._weights.lora.target import EMBEDDING, HEAD, TASK_HEAD, Records, Target

_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.json|(vocab|merges)\.txt|[^/]+\.(model(\.v\d+)?|tiktoken|spm)")
_TOKENIZER = re.compile(rf"{_VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens|normalizer)\.json")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+")
_PROCESSOR = re.compile(r"\w*processor_config\.json|\w*(tokenizer|processor)\w*/.+")


def config_for(base: Model, target: Target, changes: Records, settings: LoraSettings, is_untied: bool) -> Config | None:
    """The config of the merged model. `None` if it is the base's."""
    if (config := base.files.config) is None:
        return None
    if is_untied and (target.loaded is None or target.loaded.can_untie):
        config = untied(config)
    before = {name: stored.shape if (stored := target.get(name)) else None for name in changes}
    differing = [name for name, record in changes.items() if record.shape != before[name]]
    sizes = {
        (old[0], changes[name].shape[0]) for name in filter(EMBEDDING.fullmatch, differing) if (old := before[name])
    }
    for old_size, new_size in sizes:
        config = with_vocabulary_size(config, old_size, new_size)
        for name in () if settings.head_class else filter(HEAD.fullmatch, [*target.records, *changes]):
            if (changes.get(name) or target.records[name]).shape[0] == old_size:
                raise CheckpointError(f"the adapter has an embedding of {new_size:,} tokens, but no {name!r} to match")
    differing = [name for name in differing if not any(changes[name].shape[:1] == (size,) for _, size in sizes)]
    if settings.head_class and (head := [name for name in differing if TASK_HEAD.fullmatch(name)]):
        config = _with_head(config, settings.head_class, {name: changes[name] for name in head})
    elif unknown := [name for name in differing if before[name] or not HEAD.fullmatch(name)]:
        message = f"the adapter brings a new {unknown[0]!r}; the model's class and labels in config.json may not fit it"
        warn(message, stacklevel=4)
    return None if config == base.files.config else config


def _with_head(config: Config, class_ending: str, head: Records) -> Config:
    """A copy that names the class for the task, and has as many labels as the head."""
    changed = dict(config)
    if classes := config.get("architectures"):
        changed["architectures"] = [re.sub(r"(For[A-Z]\w+|(LMHead)?Model)$", class_ending, name) for name in classes]
    count = min(record.shape[0] for record in head.values() if record.shape)  # a layer before the last is wider
    if count != len(config.get("id2label") or range(config.get("num_labels", 2))):
        changed.pop("num_labels", None)
        changed["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        changed["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return changed


def files_for(base: Model, adapter: Model) -> tuple[dict[str, Source], dict[str, str]]:
    """The adapter's files that replace the base's, and the base's files that have to go, each with the reason."""
    dropped = {ADAPTER_CONFIG: "an adapter, which would be applied on top of the merged one"}
    if not adapter.files.settings_files([ADAPTER_CONFIG]):  # the other files in a lone LoRA's folder are not its own
        return {}, dropped
    beside = adapter.files.settings_files()
    files = {p: file for p, file in beside.items() if any(k.fullmatch(p) for k in (_TOKENIZER, _TEMPLATE, _PROCESSOR))}
    stale = {path: file for path, file in base.files.settings_files().items() if path not in files} if files else {}
    if any(map(_VOCABULARY.fullmatch, files)):
        dropped |= dict.fromkeys(filter(_TOKENIZER.fullmatch, stale), "the adapter has its own tokenizer")
    if any(map(_TEMPLATE.fullmatch, files)) or _has_key(files, "tokenizer_config.json", "chat_template"):
        dropped |= dict.fromkeys(filter(_TEMPLATE.fullmatch, stale), "the adapter has its own chat template")
    # transformers prefers the settings that are nested in this file to those in a file of their own.
    if "preprocessor_config.json" in files and _has_key(stale, "processor_config.json", "image_processor"):
        dropped["processor_config.json"] = "the adapter has its own processor"
    return files, dropped


def _has_key(files: Mapping[str, Source], path: str, key: str) -> bool:
    return path in files and bool(parse_config(files[path]).get(key))
