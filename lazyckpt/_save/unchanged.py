"""Finding the bytes of a save that the destination's server can copy from their source."""

from collections.abc import Iterable
from dataclasses import dataclass

from lazyckpt._base.tuning import tuning
from lazyckpt._formats.writing import TensorToWrite
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.source import Source


@dataclass
class UnchangedRun:
    """Tensors that lie end to end in a source, exactly as they are to be written."""

    source: Source
    offset: int
    length: int
    tensors: list[TensorToWrite]

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def is_long(self) -> bool:
        return self.length >= tuning.min_copied_run

    def extend(self, following: "UnchangedRun") -> None:
        self.length += following.length
        self.tensors += following.tensors


def unchanged_runs(tensors: Iterable[TensorToWrite], output: OutputFile, check: bool) -> list[UnchangedRun]:
    """The runs that `output` can copy and that are long enough to be worth it, when the tensors keep their order.

    With `check`, a tensor that has a checksum is in none, since only reading can verify it.
    """
    runs: list[UnchangedRun] = []
    last = None
    for tensor in tensors:
        if not tensor.nbytes:
            continue
        run = _run_of(tensor, output, check)
        if run and last and run.source is last.source and run.offset == last.end:
            last.extend(run)
        elif last := run:
            runs.append(last)
    return [run for run in runs if run.is_long]


def copied_last(tensors: list[TensorToWrite], output: OutputFile, check: bool) -> list[TensorToWrite]:
    """The tensors in the order that interrupts the copying least: those to be read, and then whole runs.

    Each interruption sends one part of the upload through the client.
    """
    singles = [run for tensor in tensors if (run := _run_of(tensor, output, check))]
    runs: list[UnchangedRun] = []
    by_end: dict[tuple[Source, int], UnchangedRun] = {}  # tensors may overlap, so any run may be the one that goes on
    for run in sorted(singles, key=lambda run: (run.source.name, run.offset)):
        if before := by_end.pop((run.source, run.offset), None):
            before.extend(run)
        else:
            runs.append(before := run)
        by_end[before.source, before.end] = before
    copied = dict.fromkeys(tensor for run in runs if run.is_long for tensor in run.tensors)
    return [*(tensor for tensor in tensors if tensor not in copied), *copied]


def _run_of(tensor: TensorToWrite, output: OutputFile, check: bool) -> UnchangedRun | None:
    view = tensor.view
    if view is None or tensor.is_cast or (blob := view.record.blob) is None or not output.can_copy(blob.source):
        return None
    record, extent = view.record, view.run()
    if extent is None or record.dtype.stored != tensor.stored_type or (check and record.checksums()):
        return None
    if blob.guess() and tensor.nbytes < tuning.min_copied_run:
        return None  # finding its offset would take a request
    return UnchangedRun(blob.source, blob.locate() + record.offset + extent[0], extent[1], [tensor])
