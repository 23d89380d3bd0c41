"""The conventional names in a model's folder, beyond those of the weights, which `_formats/filenames.py` has."""

import re

from lazyckpt._formats import filenames
from lazyckpt._formats.filenames import FileKind, WeightsName, extensions_of, indexed_file, kind_of

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = filenames.PIPELINE_INDEX
MODEL_FILES = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)
#: Files in which a quantizer keeps its settings apart from the model's, each with the scheme that it implies.
QUANTIZER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
#: The files to ask for by name where a folder cannot be listed, as on a plain web server.
USUAL_FILES = (
    *MODEL_FILES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)

CODE_FOLDER = "custom_generate"
EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original")
TOOL_FOLDERS = (".git", ".cache", "__pycache__")
PROCESSOR_FOLDER = re.compile(r"additional_chat_templates|\w*(tokenizer|processor)\w*")
STATE_FOLDER = re.compile(r"checkpoint[-_]\d+|global_step_?\d+|optimizer(_\d+)?|pytorch_model_fsdp(_\d+)?")
#: The entries of a checkpoint that is a folder, besides the files and sub-folders that its tensors lead to.
FORMAT_STRUCTURE = re.compile(
    r"\.metadata|.+\.distcp|zarr\.json|\.z(array|attrs|group|metadata)|c|c?[\d.]+|latest|mp_rank_\w+"
    r"|zero_to_(fp32|torch)\.py"
    r"|_(CHECKPOINT_)?METADATA|_sharding|commit_success\.txt|array_metadatas|manifest\.ocdbt|ocdbt\.process_\d+|d"
)
#: A variant that differs from the plain weights only in its dtype, as in `model.fp16.safetensors`.
PRECISION = re.compile(r"b?fp?(16|32)")

#: For each standard stem, the stems under which other libraries keep the same weights.
_SAME_WEIGHTS = {
    "model": "model|pytorch_model|tf_model|flax_model|rust_model|openvino_model|consolidated",
    "diffusion_pytorch_model": "diffusion_pytorch_model|diffusion_flax_model|openvino_model|model",
    "adapter_model": "adapter_model",
}
_SHARD = r"-\d+-of-\d+"
# After the stem: a variant or a shard's number, an extension, and the ending of an index or a second file.
# OpenVINO keeps the graph of its weights in an XML file.
_ENDING = (
    rf"(\.{PRECISION.pattern}|\.\d+|{_SHARD}|\.\w+(?={_SHARD}|\.(bin|safetensors)))*"
    rf"\.({'|'.join(extensions_of(FileKind.WEIGHTS))}|xml)(\..+)?"
)


def is_copy_of(name: str, weights: WeightsName) -> bool:
    """Whether a file's name marks it as the same weights in another format, precision or sharding."""
    return re.fullmatch(f"({_SAME_WEIGHTS.get(weights.family, re.escape(weights.stem))}){_ENDING}", name) is not None


def is_settings_file(name: str) -> bool:
    """Whether a file may be a config or a part of a tokenizer or processor. Mistral adds a version, as in `.v3`."""
    return kind_of(re.sub(r"\.v\d+\Z", "", name)) is FileKind.SETTINGS and not indexed_file(name)


def is_plain_name(name: str) -> bool:
    """Whether a file of this name is not hidden, and stays within its folder."""
    return not name.startswith(".") and not re.search(r"[/\\:\0]", name)
