"""A LoRA for a pipeline: each component's part of it, under that component's names."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.messages import listed
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._integrations.diffusers.weights import as_lazy
from lazyckpt._modules.state import stand_in
from lazyckpt._modules.unread import Unread
from lazyckpt._tensor.tensor import record_of
from lazyckpt._weights.lora.adapter import rank_of, sorted_tensors

_KOHYA_TEXT_ENCODER = re.compile(r"lora_te(\d?)_")
_START = re.compile(r"\A(lora_(unet|transformer)_|(unet|transformer|diffusion_model|base_model\.model)\.)")
_END = re.compile(r"\.(lora[_.].*|alpha|dora_scale)\Z")
_FACTORS = (("lora_down", "lora_up"), ("lora_A", "lora_B"))


class Lora(NamedTuple):
    tensors: Checkpoint
    scale: float
    #: For the part that belongs to the UNet or the transformer, the pipeline's class, which converts other layouts.
    converter: Any = None

    @property
    def name(self) -> str:
        return table_of(self.tensors).provenance.name

    def parts(self, components: Collection[str], pipeline: Any) -> "dict[str, Lora]":
        """The part for each component that has one."""
        denoiser = "unet" if "unet" in components else "transformer"
        names = defaultdict(list)
        for name in self.tensors:
            names[_component(name, components) or denoiser].append(name)
        with blame(self.name):
            if not names:
                raise CheckpointError("the LoRA has no tensors")
            for component in names.keys() - set(components):
                raise CheckpointError(f"{names[component][0]!r} is for a {component}, and this pipeline has none")
        converter = pipeline if hasattr(pipeline, "lora_state_dict") else None
        return {
            component: Lora(_only(self.tensors, own), self.scale, converter if component == denoiser else None)
            for component, own in names.items()
        }

    def fits(self, names: Collection[str]) -> bool:
        """Whether each of its layers is a module that these weights belong to, maybe below a prefix."""
        modules = [name.split(".")[:-1] for name in names]
        endings = {"_".join(words[start:]) for words in modules for start in range(len(words))}
        return all(_END.sub("", _START.sub("", name)).replace(".", "_") in endings for name in self.tensors)

    def merged(self, weights: Checkpoint, dtype: torch.dtype | None, config: Any = None) -> Checkpoint:
        """`dtype` and `config` are the model's. Narrower weights are cast first, so that the sum is rounded once."""
        if dtype is not None:
            types = {name: record_of(lazy).dtype for name, lazy in weights.items()}
            narrow = [name for name, each in types.items() if each.is_float and each.itemsize < dtype.itemsize]
            weights = weights.replace({name: weights[name].astype(dtype) for name in narrow})
        with blame(self.name):
            tensors = self.tensors if self.converter is None or self.fits(weights) else self._converted(config)
            return weights.merge_lora(tensors, scale=self.scale)

    def _converted(self, config: Any) -> Checkpoint:
        """The tensors under diffusers' names. Its converters drop what they do not know, so their use is tracked."""
        given: dict[str, Any] = {name: stand_in(lazy) for name, lazy in self.tensors.items()}
        had_alphas = _fold_alphas(self.tensors, given)
        try:
            result = self.converter.lora_state_dict(dict(given), unet_config=config)
        except (LookupError, ValueError, AssertionError) as error:
            raise CheckpointError(
                f"its names, such as {next(iter(given))!r}, are not the model's, and diffusers could not convert "
                f"them for {self.converter.__name__}: {error!r:.500}"
            ) from error
        state = result[0] if isinstance(result, tuple) else result
        kept = set(map(id, state.values()))
        lost = [
            n for n, each in given.items() if isinstance(each, Unread) and not each.is_read and id(each) not in kept
        ]
        if lost:
            raise CheckpointError(f"diffusers has no name in this model for {listed(list(map(repr, lost)), 3)}")
        tensors = {f"unet.{_START.sub('', name)}": each for name, each in state.items() if not name.endswith(".alpha")}
        converted = self.tensors.replace(dict.fromkeys(self.tensors) | as_lazy(tensors))
        layers = sorted_tensors(table_of(converted).records())[0] if had_alphas else {}
        return converted.replace({f"{name}.alpha": torch.tensor(rank_of(parts)) for name, parts in layers.items()})


def _component(name: str, components: Collection[str]) -> str | None:
    if match := _KOHYA_TEXT_ENCODER.match(name):
        if match[1] == "3" and "text_encoder_3" not in components:
            return "text_encoder_2"  # kohya's number for T5, even where it is the second
        return "text_encoder" if match[1] in ("", "1") else f"text_encoder_{match[1]}"
    first = name.partition(".")[0]
    return first if first in components or first.startswith("text_encoder") else None


def _only(tensors: Checkpoint, names: Collection[str]) -> Checkpoint:
    return tensors.rename({name: name for name in names}.get)


def _fold_alphas(tensors: Checkpoint, state: dict[str, Any]) -> bool:
    """Scale each layer's second factor, and make its alpha neutral. Returns whether there were any alphas.

    Each converter treats alphas in its own way, and some ignore a few.
    """
    layers = {}
    for name in filter(lambda name: name.endswith(".alpha"), tensors):
        pairs = ([f"{name.removesuffix('alpha')}{factor}.weight" for factor in pair] for pair in _FACTORS)
        if (pair := next((pair for pair in pairs if all(each in tensors for each in pair)), None)) is None:
            raise CheckpointError(f"{name!r} belongs to no pair of a LoRA's factors")
        layers[name] = pair
    values = _only(tensors, [*layers, *(up for _, up in layers.values())]).load("torch")
    for name, (down, up) in layers.items():
        rank = len(tensors[down])
        state[up] = values[up].float() * (values[name].item() / rank)
        state[name] = torch.tensor(float(rank))
    return bool(layers)
