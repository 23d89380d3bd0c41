"""The layout of an npz file. Members are stored and aligned, so that every array maps."""

import itertools
from collections.abc import Mapping

from lazyckpt._formats.containers.zip.writer import ZipWriter, check_member_name
from lazyckpt._formats.npy import writer as npy
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream, TensorToWrite
from lazyckpt._storage.output import OutputFile

#: By name without its extension, each member's header and tensor.
Members = Mapping[str, tuple[bytes, TensorToWrite]]


def check_names(members: Members) -> None:
    for name in members:
        check_member_name(name + ".npy")
        if "\\" in name or name.startswith("__MACOSX/"):
            raise ValueError(f"{name!r} would not come back from a zip under that name; rename it")


def add_members(archive: ZipWriter, members: Members, stream: TensorStream) -> None:
    for (tensor, chunks), (name, (header, _)) in zip(stream(each for _, each in members.values()), members.items()):
        archive.add_chunks(name + ".npy", len(header) + tensor.nbytes, itertools.chain([header], chunks))


class Npz(FileWriter):
    shardable = True
    holds = staticmethod(npy.numpy_holds)

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        self._members = {
            name: (npy.header(npy.descr(tensor), tensor.shape), tensor) for name, tensor in contents.tensors.items()
        }
        check_names(self._members)

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        archive = ZipWriter(output)
        add_members(archive, self._members, stream)
        archive.close()
