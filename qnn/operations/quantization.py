"""Conversions between real numbers and integers, and products of integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations.dtypes import DTYPES
from qnn.operations.geometry import Ints, normal_axis
from qnn.operations.linear import conv, matmul


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Shape a scale or a zero point, per tensor, per axis or per block, to broadcast against x."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normal_axis(axis, x.ndim)
    if block_size:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"axis {axis} needs {x.shape[axis]} scales and zero points, or one")
    return parameter.reshape(-1, *(1,) * (x.ndim - axis - 1))


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros((), DTYPES[output_dtype] if output_dtype else np.uint8)
    steps = np.rint(x / _spread(scale, x, axis, block_size))
    # This type holds both limits exactly: float32 for 8 and 16 bits, float64 for 32.
    steps = np.where(np.isnan(steps), 0, steps).astype(
        np.result_type(np.float32, zero_point), copy=False
    )
    steps += _spread(zero_point, x, axis, block_size)
    limits = np.iinfo(zero_point.dtype)
    return np.clip(steps, limits.min, limits.max, out=steps).astype(zero_point.dtype)


def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    steps = x.astype(np.result_type(np.float32, x))
    if zero_point is not None:
        steps -= _spread(zero_point, x, axis, block_size)
    real = steps.astype(np.result_type(np.float32, scale), copy=False)
    real *= _spread(scale, x, axis, block_size)
    return real.astype(DTYPES[output_dtype] if output_dtype else scale.dtype, copy=False)


def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high > low else 1, np.float32)
    zero_point = quantize_linear(np.asarray(-low), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _centred(x: Array, zero_point: Array | None, axis: int) -> Array:
    """Subtract the zero point in float64, where BLAS sums products of 8-bit values exactly."""
    if zero_point is None:
        return x.astype(np.float64)
    return np.asarray(
        x.astype(np.float64) - (zero_point if zero_point.ndim > 1 else _spread(zero_point, x, axis))
    )


def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Any:
    sums = matmul(_centred(a, a_zero_point, -2), _centred(b, b_zero_point, -1))
    return sums.astype(np.int64).astype(np.int32)


def conv_integer(
    x: Array,
    weight: Array,
    x_zero_point: Array | None = None,
    weight_zero_point: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **window_attrs: Any,
) -> Array:
    x, weight = _centred(x, x_zero_point, 1), _centred(weight, weight_zero_point, 0)
    sums = conv(x, weight, group=group, kernel_shape=kernel_shape, **window_attrs)
    return sums.astype(np.int64).astype(np.int32)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": matmul_integer,
    "QuantizeLinear": quantize_linear,
}
