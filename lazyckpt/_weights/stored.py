"""A checkpoint's tensors as a scheme sees them: it takes those that store a weight, and gives the weight."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._engine.fill import fetch
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Record

#: What a quantized layer holds for the sake of its inputs and outputs, which an unquantized one does not round.
_OF_ACTIVATIONS = (
    *(f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point", "global_scale")),
    *("activation_scale", "input_scale_ub", "scale_input"),
    *("k_scale", "v_scale", "kv_scale"),  # of the cache, which some quantizers keep with the projection
)
_OF_ATTENTION = tuple(f".{of}_{kind}" for of in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point"))
_OF_CACHE = (".k_proj.k_bias", ".v_proj.v_bias")  # Model Optimizer's offsets
#: The layers that GPT-2 and its kin store as (inputs, outputs). transformers calls them `Conv1D`.
CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_MAX_READ = 1 << 16  # bytes, of a tensor that only describes another


class QuantizedTensors:
    def __init__(self, records: Mapping[str, Record], dtype: DType, model_type: object) -> None:
        self.records = records
        #: The type to give weights in.
        self.dtype = dtype
        self._model_type = model_type
        self._taken: set[str] = set()
        self._given: dict[str, tuple[str, Record]] = {}

    def stems(self, ending: str) -> list[str]:
        """The names that have this ending, with the ending removed."""
        return [name.removesuffix(ending) for name in self.records if name.endswith(ending)]

    def blame(self, name: str) -> blame:
        return blame(self.records[name].file, name)

    def take(self, name: str, *types: str) -> Record:
        """Take a tensor out of the result. If any types are named, it must be of one of them."""
        if (record := self.records.get(name)) is None:
            raise CheckpointError(f"it cannot be dequantized without {name!r}; select or rename after dequantizing")
        if types and record.dtype.name not in types:
            raise FormatError(f"{name!r} is {record.dtype.name}, where the config implies {' or '.join(types)}")
        self._taken.add(name)
        return record

    def take_if_there(self, name: str) -> Record | None:
        return self.take(name) if name in self.records else None

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        """Take some small tensors, and read them now, in one plan."""
        records = [self.take(name) for name in names]
        for name, record in zip(names, records):
            if record.nbytes > _MAX_READ:
                raise FormatError(f"{name!r} has the shape {record.shape}, and is too large to describe a weight")
        arrays = fetch([(record, record.box) for record in records], names[0]) if names else []
        return (array.view(record.dtype.numpy) for array, record in zip(arrays, records))

    def give(self, name: str, weight: Record, in_place_of: str) -> None:
        if name != in_place_of and name in self.records:
            raise FormatError(f"the checkpoint has {name!r} both as it is and quantized")
        self._given[in_place_of] = name, weight
        layer = name[: name.rfind(".") + 1]
        self._taken.update(start + ending for start in (layer, f"{name}_") for ending in _OF_ACTIVATIONS)

    def drop_input_scales(self) -> None:
        """Drop the scales of inputs also for layers whose weights are not quantized."""
        for layer in self.stems(".weight"):
            self._taken.update(f"{layer}.{end}" for end in _OF_ACTIVATIONS if "input" in end)

    def drop_attention_scales(self) -> None:
        """Drop the scales of a quantized cache of keys and values."""
        self._taken.update(name for name in self.records if name.endswith(_OF_ATTENTION + _OF_CACHE))

    def is_conv1d(self, layer: str) -> bool:
        """Whether the unquantized model has this layer's weight transposed."""
        return self._model_type in _CONV1D_MODELS and layer.rstrip(".").rpartition(".")[2] in CONV1D_LAYERS

    def weights(self) -> list[str]:
        """The names of the weights that have been given."""
        return [name for name, _ in self._given.values()]

    def result(self) -> dict[str, Record]:
        kept = (item for item in self.records.items() if item[0] in self._given or item[0] not in self._taken)
        return dict(self._given.get(name, (name, record)) for name, record in kept)
