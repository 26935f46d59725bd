"""The proof that a tile's int32 holds a layer's accumulators, and a way round huge biases."""

import numpy as np

from qnn.arrays import Array
from qnn.kernels.convolution.requantization import UNCLAMPED, Requantization
from qnn.kernels.output import OutputRange
from qnn.runtime import native

INT32_LIMIT = 2**31 - 2**12  # leaves room for the roundings to float32
FLOAT32_SLOP = 512  # exceeds the spacing of float32 anywhere in int32


def _steps(acc: Array, multiplier: Array, limits: OutputRange) -> Array:
    """Return the outputs less their zero point."""
    with np.errstate(over="ignore"):
        rounded = np.rint(acc.astype(np.float32) * multiplier)
    bounds = (limits.low - limits.zero_point, limits.high - limits.zero_point)
    return np.asarray(rounded.clip(*bounds), np.int64)


def _first_above(
    level: Array, low: Array, high: Array, multiplier: Array, limits: OutputRange
) -> Array:
    """Bisect for the first accumulator in (low, high] whose step exceeds `level`, or `high`."""
    while (high - low > 1).any():
        middle = low + (high - low + 1) // 2
        above = _steps(middle, multiplier, limits) > level
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return high


def _fits(bias: Array, multiplier: Array, largest_sums: Array) -> Array:
    return np.asarray((largest_sums + np.abs(bias)) * np.maximum(multiplier, 1.0) <= INT32_LIMIT)


def rectified(parameters: Requantization, largest_sums: Array) -> Requantization:
    """Return parameters for the shortcut QNN_TO_RECTIFIED of isa/tiles.h, where it holds."""
    if parameters.result != native.TO_BYTES or parameters.range != UNCLAMPED:
        return parameters
    if (largest_sums + np.abs(parameters.bias)).max() >= 2**23:
        return parameters
    if parameters.multiplier.max() >= 2.0**100:
        return parameters
    bias = parameters.bias + np.float32(2**23).view(np.int32)
    return parameters._replace(bias=bias, result=native.TO_RECTIFIED)


def within_int32(parameters: Requantization, largest_sums: Array) -> Requantization | None:
    """Return parameters that give the same bytes without leaving int32, or None.

    Quantizers give a dead channel a bias near 2^31 and a multiplier so small that all possible
    sums span at most two outputs. A smaller bias and multiplier can step at the very same sum.
    """
    bias, multiplier, limits = parameters.bias, parameters.multiplier, parameters.range
    if parameters.result != native.TO_BYTES:
        return parameters if (largest_sums + np.abs(bias)).max() <= INT32_LIMIT else None
    wide = ~_fits(bias, multiplier, largest_sums)
    if not wide.any():
        return parameters
    old_bias, old_multiplier, reach = bias[wide], multiplier[wide], largest_sums[wide]
    level = _steps(old_bias - reach, old_multiplier, limits)
    if (_steps(old_bias + reach, old_multiplier, limits) > level + 1).any():
        return None
    # Each such channel is now `level` up to some sum, the edge, and one more from there on. With a
    # step `width` accumulators wide, the new bias only has to put the edge at the same sum.
    old_edge = _first_above(level, old_bias - reach, old_bias + reach + 1, old_multiplier, limits)
    width = 2 ** np.frexp(2 * reach + FLOAT32_SLOP)[1].astype(np.int64)
    new_multiplier = (1 / width).astype(np.float32)
    new_edge = _first_above(level, level * width, (level + 1) * width, new_multiplier, limits)
    bias, multiplier = bias.copy(), multiplier.copy()
    bias[wide], multiplier[wide] = new_edge - (old_edge - old_bias), new_multiplier
    fits = _fits(bias, multiplier, largest_sums).all()
    return Requantization(bias, multiplier, limits) if fits else None
