"""What to say of a file that no format claims."""

import re

from lazyckpt._formats.probe import Probe

_KNOWN = {
    rb"\Z": "the file is empty; download or copy it again",
    rb"version https://git-lfs": "it is a Git LFS pointer and not the checkpoint; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error|head)": (
        "it is an HTML or XML page, probably an error from a download; check the address and download it again"
    ),
    rb"\x1f\x8b": "it is compressed with gzip, which cannot be read by range; run gunzip on it first",
    rb"\x89HDF\r\n": "it is HDF5, which lazyckpt does not read",
}


def describe(probe: Probe) -> str:
    for pattern, cause in _KNOWN.items():
        if re.match(pattern, probe.head):
            return cause
    if probe.archive is not None:
        names = ", ".join(repr(member.text) for member in list(probe.archive.members.values())[:5])
        return f"it is a zip file, but not a checkpoint; it holds {names or 'nothing'}"
    if len(probe.head) < 9:
        return f"truncated: {len(probe.head)} bytes are too few for any checkpoint"
    return f"not a checkpoint in a format that lazyckpt reads; it starts with {probe.head[:16]!r}"
