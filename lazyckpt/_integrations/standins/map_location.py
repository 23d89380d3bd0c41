"""`map_location`: where each saved storage goes."""

from collections.abc import Mapping
from typing import Any

import torch

from lazyckpt._base.errors import CheckpointError
from lazyckpt._frameworks.torch.tensors import Torch, parse_device
from lazyckpt._index.view import View


class NoSuchDeviceError(CheckpointError, RuntimeError):
    """`torch.load` raises a `RuntimeError` for this."""


class MapLocation:
    def __init__(self, map_location: Any) -> None:
        if isinstance(map_location, bytes):
            map_location = map_location.decode()
        self._map = map_location
        self.is_function = callable(map_location)
        self._frameworks: dict[Any, Torch] = {}
        if not (self.is_function or map_location is None or isinstance(map_location, Mapping)):
            parse_device(map_location)

    def framework(self, saved: str, chosen: Any = None) -> Torch:
        """The framework for storages that were saved on a device, unless a function has `chosen` another."""
        if chosen is None and not self.is_function:
            chosen = self._map.get(saved) if isinstance(self._map, Mapping) else self._map
        key = saved if chosen is None else chosen
        if key not in self._frameworks:
            try:
                self._frameworks[key] = Torch(key, resizable=True)
            except (RuntimeError, ValueError):
                if chosen is not None:
                    raise
                message = f'it was saved on {saved!r}, which this machine lacks; pass map_location="cpu"'
                raise NoSuchDeviceError(message) from None
        return self._frameworks[key]

    def framework_for(self, saved: str) -> Torch:
        """The framework for a tensor that is not one storage. A function can only choose its device."""
        chosen = self._map(torch.UntypedStorage(0, device="cpu"), saved) if self.is_function else None
        return self.framework(saved, getattr(chosen, "device", chosen))

    def memory(self, view: View, dtypes: set[str]) -> torch.Tensor:
        """A tensor to read a storage into. `dtypes` are the types of the tensors over it."""
        saved = view.record.device
        if not self.is_function:
            return self.framework(saved).empty(view, None)
        offered = self.framework("cpu").empty(view, None)  # it costs nothing until it is filled
        chosen = self._map(offered.untyped_storage(), saved)
        if isinstance(chosen, torch.TypedStorage):
            chosen = chosen._untyped_storage
        if isinstance(chosen, torch.UntypedStorage):
            chosen = torch.empty(0, dtype=torch.uint8, device=chosen.device).set_(chosen)
        if not isinstance(chosen, torch.Tensor):
            return self.framework(saved, chosen).empty(view, None)
        fits = str(chosen.dtype).removeprefix("torch.") in {"uint8", *dtypes} and chosen.nbytes == offered.nbytes
        if not fits or not chosen.is_contiguous():
            raise ValueError(
                f"map_location must give {offered.nbytes:,} contiguous bytes of {' or '.join(sorted(dtypes))} for "
                f"{view.name!r}, and gave {chosen.nbytes:,} of {chosen.dtype}"
            )
        return chosen.detach().view(-1).view(offered.dtype).view(offered.shape) if offered.numel() else offered
