"""The rule for which tensors a `dtype` argument casts. Floats that are not weights are left as they are."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lazyckpt._base.warnings import warn
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._index.keep_float32 import kept_in_float32

_BITSANDBYTES_STATE = ".quant_state.bitsandbytes__"
# The last part of a name, for what turns codes into values: `weight_scale_inv`, `scales`, MLX's `biases`, `SCB`...
_SCALE = re.compile(r"scale|zero|offset|shift|absmax|q(uant_)?map|codebook|\Abiases\Z|\ASCB\Z|\A(new_)?max\d\Z")
# The same for the codes. `state1` and `state2` are those of an 8-bit optimizer.
_CODES = re.compile(r"weight|kernel|codes|blocks|_data|qdata|\AW_q\Z|\Astate\d\Z")
_CACHE_SCALE = re.compile(r"(k|v|q|kv|prob)_scale")  # in the attention of a quantized model

#: A tensor's name and type. The type is `None` if the tensor stays quantized.
Described = tuple[str, DType | None]


class CastRule:
    """A parsed `dtype` argument: `None`, one type, or a function that chooses a type for each tensor."""

    def __init__(self, dtype: Any) -> None:
        self.function = dtype if callable(dtype) and not isinstance(dtype, type) else None
        self.single = None if dtype is None or self.function else parse_dtype(dtype)
        self._spared: set[str] = set()
        self._is_to_warn = (
            self.single is not None and not self.single.is_float and self.single.storage_dtype.kind in "biu"
        )

    def look_at(self, tensors: Iterable[Described]) -> None:
        """Find the parts of quantized weights, which only their neighbours give away. Call this before `target`."""
        if self.single:
            self._spared = quantization_parts(tensors)

    def target(self, name: str, tensor: Any, current: DType | None) -> DType | None:
        """The type to cast a tensor to, or `None` to leave it. `current` is `None` if it is to stay quantized."""
        if self.function:
            chosen = self.function(name, tensor)
            return None if chosen is None else parse_dtype(chosen)
        if not self.single or not is_wide_float(current) or name in self._spared or is_step(name, tensor):
            return None
        if self._is_to_warn:
            self._is_to_warn = False
            warn(
                f"{self.single.name} as the dtype is a plain cast and not quantization: no scale is computed, "
                "and each weight loses its fraction"
            )
        return self.single


class SavingRule(CastRule):
    """The rule for a file that is written, which also leaves alone what the model needs in float32.

    `config` gives the model's config, and is called only for a type that is narrower than float32.
    """

    def __init__(self, dtype: Any, config: Callable[[], Mapping[str, Any] | None]) -> None:
        super().__init__(dtype)
        self._config = config

    def look_at(self, tensors: Iterable[Described]) -> None:
        if not self.single or self.single.itemsize >= 4:
            return super().look_at(tensors)
        types = dict(tensors)
        super().look_at(types.items())
        self._spared |= kept_in_float32(types, self._config(), self.single.name)


def is_wide_float(dtype: DType | None) -> bool:
    """Whether a type is a float of 16 bits or more. 8-bit floats need their scales, so they count as codes."""
    return dtype is not None and dtype.is_float and dtype.itemsize >= 2


def is_step(name: str, tensor: Any) -> bool:
    """Whether a tensor is an optimizer's step count. In bfloat16, 301 would become 300 and stop counting."""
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
