"""Memory by the page: file mappings, aligned buffers, and what the page cache holds."""

import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref

import numpy as np

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock
from lazyckpt._base.tuning import tuning

PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * MIB
_ARENA = 128 * MIB
# Without this flag Linux refuses a writable private mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_POPULATE_READ = 22  # MADV_POPULATE_READ, from Linux 5.14 on

_ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
MAX_BUFFERS = 1024  # IOV_MAX

_mappings: "weakref.WeakSet[_Mapping]" = weakref.WeakSet()


@functools.cache
def _libc() -> ctypes.CDLL | None:
    if os.name != "posix" or sys.maxsize < 2**32:
        return None
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, integer]
    if sys.platform == "linux":
        libc.preadv.restype = ctypes.c_ssize_t
        libc.preadv.argtypes = [integer, pointer, integer, ctypes.c_int64]
        libc.process_vm_readv.restype = ctypes.c_ssize_t
        libc.process_vm_readv.argtypes = [integer, pointer, size, pointer, size, size]
    libc.mincore.argtypes = [pointer, size, pointer]
    return libc


class _Mapping:
    """Lasts as long as the arrays over it. Unlike `mmap.mmap`, it holds no descriptor and cannot be closed."""

    def __init__(self, libc: ctypes.CDLL, start: int, length: int, lead: int = 0) -> None:
        """The array leaves out the first `lead` bytes. It is the base of every view, and so outlives them."""
        shape = (length - lead,)
        self.__array_interface__ = {"version": 3, "data": (start + lead, False), "shape": shape, "typestr": "|u1"}
        weakref.finalize(self, libc.munmap, start, length).atexit = False


def can_map() -> bool:
    """Whether this kind of system is one on which files are mapped."""
    return _libc() is not None


def map_file(fd: int, offset: int, length: int) -> np.ndarray | None:
    """A copy-on-write map of the range, or `None` if the system refuses."""
    libc = _libc()
    if libc is None or not length or len(_mappings) >= tuning.max_mappings:
        return None
    lead = offset % PAGE
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    start = libc.mmap(None, lead + length, protection, flags, fd, offset - lead)
    if start == -1:
        return None
    _mappings.add(mapping := _Mapping(libc, start, lead + length, lead))
    return np.asarray(mapping)


def populate(mapped: np.ndarray) -> bool:
    """Read in the pages of a file's map now, so that using them takes no wait. False if the system does not."""
    lead = address(mapped) % PAGE
    start, length = address(mapped) - lead, lead + len(mapped)
    advise_huge_reads(start, length)
    return populate_range(start, length)


def populate_range(start: int, length: int) -> bool:
    """`populate` for the bytes from the address of a page on, with no advice."""
    if sys.platform != "linux" or (libc := _libc()) is None:
        return False
    return libc.madvise(start, length, _POPULATE_READ) == 0


def waits_for_disk(start: int) -> bool:
    """Populate the mapped page at an address, and tell whether it had to be read. True if the system cannot tell."""
    if sys.platform != "linux":
        return True
    import resource

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    return not populate_range(start, PAGE) or resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before


def advise_huge_reads(start: int, length: int) -> None:
    """Have a part of a file's map read from the disk in huge pages, which takes an eighth of the CPU time."""
    if hasattr(mmap, "MADV_HUGEPAGE") and (libc := _libc()):
        libc.madvise(start, length, mmap.MADV_HUGEPAGE)


def is_cached(fd: int, offset: int, may_map: bool) -> bool:
    """Whether the page at `offset` is in the page cache. True if the system cannot tell."""
    # A read that may not wait is the reliable test: mincore calls every page resident in some
    # containers, and in files that the user cannot write. But not all filesystems offer it.
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
        return True
    except BlockingIOError:
        return False
    except (AttributeError, OSError):
        pass
    libc = _libc()
    page = map_file(fd, offset - offset % PAGE, 1) if may_map else None
    if libc is None or page is None:
        return True
    resident = ctypes.c_ubyte()
    return libc.mincore(address(page), 1, ctypes.byref(resident)) != 0 or bool(resident.value & 1)


def read_to_addresses(fd: int, offset: int, spans: np.ndarray) -> bool:
    """`preadv` into rows of an address and a length, with no object for each. False if that did not fill them."""
    if sys.platform != "linux" or (libc := _libc()) is None:
        return False
    for first in range(0, len(spans), MAX_BUFFERS):
        vector = np.ascontiguousarray(spans[first : first + MAX_BUFFERS], np.int64)
        length = int(vector[:, 1].sum())
        if libc.preadv(fd, vector.ctypes.data, len(vector), offset) != length:
            return False
        offset += length
    return True


def memory_at(start: int, length: int) -> memoryview:
    """A buffer over the bytes at an address, such as a plan's rows hold. The caller keeps the memory alive."""
    if not start:
        raise ValueError("the target of a read has no memory")
    return _ADDRESS_SPACE[start : start + length]


def copy_rows(mapped: np.ndarray, rows: np.ndarray, target: np.ndarray) -> bool:
    """Copy rows of a file's map to those of a matrix of bytes. False if the system does not copy them all.

    The kernel does the copying, so a page that the file has lost is a failure here, and not a SIGBUS.
    """
    if sys.platform != "linux" or (libc := _libc()) is None:
        return False
    size, start = target.shape[1], address(target)
    vector = np.full((len(rows), 2), size, np.int64)
    vector[:, 0] = rows.astype(np.int64) * size + address(mapped)
    for first in range(0, len(rows), MAX_BUFFERS):
        count = min(MAX_BUFFERS, len(rows) - first)
        into = (ctypes.c_int64 * 2)(start + first * size, count * size)
        if libc.process_vm_readv(os.getpid(), into, 1, address(vector[first:]), count, 0) != count * size:
            return False
    return True


def address(buffer: np.ndarray | memoryview) -> int:
    """Where a writable, contiguous, non-empty buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # type: ignore[arg-type]


def advise_huge_pages(start: int, nbytes: int) -> None:
    """Ask for huge pages in new memory that is about to be filled, since they fault far less often."""
    lead = -start % _HUGE_PAGE
    if nbytes - lead >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") and (libc := _libc()):
        libc.madvise(start + lead, (nbytes - lead) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


class _Arena:
    """Deals out pages that lie side by side, so that buffers of a few megabytes fill whole huge pages together.

    Reading 134 slices of 1 or 2 MiB from the benchmarks' Dense, warm and on 2 cores, takes 35 ms this way, 47 ms
    with one mapping a buffer, and 93 ms with `np.empty` (medians of 12). For whole tensors it makes little difference.
    """

    def __init__(self) -> None:
        self._next = self._end = 0
        self._lock = Lock()

    def take(self, libc: ctypes.CDLL, length: int) -> int:
        """The address of so many bytes, in whole pages, which are then the caller's to unmap."""
        if length > _ARENA // 4:
            return _new_pages(libc, length)
        with self._lock:
            if self._next + length > self._end:
                start = _new_pages(libc, _ARENA)
                unused, self._next, self._end = (self._next, self._end - self._next), start, start + _ARENA
                libc.munmap(*unused)
            self._next += length
            return self._next - length


def _new_pages(libc: ctypes.CDLL, length: int) -> int:
    """Allocate new pages, aligned to a huge page."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = libc.mmap(None, length + _HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if start == -1:
        raise MemoryError(f"the system refuses {length:,} bytes")
    lead = -start % _HUGE_PAGE
    libc.munmap(start, lead)
    libc.munmap(start + lead + length, _HUGE_PAGE - lead)
    advise_huge_pages(start + lead, length)
    return start + lead


_arena = _Arena()


def allocate(nbytes: int, phase: int = 0) -> np.ndarray:
    """Bytes of their own, aligned to 64.

    Large buffers come straight from the system, so that freeing one gives it back. They start `phase` bytes into
    a page, if that keeps them aligned: direct I/O can only fill memory that is in step with the file.
    """
    if nbytes < MIB or (libc := _libc()) is None:
        block = np.empty(nbytes + 64, np.uint8)
        start = -address(block) % 64
        return block[start : start + nbytes]
    phase = 0 if phase % 64 else phase % PAGE
    length = phase + nbytes + -(phase + nbytes) % PAGE
    return np.asarray(_Mapping(libc, _arena.take(libc, length), length))[phase : phase + nbytes]


class Scratch:
    """A buffer that each thread keeps for itself between requests. From 1 MiB on, it starts a page."""

    def __init__(self) -> None:
        self._local = threading.local()

    def take(self, nbytes: int) -> np.ndarray:
        buffer = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._local.buffer = allocate(nbytes)
        return buffer[:nbytes]
