"""Finding the codes, scales and marks that a dequantization has not accounted for."""

from collections.abc import Collection, Mapping

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._index.records import Record

#: How the names end that only a quantized checkpoint has.
_PARTS = (
    *("qweight", "qzeros", ".absmax", ".quant_map", ".SCB", ".scale_weight", ".pre_quant_scale", "_scale_inv"),
    *(f"weight_{part}" for part in ("packed", "scale", "scale_2", "global_scale", "zero_point", "g_idx")),
    *("comfy_quant", "scaled_fp8", ".bitsandbytes__nf4", ".bitsandbytes__fp4", ".nested_absmax", ".nested_quant_map"),
)
#: Endings that an unquantized model may have, but that in a quantized one are parts of a weight.
_LIKELY_PARTS = (".scales", ".biases", ".g_idx", ".weight_shape", ".weight_format")
_CODES = {"int8", "uint8", "uint32", "float4_e2m1fn_x2", *(name for name in DTYPES if name.startswith("float8"))}
#: How the names of integer codes end. torchao's and quanto's are among them.
_CODE_NAMES = ("weight", "_blocks", "qdata", "int_data", "._data", ".W_q")


def quantized_part(records: Mapping[str, Record]) -> str | None:
    """The name of a tensor that holds codes, scales or a mark, if there is one. No I/O."""
    for name, record in records.items():
        may_be_codes = record.dtype.name in _CODES and len(record.shape) > 1
        if name.endswith(_PARTS) or (may_be_codes and (record.dtype.is_float or name.endswith(_CODE_NAMES))):
            return name
    return None


def check_none_left(records: Mapping[str, Record], weights: Collection[str], method: str) -> None:
    """Raise if the result of a scheme, which gave `weights`, has a tensor that may have been meant to change one."""
    if name := quantized_part(records) or next((each for each in records if _is_likely_part(each, records)), None):
        raise CheckpointError(
            f"{name!r} looks quantized, but is no part of a whole {method} weight; "
            "if you have selected or renamed tensors, do that after dequantizing"
        )
    # A quantized layer has a weight and biases, and may have layers of its own. Experts may be several to a module.
    owners = {start: weight for weight in weights for start in (f"{weight}.", f"{weight}_")}
    owners |= {weight.removesuffix("weight"): weight for weight in weights if weight.endswith(".weight")}
    for name in records.keys() - weights:
        if not name.endswith(("bias", ".weight")):
            starts = (name[: at + 1] for at, letter in enumerate(name) if letter in "._")
            if weight := next((owners[start] for start in starts if start in owners), None):
                raise CheckpointError(
                    f"{name!r} lies beside the {method} weight {weight!r}, and that scheme has no such part; "
                    "if you know that it does not change the weight, exclude it before dequantizing"
                )


def _is_likely_part(name: str, records: Mapping[str, Record]) -> bool:
    return name.endswith(_LIKELY_PARTS) and f"{name.rpartition('.')[0]}.weight" in records
