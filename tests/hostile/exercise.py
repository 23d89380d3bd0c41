"""All that a user might do with a stranger's file. Any exception that gets out of here is a fault."""

import io
import shutil
import traceback
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import lazyckpt
from lazyckpt._formats.deltas import is_slime, is_sparse_patch

#: Enough for every sample. A file may honestly claim more, and then costs what it claims.
MAX_READ = 1 << 20
PACKAGE = Path(lazyckpt.__file__).parent
# A damaged index can name a file that is not there, or a folder.
REFUSALS = (lazyckpt.CheckpointError, FileNotFoundError, IsADirectoryError)
#: What a delta is applied to.
BASE = {"w": np.arange(60, dtype=np.float16).reshape(3, 20), "n": np.arange(4)}


def opened(source):
    """A checkpoint with values to read: a delta is listed, and then applied."""
    checkpoint = lazyckpt.open(source)
    if not is_slime(checkpoint.metadata) and not is_sparse_patch(checkpoint.metadata):
        return checkpoint
    assert checkpoint._repr_html_()
    return lazyckpt.Checkpoint(BASE).apply_delta(checkpoint)


def exercise(source, thorough=True):
    """True if it opened."""
    try:
        checkpoint = opened(source)
    except REFUSALS as error:
        assert str(error)
        return False
    with checkpoint:
        small = {}
        for name in list(checkpoint)[:30]:
            with suppress(*REFUSALS):
                tensor = checkpoint[name]
                assert tensor.stored_nbytes >= 0 and repr(tensor)
                if max((tensor.nbytes, tensor.stored_nbytes, *tensor.shape)) <= MAX_READ:
                    array = tensor.numpy()
                    assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
                    small[name] = tensor
                if 0 not in tensor.shape and tensor.dtype.itemsize <= MAX_READ:
                    tensor[(-1,) * tensor.ndim].numpy()
        if thorough:
            with suppress(*REFUSALS):
                assert checkpoint._repr_html_()
                _ = checkpoint.tree, checkpoint.globals
            with suppress(*REFUSALS):
                lazyckpt.materialize(small)
                lazyckpt.verify(lazyckpt.Checkpoint(small), finite=True)
            with suppress(*REFUSALS):
                convert(small, "safetensors")
                if len(small) == len(checkpoint):
                    convert(checkpoint.tree, "torch-zip")
    return True


def convert(obj, format):
    """Save and open again. A writer may decline what its format cannot hold, with an error of its own that says why."""
    try:
        with warnings.catch_warnings(action="ignore"):
            lazyckpt.save(obj, buffer := io.BytesIO(), format=format)
    except (TypeError, ValueError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_deliberate = Path(last.filename).is_relative_to(PACKAGE) and last.line.startswith("raise")
        if not (is_deliberate and str(error)):
            raise
        return
    try:
        lazyckpt.open(buffer.getvalue())
    except lazyckpt.FormatError as error:
        raise AssertionError(f"what was saved as {format} does not open") from error


def parts(sample):
    """What can be altered: a file as a whole and each member of a zip, or each file of a folder, the index first."""
    if isinstance(sample, dict):
        return dict(sample)
    found = {None: sample}
    if sample.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(sample)) as archive:
            found |= {name: archive.read(name) for name in archive.namelist()}
    return found


def assemble(original, part, content, folder):
    """A source with one of the parts replaced. A zip gets fresh CRCs, so that the change reaches the parser."""
    if part is None:
        return bytes(content)
    files = original | {part: content}
    if None in original:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in files.items():
                if name is not None:
                    archive.writestr(name, data)
        return buffer.getvalue()
    shutil.rmtree(root := Path(folder) / "checkpoint", ignore_errors=True)
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root / next(iter(files))
