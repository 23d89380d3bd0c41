"""Finding the part of a DTensor that this rank holds."""

import sys
from typing import Any

import torch


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if there is such a tensor
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any, name: str) -> tuple[torch.Tensor, list[tuple[Any, ...]] | None]:
    """This rank's tensor, and the indices that select it from the whole, one after another.

    They are `None` if the rank holds nothing.
    """
    with torch.no_grad():
        local = tensor.to_local()
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or not local.numel():
        return local, None
    held: dict[int, torch.Tensor] = {}
    for mesh_axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"the tensor for {name!r} is placed as {placement}, which holds no part of the values")
        # The placement splits the positions as it would the values, which covers uneven and strided shards.
        axis = placement.dim
        positions = held[axis] if axis in held else torch.arange(tensor.shape[axis], device="cpu")
        parts, _ = placement._split_tensor(positions.view(*[1] * axis, -1), mesh.size(mesh_axis), with_padding=False)
        held[axis] = parts[coordinate[mesh_axis]].reshape(-1)
    shape = tuple(len(held[axis]) if axis in held else length for axis, length in enumerate(tensor.shape))
    if shape != local.shape:
        raise ValueError(f"this rank's part of {name!r} has the shape {tuple(local.shape)}, not the usual {shape}")
    return local, [(*[slice(None)] * axis, _as_index(positions)) for axis, positions in held.items()]


def _as_index(positions: torch.Tensor) -> Any:
    is_run = bool((positions.diff() == 1).all())
    return slice(int(positions[0]), int(positions[-1]) + 1) if is_run else positions
