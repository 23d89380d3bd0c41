"""Who may use a file, so that the file which replaces it is open to nobody else."""

import errno
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_ACL = "system.posix_acl_access"  # where Linux keeps an access control list


class Access(NamedTuple):
    mode: int
    user: int
    group: int
    acl: bytes


def access_of(paths: Iterable[str]) -> Access | None:
    """The access that all the files grant. `None` if none exists, and on Windows, where access is inherited."""
    found = [access for access in map(_read, paths) if access]
    if not found or sys.platform == "win32":
        return None
    first, mode = found[0], found[0].mode
    for each in found:
        mode &= each.mode
        if (each.group, each.acl) != (first.group, first.acl):
            mode = _without_group(mode)
    return first._replace(mode=mode, acl=first.acl if mode == first.mode else b"")


def _read(path: str) -> Access | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):  # such as a link that leads nowhere
            return None
        raise
    acl = b""
    if sys.platform == "linux":
        with suppress(OSError):
            acl = os.getxattr(path, _ACL)
    mode = stat.S_IMODE(status.st_mode) if stat.S_ISDIR(status.st_mode) else status.st_mode & 0o777
    return Access(mode, status.st_uid, status.st_gid, acl)


def grant(file: int | str, access: Access) -> None:
    """Give `access` to a file that is still private. If the system refuses a step, the file stays more private."""
    if sys.platform == "win32":
        return
    mode, acl = access.mode, access.acl
    with suppress(OSError):
        os.chown(file, -1, access.group)
    if os.stat(file).st_gid != access.group:
        mode, acl = _without_group(mode), b""
    if sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(file, _ACL)  # one that it has inherited from its folder
        if acl:
            with suppress(OSError):
                os.setxattr(file, _ACL, acl)
                acl = b""
            if acl:  # the group's bits were only the limit of that list
                mode = _without_group(mode)
    with suppress(OSError):  # the filesystem has no modes
        os.chmod(file, mode)
    with suppress(OSError):  # only root may give a file away
        os.chown(file, access.user, -1)


def _without_group(mode: int) -> int:
    """The mode in which the group and everyone else may each do only what both could."""
    both = mode & (mode >> 3) & 0o7
    return mode & ~0o77 | both << 3 | both
