"""A small cache of plans that any number of threads may use without a lock."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")
CAPACITY = 8


class PlanCache(dict[Hashable, T]):
    """Reads are plain dictionary lookups. When it is full, the oldest entry makes room."""

    def add(self, key: Hashable, plan: T) -> T:
        for oldest in list(self)[: 1 - CAPACITY]:
            self.pop(oldest, None)
        self[key] = plan
        return plan
