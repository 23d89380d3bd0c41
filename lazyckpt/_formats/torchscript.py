"""What `torch.jit.save` writes: a torch zip with the module's attributes, its constants and its code."""

from typing import Any

from lazyckpt._errors import FormatError
from lazyckpt._formats import torch_zip
from lazyckpt._formats.containers.pickle import indexing, machine
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._index.records import Index
from lazyckpt._tree.names import unique
from lazyckpt._tree.values import Opaque

_CONSTANTS = "CONSTANTS"  # as the saved code calls them


class _Vocabulary(Vocabulary):
    def call(self, callee: Any, args: Any, kwargs: Any = None) -> Any:
        # An enum is called with its bare value.
        return super().call(callee, args if isinstance(args, tuple) else (args,), kwargs)


class _Machine(machine.Machine):
    counted = machine.COUNTED | {ord("X"): (4, text_or_bytes)}  # a C++ string may hold any bytes


class _Contents(torch_zip.TorchArchive):
    machine = _Machine


def matches(probe: Probe) -> bool:
    archive = probe.archive
    if archive is None or b"constants.pkl" not in b"".join(archive.members):
        return False
    root = torch_zip.find_root(archive)
    return root is not None and root + b"constants.pkl" in archive.members


def read_index(probe: Probe) -> Index:
    vocabulary = _Vocabulary(probe.source, indexing.begin(probe)[1].budget)
    contents = _Contents(probe, vocabulary)
    module, constants = contents.load(b"data"), contents.load(b"constants")
    if type(module) is not Opaque or type(constants) is not tuple:
        raise FormatError("the pickles are not those of a TorchScript module and its constants")
    attributes = module.state if type(module.state) is dict else module.dictitems
    if constants:
        attributes[unique(_CONSTANTS, attributes, {})] = {f"c{n}": value for n, value in enumerate(constants)}
    members, root = contents.archive.members, contents.root
    extra = [name[len(root) :] for name in members if name.startswith(root + b"extra/") and name[-1:] != b"/"]
    files = contents.read([b"version", b".data/version", *extra])
    version = files.get(b".data/version", files.get(b"version", b""))
    metadata = {
        "version": version.decode(errors="replace").strip(),
        "extra_files": {name[6:].decode(errors="replace"): text_or_bytes(files[name]) for name in extra},
    }
    return indexing.index_of("torchscript", module, vocabulary, metadata=metadata, checksums=contents.checksums)
