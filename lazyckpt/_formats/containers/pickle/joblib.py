"""joblib's arrays. The pickle has a wrapper that describes each, and its data follows the wrapper's last opcode."""

import math
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import arrays, prices
from lazyckpt._formats.containers.pickle.machine import Interruption, Machine
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.records import Blob, checked_shape
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._tree.values import Opaque

_MODULES = ("joblib.numpy_pickle", "sklearn.externals.joblib.numpy_pickle")
WRAPPERS = frozenset(f"{module}.NumpyArrayWrapper" for module in _MODULES)


def _read_array(wrapper: Opaque, cursor: Cursor, vocabulary: Vocabulary) -> Any:
    state = wrapper.state
    if type(state) is not dict or not state.keys() >= {"shape", "order", "dtype"} or state["order"] not in ("C", "F"):
        raise FormatError("joblib's description of an array lacks its shape, order or type")
    try:
        element = arrays.element_type(state["dtype"])
    except (TypeError, ValueError, LookupError):
        if cursor.read(cursor.position, 1) != b"\x80":
            raise FormatError("joblib saved an array of a type that is not known, so its end cannot be found") from None
        vocabulary.budget.spend(prices.FILE)
        return Machine(cursor, vocabulary).run()  # an array of objects is a pickle of its own
    if state.get("numpy_array_alignment_bytes") is not None:  # since joblib 1.2
        cursor.take(cursor.take(1)[0])
    start, size = cursor.position, math.prod(checked_shape(state["shape"], element.itemsize)) * element.itemsize
    cursor.skip(start, size)
    data = arrays.Skipped(BYTE, (size,), Blob(cursor.source, start, size))
    return arrays.array(vocabulary, data, state["dtype"], state["shape"], state["order"])


def _refuse_old(wrapper: Opaque, cursor: Cursor, vocabulary: Vocabulary) -> Any:
    raise FormatError("joblib before 0.10 wrote it, and put its arrays in the .npy files beside it; open those")


INTERRUPTIONS: dict[str, Interruption] = {
    **dict.fromkeys(WRAPPERS, _read_array),
    **{f"{module}.NDArrayWrapper": _refuse_old for module in _MODULES},
}
