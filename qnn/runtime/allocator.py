"""CachingAllocator: freed array memory comes back at the same address."""

import operator
import sys
from contextvars import ContextVar

from qnn.runtime import native

# NumPy keeps its handler for each thread and asyncio task, so those to restore are kept likewise.
_outer_handlers: ContextVar[tuple[object, ...]] = ContextVar("outer_handlers", default=())


class CachingAllocator:
    """Within `with`, this thread's NumPy arrays reuse the memory of freed ones of the same size.

    At most `max_bytes` lie idle; beyond that, the blocks freed longest ago go back to the system.
    Idle blocks stay for the next `with`, until `release` or the allocator's own end. Allocators
    nest, threads may share one, and arrays may outlive theirs.
    """

    def __init__(self, max_bytes: int = 256 << 20) -> None:
        if not hasattr(max_bytes, "__index__"):
            raise TypeError(f"max_bytes must be an integer, got {max_bytes!r}")
        if max_bytes < 0:
            raise ValueError(f"max_bytes must be 0 or more, got {max_bytes}")
        self._max_bytes = operator.index(max_bytes)
        self._pool = native.MemoryPool(min(self._max_bytes, sys.maxsize))

    def __enter__(self) -> "CachingAllocator":
        outer = native.set_memory_handler(self._pool.handler)
        _outer_handlers.set((*_outer_handlers.get(), outer))
        return self

    def __exit__(self, *exception: object) -> None:
        *others, outer = _outer_handlers.get()
        _outer_handlers.set(tuple(others))
        native.set_memory_handler(outer)

    def release(self) -> None:
        """Give the idle blocks back to the system. Arrays in use are not affected."""
        self._pool.release()

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def hits(self) -> int:
        """The allocations that an idle block served."""
        return self._pool.counts()["hits"]

    @property
    def misses(self) -> int:
        """The allocations that went to the system."""
        return self._pool.counts()["misses"]

    @property
    def cached_bytes(self) -> int:
        """The size of the idle blocks."""
        return self._pool.counts()["cached_bytes"]

    @property
    def live_bytes(self) -> int:
        """The size of the blocks that arrays still use."""
        return self._pool.counts()["live_bytes"]

    @property
    def peak_bytes(self) -> int:
        """The most that idle and used blocks have come to together."""
        return self._pool.counts()["peak_bytes"]

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={count}" for name, count in self._pool.counts().items())
        return f"<qnn.CachingAllocator {counts}>"
