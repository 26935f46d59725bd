"""Arithmetic for planning, in which an `int` may be a Size that depends on the inputs' shapes.

tape.pxi says how. A branch on a Size, as in `min`, limits the plan to shapes that take the same
way, and `int(size)` limits it to one shape. These functions limit nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from qnn.arrays import Shape
from qnn.runtime import native

Number = TypeVar("Number", int, float)
Derived, derive, least, most = native.Derived, native.derive, native.least, native.most


def is_free(value: object) -> bool:
    """Whether a value, or something in nested sequences, may differ for another shape."""
    return native.tape_of(value) is not None


def derive_sizes(function: Callable[..., Sequence[int]], *arguments: Any) -> Shape:
    """Like `derive`, for a function that returns a fixed number of integers."""
    result = derive(function, *arguments)
    return result.sizes() if isinstance(result, Derived) else tuple(result)


def clamp(value: Number, low: Number, high: Number) -> Number:
    return least(most(value, low), high)
