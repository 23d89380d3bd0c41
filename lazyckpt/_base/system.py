"""The resources that this process may use, and the types of the mounted filesystems."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_NETWORK_FILESYSTEMS = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3", "virtiofs", "wekafs"}
)


@functools.cache
def memory() -> float:
    """Bytes: the machine's memory, or less if a container, Slurm or systemd sets a limit."""
    bounds = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _control_groups("memory"):
        bounds += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(bounds)


@functools.cache
def swap() -> int:
    """Bytes: the machine's swap space, or less if a limit says so."""
    total = 0
    with suppress(ValueError, IndexError):
        total = 1024 * int(_text(_PROC / "meminfo").partition("SwapTotal:")[2].split()[0])
    return min(
        [total, *(limit for folder in _control_groups("memory") for limit in _numbers(folder / "memory.swap.max"))]
    )


@functools.cache
def cores() -> int:
    """How many threads can run at once, given the process's affinity and its CPU quota."""
    bounds = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _control_groups("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for quota_and_period in (_numbers(folder / "cpu.max"), version_1):
            if len(quota_and_period) == 2:
                quota, period = quota_and_period
                bounds.append(math.ceil(quota / period))
    return min(bounds)


def has_other_ranks() -> bool:
    """Whether a launcher such as torchrun has started other processes of the same job on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return ranks.isdecimal() and int(ranks) > 1


def is_fuse(device: int) -> bool:
    """`device` is a file's `st_dev`."""
    return _filesystem(device).partition(".")[0] == "fuse"


@functools.cache
def is_network_filesystem(device: int) -> bool:
    """FUSE mounts count, since most of them stand for a server."""
    return is_fuse(device) or _filesystem(device) in _NETWORK_FILESYSTEMS


def _filesystem(device: int) -> str:
    """The type of the filesystem, or "" where the system does not say."""
    for mount in _text(_PROC / "self/mountinfo").splitlines():
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return mount.partition(" - ")[2].split()[0]
    return ""


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and their ancestors, any of which may hold a limit."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names no controllers
            group = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a control group's file. "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
