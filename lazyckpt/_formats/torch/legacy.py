"""The format of `torch.save` from 2017 until 1.6: a few pickles, and then the storages."""

import re

from lazyckpt._formats.containers.pickle import indexing, legacy
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index

#: The pickle of the magic number: as text, or as bytes within an optional frame.
_START = re.compile(
    rb"L%dL?\n\.|\x80[\2-\5](\x95.{8})?\x8a\x0a%s\." % (legacy.MAGIC, re.escape(legacy.MAGIC.to_bytes(10, "little"))),
    re.DOTALL,
)


def matches(probe: Probe) -> bool:
    return _START.match(probe.head) is not None


def read_index(probe: Probe) -> Index:
    cursor, vocabulary = indexing.begin(probe)
    tree, system = legacy.load(cursor, vocabulary)
    metadata = indexing.system_of(system)
    return indexing.index_of("torch-legacy", tree, vocabulary, metadata=metadata, remarks=indexing.leftover(cursor))
