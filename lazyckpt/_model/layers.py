"""Fitting a model's config to what a selection or a rename leaves of its tensors.

Numbered modules, such as `model.layers.0` and `model.layers.1`, make a stack. A field of the config counts a stack if
it is named like a count of layers and has the stack's length. Where lengths are equal, the words in their names decide.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from lazyckpt._base.messages import listed
from lazyckpt._model.config import Config

_NUMBERED = re.compile(r"(.*?(?:^|[./]))(\d+)[./](.*)", re.DOTALL)
_COUNT = re.compile(r"(\w+_)?(layers|blocks|depth)|(num|n)_(\w+_)?layer|(num|n)_layers_\w+")
#: Counts of some of a stack's layers, which may happen to be all of them.
_PARTIAL_COUNT = re.compile(r"dense|window|shared|moe|sparse|skip|nextn|mtp")
#: A count of layers that predict further tokens. Some models store them at the end of the stack.
_EXTRA_COUNT = re.compile(r"(num|n)_(nextn_predict|mtp)_layers")
_STACK = re.compile(r"(.*[./])?(h|\w*(layer|block)s?)[./]")
_MEDIA = {
    "image": {"vision", "visual", "image", "img", "vit", "video"},
    "sound": {"audio", "speech", "acoustic", "codec"},
}
_FILLER = {"model", "config", "num", "n", "hidden", "layers", "layer", "blocks", "block"}

_BY_LAYER = re.compile(r"layer|block|attention|attn|pattern|_types?$|heads|intermediate|ffn|mlp|window|expert|ratio")
_NEVER_BY_LAYER = re.compile(r"token|architectures|mean|std|section|conv_|factor$|out_(features|indices)|stage_names")
_NUMBERS_OF_LAYERS = re.compile(r"(layer|block)s$|(layer|block)s?_(id|idx|ind)|index(es)?$|indices$")
#: A field from which a model works out a layer's kind by the layer's number.
_PERIODIC = re.compile(r"(_pattern|_interval|_period|_freq|_step|_every_n_layers)$|^first_k_|by_inverse_layer_idx")
#: Tensors that a model of the same config does without: heads, buffers that it computes, and training state.
_OPTIONAL = re.compile(
    r"(^|[./])(\w*heads?|pooler|classifier|score|cls|qa_outputs|embed_out|mtp|optimizer\w*)[./]"
    r"|(inv_freq|position_ids|token_type_ids|num_batches_tracked|masked_bias|_extra_state|[._]cached)$"
    r"|\.(attn|attention)\.bias$"
)


class Fit(NamedTuple):
    #: The config, with all the counts that could be fitted.
    config: Config
    #: Why it does not describe the tensors. `None` if it does.
    problem: str | None


class _Count(NamedTuple):
    """A field that may count layers, in the config or in one nested in it."""

    part: dict[str, Any]
    key: str
    path: str


#: For each stack, by the start of its names: for each of its layers, the tensors' names.
_Stacks = dict[str, dict[int, list[str]]]
#: For each layer of a stack, by its present number, the number that it had. A new layer has `None`.
_Order = dict[int, int | None]


def fitted(config: Config, before: Collection[str], after: Mapping[str, str]) -> Fit:
    """Fit a config that describes the tensors `before`. `after` maps each present name to the name that it had."""
    if len(before) == len(after) and all(new == old and old in before for new, old in after.items()):
        return Fit(config, None)
    config = copy.deepcopy(dict(config))
    stacks = _stacks(before)
    orders = _orders(stacks, after)
    changed = {stack for stack, order in orders.items() if order != {number: number for number in stacks[stack]}}
    counts = list(_counts(config, ""))
    problems, accounted, resized = [], set(), []
    for count, counted in _matched(counts, stacks, orders):
        accounted.update(counted)
        if problem := _count_problem(count, counted, orders):
            problems.append(problem)
        else:
            stack = next(stack for stack in counted if orders[stack])
            resized.append((count, stack))
    for stack, order in orders.items():
        if stack in changed and stack not in accounted and order and not _OPTIONAL.search(stack):
            problems.append(f"it has no count of {stack}* to change")
    problems += _resize(resized, stacks, orders)
    for _, stack in resized:
        parent = stack.rstrip("./").rpartition(".")[0]
        shared = [n for n in after.values() if n.startswith(parent) and "per_layer" in n and not _NUMBERED.fullmatch(n)]
        if shared and stack in changed:
            problems.append(f"{shared[0]!r} has a part for each of the {len(stacks[stack])} layers")
    if lost := _lost(before, after, stacks, orders):
        problems.append(f"the model that it describes also has {listed([repr(name) for name in lost], 3)}")
    return Fit(config, problems[0] if problems else None)


def _stacks(names: Collection[str]) -> _Stacks:
    stacks: _Stacks = defaultdict(lambda: defaultdict(list))
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            stacks[match[1]][int(match[2])].append(name)
    return dict(stacks)


def _orders(stacks: _Stacks, after: Mapping[str, str]) -> dict[str, _Order]:
    """Follow each stack's layers to their present numbers."""
    places = {name: (stack, n) for stack, layers in stacks.items() for n, names in layers.items() for name in names}
    orders: dict[str, _Order] = {stack: {} for stack in stacks}
    old_stack, new_layers = {}, []
    for new, old in after.items():
        match = _NUMBERED.fullmatch(new)
        if old in places:
            stack, number = places[old]
            orders[stack][int(match[2]) if match else number] = number
            old_stack[match[1] if match else None] = stack
        elif match:
            new_layers.append(match)
    for match in new_layers:
        if match[1] in old_stack:
            number, stack = int(match[2]), old_stack[match[1]]
            orders[stack].setdefault(number, None)
    return orders


def _counts(part: dict[str, Any], path: str) -> Iterator[_Count]:
    for key, value in part.items():
        if isinstance(value, dict) and "quant" not in str(key):
            yield from _counts(value, f"{path}{key}.")
        elif type(value) is int and _COUNT.fullmatch(str(key)) and not _PARTIAL_COUNT.search(key):
            yield _Count(part, key, path + key)


def _extra_layers(part: Config) -> int:
    return sum(value for key, value in part.items() if type(value) is int and _EXTRA_COUNT.fullmatch(key))


def _matched(counts: list[_Count], stacks: _Stacks, orders: dict[str, _Order]) -> list[tuple[_Count, list[str]]]:
    """Pair each count with the stacks that it counts."""

    def has_length(count: _Count, stack: str) -> bool:
        value = count.part[count.key]
        return len(stacks[stack]) in (value, value + _extra_layers(count.part))

    def likeliest(count: _Count, candidates: list[str]) -> list[str]:
        ranks = {stack: _likeness(count.path, stack) for stack in candidates}
        rivals = [each for each in counts if each.part is not count.part]
        for stack, (*kind, words, is_same_side) in ranks.items():  # another model's count may be named more like it
            is_taken = any(has_length(each, stack) and _likeness(each.path, stack)[2] > words for each in rivals)
            ranks[stack] = (*kind, not is_taken, words, is_same_side)
        return [stack for stack, rank in ranks.items() if rank == max(ranks.values())]

    pairs = []
    for count in counts:
        candidates = [stack for stack in stacks if has_length(count, stack)]
        if not candidates:  # the user may have changed the count already
            candidates = [stack for stack in stacks if len(orders[stack]) == count.part[count.key]]
        if best := likeliest(count, candidates):
            pairs.append((count, best))
    # A decoder that has no count of its own is as deep as its encoder.
    counted = {stack for _, best in pairs for stack in best}
    for _, best in pairs:
        decoders = {stack.replace("encoder", "decoder") for stack in best} & stacks.keys() - counted
        best += [stack for stack in decoders if len(stacks[stack]) == len(stacks[best[0]]) and orders[stack]]
    return pairs


def _likeness(path: str, stack: str) -> tuple[int, ...]:
    """Rank a stack as the one that a field counts. A higher rank is likelier."""
    ours, theirs = (set(re.split(r"[._/]", re.sub("language|llm", "text", text))) - _FILLER for text in (path, stack))
    media = [{medium for medium, words in _MEDIA.items() if words & each} for each in (ours, theirs)]
    is_same_side = ("decoder" in ours) == ("decoder" in theirs)
    return media[0] == media[1], _STACK.fullmatch(stack) is not None, len(ours & theirs), is_same_side


def _count_problem(count: _Count, counted: list[str], orders: dict[str, _Order]) -> str | None:
    # Of several stacks that fit equally well, those that are wholly gone were copies, such as a moving average.
    left = {stack: sorted(orders[stack]) for stack in counted if orders[stack]}
    says = f"it says {count.path}={count.part[count.key]}"
    if not left:
        return f"{says}, and none of {counted[0]}* is left"
    for stack, numbers in left.items():
        if numbers != list(range(len(numbers))):
            return f"{says}, and of {stack}* only {listed(numbers)} are left, which are not the first; rename them"
    if len(set(map(len, left.values()))) > 1:
        return f"{says} for both {' and '.join(f'{stack}*' for stack in left)}, whose lengths differ"
    return None


def _resize(counts: list[tuple[_Count, str]], stacks: _Stacks, orders: dict[str, _Order]) -> Iterator[str]:
    """Change the counts, and the fields beside them that go by layer. Yields what cannot be changed."""
    done: set[tuple[int, str]] = set()
    for count, stack in counts:
        part, old = count.part, len(stacks[stack])
        order = [orders[stack][number] for number in range(len(orders[stack]))]
        if order == list(range(old)):
            continue
        if part[count.key] + (extra := _extra_layers(part)) == old and extra:
            old, kept = old - extra, [number for number in order if number is not None and number >= old - extra]
            order = [number for number in order if number not in kept]
            part.update({key: len(kept) for key in part if _EXTRA_COUNT.fullmatch(key)})
        part[count.key] = len(order)
        is_moved = any(number != place for place, number in enumerate(order))
        is_shared = any("decoder" in key and _COUNT.fullmatch(key) for key in part)
        for key, value in part.items():
            # Beside a decoder's count, a field that does not name the decoder is the encoder's.
            if (id(part), key) in done or (is_shared and ("decoder" in key) != ("decoder" in count.key)):
                continue
            try:
                if (new := _by_layer(key, value, old, order)) is not value:
                    part[key] = new
                    done.add((id(part), key))
                elif is_moved and _PERIODIC.search(key) and value not in (None, 0, 1) and "layer_types" not in part:
                    yield f"its {key}={value} goes by the layers' numbers, which have changed"
            except LookupError:
                yield f"its {key} has no entry for the new layers of {stack}*"


def _by_layer(key: str, value: Any, old: int, order: list[int | None]) -> Any:
    """The value of a field for the layers in `order`, of the `old` that there were. `value` if it is not affected."""

    def picked(items: Any) -> list[Any]:
        return [dict(enumerate(items))[number] for number in order]  # type: ignore[index]

    if type(value) is int and key.endswith("shared_layers"):  # these are the last of the stack
        return sum(number is not None and number >= old - value for number in order)
    if isinstance(value, str) and key.endswith("_pattern") and len(value) == old:
        return "".join(picked(value))
    if isinstance(value, dict) and "layer" in key and all(str(number).isdecimal() for number in value):
        entries = {int(number): entry for number, entry in value.items()}
        return {str(place): entries[number] for place, number in enumerate(order) if number in entries}
    if not isinstance(value, list) or not value or _NEVER_BY_LAYER.search(key):
        return value
    if _NUMBERS_OF_LAYERS.search(key) and all(type(each) is int for each in value):
        are_numbers = len(set(value)) == len(value) and min(value) >= 0 and max(value) < old
        if are_numbers and not len(value) == old <= 2:  # [0, 1] may also be a flag for each of two layers
            return [place for place, number in enumerate(order) if number in value]
    if len(value) == old and (_BY_LAYER.search(key) or old > 8):
        return picked(value)
    if all(isinstance(run, list) and list(map(type, run)) == [list, int] for run in value):  # patterns and repeats
        is_by_layer = sum(len(pattern) * repeats for pattern, repeats in value if pattern) == old
        kinds = (kind for pattern, repeats in value for kind in pattern * repeats)
        return [[picked(list(kinds)), 1]] if is_by_layer else value
    return value


def _lost(before: Collection[str], after: Mapping[str, str], stacks: _Stacks, orders: dict[str, _Order]) -> list[str]:
    """The tensors that are gone and that the model needs, apart from whole layers."""
    kept = {*after.values(), *after}
    gone_layers = {
        name
        for stack, layers in stacks.items()
        for number in layers.keys() - orders[stack].values()
        for name in layers[number]
    }
    roots = {_root(name) for name in after.values()}
    gone_models = {_root(stack) for stack in stacks} - roots  # the counts have judged these

    def is_needed(name: str) -> bool:
        if _root(name) in roots:
            return not _OPTIONAL.search(name)
        return _root(name) not in gone_models and name.endswith("weight") and not _OPTIONAL.search(name)

    return [name for name in before if name not in kept and name not in gone_layers and is_needed(name)]


def _root(name: str) -> str:
    return re.split("[./]", name, maxsplit=1)[0]
