"""The products of the references, which must not wake BLAS's threads in a model that has one.

NumPy cannot limit those threads, so there a product runs in einsum's own loops.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from qnn.arrays import Array

_has_one_thread = ContextVar("has_one_thread", default=False)


@contextlib.contextmanager
def limited_to(threads: int) -> Iterator[None]:
    token = _has_one_thread.set(threads == 1)
    try:
        yield
    finally:
        _has_one_thread.reset(token)


def product(a: Array, b: Array) -> Any:
    """Return `a @ b`."""
    if not (_has_one_thread.get() and a.ndim and b.ndim):
        return a @ b
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:  # einsum would broadcast a size of 1
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return np.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


def contraction(equation: str, first: Array, *rest: Array) -> Any:
    """Return what `np.einsum` does."""
    if not _has_one_thread.get():
        return np.einsum(equation, first, *rest, optimize=True)
    sources, arrow, target = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (axis for axis in sources if axis.isalpha() and sources.count(axis) == 1)
        target = "..." * ("." in sources) + "".join(sorted(once))
    left, *terms = sources.split(",")
    while len(rest) > 1:  # One loop over all axes at once could take far longer.
        both, later = left + terms[0], "".join(terms[1:]) + target
        kept = "..." * ("." in both) + "".join(sorted(set(both) & set(later) - {"."}))
        first = np.einsum(f"{left},{terms[0]}->{kept}", first, rest[0])
        left, terms, rest = kept, terms[1:], rest[1:]
    return np.einsum(f"{','.join([left, *terms])}->{target}", first, *rest)
