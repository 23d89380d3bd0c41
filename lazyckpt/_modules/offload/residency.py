"""Dividing the budget between the weights that stay in memory, and a window for the others to pass through."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate

from torch.nn import Linear, Module, Parameter, ParameterDict, ParameterList

from lazyckpt._base.errors import LimitError
from lazyckpt._base.sizes import MIB, format_size
from lazyckpt._modules.offload.usage import Usage, is_embedding, is_torch_layer
from lazyckpt._modules.offload.weights import SMALL, Own, Weight

_AMPLE_WINDOW = 128 * MIB  # keeps a disk busy while one layer computes
_GOLDEN_RATIO = 0.6180339887
_TALL = 8  # times as many rows as columns. No layer's matrix has so many

#: For each weight, the most bytes that are in use with it, and the module that runs then.
Needs = dict[Weight, tuple[int, str]]


class Residency:
    """What the weights need, and which of them stay.

    Passes are cyclic, so a cache of the last used would always drop what is needed next. The set is fixed instead.
    """

    def __init__(self, root: Module, own: Own, usage: Usage) -> None:
        self._root, self._usage = root, usage
        self._weights = list(dict.fromkeys(weight for mine in own.values() for weight in mine))
        # Modules keep their state in small buffers, such as running means, and a change to one must last.
        state = [each for each in self._weights if each.nbytes <= SMALL and not isinstance(each.template, Parameter)]
        self._state = _keep(state)
        for weight in state:
            weight.is_permanent = True
        self._whole = {
            module: [each for each in mine if not each.is_resident and not is_embedding(module, each)]
            for module, mine in own.items()
        }
        self._alone: set[Weight] = set()  # in memory for one function at a time, and not for as long as a module runs
        self._needs = self._find_needs()
        shapes = Counter(weight.template.shape for weight in self._needs)
        unlike_layers = [each for each in self._needs if shapes[each.template.shape] == 1 or _is_tall(each)]
        self._heads = sorted(filter(_is_linear, unlike_layers), key=lambda weight: -weight.nbytes)
        self._indexable = [each for each in unlike_layers if not any(is_torch_layer(s.module) for s in each.slots)]
        #: The bytes that let all weights stay, but for the tables of embeddings.
        self.ample = self._state + sum(weight.nbytes for weight in self._needs)

    def least(self, budget: int, reserved: int) -> int:
        """The fewest bytes that the weights can run in. Raises unless `budget` has them beside `reserved` others."""
        blocks = {head: [head.least_block()] for head in self._heads}
        enough, name = max(self._find_needs(blocks).values(), key=lambda need: need[0], default=(0, ""))
        if enough + self._state + reserved <= budget:
            return enough + self._state
        least = max(self._find_needs(blocks | {each: [] for each in self._indexable}).values(), default=(0, ""))[0]
        if least + self._state + reserved <= budget:
            return least + self._state
        enough += self._state + reserved
        raise LimitError(
            f"max_memory is {format_size(budget)}, and running {name or type(self._root).__name__!r} needs "
            f"{format_size(enough)}; pass max_memory={enough} or more"
        )

    def spend(self, budget: int) -> int:
        """Mark the weights that stay, and return the size of the window."""
        free, ample = budget - self._state, min(budget // 8, _AMPLE_WINDOW)
        if self.ample <= budget:
            free -= _keep(self._needs)
            for table in sorted(self._weights, key=lambda weight: weight.nbytes):
                if not table.is_resident and table.nbytes <= free:
                    free -= _keep([table])
            return free
        self._leave_out_what_cannot_fit(free)
        self._split_heads(free, ample)
        largest = max((need for need, _ in self._needs.values()), default=0)
        for weight in self._weights:
            if not weight.is_resident and weight.nbytes <= min(SMALL, largest // 64, free - largest):
                free -= _keep([weight])
        ranked = self._ranked()
        # The most that is needed by the weights after each one, and by those that have been refused.
        later, refused = list(accumulate((self._needs[each][0] for each in reversed(ranked)), max, initial=0)), 0
        for weight, following in zip(ranked, reversed(later[:-1])):
            # One module runs while the next is read.
            if free - weight.nbytes >= max(2 * refused, 2 * following, ample):
                free -= _keep([weight])
            else:
                refused = max(refused, self._needs[weight][0])
        return free

    def _ranked(self) -> list[Weight]:
        """The weights that need most go first, as each lets the window shrink. Those that passes skip go last.

        Equal ones are taken from all over the model, so that there is always something to read while it computes.
        """
        keys = {
            weight: (self._usage.is_routed(weight), -need, -weight.nbytes, number * _GOLDEN_RATIO % 1)
            for number, (weight, (need, _)) in enumerate(self._needs.items())
            if not weight.is_resident
        }
        return sorted(keys, key=keys.__getitem__)

    def _leave_out_what_cannot_fit(self, free: int) -> None:
        """Such a weight can still run, if its module only takes rows of it."""
        blocks = {head: [head.least_block()] for head in self._heads}
        for weight in sorted(self._indexable, key=lambda weight: -weight.nbytes):
            if self._find_needs(blocks)[weight][0] > free:
                self._usage.never_lend_to_modules(weight)
                self._replace({weight: []})

    def _split_heads(self, free: int, ample: int) -> None:
        """A head that passed through whole would keep twice its size free."""
        others = self._find_needs({head: [] for head in self._heads})
        other = max((need for need, _ in others.values()), default=0)
        spare, blocks = free - max(2 * other, ample), {}
        for head in self._heads:
            need = self._needs[head][0]
            if head.nbytes <= spare and need <= free:
                spare -= head.nbytes
            elif need > min(free, max(other, ample)):
                size = min(max(other, ample // 2), (free - need + head.nbytes) // 2)
                blocks[head] = head.blocks = head.in_blocks(size)
                self._usage.never_lend_to_modules(head)
        self._replace(blocks)

    def _replace(self, parts: dict[Weight, list[Weight]]) -> None:
        self._whole = _with_parts(self._whole, parts)
        self._alone.update(part for each in parts.values() for part in each)
        self._needs = self._find_needs()

    def _find_needs(self, parts: dict[Weight, list[Weight]] | None = None) -> Needs:
        """The needs if `parts` took the places of some weights. A module holds its weights while its children run."""
        whole = _with_parts(self._whole, parts) if parts else self._whole
        alone = self._alone.union(*(parts or {}).values())
        needs: Needs = {}

        def visit(module: Module, path: str, above: list[Weight]) -> None:
            mine = [weight for weight in whole.get(module, ()) if weight not in above]
            is_list = isinstance(module, ParameterList | ParameterDict)  # never called: its items are used one by one
            held = above + [weight for weight in mine if not is_list and weight not in alone]
            for together in [held, *([*held, weight] for weight in mine if is_list or weight in alone)]:
                need = sum(weight.nbytes for weight in together), path
                needs.update({each: need for each in together if each not in needs or need[0] > needs[each][0]})
            for name, child in module.named_children():
                visit(child, f"{path}.{name}".removeprefix("."), held)

        visit(self._root, "", [])
        return needs


def _with_parts(own: Own, parts: dict[Weight, list[Weight]]) -> Own:
    return {module: [part for weight in mine for part in parts.get(weight, [weight])] for module, mine in own.items()}


def _keep(weights: Collection[Weight]) -> int:
    """Make the weights resident, and return their bytes."""
    for weight in weights:
        weight.is_resident = True
    return sum(weight.nbytes for weight in weights)


def _is_tall(weight: Weight) -> bool:
    shape: Sequence[int] = weight.template.shape
    return len(shape) > 2 or (len(shape) == 2 and shape[0] >= _TALL * shape[1])


def _is_linear(weight: Weight) -> bool:
    """Whether it is the matrix of `Linear` modules, and perhaps the table of embeddings, and nothing else."""
    others = [slot for slot in weight.slots if not is_embedding(slot.module, weight)]
    is_matrix = weight.template.ndim == 2 and weight.nbytes > 0
    return is_matrix and all(isinstance(slot.module, Linear) and slot.attribute == "weight" for slot in others)
