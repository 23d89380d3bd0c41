"""Shared code of the formats that have one `torch.save` file for each rank."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._formats.containers.pickle import indexing
from lazyckpt._formats.detection import admit_file
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.torch.zip import TorchArchive
from lazyckpt._index.records import Checksum, Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source

_MAX_SHOWN = 8  # ranks in a message


class RankFile(msgspec.Struct, eq=False):
    """One file's saved object, with records for its tensors."""

    name: str  # within its folder
    source: Source
    tree: Any
    pickle_size: int
    globals: tuple[str, ...]
    checksums: tuple[Checksum, ...]


def load(location: Location, limits: Limits) -> RankFile:
    source = location.open()
    admit_file(source, limits)
    with blame(source.name):
        probe = Probe(source, limits)
        _, vocabulary = indexing.begin(probe)
        archive = TorchArchive(probe, vocabulary)
        tree = archive.load(b"data")
    return RankFile(
        location.basename, source, tree, vocabulary.budget.size, tuple(vocabulary.globals), archive.checksums
    )


def index_of(format: str, records: dict[str, Any], files: Sequence[RankFile], **more: Any) -> Index:
    names = tuple(dict.fromkeys(name for file in files for name in file.globals))
    checksums = tuple(checksum for file in files for checksum in file.checksums)
    return Index(format, records, globals=names, checksums=checksums, **more)


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """Turn the errors of taking apart a saved structure of the wrong form into a `FormatError`."""
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise FormatError(f"it is not {what}") from error


def check_present(expected: Iterable[int], present: Iterable[int], what: str = "file") -> None:
    found = set(present)
    absent = list(itertools.islice((rank for rank in expected if rank not in found), _MAX_SHOWN + 1))
    if len(absent) == 1:
        raise FormatError(f"the {what} of rank {absent[0]} is missing; copy it into the folder")
    if absent:
        # Not counted, since a damaged file can claim any number of ranks.
        shown = ", ".join(map(str, absent[:_MAX_SHOWN])) + (" and more" if len(absent) > _MAX_SHOWN else "")
        raise FormatError(f"the {what}s of ranks {shown} are missing; copy them into the folder")


def of_different_runs(first: str, second: str, difference: str) -> FormatError:
    return FormatError(f"{first} and {second} are of different runs or steps: {difference}")


def check_agree(facts: Sequence[tuple[RankFile, dict[str, Any]]]) -> None:
    """Raise if two files state different facts of the run. A file need not state every fact."""
    known: dict[str, tuple[RankFile, Any]] = {}
    for file, stated in facts:
        for what, value in stated.items():
            first, expected = known.setdefault(what, (file, value))
            if value != expected:
                difference = f"{what} is {expected!s:.200} in one and {value!s:.200} in the other"
                raise of_different_runs(first.name, file.name, difference)
