"""Meta's Llama releases: a `consolidated.NN.pth` for each rank of tensor parallelism, and a `params.json`.

The files do not record the axes along which they were cut, so those come from the layers' names.
"""

import re
from collections.abc import Sequence
from functools import partial

import msgspec

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES, read_index
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import decode_json
from lazyckpt._formats.torch import ranks
from lazyckpt._formats.torch.slices import META_FILE
from lazyckpt._index.encodings.tiles import concatenated
from lazyckpt._index.records import Index, Record
from lazyckpt._storage.location import Listing, Location

_BY_ROWS = re.compile(r"(layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])|output)\.weight")
_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_REPLICATED = re.compile(r"(layers\.\d+\.(attention|ffn)_)?norm\.weight|(.+\.)?rope\.freqs")
_EMBEDDING = "tok_embeddings.weight"
_PARAMS = "params.json"


class _Params(msgspec.Struct):
    dim: int
    n_heads: int
    n_kv_heads: int | None = None
    head_dim: int | None = None


def matches(probe: Probe) -> bool:
    """Never: only a folder has this format, and one rank's file is a `torch-zip`."""
    return False


def matches_folder(folder: Location, listing: Listing | None) -> bool:
    return any(_by_rank(listing or {}))  # a file of rank 0 alone is the whole model


def _by_rank(listing: Listing) -> dict[int, Location]:
    return {int(match[1]): file for name, file in listing.items() if (match := META_FILE.fullmatch(name))}


def read_folder(folder: Location, listing: Listing, limits: Limits) -> Index:
    files = _by_rank(listing)
    ranks.check_present(range(max(files) + 1), files)
    if _PARAMS not in listing:
        raise _not_joined(f"{_PARAMS} is missing")
    params = decode_json(listing[_PARAMS].read_start(MIB), _Params, "Llama's params.json")
    sources = [files[rank].open() for rank in sorted(files)]
    indexes = run_parallel(partial(read_index, limits=limits, format="torch-zip"), sources, CONCURRENT_FILES)
    records = {}
    for name in dict.fromkeys(name for index in indexes for name in index.records):
        parts = [part for index in indexes if isinstance(part := index.records.get(name), Record)]
        if len(parts) < len(indexes) or len({(part.shape, part.dtype.name) for part in parts}) > 1:
            raise _not_joined(f"they do not all have {name!r} in one shape and type")
        records[name] = _joined(name, parts, params)
    return Index(
        "meta-llama",
        records,
        {"world_size": len(files)},
        globals=tuple(dict.fromkeys(name for index in indexes for name in index.globals)),
        checksums=tuple(checksum for index in indexes for checksum in index.checksums),
    )


def _joined(name: str, parts: Sequence[Record], params: _Params) -> Record:
    if _REPLICATED.fullmatch(name):
        return parts[0]
    if len(parts[0].shape) != 2 or not (name == _EMBEDDING or _BY_ROWS.fullmatch(name) or _BY_COLUMNS.fullmatch(name)):
        raise _not_joined(f"the axis along which {name!r} was cut is not known")
    # Llama 3 cuts its embedding by rows, and the earlier models by columns.
    axis = int(parts[0].shape[1] != params.dim if name == _EMBEDDING else not _BY_ROWS.fullmatch(name))
    head = params.head_dim or params.dim // max(params.n_heads, 1)
    keys = head * (params.n_kv_heads or params.n_heads)
    lengths = {"wq": head * params.n_heads, "wk": keys, "wv": keys, "wo": head * params.n_heads}
    length = params.dim if name == _EMBEDDING and axis else lengths.get(name.split(".")[-2])
    whole = concatenated(parts, axis)
    if length is not None and whole.shape[axis] != length:
        cause = "the last ranks' files may be missing" if whole.shape[axis] < length else "ranks may repeat its heads"
        raise _not_joined(f"{name!r} would have the shape {whole.shape}, which does not fit {_PARAMS}, so {cause}")
    return whole


def _not_joined(cause: str) -> FormatError:
    return FormatError(
        f"each consolidated.NN.pth holds one rank's slices of a model-parallel run, and they cannot be joined: "
        f"{cause}. To join them by hand, open each file and use lazyckpt.concatenate"
    )
