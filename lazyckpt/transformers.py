"""transformers' `from_pretrained`, for every format and source."""

from typing import Any as _Any

from lazyckpt._base.errors import require as _require

__all__ = ["from_pretrained"]


def from_pretrained(
    cls: _Any,
    source: _Any,
    *,
    offload: int | str | None = None,
    dequantize: bool = False,
    lora: _Any = None,
    strict: bool = True,
    copy: bool = True,
    **options: _Any,
) -> _Any:
    """Load what `cls.from_pretrained` would, with no copy of the weights on disk.

    `cls` is a model, tokenizer, processor or configuration class of transformers, Auto or concrete. `source` is
    whatever `lazyckpt.open` takes, or a `Checkpoint`. The configuration and the other small files come from beside
    the weights. No code from the source is run unless `trust_remote_code=True` is passed.

    `offload` is a memory budget, within which the weights are read as the model runs. `dequantize` gives the
    unquantized model of a quantized checkpoint, and the adapter `lora` is then merged in. `strict=False` allows layers
    that the checkpoint does not fill. With `copy=False` the weights are maps of a local file where they can be.
    `options` are those of `lazyckpt.open` and of `cls.from_pretrained`.
    """
    transformers = _require("transformers", "transformers")
    from lazyckpt._integrations.source import ModelSource, take_open_options

    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(f"expected a class of transformers, such as AutoModel, and then the source; not {cls!r}")
    _refuse_other_library(cls)
    open_options = take_open_options(source, options)
    options["trust_remote_code"] = bool(options.get("trust_remote_code"))  # for `None`, transformers would ask
    with ModelSource(source, options.pop("subfolder", None) or "", open_options) as opened:
        if issubclass(cls, transformers.PreTrainedModel) or hasattr(cls, "from_config"):
            from lazyckpt._integrations.transformers.loading import Loading, load_model

            return load_model(cls, opened, Loading(offload, dequantize, lora, strict, copy), open_options, options)
        if offload is not None or not copy or (dequantize and lora is None):
            raise TypeError(f"offload=, copy= and dequantize= are for models, and {cls.__name__} is not one")
        if lora is not None:  # an adapter may bring a tokenizer, and change the config
            opened.use_files_of(opened.weights(None, None, None).dequantize().merge_lora(lora))
        from lazyckpt._integrations.transformers.tokenizer import load_small

        return load_small(cls, opened, options)


def _refuse_other_library(cls: type) -> None:
    libraries = {each.__module__.partition(".")[0] for each in cls.__mro__}
    if "transformers" in libraries:
        return
    advice = "lazyckpt.open(source).load_into(model) fills a model of any class"
    if "diffusers" in libraries:
        advice = "use lazyckpt.diffusers.from_pretrained"
    elif "peft" in libraries:
        advice = "pass the base model's class and source, and the adapter as lora="
    raise TypeError(f"{cls.__name__} is not a class of transformers; {advice}")
