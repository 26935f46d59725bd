"""The activation functions on real numbers.

Operator objects tabulate them in float64, and the Graph's NumPy operations call the same code,
so that both round alike.
"""

import functools
import math

import numpy as np

from qnn.arrays import Array

_ERF_STEPS, _ERF_IS_ONE = 256, 6


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def leaky_relu(x: Array, slope: float | Array) -> Array:
    return np.where(x < 0, x * slope, x)


def elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


def hardsigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(x * alpha + beta, 0, 1))


def hardswish(x: Array) -> Array:
    return np.asarray(x * hardsigmoid(x))


@functools.cache
def _erf_series() -> Array:
    """Return seven Taylor coefficients, the highest first, at each step from 0 to `_ERF_IS_ONE`."""
    x = np.arange(_ERF_IS_ONE * _ERF_STEPS + 1) / _ERF_STEPS
    derivatives = [
        np.array([math.erf(each) for each in x]),
        np.exp(-x * x) * 2 / math.sqrt(math.pi),
    ]
    for n in range(5):
        derivatives.append(-2 * x * derivatives[-1] - 2 * n * derivatives[-2])
    return np.array([each / math.factorial(n) for n, each in enumerate(derivatives)][::-1])


def erf(x: Array) -> Array:
    """NumPy has none. This is within 3e-16 before it is rounded to the type of `x`."""
    size = np.minimum(np.abs(x, dtype=np.float64), _ERF_IS_ONE)
    steps = np.rint(np.nan_to_num(size) * _ERF_STEPS)
    nearest, rest, total = steps.astype(np.intp), size - steps / _ERF_STEPS, np.zeros(x.shape)
    for coefficients in _erf_series():
        total *= rest
        total += coefficients[nearest]
    return np.asarray(np.copysign(total, x), x.dtype)


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + erf(x / math.sqrt(2))))
