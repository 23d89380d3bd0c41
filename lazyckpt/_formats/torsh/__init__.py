"""ToRSh's ModelState: float32 parameters with a config and metadata, as JSON, binary or safetensors."""

from typing import Any

from msgspec.structs import replace

from lazyckpt._base.errors import FormatError
from lazyckpt._formats import safetensors, text
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.torsh import binary, json
from lazyckpt._index.records import Index


def matches(probe: Probe) -> bool:
    # A safetensors file comes here only when this format is demanded.
    return safetensors.matches(probe) or binary.matches(probe) or json.matches(probe)


def read_index(probe: Probe) -> Index:
    if safetensors.matches(probe):
        index = safetensors.read_index(probe)
        return replace(index, format="torsh", metadata=text.within_depth(unpack_metadata(index.metadata), probe.limits))
    return binary.read_index(probe) if binary.matches(probe) else json.read_index(probe)


def unpack_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """A safetensors file's metadata, with ToRSh's two JSON texts turned into what its other forms give."""
    unpacked = dict(metadata)
    texts = {key: unpacked.pop(key, "{}") for key in ("torsh_metadata", "torsh_config")}
    if not all(isinstance(value, str) for value in texts.values()):
        raise FormatError("torsh_metadata and torsh_config must be JSON text")
    record, config = (text.decode_json(value.encode(), dict[str, Any], key) for key, value in texts.items())
    return {**unpacked, **record, "config": config or unpacked.get("config", {})}
