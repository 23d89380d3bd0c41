"""`lazyckpt.save`."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from lazyckpt._writers import safetensors
from lazyckpt._writers.tensors import flatten


def save(
    obj: Any,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = True,
) -> list[str]:
    """Write a checkpoint, or a nested structure of arrays and tensors, and return the paths written.

    `dest` may be the file that the tensors come from. It is replaced only by a complete file.
    """
    path = os.path.expanduser(dest)
    if (format or os.path.splitext(path)[1].lower().removeprefix(".")) != "safetensors":
        raise ValueError(f"{path}: only safetensors can be written; end the name with .safetensors")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
    header, tensors = safetensors.lay_out(flatten(obj), metadata)
    with _replacing(path) as file:
        file.write(header)
        for tensor in tensors:
            file.writelines(tensor.chunks())
    return [path]


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".lazyckpt-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
