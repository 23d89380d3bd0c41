"""Downloads that have not finished. Such a file often has its full size already, and zeros where data is to come."""

import os
import re
from collections.abc import Collection

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._formats.filenames import looks_like_weights
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.source import Source

#: aria2, lftp and axel write to the final name, and keep a control file with this ending beside it until they finish.
_CONTROL_FILES = (".aria2", ".lftp-pget-status", ".st")
#: Browsers, huggingface_hub, rclone, gsutil, WinSCP and torrent clients add an ending to the name until they finish.
#: boto3's and the AWS CLI's suffix is eight random hex digits, which only a capital tells from a date or a commit.
_TEMPORARY = re.compile(
    r"(?:(?:\.[0-9a-f]{8})?\.partial|\.(?:part|filepart|(?:cr|op|fdm)?download|downloading|incomplete|!qB|!ut|bc!)"
    r"|_?\.gstmp|\.(?=.*[A-F])[0-9a-fA-F]{8})\Z"
)


def _control_files(name: str) -> list[str]:
    # Other things end in `.st` too, such as the folder of a zarr array.
    return [name + ending for ending in _CONTROL_FILES if ending != ".st" or looks_like_weights(name)]


def _error(sign: str) -> FormatError:
    return FormatError(f"its download has not finished: {sign}; finish it, or download the file again")


def check_file(source: Source) -> None:
    """Raise if a file's name, or a control file beside it on a local disk, shows it to be unfinished."""
    location = source.location
    if location is None:
        return
    with blame(source.name):
        if ending := _TEMPORARY.search(location.basename):
            raise _error(f"its name ends in {ending[0]}")
        if isinstance(location, LocalLocation):
            path = os.path.realpath(location.path) if os.path.islink(location.path) else location.path
            for control in _control_files(path):
                if os.access(control, os.F_OK):
                    raise _error(f"{os.path.basename(control)} is beside it")


def unfinished(names: Collection[str]) -> dict[str, str]:
    """The files that are being downloaded into a folder, by their final names, each with the name that shows it."""
    found = {}
    for name in names:
        if name.endswith(_CONTROL_FILES):
            if name in _control_files(final := name.rpartition(".")[0]):
                found[final] = name
        elif (ending := _TEMPORARY.search(name)) and (final := name[: ending.start()]) not in names:
            found[final] = name
    return found


def refusal(file: str, sign: str) -> FormatError:
    """The error for an item of `unfinished`."""
    return FormatError(f"the download of {file} has not finished, since the folder holds {sign}; finish it first")


def check_folder(names: Collection[str]) -> None:
    """Raise if weights, a JSON file or any file that already has its final name is still being downloaded."""
    for file, sign in unfinished(names).items():
        if file in names or file.endswith(".json") or looks_like_weights(file):
            raise refusal(file, sign)
