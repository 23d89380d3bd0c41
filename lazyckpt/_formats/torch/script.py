"""The format of `torch.jit.save`: a torch zip with the module's attributes, its constants and its code."""

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import indexing
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._formats.torch import zip as torch_zip
from lazyckpt._index.records import Index
from lazyckpt._tree.names import unique
from lazyckpt._tree.values import Opaque

_CONSTANTS = "CONSTANTS"  # as the saved code calls them


def matches(probe: Probe) -> bool:
    archive = probe.archive
    if archive is None or b"constants.pkl" not in b"".join(archive.members):
        return False
    root = torch_zip.find_root(archive)
    return root is not None and root + b"constants.pkl" in archive.members


def read_index(probe: Probe) -> Index:
    _, vocabulary = indexing.begin(probe)
    vocabulary.is_torchscript = True
    contents = torch_zip.TorchArchive(probe, vocabulary)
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
