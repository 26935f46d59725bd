"""The programs of one owner, which any number of threads may use without a lock."""

from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

from qnn.arrays import Array
from qnn.runtime import native
from qnn.runtime.link import Template
from qnn.runtime.memory import aligned_memory

MOST_TEMPLATES = 16  # a new shape tries each in turn


class Cached(Protocol):
    @property
    def nbytes(self) -> int: ...
    @property
    def last_used(self) -> int: ...


T = TypeVar("T", bound=Cached)


class ProgramCache(dict[Hashable, T]):
    """Reads are plain dictionary lookups. Beyond `limit` bytes, the least recently run go."""

    def __init__(self, limit: int) -> None:
        self.limit, self._bytes = limit, 0

    def add(self, key: Hashable, program: T) -> T:
        self._bytes += program.nbytes
        if self._bytes > self.limit:
            self._bytes = program.nbytes
            for old_key, old in sorted(self.copy().items(), key=lambda item: -item[1].last_used):
                # Some room is left, so that the next shapes need not sort again.
                if self._bytes + old.nbytes <= self.limit * 3 // 4:
                    self._bytes += old.nbytes
                else:
                    self.pop(old_key, None)
        self[key] = program
        return program


class Binder:
    """Makes a Program for each new shape: from a template if one fits, and else by planning."""

    def __init__(self, arenas: list[Array]) -> None:
        self.arenas = arenas
        """Idle work buffers, which the programs of one owner share."""
        self.templates: list[tuple[object, Template]] = []

    def bind(
        self, arrays: tuple[Array, ...], plan: Callable[[], Template], kind: object, threads: int
    ) -> native.Program:
        """`kind` is whatever `plan` depends on besides the arrays."""
        options = (self.arenas, aligned_memory, (threads or native.get_threads()) > 1)
        with native.StandardFloats():
            for entry in self.templates:
                if entry[0] == kind and (program := entry[1].bind(arrays, *options)):
                    break
            else:
                entry = (kind, plan())
                program = entry[1].bind(arrays, *options)
                assert program is not None
                program.nbytes += entry[1].nbytes
        others = (each for each in self.templates if each is not entry)
        self.templates = [entry, *others][:MOST_TEMPLATES]
        return program
