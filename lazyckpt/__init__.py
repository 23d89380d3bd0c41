"""Open any model checkpoint as a lazy dict, and read just the bytes you ask for."""

from lazyckpt._api.bulk import materialize
from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.opening import open
from lazyckpt._api.tensor import LazyTensor
from lazyckpt._errors import CheckpointError, FormatError, IntegrityError, LimitError, SourceChangedError
from lazyckpt._index.values import Opaque
from lazyckpt._limits import Limits
from lazyckpt._version import __version__
from lazyckpt._writers.save import save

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
    "materialize",
    "open",
    "save",
]

# Tracebacks and pickles then use the names that are promised to stay.
for _class in (
    Checkpoint,
    CheckpointError,
    FormatError,
    IntegrityError,
    LazyTensor,
    LimitError,
    Limits,
    Opaque,
    SourceChangedError,
):
    _class.__module__ = __name__
