"""Open any model checkpoint as a lazy dict, and read just the bytes you ask for."""

import importlib as _importlib
import typing as _typing

from lazyckpt._base.errors import CheckpointError, FormatError, IntegrityError, LimitError, SourceChangedError
from lazyckpt._base.limits import Limits
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checkpoint.open import open
from lazyckpt._tensor.concatenate import concatenate, stack
from lazyckpt._tensor.materialize import materialize
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.values import Opaque
from lazyckpt._version import __version__

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "FormatError",
    "IntegrityError",
    "LazyTensor",
    "LimitError",
    "Limits",
    "Opaque",
    "SourceChangedError",
    "__version__",
    "average",
    "concatenate",
    "convert",
    "defer",
    "diff",
    "materialize",
    "open",
    "safe_open",
    "save",
    "save_async",
    "stack",
    "verify",
]

# Tracebacks and pickles then use the names that are promised to stay.
for _name in __all__:
    if isinstance(_class := globals().get(_name), type):
        _class.__module__ = __name__

# Imported on first use, so that listing a checkpoint starts quickly.
_FUNCTIONS = {
    "average": "_checkpoint.average",
    "convert": "_convert.convert",
    "defer": "_tensor.defer",
    "diff": "_checks.diff",
    "safe_open": "_integrations.standins.safe_open",
    "save": "_save.save",
    "save_async": "_save.save",
    "verify": "_checks.verify",
}

if _typing.TYPE_CHECKING:
    from lazyckpt import diffusers as diffusers
    from lazyckpt import metatensor as metatensor
    from lazyckpt import torch as torch
    from lazyckpt import transformers as transformers
    from lazyckpt._checkpoint.average import average
    from lazyckpt._checks.diff import diff
    from lazyckpt._checks.verify import verify
    from lazyckpt._convert.convert import convert
    from lazyckpt._integrations.standins.safe_open import safe_open
    from lazyckpt._save.save import save, save_async
    from lazyckpt._tensor.defer import defer
else:

    def __getattr__(name):
        if name in ("diffusers", "metatensor", "torch", "transformers"):
            return _importlib.import_module(f"lazyckpt.{name}")
        if name not in _FUNCTIONS:
            raise AttributeError(f"module 'lazyckpt' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"lazyckpt.{_FUNCTIONS[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
