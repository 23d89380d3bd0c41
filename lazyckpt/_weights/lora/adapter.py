"""Reading an adapter, as PEFT, diffusers or kohya's trainers save it, into one form."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.messages import listed
from lazyckpt._engine.fill import fetch
from lazyckpt._formats.text import decode_json
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.records import Record
from lazyckpt._model.config import Config, given_config
from lazyckpt._model.files import Model
from lazyckpt._model.names import ADAPTER_CONFIG
from lazyckpt._storage.state import OpenState
from lazyckpt._weights.lora.settings import SCALING_KEYS, LoraSettings

_PREFIX = "base_model.model."
_HEADER = "lora_adapter_metadata"
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_DOWN_OR_UP = re.compile(r"(.+?)(?:\.lora_|\.lora\.|\.lora_linear_layer\.|_lora\.)(down|up)\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
#: How a name starts in a LoRA for a pipeline: with the model that the layer belongs to.
_COMPONENT = re.compile(
    r"(unet|diffusion_model|(?:transformer|text_encoder)(?:_\d)?)\.|(lora_(?:unet|te\d?|transformer))_"
)
_ORIGINAL_LAYOUT = re.compile(r"lora_unet_(input_blocks|middle_block|output_blocks|double_blocks|single_blocks)_")


class Layer(NamedTuple):
    #: The tensors, by what follows `lora_` in PEFT's names.
    parts: dict[str, Record]
    #: The name that the patterns of the settings are matched against.
    key: str
    #: The scaling, if it does not come from the settings.
    scaling: float | None = None


class Adapter(NamedTuple):
    settings: LoraSettings
    layers: dict[str, Layer]
    #: Trained or resized tensors, which take the place of the model's.
    whole: dict[str, Record]
    #: The trained rows of embeddings, by the name of the layer.
    rows: dict[str, Record]


def read_adapter(adapter: Model, base: Model, config: Any, open_state: OpenState) -> Adapter:
    """Sort an adapter's tensors and find its settings. Only the alphas that are stored as tensors are read."""
    layers, whole, rows = sorted_tensors(adapter.records)
    alphas = _read_alphas({name: whole.pop(f"{name}.alpha") for name in layers if f"{name}.alpha" in whole})
    is_peft = any(name.startswith(_PREFIX) for name in adapter.records)
    components = set() if is_peft else {_component(name) for name in layers}
    if components == {"transformer"} and "model_type" in (base.files.config or {}):
        components = set()  # a part of a model such as GPT-2, and no pipeline's
    stated = _stated(adapter, components, config is not None)
    if config is not None:
        given = given_config(config, ADAPTER_CONFIG, open_state)
        stated = {**given, **{key: stated[key] for key in SCALING_KEYS if key in stated and given.get(key) is None}}
    settings = LoraSettings(stated)
    names = _model_names(layers, whole, components, base) if components else {name: name for name in [*layers, *whole]}
    keys = {name: _key(name, names[name]) if components else name for name in layers}
    if stated.get("lora_alpha") is None and not (is_peft and (stated or config is not None)):
        # A pipeline's LoRA is not scaled unless it says so. A mapping of tensors has lost the header that would.
        may_be_unscaled = components and "" not in components and adapter.files.origin.location is not None
        scalings = _own_scalings(layers, alphas, stated, adapter.metadata if may_be_unscaled else None)
    else:
        scalings = {}
        for name, alpha in alphas.items():
            if not math.isclose(alpha / rank_of(layers[name]), settings.scaling(keys[name]), rel_tol=2**-8):
                raise CheckpointError(f"'{name}.alpha' is {alpha:g}, which is not what lora_alpha in the config says")
    if settings.token_indices and not rows:
        raise FormatError(f"the adapter has trainable_token_indices={settings.token_indices!r:.200}, but no such rows")
    return Adapter(
        settings,
        {names[name]: Layer(parts, keys[name], scalings.get(name)) for name, parts in layers.items()},
        {names[name]: record for name, record in whole.items()},
        rows,
    )


def sorted_tensors(
    records: Mapping[str, Record],
) -> tuple[dict[str, dict[str, Record]], dict[str, Record], dict[str, Record]]:
    """The parts of each layer, the whole tensors, and the trained rows."""
    if not records:
        raise FormatError("the adapter has no tensors; under ZeRO-3 or FSDP, gather the weights before saving them")
    layers: dict[str, dict[str, Record]] = defaultdict(dict)
    whole: dict[str, Record] = {}
    rows: dict[str, Record] = {}
    for stored, record in records.items():
        name = stored.removeprefix(_PREFIX)
        if 0 in record.shape:
            raise FormatError(f"{stored!r} is empty; under ZeRO-3 or FSDP, gather the weights before saving them")
        if match := _PART.fullmatch(name):
            place, key = layers[match[1]], match[2]
        elif match := _DOWN_OR_UP.fullmatch(name):
            layer = re.sub(r"\.to_out$", ".to_out.0", match[1].replace(".processor.", "."))
            place, key = layers[layer], "A.weight" if match[2] == "down" else "B.weight"
        elif name.endswith(_ROWS):
            place, key = rows, name.removesuffix(_ROWS)
        elif (plain := re.sub(r"\.(modules_to_save|original_module)\.", ".", stored)) != stored and plain in records:
            continue  # PEFT saves a wrapped embedding's inner copies too, and loads only the plain name
        else:
            place, key = whole, re.sub(r"\.(token_adapter\.base_layer|base_layer|modules_to_save)\.", ".", name)
        if key in place:
            raise FormatError(f"the adapter has {stored!r}, and another tensor that means the same")
        place[key] = record
    if not layers:
        raise CheckpointError(
            "the adapter has no tensors named as PEFT names them, such as '….lora_A.weight', or as kohya does, such "
            f"as '….lora_down.weight'; it has {listed(records, 3)}"
        )
    return layers, whole, rows


def _component(name: str) -> str:
    return match[1] or match[2] if (match := _COMPONENT.match(name)) else ""


def _key(name: str, model_name: str) -> str:
    """The name that PEFT had for a layer of a pipeline's model."""
    return name.partition(".")[2] if "." in name and _component(name) else model_name


def _stated(adapter: Model, components: Collection[str], is_overruled: bool) -> Config:
    """The settings in the adapter's header or beside it. Empty if there are none."""
    if _HEADER not in adapter.metadata:
        with suppress(*[CheckpointError] * is_overruled):
            return adapter.files.json(ADAPTER_CONFIG) or {}
        return {}
    header = decode_json(str(adapter.metadata[_HEADER]).encode(), dict[str, Any], _HEADER)
    by_component: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in header.items():
        component, _, name = key.rpartition(".")
        by_component[component][name] = value
    if "" in by_component or not by_component:
        return header
    chosen = [
        settings for component, settings in by_component.items() if component in components or not any(components)
    ]
    if not chosen or any(each.get(key) != chosen[0].get(key) for each in chosen for key in SCALING_KEYS):
        raise CheckpointError(
            f"the adapter's header has settings for {listed(by_component)}; choose the tensors of one of them, "
            f"as with select('{next(iter(by_component))}.*')"
        )
    return {key: value for each in chosen for key, value in each.items()}


def _read_alphas(records: Mapping[str, Record]) -> dict[str, float]:
    for name, record in records.items():
        if record.shape not in ((), (1,)):
            raise FormatError(f"'{name}.alpha' has the shape {record.shape}, and is not one number")
    floats = [as_type(record, FLOAT32) for record in records.values()]
    arrays = fetch([(record, record.box) for record in floats], "alpha") if floats else []
    return {name: array.item() for name, array in zip(records, arrays)}


def rank_of(parts: Mapping[str, Record]) -> int:
    down = parts.get("A.weight") or parts.get("embedding_A")
    return down.shape[0] if down and down.shape else 1


def _own_scalings(
    layers: Mapping[str, Mapping[str, Record]],
    alphas: Mapping[str, float],
    stated: Config,
    header: Mapping[str, Any] | None,
) -> dict[str, float]:
    """The scalings of an adapter whose settings have no `lora_alpha`: from each layer's alpha, or else 1.

    `header` is `None` for an adapter that has to state its scaling.
    """
    if key := next((key for key in ("alpha_pattern", "use_rslora") if stated.get(key)), None):
        raise CheckpointError(f"the adapter's config has {key}, but no lora_alpha")
    if alphas:
        if lacking := [name for name in layers if name not in alphas]:
            raise FormatError(f"the adapter has an alpha for some layers, and none for {listed(lacking, 3)}")
        return {name: alphas[name] / rank_of(parts) for name, parts in layers.items()}
    if header is None:
        raise CheckpointError(
            f"the adapter has no {ADAPTER_CONFIG} beside it and states no alpha, so its scaling is unknown; "
            "pass config= with r and lora_alpha"
        )
    if key := next((key for key in header if "alpha" in key.lower() and "mask" not in key), None):
        raise CheckpointError(f"the adapter's header has {key}={header[key]!r:.80}; pass config= with r and lora_alpha")
    return dict.fromkeys(layers, 1.0)


def _model_names(
    layers: Collection[str], whole: Collection[str], components: Collection[str], base: Model
) -> dict[str, str]:
    """The names in a pipeline's LoRA, without the component unless the base has it, and with kohya's dots restored."""
    endings: dict[str, list[str]] = defaultdict(list)
    for name in base.records if any(each.startswith("lora_") for each in components) else ():
        *words, last = name.split(".")
        for start in range(len(words) if last == "weight" else 0):
            endings["_".join(words[start:])].append(".".join(words))
    tops = {name.partition(".")[0] for name in base.records}
    advice = f"; it is for {listed(sorted(components))}, so select the tensors of one" if len(components) > 1 else ""
    names = {}
    for name in [*layers, *whole]:
        component = _component(name)
        inner = name[len(component) + 1 :] if component and component not in tops else name
        if component.startswith("lora_") and name in layers:
            # transformers 5 saves CLIP's text encoder without this prefix.
            found = endings.get(inner) or endings.get(inner.removeprefix("text_model_"), [])
            found = [each for each in found if each.replace(".", "_") == inner] or found
            with blame(None, name):
                inner = _only(found, name, advice)
        elif inner != name and advice and name in layers:
            raise CheckpointError(f"the adapter is for more than this model{advice}")
        names[name] = inner
    if len(set(names.values())) < len(names):
        raise CheckpointError(f"several of the adapter's layers fit the same weight{advice}")
    return names


def _only(found: list[str], name: str, advice: str) -> str:
    if len(found) > 1:
        raise CheckpointError(f"it fits both {found[0]!r} and {found[1]!r}; choose a part of the model with under()")
    if found:
        return found[0]
    if _ORIGINAL_LAYOUT.match(name):
        advice = "; it is named for the original single-file checkpoint, and not for diffusers' layout"
    raise CheckpointError(f"the adapter has this, but the model has no such layer{advice}")
