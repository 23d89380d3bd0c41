"""The error messages for files that no format claims."""

import re

from lazyckpt._formats.probe import Probe


def _compressed(name: str, command: str) -> str:
    return f"it is compressed with {name}, which cannot be read by range; run {command} on it first"


def _foreign(what: str) -> str:
    return f"it is {what}, which lazyckpt does not read"


_TENSORFLOW = _foreign("part of a TensorFlow bundle (a checkpoint or SavedModel)")
_TABLE_FOOTER = (0xDB4775248B80FB57).to_bytes(8, "little")  # LevelDB's, which a bundle's index borrows

_BY_NAME = {
    r"\.data-\d{5}-of-\d{5}\Z|(\A|[/\\])saved_model\.pb\Z": _TENSORFLOW,
}
_BY_HEAD = {
    rb"version https://git-lfs": "it is a Git LFS pointer and not the checkpoint; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error|head)": (
        "it is an HTML or XML page, probably an error from a download; check the address and download it again"
    ),
    rb"\x28\xb5\x2f\xfd": _compressed("zstd", "unzstd"),
    rb"\x04\x22\x4d\x18": _compressed("lz4", "unlz4"),
    rb"7z\xbc\xaf\x27\x1c": _compressed("7-Zip", "`7z x`"),
    rb"Rar!\x1a\x07": _compressed("RAR", "`unrar x`"),
    rb"\x89HDF": "it starts as HDF5, but its signature is damaged, as by a copy in text mode; copy it again",
    rb"(?s).{4}TFL3": _foreign("a TensorFlow Lite model"),
    rb"lmgg|fmgg|tjgg": _foreign("in a GGML format from before GGUF"),
}


def identify(probe: Probe) -> str | None:
    """The reason why a file cannot be opened, if it is of a known kind."""
    for head, cause in _BY_HEAD.items():
        if re.match(head, probe.head):
            return cause
    for name, cause in _BY_NAME.items():
        if re.search(name, probe.source.name):
            return cause
    if probe.tail(len(_TABLE_FOOTER)).endswith(_TABLE_FOOTER):
        return _TENSORFLOW
    return None


def describe(probe: Probe) -> str:
    if not probe.head:
        return "the file is empty; download or copy it again"
    if cause := identify(probe):
        return cause
    if len(probe.head) < 9:
        return f"truncated: {len(probe.head)} bytes are too few for any checkpoint"
    return f"not a checkpoint in a format that lazyckpt reads; it starts with {probe.head[:16]!r}"
