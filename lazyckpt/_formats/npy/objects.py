"""An array of Python objects, which numpy stores as a pickle. `numpy.save` of a dict makes one."""

import math
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._index.records import Shape
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._tree.values import Opaque


def read_objects(cursor: Cursor, shape: Shape, vocabulary: Vocabulary) -> Any:
    """The array as `tolist()` gives it: the one object of an array with no axes, or else nested lists."""
    array = Machine(cursor, vocabulary).run()
    state = array.state if type(array) is Opaque else None
    if type(state) is not tuple or not state or type(state[-1]) is not list or len(state[-1]) != math.prod(shape):
        raise FormatError("the pickle is not the array of Python objects that the npy header describes")
    items = state[-1]
    if not items:
        return []
    for length in reversed(shape):
        vocabulary.budget.spend(len(items))
        items = [items[start : start + length] for start in range(0, len(items), length)]
    return items[0]
