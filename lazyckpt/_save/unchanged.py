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
        if run and last and run.source is last.source and run.offset == last.offset + last.length:
            last.length += run.length
            last.tensors.append(tensor)
        elif last := run:
            runs.append(last)
    return [run for run in runs if run.length >= tuning.min_copied_run]


def copied_last(tensors: list[TensorToWrite], output: OutputFile, check: bool) -> list[TensorToWrite]:
    """The tensors in the order that interrupts the copying least: those to be read, and then whole runs.

    Each interruption sends one part of the upload through the client.
    """
    runs = [run for tensor in tensors if (run := _run_of(tensor, output, check))]
    runs.sort(key=lambda run: (run.source.name, run.offset))
    joined = unchanged_runs((run.tensors[0] for run in runs), output, check)
    copied = dict.fromkeys(tensor for run in joined for tensor in run.tensors)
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
