"""The files of `joblib.dump`: a pickle that is interrupted by the raw data of each array, and perhaps compressed."""

from lazyckpt._base.errors import FormatError
from lazyckpt._formats import pickle
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.torch import legacy
from lazyckpt._index.records import Index
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.streams.decompress import codec_of, decompressed, peek

_MARK = b"joblib.numpy_pickle"
_OLD_COMPRESSED = b"ZF0x"


def matches(probe: Probe) -> bool:
    """A plain file differs from a pickle only at its first array, which may come late. `pickle` reads those too."""
    if (codec := codec_of(probe.head)) is None:
        is_marked = _MARK in probe.head or probe.source.name.endswith(".joblib") or probe.format == "joblib"
        return probe.head.startswith(_OLD_COMPRESSED) or (is_marked and pickle.matches(probe))
    try:
        head = peek(probe.source, codec, pickle.HEAD)
    except ModuleNotFoundError:  # reading says what to install; a file of another name is said to be compressed
        return probe.format == "joblib" or probe.source.name.removesuffix(".lz4").endswith((".joblib", ".pkl"))
    content = Probe(BufferSource(head, OpenState(), probe.source.name), probe.limits)
    return pickle.matches(content) and not legacy.matches(content)


def read_index(probe: Probe) -> Index:
    if probe.head.startswith(_OLD_COMPRESSED):
        raise FormatError("it is in the compressed layout of joblib before 0.10; load it with joblib and save it again")
    if (codec := codec_of(probe.head)) is None:
        return pickle.read_index(probe)
    return pickle.read_index(Probe(decompressed(probe.source, codec, probe.limits), probe.limits))
