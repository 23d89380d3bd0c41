"""A file that is being written."""

from abc import ABC, abstractmethod

Bytes = bytes | bytearray | memoryview


class OutputFile(ABC):
    """One file that is being written from front to back. Small writes are cheap."""

    #: The bytes written so far.
    position = 0
    can_patch = False

    def write(self, data: Bytes) -> None:
        """Append bytes. Their memory may be reused as soon as this returns."""
        view = memoryview(data)
        if view.nbytes:
            self._append(view.cast("B"))
            self.position += view.nbytes

    def patch(self, offset: int, data: Bytes) -> None:
        """Overwrite bytes that were written before. Only if `can_patch`."""
        raise OSError("this destination cannot seek")

    @abstractmethod
    def _append(self, data: memoryview) -> None: ...
