"""Bounds on what a file may ask of the machine."""

import msgspec

from lazyckpt._base.errors import LimitError
from lazyckpt._base.sizes import MIB


class Limits(msgspec.Struct, frozen=True):
    """Bounds that `open` enforces. `None` means no bound."""

    max_index_bytes: int | None = 256 * MIB
    max_tensors: int | None = 2_000_000
    max_depth: int | None = 200
    max_tensor_bytes: int | None = None
    max_file_bytes: int | None = None


def enforce(limits: Limits, field: str, value: int, what: str) -> None:
    bound = getattr(limits, field)
    if bound is not None and value > bound:
        raise LimitError(
            f"{what} is {value:,}, over {field}={bound:,}; if you trust the file, "
            f"pass limits=lazyckpt.Limits({field}=...) or --limit {field}=..."
        )
