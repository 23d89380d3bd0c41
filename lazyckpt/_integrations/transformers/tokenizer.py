"""`from_pretrained` for what has no weights: a tokenizer, a processor or a configuration."""

from typing import Any

import transformers

from lazyckpt._integrations.source import ModelSource
from lazyckpt._model.names import MODEL_FILES


def load_small(cls: Any, source: ModelSource, options: dict[str, Any]) -> Any:
    with_code = options["trust_remote_code"]
    if issubclass(cls, transformers.PreTrainedConfig | transformers.GenerationConfig):
        del options["trust_remote_code"]  # these have no code to run, and would warn of it
    if issubclass(cls, transformers.PreTrainedConfig | transformers.AutoConfig):
        path: str | None = source.config_path(with_code)
    elif issubclass(cls, transformers.GenerationConfig):
        path = source.local_copy(MODEL_FILES, with_code=False)
    else:
        path = source.local_copy(None, with_code)
        source.keep_copy()
    if path is None:
        raise ValueError(f"{source.name} is in no folder, so it has no files for {cls.__name__}; pass a path or URL")
    result = cls.from_pretrained(path, **options)
    main = result[0] if isinstance(result, tuple) else result
    for each in (main, getattr(main, "tokenizer", None)):
        if getattr(each, "name_or_path", None) == path:
            each.name_or_path = source.name  # type: ignore[union-attr]
    return result
