"""Learning how a model uses its weights: which it takes only rows of, and which modules it chooses among.

What one module shows is taken to hold for all of its class, so the first layer teaches the rest.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch.nn import Embedding, EmbeddingBag, Module, ModuleDict, ModuleList, Sequential

from lazyckpt._modules.offload.weights import Own, Weight

#: A module's class, and the name of one of its attributes.
ClassAttribute = tuple[type, str]


class Usage:
    """Says which weights a module gets before it runs, and which may be read ahead. A wrong guess only costs time."""

    def __init__(self, root: Module, own: Own) -> None:
        self._own = own
        #: The weights whose module's code is not torch's, and so may only want rows of them.
        self._kinds: dict[Weight, ClassAttribute] = {}
        self._is_used_whole: dict[ClassAttribute, bool] = {}
        self._never_lent: set[Weight] = set()
        for module, weights in own.items():
            for weight in weights:
                if all(is_embedding(slot.module, weight) for slot in weight.slots):
                    self._never_lent.add(weight)
                elif weight.template.ndim > 1 and not any(is_torch_layer(slot.module) for slot in weight.slots):
                    self._kinds.setdefault(weight, (type(module), weight.slots[0].attribute.rstrip("0123456789")))
        #: Each module's lists and dicts of modules, with the weights of each item.
        self._choices: dict[Module, list[tuple[ClassAttribute, list[list[Weight]]]]] = {}
        self._within: dict[Weight, list[ClassAttribute]] = {}
        self._is_routing: dict[ClassAttribute, bool] = {}
        self._find_choices(root)
        self._last_use: dict[Weight, int] = {}
        #: Counts the uses of weights.
        self.clock = 0
        #: The bytes that the largest routed module needs. They are kept clear of weights that are read ahead.
        self.routed_size = self._find_routed_size()

    def never_lend_to_modules(self, weight: Weight) -> None:
        self._never_lent.add(weight)

    def is_lent(self, module: Module, weight: Weight) -> bool:
        """Whether the module holds the weight's values while it runs. If not, each function reads what it needs."""
        if weight.is_resident:
            return True
        if weight in self._never_lent or is_embedding(module, weight):
            return False
        return weight not in self._kinds or self._is_used_whole.get(self._kinds[weight], False)

    def is_routed(self, weight: Weight) -> bool:
        """Whether it is in one of several modules, of which a pass calls few."""
        return any(map(self._is_routing.get, self._within.get(weight, ())))

    def is_expected(self, weight: Weight) -> bool | None:
        """Whether each pass wants all of the weight, or `None` if that is yet to be seen."""
        if self.is_routed(weight) or (weight in self._never_lent and not weight.is_resident):
            return False
        if not all(kind in self._is_routing for kind in self._within.get(weight, ())):
            return None
        return weight.is_resident or weight not in self._kinds or self._is_used_whole.get(self._kinds[weight])

    def note(self, weights: Iterable[Weight]) -> None:
        self.clock += 1
        self._last_use.update(dict.fromkeys(weights, self.clock))

    def note_rows(self, weight: Weight) -> None:
        self.note([weight])
        if weight in self._kinds:
            self._is_used_whole.setdefault(self._kinds[weight], False)

    def note_whole(self, weight: Weight) -> None:
        if weight in self._kinds:
            self._is_used_whole[self._kinds[weight]] = True

    def note_return(self, module: Module, started: int) -> None:
        """Learn from a call that began when the clock showed `started`."""
        for kind, items in self._choices.get(module, ()):
            if not self._is_routing.get(kind):
                called = sum(any(self._last_use.get(weight, 0) > started for weight in item) for item in items)
                self._is_routing[kind] = 0 < called <= len(items) // 2
                if self._is_routing[kind]:
                    self.routed_size = self._find_routed_size()

    def _find_choices(self, root: Module) -> None:
        """A list that is named for experts is routed. One that is alone of its kind is taken for layers, at first."""
        counts: Counter[ClassAttribute] = Counter()
        for module in root.modules():
            for name, child in module.named_children():
                is_named = "expert" in name.lower()
                if not isinstance(child, ModuleList | ModuleDict) or isinstance(module, ModuleList | ModuleDict):
                    continue
                if len(items := [each for each in map(list, map(self._weights_under, child.children())) if each]) > 1:
                    counts[kind := (type(module), name)] += 1
                    self._choices.setdefault(module, []).append((kind, items))
                    for weight in (weight for item in items for weight in item):
                        self._within.setdefault(weight, []).append(kind)
                    if is_named:
                        self._is_routing[kind] = True
        self._is_routing = {kind: False for kind, count in counts.items() if count == 1} | self._is_routing

    def _weights_under(self, module: Module) -> Iterator[Weight]:
        return (weight for each in module.modules() for weight in self._own.get(each, ()))

    def _find_routed_size(self) -> int:
        sizes = (sum(weight.nbytes for weight in mine if self.is_routed(weight)) for mine in self._own.values())
        return max(sizes, default=0)


def is_embedding(module: Module, weight: Weight) -> bool:
    """Whether the weight is the module's table."""
    return isinstance(module, Embedding | EmbeddingBag) and any(
        slot.module is module and slot.attribute == "weight" for slot in weight.slots
    )


def is_torch_layer(module: Any) -> bool:
    """Whether it is one of torch's layers, such as `Linear`, or is derived from one."""
    return _is_torch_layer(module.__class__)


@cache
def _is_torch_layer(cls: type) -> bool:
    bases = (base for base in cls.__mro__ if base not in (Module, Sequential))
    return any(base.__module__.startswith("torch.nn.") and "forward" in vars(base) for base in bases)
