"""`torch.load`, `safetensors.torch.load_file` and a reader of distributed checkpoints, for every format and source."""

import warnings as _warnings
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from lazyckpt._base.errors import blame as _blame
from lazyckpt._checkpoint.checkpoint import table_of as _table_of
from lazyckpt._checkpoint.open import open as _open
from lazyckpt._frameworks.registry import torch_module as _torch_module
from lazyckpt._integrations.standins.safe_open import safe_open as _safe_open
from lazyckpt._tree.values import Opaque as _Opaque
from lazyckpt._tree.walk import find_all as _find_all

if _TYPE_CHECKING:
    from lazyckpt._integrations.dcp.reader import StorageReader
else:

    def __getattr__(name: str) -> _Any:
        """Importing `torch.distributed.checkpoint` takes a second, which only the reader's users should wait for."""
        if name != "StorageReader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _torch_module()
        from lazyckpt._integrations.dcp.reader import StorageReader

        return StorageReader


__all__ = ["StorageReader", "load", "load_file"]


def load(
    f: _Any,
    map_location: _Any = None,
    pickle_module: _Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    fix_imports: bool = True,
    **options: _Any,
) -> _Any:
    """Load like `torch.load`, with nothing in the file imported or run. `options` are those of `lazyckpt.open`.

    `map_location` is a device, a dict from saved devices to others, or `function(storage, location)`. The
    function is called before the storage is filled, and gives a storage, a device, a tensor to fill, or `None`.

    `weights_only` and the options for pickle are accepted, and change nothing: objects of unknown classes
    become `lazyckpt.Opaque`, with a warning.
    """
    _torch_module()
    from lazyckpt._integrations.standins.torch_load import Restorer

    with _open(f, **options) as checkpoint, _blame(_table_of(checkpoint).provenance.name):
        result = Restorer(checkpoint, map_location, bool(mmap)).restore()
    if names := sorted({node.name for node in _find_all(result, _Opaque)}):
        shown = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
        name = _table_of(checkpoint).provenance.name
        _warnings.warn(f"{name}: no code is run, so lazyckpt.Opaque stands for {shown}", stacklevel=2)
    return result


def load_file(filename: _Any, device: _Any = "cpu", *, backend: str = "mmap", **options: _Any) -> dict[str, _Any]:
    """Load every tensor by its name, like `safetensors.torch.load_file`."""
    with _safe_open(filename, "torch", device, backend=backend, **options) as file:
        return file.get_tensors()
