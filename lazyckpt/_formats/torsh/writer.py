"""The three forms of ToRSh's ModelState."""

import datetime
import json
import math
from typing import Any

import numpy as np

from lazyckpt._base.warnings import warn
from lazyckpt._formats.safetensors.writer import Safetensors
from lazyckpt._formats.torsh import unpack_metadata
from lazyckpt._formats.torsh.binary import F32, TEXT_FIELDS, WIDTHS
from lazyckpt._formats.writing import FileWriter, OutputContents, TensorStream
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Index
from lazyckpt._storage.output import OutputFile
from lazyckpt._version import __version__

_AT_ONCE = 1 << 16  # numbers turned into text
_LONGEST_NUMBER = 26  # with its separator


def _parts(metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Metadata as the reader gives it, in ToRSh's parts: the record, the config, and whatever else there is."""
    others = unpack_metadata(metadata)
    defaults = {
        "architecture": "unknown",
        "version": "1.0.0",
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "framework_version": f"lazyckpt {__version__}",
        "tags": [],
    }
    record = {key: others.pop(key, default) for key, default in defaults.items()}
    config = others.pop("config")
    others.pop("format", None)  # which framework a safetensors file was for
    tags = record["tags"]
    if isinstance(tags, str):  # as from a command line
        tags = record["tags"] = tags.split(",")
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        raise TypeError("ToRSh's tags must be a list of text")
    if odd := [field for field in TEXT_FIELDS if not isinstance(record[field], str)]:
        raise TypeError(f"ToRSh's {odd[0]} must be text")
    if not isinstance(config, dict):
        raise TypeError("ToRSh's config must be a dict")
    for key, value in config.items():
        if not isinstance(key, str) or not _is_config_value(value):
            raise TypeError(
                f"ToRSh cannot hold the config value {key!r}: "
                "it takes booleans, 64-bit integers, finite floats, text, and lists of those"
            )
    return record, config, others


def _is_config_value(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_config_value, value))
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, str) or (isinstance(value, float) and math.isfinite(value))


def _leave_out(keys: Any, form: str) -> None:
    if keys:
        names = ", ".join(map(repr, keys))
        warn(f"ToRSh's {form} form has no place for the metadata {names}, which is left out", stacklevel=4)


class _Torsh(FileWriter):
    takes_metadata = True

    @classmethod
    def holds(cls, dtype: DType) -> bool:
        return dtype.name == "float32"


class TorshSafetensors(_Torsh, Safetensors):
    shardable = False

    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        record, config, others = _parts(metadata)
        texts = {"torsh_config": json.dumps(config)} if config else {}
        return obj, {**others, "torsh_metadata": json.dumps(record), **texts}


class TorshBinary(_Torsh):
    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        record, config, others = _parts(metadata)
        # ToRSh cannot read a config back from this form.
        _leave_out(["config", *others] if config else others, "binary")
        return obj, record

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        self._before = [
            b"".join([_text(name), *map(_count, [len(t.shape), *t.shape]), F32, _count(math.prod(t.shape))])
            for name, t in contents.tensors.items()
        ]
        record, tags = contents.metadata, contents.metadata["tags"]
        texts = (_text(record[field]) for field in TEXT_FIELDS)
        self._end = b"".join([_count(0), *texts, _count(len(tags)), *map(_text, tags)])

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        output.write(_count(len(self._before)))
        for (tensor, chunks), before in zip(stream(self.contents.tensors.values()), self._before):
            output.write(before)
            for chunk in chunks:
                output.write_borrowed(chunk)
            output.write(bytes([tensor.requires_grad]))
        output.write(self._end)


def _count(value: int) -> bytes:
    if value < min(WIDTHS):
        return bytes([value])
    mark = next(mark for mark, width in WIDTHS.items() if value < 256**width)
    return bytes([mark]) + value.to_bytes(WIDTHS[mark], "little")


def _text(text: str) -> bytes:
    data = text.encode()
    return _count(len(data)) + data


class TorshJson(_Torsh):
    @classmethod
    def prepare(cls, obj: Any, metadata: dict[str, Any], opened: Index | None) -> tuple[Any, dict[str, Any]]:
        record, config, others = _parts(metadata)
        _leave_out(others, "JSON")
        return obj, {"config": config, "metadata": record}

    def __init__(self, contents: OutputContents) -> None:
        super().__init__(contents)
        self._names = [json.dumps(name, ensure_ascii=False).encode() for name in contents.tensors]
        self._end = json.dumps(contents.metadata, ensure_ascii=False, indent=2).removeprefix("{").encode()

    def expected_size(self) -> int:
        return self.contents.nbytes // 4 * _LONGEST_NUMBER

    def write(self, output: OutputFile, stream: TensorStream) -> None:
        output.write(b'{\n  "parameters": {')
        for n, ((tensor, chunks), name) in enumerate(zip(stream(self.contents.tensors.values()), self._names)):
            shape = json.dumps(tensor.shape).encode()
            output.write(b'%b\n    %b: {\n      "shape": %b,\n' % (b"," if n else b"", name, shape))
            output.write(b'      "dtype": "f32",\n      "data": [')
            separator = b""
            for chunk in chunks:
                values = np.frombuffer(chunk, "<f4")
                for start in range(0, len(values), _AT_ONCE):
                    output.write(separator + _decimals(values[start : start + _AT_ONCE], tensor.name))
                    separator = b", "
            output.write(b'],\n      "requires_grad": %b\n    }' % json.dumps(tensor.requires_grad).encode())
        output.write(b"\n  }," + self._end + b"\n")


def _decimals(values: np.ndarray, name: str) -> bytes:
    """The shortest decimals that give the same float32 back, also to a reader that goes by way of a double."""
    if not np.isfinite(values).all():
        raise ValueError(f"tensor {name!r} has NaN or infinite values, which JSON cannot hold; use ToRSh's binary form")
    with np.printoptions(legacy=False):
        decimals = values.astype("S32").tolist()
    for n in np.flatnonzero(np.array(list(map(float, decimals))).astype(np.float32) != values):
        decimals[n] = repr(float(values[n])).encode()
    return b", ".join(decimals)
