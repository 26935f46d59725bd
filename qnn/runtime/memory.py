"""Memory for weights and arenas: in order, on huge pages where there are any."""

import mmap
import threading
import weakref

import numpy as np

from qnn.arrays import Array, round_up
from qnn.runtime import system

CACHE_LINE, HUGE_PAGE = 64, 2 << 20
SMALLEST_BLOCK = 32 << 10  # a model that has only smaller ones is not worth a huge page
REGION = 64 << 20  # of addresses; only what is in use takes memory

_thread = threading.local()  # a region for each needs no lock, which a fork could leave held


class _Region(mmap.mmap):
    """Memory of which no caller holds a writable view."""


def _new_region(size: int) -> tuple[mmap.mmap, int]:
    """Return fresh pages, and the offset of the first huge one."""
    try:
        region = _Region(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    system.advise_huge_pages(region)
    return region, -np.frombuffer(region, np.uint8).ctypes.data % HUGE_PAGE


def aligned_memory(size: int) -> Array:
    """Return uninitialized bytes that start on a cache line."""
    if size < SMALLEST_BLOCK:
        block = np.empty(size + CACHE_LINE, np.uint8)
        start = -block.ctypes.data % CACHE_LINE
        return block[start : start + size]
    if not system.HAS_SPARSE_MAPS:
        return np.frombuffer(_new_region(size)[0], np.uint8)
    # Each address of a region is handed out once; a dropped block gives its pages back.
    length = round_up(size, mmap.PAGESIZE)
    region, start = getattr(_thread, "unused", (None, 0))
    if region is None or start + length > len(region):
        region, start = _new_region(max(length + HUGE_PAGE, REGION))
    _thread.unused = (region, start + length)
    block = np.frombuffer(region, np.uint8, size, start)
    weakref.finalize(block, region.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
    return block


def _is_immutable(array: Array) -> bool:
    """Whether `array` is a read-only view of `bytes`, or of memory from this module."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, bytes | _Region) and not array.flags.writeable


def frozen(array: Array) -> Array:
    """Return `array` where nobody can change it: itself if it is a loaded constant, or a copy."""
    if not _is_immutable(array):
        array = array.copy(order="K")
        array.flags.writeable = False
    return array
