"""The array type that annotations share, arithmetic on sizes, and their limits."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
"""How much comes before and after on each axis."""

MAX_RANK = 8
MAX_ELEMENTS = 1 << 34


def int64(values: Any) -> Array:
    """Return sizes, axes or positions in the type that a Graph's operations take."""
    return np.array(values, np.int64)


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def check_shape(shape: Sequence[int], what: str) -> Shape:
    """Refuse a shape that no real model has, and return it with NumPy's integers as Python's."""
    shape = tuple(int(size) if isinstance(size, Real | str) else size for size in shape)
    if len(shape) > MAX_RANK:
        raise ValueError(f"{what} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ValueError(f"{what} has a negative size in its shape {shape}")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{what} has shape {shape}; the limit is {MAX_ELEMENTS} elements")
    return shape


def overlaps_itself(array: Array) -> bool:
    """Whether two elements share a byte, as in a broadcast view or one of sliding windows."""
    # Two such elements can be moved together until one is at 0 on the first axis where they differ.
    while array.size > 1:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0]
    return False
