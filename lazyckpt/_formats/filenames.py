"""The meaning of file names in a model's folder, by the conventions of the Hugging Face libraries."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto


class FileKind(Enum):
    WEIGHTS = auto()
    PICKLE = auto()  # weights, or any other object
    DATA = auto()  # a rarer format, an archive or a compressed file
    MANIFEST = auto()  # a manifest of weights, or any other YAML
    SETTINGS = auto()  # a config, or a part of a tokenizer or processor
    DOCUMENT = auto()  # for people, or code


#: The package's one table of the extensions in a model's folder.
_EXTENSIONS = {
    FileKind.WEIGHTS: "safetensors sft bin pt pth ckpt gguf npz mega torsh h5 keras msgpack onnx onnx_data ot tflite "
    "nemo",
    FileKind.PICKLE: "pkl",
    FileKind.DATA: "npy mts hdf5 hdf pickle joblib dill distcp pt2 ptl pte jit torchscript ggml llamafile pb ort "
    "engine plan mlmodel mlpackage pdparams flax zip tar tgz gz bz2 xz zst lz4 7z rar",
    FileKind.MANIFEST: "yaml yml",
    FileKind.SETTINGS: "json txt jinja model spm tiktoken codes tokenizer vocab bpe src",
    FileKind.DOCUMENT: "md py png jpg log",
}
_KINDS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}

PIPELINE_INDEX = "model_index.json"

_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
_ADAPTER_STEM = "adapter_model"
_STANDARD_EXTENSIONS = ("safetensors", "bin")

_INDEX = re.compile(r"(?P<file>.+)\.index(?:\.(?P<variant>[^.]+))?\.json", re.IGNORECASE)
# What the trainers of transformers, accelerate and DeepSpeed save beside a model, to resume from.
_TRAINING_STATE = re.compile(
    r"(optimizer|optim|(lr_)?scheduler|(grad_)?scaler|sampler|rng_state|random_states|dl_state_dict|training_args"
    r"|custom_checkpoint|\w+_optim_states)([_-]\d+)*\.(bin|pt|pth|pkl|safetensors)|trainer_state\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class WeightsName:
    """The parts of `model.fp16.safetensors`, which are also those of `model.safetensors.index.fp16.json`."""

    stem: str
    variant: str  # empty if there is none
    extension: str

    @classmethod
    def parse(cls, name: str) -> "WeightsName":
        name = indexed_file(name) or name
        stem, dot, extension = name.rpartition(".")
        if not dot:
            return cls(name, "", "")
        stem = re.sub(r"-\d{5}-of-\d{5}\Z", "", stem) if extension == "gguf" else stem  # the first part opens all
        first, _, variant = stem.partition(".")
        if first in (*_MODEL_STEMS, _ADAPTER_STEM) and re.fullmatch(r"\w+", variant):
            return cls(first, variant, extension)
        return cls(stem, "", extension)

    @property
    def is_standard(self) -> bool:
        return self.stem in (*_MODEL_STEMS, _ADAPTER_STEM) and self.extension in _STANDARD_EXTENSIONS

    @property
    def is_adapter(self) -> bool:
        return self.stem == _ADAPTER_STEM

    @property
    def family(self) -> str:
        """The stem, whatever the format: transformers has one for safetensors and another for torch files."""
        return "model" if self.stem == "pytorch_model" else self.stem

    @property
    def file(self) -> str:
        return ".".join(filter(None, (self.stem, self.variant, self.extension)))

    @property
    def index(self) -> str:
        return ".".join(filter(None, (self.stem, self.extension, "index", self.variant, "json")))


def indexed_file(name: str) -> str | None:
    """The name that an index's shards would have as one file. `None` if `name` is not that of an index."""
    match = _INDEX.fullmatch(name)
    if match is None or not match["variant"]:
        return match and match["file"]
    stem, dot, extension = match["file"].rpartition(".")
    return f"{stem}.{match['variant']}.{extension}" if dot else None


def names_by_rank(variant: str = "", adapter: bool = False) -> list[str]:
    """The standard names of one set of weights, in the order in which readers look for them."""
    stems = (_ADAPTER_STEM,) if adapter else _MODEL_STEMS
    choices = [WeightsName(stem, variant, extension) for extension in _STANDARD_EXTENSIONS for stem in stems]
    return [name for choice in choices for name in (choice.file, choice.index)]


def standard_names(names: Collection[str] | None) -> list[str]:
    """The standard names among a folder's files, best first. With `None`, the names to try in an unlisted folder."""
    if names is None:
        return names_by_rank() + names_by_rank(adapter=True)
    found = [name for name in names_by_rank() if name in names]
    if not found:
        parsed = (WeightsName.parse(name) for name in names if name.startswith(_MODEL_STEMS))
        variants = {each.variant for each in parsed if each.is_standard}
        if len(variants) > 1:
            return []  # the choice is the user's
        found = [name for variant in variants for name in names_by_rank(variant) if name in names]
    return found or [name for name in names_by_rank(adapter=True) if name in names]


def weights_in(names: Collection[str]) -> WeightsName | None:
    """The standard name of the weights in a folder of these files. Of several variants, it is the plain name."""
    if found := standard_names(names):
        return WeightsName.parse(found[0])
    parsed = [name for name in map(WeightsName.parse, sorted(names)) if name.is_standard]
    return WeightsName(parsed[0].stem, "", parsed[0].extension) if parsed else None


def preferred_to(entry: str, names: Collection[str], is_default: bool) -> list[str]:
    """The names in a folder that a reader would open in place of `entry`.

    A reader that is asked for a variant or an adapter passes over other weights, so those count only if `entry`
    `is_default`: meant as what the folder itself opens as.
    """
    own = WeightsName.parse(entry)
    ranked = names_by_rank(own.variant, own.is_adapter) if own.is_standard else []
    if is_default:
        ranked = [*standard_names({*names, entry}), *ranked]
    preferred = dict.fromkeys(ranked[: ranked.index(entry)] if entry in ranked else ranked)
    if is_default and not own.is_adapter:
        # transformers and diffusers each look for their own stem alone, and a pipeline's weights are in sub-folders.
        preferred |= dict.fromkeys(name for name in names_by_rank() if WeightsName.parse(name).family != own.family)
        preferred[PIPELINE_INDEX] = None
    return [name for name in preferred if name in names]


def kind_of(name: str) -> FileKind | None:
    """The kind of file that a name's extension stands for, if the extension is known."""
    stem, _, extension = name.rpartition(".")
    return _KINDS.get(extension.lower()) if stem else None


def extensions_of(kind: FileKind) -> list[str]:
    return _EXTENSIONS[kind].split()


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None


def looks_like_a_file(name: str) -> bool:
    """Whether the extension is that of weights or an archive, as against the end of a folder's `Qwen2.5-0.5B`."""
    return kind_of(name) in (FileKind.WEIGHTS, FileKind.PICKLE, FileKind.DATA, FileKind.MANIFEST)


def looks_like_weights(name: str) -> bool:
    return kind_of(indexed_file(name) or name) in (FileKind.WEIGHTS, FileKind.PICKLE) and not is_training_state(name)


def is_companion(name: str) -> bool:
    """Whether a file is hidden, or is of a kind that goes with weights. Skipping these saves a read of each."""
    return name.startswith(".") or kind_of(name) in (FileKind.MANIFEST, FileKind.SETTINGS, FileKind.DOCUMENT)
