"""Finding a device, and the copier for it."""

import torch

from lazyckpt._engine.gpu.copier import DeviceCopier, StreamCopier
from lazyckpt._engine.gpu.cuda import CudaCopier


def copier_for(device: torch.device) -> DeviceCopier | None:
    """A new copier for the device, or `None` for the CPU, whose tensors the engine fills itself."""
    if device.type == "cpu":
        return None
    runtime = getattr(torch, device.type, None)
    if device.type == "cuda":
        return CudaCopier(device, runtime)
    return StreamCopier(device, runtime) if hasattr(runtime, "current_stream") else DeviceCopier(device)


def numbered(index: int) -> torch.device:
    """The device with this index, of the accelerator that torch was built for, or of CUDA if there is none."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.device(accelerator.type if accelerator else "cuda", index)


def is_present(device: torch.device) -> bool:
    backend = getattr(torch, device.type, None)
    if device.type in ("cpu", "meta") or not hasattr(backend, "is_available"):
        try:
            torch.empty(0, device=device)
        except (AssertionError, ImportError, RuntimeError):
            return False
        return True
    assert backend is not None
    return backend.is_available() and (device.index or 0) < getattr(backend, "device_count", lambda: 1)()
