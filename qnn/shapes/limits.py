"""How large a graph, and the result of one of its operations, may be."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from qnn.arrays import MAX_ELEMENTS, Shape, check_shape

MAX_NODES = 100_000

_allowance = ContextVar("allowance", default=MAX_ELEMENTS)


@contextlib.contextmanager
def outputs_limited_to(elements: int) -> Iterator[None]:
    """Within this block an operation raises MemoryError instead of making a larger result."""
    token = _allowance.set(elements)
    try:
        yield
    finally:
        _allowance.reset(token)


def check_result_shape(shape: Sequence[int]) -> Shape:
    """Check a result's shape. Every operation that can outgrow its inputs calls this first."""
    shape = check_shape(shape, "the result")
    if math.prod(shape) > _allowance.get():
        raise MemoryError(f"a result of shape {shape} has more than {_allowance.get()} elements")
    return shape
