"""numpy's zip of npy files. Each array's type and shape are at the start of its own member."""

from collections.abc import Sequence
from typing import Any

import msgspec

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import blame
from lazyckpt._base.limits import enforce
from lazyckpt._formats import npy
from lazyckpt._formats.containers.zip import Member
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index, Record, byte_record
from lazyckpt._tree.names import unique

_USUAL_HEADER = 256


def matches(probe: Probe) -> bool:
    archive = probe.archive
    return archive is not None and (not archive.members or any(map(_is_array, archive.members)))


def _is_array(name: bytes) -> bool:
    return name.endswith(b".npy") and not name.startswith(b"__MACOSX/")


def _name(member: Member) -> str:
    return member.text.removesuffix(".npy")


def read_headers(probe: Probe, members: Sequence[Member]) -> list[npy.ArrayHeader]:
    """Read the members' npy headers in one round of reads, and a second for long headers."""
    assert probe.archive is not None
    heads = probe.archive.heads(dict.fromkeys(members, _USUAL_HEADER))
    sizes = {}
    for member in members:
        with blame(None, _name(member)):
            sizes[member] = npy.header_size(heads[member])
    Budget(probe.limits, probe.source.size).parse(sum(min(size, member.decoded_size) for member, size in sizes.items()))
    heads |= probe.archive.heads({member: size for member, size in sizes.items() if size > _USUAL_HEADER})
    parser, headers = npy.HeaderParser(probe), []
    for member in members:
        with blame(None, _name(member)):
            headers.append(parser.parse(heads.pop(member)))
    return headers


def read_index(probe: Probe) -> Index:
    archive = probe.archive
    assert archive is not None
    arrays = [member for name, member in archive.members.items() if _is_array(name)]
    enforce(probe.limits, "max_tensors", len(arrays), "the number of tensors")
    headers = dict(zip(arrays, read_headers(probe, arrays)))
    records: dict[str, Record] = {}
    tree: dict[str, Any] = {}
    clashes: dict[str, int] = {}
    remarks: list[str] = []
    pickles = None
    for member, header in headers.items():
        name, blob = unique(_name(member), tree, clashes), archive.content(member)
        if header.dtype is None:
            from lazyckpt._formats.npz.objects import Pickles

            pickles = pickles or Pickles(probe)
            tree[name], found = pickles.read(name, member, blob, header)
            for below, record in found.items():
                records[unique(below, records, clashes)] = record
            continue
        with blame(None, name):
            tree[name] = records[unique(name, records, clashes)] = header.record(blob)
        remarks += npy.surplus(header, blob, f"the array {name!r}")
    for key, member in archive.members.items():
        if member not in headers and not key.endswith(b"/") and not key.startswith(b"__MACOSX/"):
            blob = archive.content(member)
            tree[unique(member.text, tree, clashes)] = byte_record(blob, 0, blob.size)
    if pickles:
        names = tuple(pickles.vocabulary.globals)
        return Index(
            "npz", records, tree=tree, globals=names, checksums=pickles.checksums, remarks=(*remarks, *pickles.remarks)
        )
    return Index("npz", records, tree=tree if len(tree) > len(records) else msgspec.UNSET, remarks=tuple(remarks))
