"""From torch's own dtypes, devices and sizes to the values that stand for them in a tree."""

import sys
from typing import Any

from lazyckpt._tree.values import TorchDevice, TorchSize, TorchValue


def stand_in_for(value: Any) -> Any:
    """The stand-in for one of torch's values. Any other value is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    if isinstance(value, torch.dtype | torch.layout | torch.qscheme):
        return TorchValue(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return TorchDevice(value)
    return TorchSize(value) if isinstance(value, torch.Size) else value
