"""The files of a tar. `tarfile` parses each header, but its own walk can be made to take very long."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from lazyckpt._base.errors import FormatError
from lazyckpt._storage.streams.cursor import Cursor

BLOCK = 512


class TarEntry(NamedTuple):
    name: str
    start: int
    size: int
    link: str | None = None  # for a link, the path in the tar that it stands for


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def entries(cursor: Cursor, max_headers: int | None = None) -> Iterator[TarEntry]:
    """The regular files and links of a tar, in order."""
    import tarfile

    extended: dict[str, str] = {}  # what the headers before say of the next entry
    for _ in itertools.islice(itertools.count(), max_headers):
        block = cursor.take(BLOCK)
        if not any(block):
            return
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            start, size = cursor.position, int(extended.pop("size", header.size))
        except (tarfile.HeaderError, ValueError) as error:
            raise FormatError(f"a header of the tar is damaged ({error})") from None
        if header.type == tarfile.XHDTYPE:
            extended |= _pax_fields(cursor.read(start, size))
        elif header.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
            field = "path" if header.type == tarfile.GNUTYPE_LONGNAME else "linkpath"
            extended[field] = cursor.read(start, size).rstrip(b"\0").decode(errors="replace")
        else:
            name, target = extended.get("path", header.name), extended.get("linkpath", header.linkname)
            if header.type == tarfile.GNUTYPE_SPARSE or any(key.startswith("GNU.sparse") for key in extended):
                raise FormatError(f"{name!r} is stored as a sparse file; extract the tar first")
            if header.isreg():
                yield TarEntry(name, start, size)
            elif header.islnk() or header.issym():
                yield TarEntry(
                    name, start, 0, target if header.islnk() else posixpath.join(posixpath.dirname(name), target)
                )
            extended = {}
        cursor.skip(start, size)
        cursor.position = min(cursor.end, cursor.position + -size % BLOCK)


def _pax_fields(data: bytes) -> dict[str, str]:
    """Parse an extended header. A field is its own length in decimal, a space, and `key=value` with a newline."""
    fields, at = {}, 0
    while at < len(data):
        length = data[at : at + 20].partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length):
            raise FormatError("an extended header of the tar is damaged")
        key, _, value = data[at + len(length) + 1 : at + int(length) - 1].decode(errors="replace").partition("=")
        fields[key], at = value, at + int(length)
    return fields
