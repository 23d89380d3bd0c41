"""The walk through an HDF5 file's groups. The library is asked to follow no link but a hard one."""

from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from lazyckpt._base.errors import FormatError, LimitError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.hdf5.datasets import Datasets
from lazyckpt._formats.hdf5.library import File
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._index.encodings.unreadable import unreadable
from lazyckpt._index.records import Blob, Index
from lazyckpt._tree.names import name_leaves

_MAX_HOPS = 16  # soft links on the way to one object, as in the library
# The library can crash on a damaged sequence, and a reference means nothing outside it.
_ATTRIBUTE_CLASSES = (h5t.INTEGER, h5t.FLOAT, h5t.ENUM, h5t.STRING)

GroupTree = dict[str, Any]


def read_groups(blob: Blob, limits: Limits) -> Index:
    walk = _GroupWalk(file := File(blob, limits))
    with file.opened() as (root, _):
        try:
            top = walk.visit(root, h5o.get_info(root).addr, (), 1)
        except RecursionError:
            raise LimitError("the groups are nested too deeply for Python's recursion limit") from None
    remarks = walk.resolve_soft_links(top)
    return Index("hdf5", name_leaves(top, limits, separator="/"), walk.metadata, remarks=remarks)


class _GroupWalk:
    def __init__(self, file: File) -> None:
        self.metadata: dict[str, Any] = {}
        self._file = file
        self._datasets = Datasets(file)
        self._seen: dict[int, Any] = {}  # by address, since an object may have several names
        self._soft_links: list[tuple[GroupTree, str]] = []  # until it is resolved, such an entry is its target's path

    def visit(self, node: Any, address: int, path: tuple[bytes, ...], depth: int) -> Any:
        """A dict for a group, a record for a dataset, and `None` for a named type."""
        name = _text(b"/".join(path))
        attributes = _attributes(node) if h5a.get_num_attrs(node) else {}
        if attributes:
            self.metadata |= {f"/{name}": attributes} if path else attributes
        self._seen[address] = None
        if isinstance(node, h5d.DatasetID):
            with blame(None, name):
                self._seen[address] = self._datasets.record(node, path, attributes)
        elif isinstance(node, h5g.GroupID):
            enforce(self._file.limits, "max_depth", depth, "the depth of nesting")
            group: GroupTree = {}
            self._seen[address] = group  # before it is filled, since it may lead to itself
            self._fill(group, node, path, depth)
        return self._seen[address]

    def _fill(self, group: GroupTree, node: Any, path: tuple[bytes, ...], depth: int) -> None:
        links: dict[bytes, tuple[int, int]] = {}

        def note(name: bytes, link: Any) -> bool | None:
            # With such a name the library would go through other links, or round a damaged list for ever.
            if name in links or name in (b"", b".") or b"/" in name:
                return True
            links[name] = link.type, link.u
            return None

        if node.links.iterate(note, info=True)[0]:
            raise FormatError(f"the names in the group '/{_text(b'/'.join(path))}' are damaged")
        for name, (kind, address) in links.items():
            key = _text(name)
            if kind == h5l.TYPE_HARD:
                if address not in self._seen:
                    self.visit(h5o.open(node, name), address, (*path, name), depth + 1)
                group[key] = self._seen[address]
            elif kind == h5l.TYPE_SOFT:
                group[key] = _text(node.links.get_val(name))
                self._soft_links.append((group, key))
            else:
                reason = "it is a link to another file, which is never followed; open that file itself"
                group[key] = unreadable(reason, (), self._file.blob(0, 0), "external link")

    def resolve_soft_links(self, top: GroupTree) -> tuple[str, ...]:
        """Replace soft links by their targets. Returns a remark for each link that leads nowhere."""
        targets = [_follow(top, group, group[key]) for group, key in self._soft_links]
        remarks = []
        for (group, key), target in zip(self._soft_links, targets):
            if target is None:
                remarks.append(f"the link {key!r} leads to {group[key]!r}, which is no group or dataset of this file")
            group[key] = target
        return tuple(remarks)


def _follow(top: GroupTree, group: GroupTree, path: str) -> Any:
    node: Any = group
    steps: list[str] = []  # the last is the next
    for _ in range(_MAX_HOPS):
        node = top if path.startswith("/") else node
        steps += [step for step in reversed(path.split("/")) if step not in ("", ".")]
        while steps:
            child = node.get(steps.pop()) if isinstance(node, dict) else None
            if isinstance(child, str):
                path = child
                break
            node = child
        else:
            return node
    return None


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _attributes(node: Any) -> dict[str, Any]:
    stored, found = h5py.HLObject(node).attrs, {}
    for name in stored:
        is_read = stored.get_id(name).get_type().get_class() in _ATTRIBUTE_CLASSES
        found[name if isinstance(name, str) else _text(name)] = _plain(stored[name]) if is_read else None
    return found


def _plain(value: Any) -> Any:
    """Convert an attribute to Python's own numbers, text and lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str):  # h5py keeps bytes that are not UTF-8 as surrogates
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return text_or_bytes(value)
    return None if isinstance(value, h5py.Empty) else value
