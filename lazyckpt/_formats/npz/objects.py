"""The members of an npz that are arrays of Python objects, as `numpy.savez` makes of a dict."""

from typing import Any

from lazyckpt._base.errors import FormatError, IntegrityError, LimitError
from lazyckpt._base.warnings import warn
from lazyckpt._formats.containers.pickle import indexing, prices
from lazyckpt._formats.containers.zip import Member
from lazyckpt._formats.npy import ArrayHeader
from lazyckpt._formats.npy.objects import read_objects
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Checksum, Record
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.values import Opaque


class Pickles:
    """Reads an npz's pickled members on one budget. An unreadable member blocks no other."""

    def __init__(self, probe: Probe) -> None:
        _, self.vocabulary = indexing.begin(probe)
        self.checksums: tuple[Checksum, ...] = ()
        self.remarks: list[str] = []

    def read(self, name: str, member: Member, content: Blob, header: ArrayHeader) -> tuple[Any, dict[str, Record]]:
        """A member's value and the tensors in it. An array with axes and no tensor stays an `Opaque`."""
        unread = Opaque("numpy.ndarray", (header.shape, "object"))
        budget = self.vocabulary.budget
        self.checksums += content.checksums()
        try:
            with indexing.within(member, content, budget, header.size) as cursor:
                value = read_objects(cursor, header.shape, self.vocabulary)
            records = name_leaves({name: value}, budget.limits, budget.size)
            budget.spend(sum(map(len, records)) // prices.COPIED_BYTES_PER_UNIT)  # or each member could name as much
        except (FormatError, IntegrityError, LimitError) as error:
            self.remarks.append(f"the Python objects in {name!r} are not read, nor any arrays among them: {error}")
            warn(self.remarks[-1])
            return unread, {}
        return value if records or not header.shape else unread, records
