"""Finding the model that an adapter was trained on in a checkpoint's tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.encodings.tiles import as_record, as_view, stacked
from lazyckpt._index.records import Record
from lazyckpt._model.files import Model
from lazyckpt._model.transformers_names import LoadedModel, loaded_models
from lazyckpt._weights.leftovers import quantized_part
from lazyckpt._weights.lora.adapter import Adapter

Records = Mapping[str, Record]

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight")
HEAD = re.compile(r"(.*\.)?lm_head\.(weight|bias)")
#: The modules that PEFT trains in full for a task such as classification.
TASK_HEAD = re.compile(r"(classifier|score|qa_outputs)\..+")


class Target(NamedTuple):
    """The base's tensors as the adapter knows them: as they are stored, or as transformers loads them."""

    records: Records
    #: From the adapter's name for a tensor to its name in `records`.
    name: Callable[[str], str]
    #: The groups of names that share a weight, each with the embedding first. Some may not be stored.
    ties: list[list[str]]

    @property
    def loaded(self) -> LoadedModel | None:
        return self.records if isinstance(self.records, LoadedModel) else None

    def get(self, name: str) -> Record | None:
        """A tensor, which may be stored under the name of one that it is tied to."""
        names = next((group for group in self.ties if name in group), [])
        return next((self.records[each] for each in (name, *names) if each in self.records), None)

    def parameters_of(self, module: str) -> list[str]:
        if self.loaded is not None:
            return self.loaded.parameters_of(module)
        return [name for name in self.records if name.rpartition(".")[0] == module]

    def slices(self, name: str) -> list[Record]:
        if self.loaded is not None:
            return self.loaded.slices(name)
        return [as_record(as_view(self.records[name]).index(number)) for number in range(self.records[name].shape[0])]

    def stored(self, changes: Mapping[str, Record | list[Record]]) -> dict[str, Record]:
        """The changed tensors, under the base's names and in its layout."""
        if self.loaded is not None:
            return self.loaded.stored(changes)
        return {name: stacked(value) if isinstance(value, list) else value for name, value in changes.items()}


def find_target(base: Model, adapter: Adapter) -> Target:
    """Take the base as it is stored if the adapter plainly fits it, and else ask transformers how it loads the base."""
    has_parameters = bool(adapter.settings.parameters)
    layers = [*(f"{module_of(layer)}." for layer in adapter.layers), *(f"{layer}." for layer in adapter.rows)]
    wanted = [stem if has_parameters else f"{stem}weight" for stem in layers if f"{stem}weight" not in adapter.whole]

    def fitted(names: Collection[str], rename: Callable[[str], str] = str) -> tuple[Callable[[str], str], list[str]]:
        """The naming that fits best, and the adapter's names that it finds no tensor for."""
        known = {*names, *(name[: name.rfind(".") + 1] for name in names)}
        naming = _naming(known, list(map(rename, wanted)))
        lacking = [name for name in [*wanted, *adapter.whole] if naming(rename(name)) not in known]
        return lambda name: naming(rename(name)), lacking

    naming, lacking = fitted(base.records)
    ties = _evident_ties(base, adapter, naming)
    best = Target(base.records, naming, ties or [])
    unexplained = [name for name in lacking if not _is_evidently_new(naming(name), best, adapter, name)]
    if unexplained:
        why = f"the adapter has {unexplained[0].rstrip('.')!r}, which the model does not store under that name"
    elif has_parameters:
        why = "the adapter has target_parameters"
    elif ties is None:
        why = "the adapter changes an embedding that other weights may be tied to"
    else:
        return best
    if unexplained and quantized_part(base.records):
        raise CheckpointError(f"the model is quantized, so it has no plain {unexplained[0]!r}; dequantize it first")
    fewest = len(lacking) + 1
    for model in loaded_models(base.records, base.files.config, why, adapter.settings.classes):
        naming, lacking = fitted(model.shapes.keys() - set(model.missing), _renaming(model))
        if len(lacking) < fewest:
            best, fewest = Target(model, naming, model.ties), len(lacking)
        if best.records is model and all(naming(name) in model.shapes for name in lacking):
            break
    return best


def module_of(layer: str) -> str:
    """The module that a layer wraps. PEFT nests one wrapper in another for each of a module's `target_parameters`."""
    return re.sub(r"(\.base_layer)+$", "", layer)


def _renaming(model: LoadedModel) -> Callable[[str], str]:
    """For an adapter that has older names than the model's. A name that ends with a dot is a module's."""
    return lambda name: model.loaded_name(f"{name}weight")[:-6] if name.endswith(".") else model.loaded_name(name)


def _naming(base: Collection[str], wanted: Collection[str]) -> Callable[[str], str]:
    """Find the function from the adapter's names to the model's.

    transformers loads a model with or without its head from one file, so either may have one more component at the
    start, such as "transformer" or "bert".
    """

    def count(naming: Callable[[str], str]) -> int:
        return sum(naming(name) in base for name in wanted)

    def adding(start: str) -> Callable[[str], str]:
        return lambda name: start + name

    def removing(start: str) -> Callable[[str], str]:
        return lambda name: name.removeprefix(start)

    if count(str) == len(wanted):
        return str
    ours, theirs = ({name.partition(".")[0] + "." for name in names} for names in (base, wanted))
    namings = [*map(removing, theirs - ours), *(map(adding, ours) if theirs.isdisjoint(ours) else ())]
    fitting = [naming for naming in namings if count(naming) == len(wanted)]
    if len(fitting) > 1:
        first, second = sorted(naming(next(iter(wanted))) for naming in fitting)[:2]
        raise CheckpointError(
            f"the adapter fits both {first!r} and {second!r}; choose a part of the model with under()"
        )
    return max([str, *namings], key=count)


def _evident_ties(base: Model, adapter: Adapter, naming: Callable[[str], str]) -> list[list[str]] | None:
    """The tie of the head to the embedding, as far as it matters to the adapter. `None` if only transformers knows."""
    config = base.files.config or {}
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    is_tied = next((part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part), None)
    changed = {naming(name) for name in [*adapter.whole, *(f"{n}.weight" for n in [*adapter.layers, *adapter.rows])]}
    embeddings = [name for name in base.records if EMBEDDING.fullmatch(name)]
    heads = sorted({name for name in [*base.records, *changed] if HEAD.fullmatch(name) and name.endswith("weight")})
    if is_tied is False or changed.isdisjoint(embeddings + heads):
        return []
    if len(embeddings) != 1 or len(heads) > 1 or config.get("is_encoder_decoder"):
        return None
    if not heads:
        if adapter.settings.is_saved_whole(embeddings[0]) and "model_type" in config:
            return None
        return [[embeddings[0], "lm_head.weight"]] if is_tied else []
    if is_tied or heads[0] not in base.records:
        return [embeddings + heads] if is_tied or _has_no_other_head(base.records, embeddings[0]) else None
    if base.records[heads[0]] is base.records[embeddings[0]]:
        return [embeddings + heads]
    return None if adapter.rows else []


def _has_no_other_head(records: Records, embedding: str) -> bool:
    return [record.shape for record in records.values()].count(records[embedding].shape) == 1


def _is_evidently_new(name: str, target: Target, adapter: Adapter, own_name: str) -> bool:
    """Whether a tensor that the base lacks is a tied head or a task's, and so not a stored one under another name."""
    if any(name in group for group in target.ties):
        return True
    record = adapter.whole.get(own_name)
    if not record or not adapter.settings.head_class or not TASK_HEAD.fullmatch(name):
        return False
    return not any(each.shape == record.shape for n, each in target.records.items() if not re.search(r"\.\d+\.", n))
