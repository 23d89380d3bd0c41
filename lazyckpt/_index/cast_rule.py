"""The floats of a checkpoint that are not weights, and that a cast of the whole must leave as they are."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lazyckpt._index.dtypes import DType

_BITSANDBYTES_STATE = ".quant_state.bitsandbytes__"
# The last part of a name, for what turns codes into values: `weight_scale_inv`, `scales`, MLX's `biases`, `SCB`...
_SCALE = re.compile(r"scale|zero|offset|shift|absmax|q(uant_)?map|codebook|\Abiases\Z|\ASCB\Z|\A(new_)?max\d\Z")
# The same for the codes. `state1` and `state2` are those of an 8-bit optimizer.
_CODES = re.compile(r"weight|kernel|codes|blocks|_data|qdata|\AW_q\Z|\Astate\d\Z")
_CACHE_SCALE = re.compile(r"(k|v|q|kv|prob)_scale")  # in the attention of a quantized model

#: A tensor's name and type. The type is `None` if the tensor stays quantized.
Described = tuple[str, DType | None]


def is_wide_float(dtype: DType | None) -> bool:
    """8-bit floats mean nothing without their scales, so they count as codes."""
    return dtype is not None and dtype.is_float and dtype.itemsize >= 2


def is_step(name: str, tensor: Any) -> bool:
    """An optimizer counts its steps in a float. In bfloat16, 301 becomes 300, and adding one no longer changes it."""
    return (name == "step" or name.endswith((".step", "/step"))) and math.prod(tensor.shape) == 1


def quantization_parts(tensors: Iterable[Described]) -> set[str]:
    """The names of the scales that lie beside codes, and of codes that are packed into floats."""
    floats: list[str] = []
    codes: dict[str, list[str]] = defaultdict(list)  # the last parts of their names, by module
    packed = set()
    for name, dtype in tensors:
        if is_wide_float(dtype):
            floats.append(name)
        elif _BITSANDBYTES_STATE in name:
            packed.add(name.partition(_BITSANDBYTES_STATE)[0])
        elif dtype is None or (dtype.itemsize <= 4 and dtype.name != "bool"):
            module, _, label = name.rpartition(".")
            codes[module].append(label)
    if not codes and not packed:
        return set()

    def is_part(name: str) -> bool:
        module, _, label = name.rpartition(".")
        if name in packed or module in packed or _CACHE_SCALE.fullmatch(label):
            return True
        if not _SCALE.search(label):
            return False
        # The codes are beside it, as `weight` or as the `up_proj` of `up_proj_scale`, or above it, as in `w.absmax`.
        outer, _, own = module.rpartition(".")
        is_beside = any(_CODES.search(each) or label.startswith(each + "_") for each in codes.get(module, ()))
        return is_beside or own in codes.get(outer, ())

    return set(filter(is_part, floats))
