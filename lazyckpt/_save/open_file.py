"""Saving into an open file, a pipe or a device, where nothing is replaced."""

import io
import os
import stat
from contextlib import closing, suppress
from typing import Any, BinaryIO

from lazyckpt._base.progress import progress_bar
from lazyckpt._engine.checksums import Checker
from lazyckpt._formats import registry
from lazyckpt._formats.writing import FileWriter, Writer
from lazyckpt._save.plan import Options, SavePlan, spoiled_warnings
from lazyckpt._save.stream import ReadAheadStream
from lazyckpt._storage.output import StreamOutput


class OpenFilePlan(SavePlan):
    def __init__(self, obj: Any, dest: str | os.PathLike[str] | BinaryIO, format: str | None, options: Options) -> None:
        output_format = _format_of(dest, format)
        if options.shard_size or options.manifest or options.executor or output_format.is_folder:
            raise ValueError(
                "an open file takes one file alone: shards, a manifest, a folder or an executor need a path"
            )
        super().__init__(obj, output_format, options)
        self._dest, self._writer = dest, output_format.writer(self._whole)

    def sizes(self) -> dict[str, int]:
        return {str(self._dest): self._writer.expected_size()}

    def run(self) -> tuple[list[str], list[str]]:
        spoiled = _write_into(self._writer, self._dest, self._options.progress, self._options.check)
        return [], list(spoiled_warnings(spoiled))


def is_device(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a pipe or a device, such as /dev/stdout, which is written into and never replaced."""
    with suppress(OSError, ValueError):
        mode = os.stat(path).st_mode
        return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)
    return False


def _format_of(dest: object, format: str | None) -> registry.OutputFormat:
    if isinstance(dest, str | os.PathLike):
        return registry.choose_output_format(format, os.fsdecode(dest))
    if isinstance(dest, io.TextIOBase) or not hasattr(dest, "write"):
        raise TypeError(f"expected a path, a URL or a file that is open with mode 'wb', not {type(dest).__name__}")
    name = getattr(dest, "name", None) or getattr(dest, "path", None)
    return registry.choose_output_format(format, name if isinstance(name, str) else f"<{type(dest).__name__}>")


def _write_into(writer: Writer, dest: str | os.PathLike[str] | BinaryIO, progress: bool, check: bool) -> dict[str, str]:
    assert isinstance(writer, FileWriter)
    if isinstance(dest, str | os.PathLike):
        with open(dest, "wb") as file:
            return _write_into(writer, file, progress, check)
    checker = Checker() if check else None
    with (
        progress_bar(progress, "Writing", writer.contents.nbytes) as advance,
        closing(ReadAheadStream(advance, checker=checker)) as stream,
    ):
        writer.write(StreamOutput(dest), stream)
        stream.finish_checks()
    if hasattr(dest, "flush"):
        dest.flush()
    return stream.spoiled
