"""Gathering what a manifest says about the source of a save."""

from contextlib import closing
from functools import partial
from typing import Any

from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._formats.pt_loader.writer import Manifest
from lazyckpt._formats.writing import OutputContents
from lazyckpt._index.records import Blob, byte_record
from lazyckpt._save.stream import ReadAheadStream
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._storage.source import Source
from lazyckpt._tensor.tensor import LazyTensor


def manifest_of(obj: Any, contents: OutputContents) -> Manifest:
    tree, globals = (obj.tree, obj.globals) if isinstance(obj, Checkpoint) else (obj, None)
    return Manifest(contents, tree, globals, partial(GivenTensor, ""), _hash_files)


def _hash_files(files: list[Source]) -> list[str]:
    wholes = [GivenTensor("", LazyTensor(byte_record(Blob(file, 0, file.size), 0, file.size), "")) for file in files]
    with closing(ReadAheadStream(hashing=True)) as stream:
        for _ in stream(wholes):
            pass
    return [stream.digests[whole.identity] for whole in wholes]
