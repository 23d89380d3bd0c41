"""Shards that have no index, and are known by their names, such as `model-00001-of-00004.safetensors`."""

import itertools
import re
from collections.abc import Iterable, Mapping

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats import filenames
from lazyckpt._formats.detection import CONCURRENT_FILES, enforce_tensor_limits
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.siblings import Sibling
from lazyckpt._index.records import Index, Pending
from lazyckpt._storage.location import Location

_SHARD = re.compile(
    r"(?P<head>(?P<stem>.*)[-_.]|(?P<word>.*[a-z])|)(?P<number>\d{1,9})"
    r"(?P<tail>[-_]of[-_](?P<count>\d{1,9})(?P<ending>\..+))",
    re.IGNORECASE,
)
_MAX_SHOWN = 8


class ShardSet:
    """The files of a folder whose names differ only in the number of the shard."""

    def __init__(self, example: re.Match[str], location: Location) -> None:
        self._example = example
        self._folder = location.parent()
        self.open_state = location.open_state
        self.name = self._folder.name
        #: The names of the shards that are there, by number, and their locations, by name.
        self.names: dict[int, str] = {}
        self.files: dict[str, Location] = {}
        stem, ending = example["stem"] or example["word"] or "", example["ending"]
        #: What the shards would be called as one file.
        self.whole = WeightsName.parse(stem.removesuffix(ending) + ending)

    def missing(self) -> list[str]:
        """The names of the first few shards that are not there."""
        example = self._example
        if self.names.keys() == {0} and int(example["count"]) == 1:
            return []
        numbers = (n for n in range(1, int(example["count"]) + 1) if n not in self.names)
        width = min(len(name) for name in self.files) - len(example["head"]) - len(example["tail"])
        return [f"{example['head']}{n:0{width}}{example['tail']}" for n in itertools.islice(numbers, _MAX_SHOWN + 1)]

    def check_complete(self) -> None:
        if missing := self.missing():
            shown = ", ".join(missing[:_MAX_SHOWN]) + (" and more" if len(missing) > _MAX_SHOWN else "")
            # Some sets that start at 0 end at their count, and others just before it.
            doubt = 0 in self.names and len(self.names) == int(self._example["count"])
            with blame(self.name):
                raise FormatError(
                    f"the folder has {min(self.files)} and no index, and {'may lack' if doubt else 'lacks'} {shown}; "
                    "copy what is missing, or open the shards that are there by their names"
                )

    def read_index(self, limits: Limits, format: str | None) -> Index:
        """Open all the shards and join their indexes, since only they know the names of their tensors."""
        self.check_complete()
        format = None if format == "sharded" else format
        shards = [Sibling(self.files[self.names[n]], limits, format, None) for n in sorted(self.names)]
        records: dict[str, Pending] = {}
        with blame(self.name):
            for shard, index in zip(shards, run_parallel(Sibling.prepare, shards, CONCURRENT_FILES)):
                for name in index.records:
                    if name in records:
                        raise FormatError(
                            f"{records[name].group.location.basename} and {shard.location.basename} both hold "
                            f"{name!r}, and no index says which counts; pass a list of the files to keep both"
                        )
                    records[name] = Pending(shard, name)
            joined = Index("sharded", records, folder=self._folder)
            enforce_tensor_limits(joined, limits)
        return joined


def shard_sets(listing: Mapping[str, Location]) -> list[ShardSet]:
    sets: dict[tuple[str, str], ShardSet] = {}
    for name, location in listing.items():
        if (
            not name.startswith(".")
            and (match := _SHARD.fullmatch(name))
            and int(match["number"]) <= int(match["count"])
        ):
            if (key := (match["head"], match["tail"])) not in sets:
                sets[key] = ShardSet(match, location)
            sets[key].names[int(match["number"])] = name
            sets[key].files[name] = location
    return list(sets.values())


def by_entry(sets: Iterable[ShardSet]) -> dict[str, ShardSet]:
    """Each set under the name that its index would have. Sets of one name are of different saves, which is an error."""
    found: dict[str, ShardSet] = {}
    for each in sets:
        if (other := found.setdefault(each.whole.index, each)) is not each:
            other.check_complete()
            each.check_complete()
            with blame(each.name):
                raise FormatError(
                    f"{min(other.files)} and {min(each.files)} are shards of different saves, and no index says "
                    "which counts; pass a list of the shards that you want"
                )
    return found


def standard_sets(listing: Mapping[str, Location]) -> dict[str, ShardSet]:
    """`by_entry` of the sets with a standard name, whose weights the folder has under no standard file or index."""
    return by_entry(
        each
        for each in shard_sets(listing)
        if each.whole.is_standard
        and listing.keys().isdisjoint(filenames.names_by_rank(each.whole.variant, each.whole.is_adapter))
    )


def check_sets(listing: Mapping[str, Location]) -> None:
    """Raise if these files include some shards of a set of weights, and not all."""
    for each in shard_sets(listing):
        if filenames.looks_like_weights(each.whole.file):
            each.check_complete()


def check_keras(names: Iterable[str], listing: Mapping[str, Location]) -> None:
    """Raise if one of these is the first of Keras's shards, and their index is missing. Only that has their count."""
    for name in names:
        if (index := re.sub(r"_00000\.weights\.h5\Z", ".weights.json", name)) not in listing:
            raise FormatError(f"the folder has the shard {name}, and lacks {index}; copy it, or open the shard by name")
