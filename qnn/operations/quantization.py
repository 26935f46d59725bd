"""Conversions between real numbers and integers, and products of integers."""

from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.errors import ModelError
from qnn.graph.ir import Node
from qnn.kernels.output import Quantization
from qnn.kernels.rows.quantized import emit_requantize
from qnn.operations.convolution import conv, convolved_shape
from qnn.operations.dtypes import DTYPES
from qnn.operations.linear import matmul, product_shape
from qnn.operations.record import Operation, same_shape
from qnn.operations.site import Input, Native, Site, Surroundings, Unsupported
from qnn.runtime.view import FLOAT32, INT32, UINT8
from qnn.shapes.geometry import Ints, SlidingAttribute, normal_axis
from qnn.shapes.types import TensorType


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
    **window_attrs: SlidingAttribute,
) -> Array:
    x, weight = _centred(x, x_zero_point, 1), _centred(weight, weight_zero_point, 0)
    sums = conv(x, weight, group=group, kernel_shape=kernel_shape, **window_attrs)
    return sums.astype(np.int64).astype(np.int32)


def _integer_dtype(
    x: TensorType, scale: TensorType, zero_point: Any = None, output_dtype: int = 0, **attrs: Any
) -> DType:
    return zero_point.dtype if zero_point else DTYPES[output_dtype] if output_dtype else UINT8


def _real_dtype(
    x: TensorType, scale: TensorType, *others: Any, output_dtype: int = 0, **attrs: Any
) -> DType:
    return DTYPES[output_dtype] if output_dtype else scale.dtype


def _conversion_axes(
    along: int,
    index: int,
    result: TensorType,
    /,
    x: Any,
    scale: Any,
    *others: Any,
    axis: int = 1,
    block_size: int = 0,
    **attrs: Any,
) -> int | None:
    shared = scale.size == 1 or (not block_size and along != normal_axis(axis, x.ndim))
    return along if index == 0 and shared else None


def quantization_of(node: Node, graph: Surroundings) -> Quantization:
    """Return the parameters of a QuantizeLinear or DequantizeLinear with one 8-bit scale."""
    x, result = graph.inputs[node.inputs[0]], graph.inputs[node.output]
    real, integers = (x, result) if node.op == "QuantizeLinear" else (result, x)
    scale = graph.inputs[node.inputs[1]].real()
    zero_point = (
        graph.inputs[node.inputs[2]].real() if node.input(2) else np.zeros((), integers.dtype)
    )
    if scale is None or zero_point is None:
        raise Unsupported("its scale or zero point is computed at run time")
    if scale.size != 1 or zero_point.size != 1:
        raise Unsupported("it has a scale for each channel")
    if not integers.is_bytes or (zero_point.dtype, scale.dtype, real.dtype) != (
        integers.dtype,
        FLOAT32,
        FLOAT32,
    ):
        raise Unsupported(f"it converts between {integers.dtype} and {real.dtype}")
    if node.op == "QuantizeLinear" and not 0 < abs(scale.item()) < np.inf:
        raise ModelError(f"{node} has the scale {scale.item()}; it must be finite and not 0")
    if not 0 < scale.item() < np.inf:
        raise Unsupported(f"its scale is {scale.item()}")
    return Quantization(scale.item(), zero_point.item(), integers.dtype)


def _prepare_quantize(site: Site, x: Input, *parameters: Any, **attrs: Any) -> Native:
    """A result that its producer has quantized already leaves nothing to do."""
    output = quantization_of(site.node, site.graph)
    return Native(lambda schedule, x: emit_requantize(schedule, x, output).quantized(None), (x,))


def _prepare_dequantize(site: Site, x: Input, *parameters: Any, **attrs: Any) -> Native:
    held = quantization_of(site.node, site.graph)
    return Native(lambda schedule, x: schedule.unsigned(x).quantized(*held[:2]), (x,), held=held)


OPERATIONS = {
    "ConvInteger": Operation(conv_integer, convolved_shape, (INT32,)),
    "DequantizeLinear": Operation(
        dequantize_linear,
        same_shape,
        _real_dtype,
        _conversion_axes,
        widens=False,
        integer=_prepare_dequantize,
    ),
    "DynamicQuantizeLinear": Operation(
        dynamic_quantize_linear, lambda x: [x.dims, (), ()], (UINT8, FLOAT32, UINT8), widens=False
    ),
    "MatMulInteger": Operation(matmul_integer, product_shape, (INT32,)),
    "QuantizeLinear": Operation(
        quantize_linear,
        same_shape,
        _integer_dtype,
        _conversion_axes,
        widens=False,
        integer=_prepare_quantize,
    ),
}
