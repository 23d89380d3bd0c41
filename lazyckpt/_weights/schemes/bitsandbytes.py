"""bitsandbytes' NF4 and FP4: a flat run of 4-bit codes, a table of their values, and a scale for each block."""

import math
import re
from typing import Annotated

import msgspec
import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.text import decode_json
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.records import Record
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import scaled
from lazyckpt._weights.stored import QuantizedTensors

#: Each weight has its own description, which is what counts.
_HARMLESS = """_load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type
    bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    llm_int8_threshold load_in_4bit"""
_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)", re.DOTALL)
_PositiveInt = Annotated[int, msgspec.Meta(gt=0)]


class _State(msgspec.Struct, forbid_unknown_fields=True):
    """JSON, within a tensor of bytes."""

    quant_type: str
    blocksize: _PositiveInt
    dtype: str
    shape: Annotated[tuple[_PositiveInt, ...], msgspec.Meta(min_length=1)]
    nested_blocksize: _PositiveInt | None = None  # the scales are quantized too
    nested_dtype: str | None = None
    nested_offset: float = 0.0


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    options.choice("load_in_8bit", (False,), False)
    options.finish(_HARMLESS)
    states = {match[1]: match[0] for match in map(_STATE.fullmatch, stored.records) if match}
    nested = [each for name in states if (each := f"{name}.nested_quant_map") in stored.records]
    small = [*states.values(), *(f"{name}.quant_map" for name in states), *nested]
    arrays = dict(zip(small, stored.read(small)))
    for name, state_name in states.items():
        with stored.blame(state_name):
            state = decode_json(arrays[state_name].tobytes(), _State, "description of a quantized weight")
            weight = _weight(stored, name, state, arrays)
            is_conv1d = len(weight.shape) == 2 and stored.is_conv1d(name.removesuffix("weight"))
            stored.give(name, transposed(weight) if is_conv1d else weight, name)


def _weight(stored: QuantizedTensors, name: str, state: _State, arrays: dict[str, np.ndarray]) -> Record:
    words, scales = stored.take(name), stored.take(f"{name}.absmax", "uint8" if state.nested_blocksize else "float32")
    if state.nested_blocksize:
        outer, table = stored.take(f"{name}.nested_absmax"), _table(arrays, f"{name}.nested_quant_map", 256)
        scales = scaled(scales, outer, (state.nested_blocksize,), FLOAT32, table=table, biases=state.nested_offset)
    count, per_word = math.prod(state.shape), 2 * words.dtype.itemsize
    if math.prod(words.shape) != -(-count // per_word) or scales.shape != (-(-count // state.blocksize),):
        raise FormatError(f"the codes and scales are not those of a weight of shape {state.shape}")
    # Blocks take no notice of rows. Where they happen to fit them, a few columns need only their own blocks.
    shape = (count,) if state.shape[-1] % math.lcm(state.blocksize, per_word) else state.shape
    words, scales = (reshaped(record, (*shape[:-1], -1)) for record in (words, scales))
    codes = unpacked(words, 4, length=shape[-1], order=(1, 0))  # the high half of a byte is first
    table = _table(arrays, f"{name}.quant_map", 16)
    return reshaped(scaled(codes, scales, (state.blocksize,), stored.dtype, table=table), state.shape)


def _table(arrays: dict[str, np.ndarray], name: str, length: int) -> np.ndarray:
    if name not in arrays or arrays[name].shape != (length,):
        raise FormatError(f"it needs a table of {length} values in {name!r}")
    return arrays[name].astype(np.float32)
