"""One `torch.save` file for each rank, with DTensors or ShardedTensors in it, as FSDP's users write them."""

import re
from collections import defaultdict
from contextlib import suppress

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import KIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.registry import FORMATS
from lazyckpt._formats.torch import zip as torch_zip
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Listing, Location

_EXTENSIONS = FORMATS["torch-zip"].output_formats[0].extensions
#: Trainers' names for the files beside the model's. Skipping these saves reading their indexes.
_NOT_THE_MODEL = re.compile(r"(optim(izer)?|extra_state|rng_state|scheduler|training_args)(?![a-z])")
_SHARDED_CLASS = re.compile(rb"torch\.distributed\.[\w.]+.{1,3}(DTensor|ShardedTensor)", re.DOTALL)
_SEARCHED = 64 * KIB  # of a pickle, for the name of such a class
_SAMPLED = 2  # files whose names differ only in their numbers; more than one, since one may be damaged


def matches(probe: Probe) -> bool:
    """Never: only a folder has this format, and one rank's file is a `torch-zip`."""
    return False


def matches_folder(folder: Location, listing: Listing | None) -> bool:
    names = _candidates(listing or {})
    if listing is None or (len(names) == 1 and "rank" not in names[0]):
        return False  # the usual folder with one checkpoint costs no extra read
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\d+", "", name)].append(listing[name])
    samples = [file for files in alike.values() for file in files[:_SAMPLED]]
    return any(run_parallel(_holds_shards, samples, CONCURRENT_FILES))


def _candidates(listing: Listing) -> list[str]:
    names = [name for name in listing if name.endswith(_EXTENSIONS) and not name.startswith(".")]
    return [name for name in names if not _NOT_THE_MODEL.match(name)] or names


def _holds_shards(file: Location) -> bool:
    with suppress(FormatError, IsADirectoryError, FileNotFoundError):
        archive = Probe(file.open(), Limits()).archive
        if archive is not None and (root := torch_zip.find_root(archive)) is not None:
            pickle = archive.members[root + b"data.pkl"]
            return _SHARDED_CLASS.search(archive.heads({pickle: _SEARCHED})[pickle]) is not None
    return False


def read_folder(folder: Location, listing: Listing, limits: Limits) -> Index:
    from lazyckpt._formats.torch.fsdp.joining import join_files  # which other folders need not wait for

    return join_files([listing[name] for name in _candidates(listing)], limits)
