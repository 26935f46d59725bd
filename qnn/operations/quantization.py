"""Conversions between real numbers and integers."""

from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.errors import ModelError
from qnn.graph.ir import Node
from qnn.kernels.output import Quantization
from qnn.kernels.rows.quantized import emit_requantize
from qnn.operations.dtypes import DTYPES
from qnn.operations.record import Operation, same_shape
from qnn.operations.site import Input, Native, Site, Surroundings, Unsupported
from qnn.runtime.view import FLOAT32, UINT8
from qnn.shapes.geometry import normal_axis
from qnn.shapes.types import TensorType


def spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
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
    steps = np.rint(x / spread(scale, x, axis, block_size))
    # This type holds both limits exactly: float32 for 8 and 16 bits, float64 for 32.
    steps = np.where(np.isnan(steps), 0, steps).astype(
        np.result_type(np.float32, zero_point), copy=False
    )
    steps += spread(zero_point, x, axis, block_size)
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
    if x.dtype.kind == "f":
        raise TypeError("its input is real numbers already")
    steps = x.astype(np.result_type(np.float32, x))
    if zero_point is not None:
        steps -= spread(zero_point, x, axis, block_size)
    real = steps.astype(np.result_type(np.float32, scale), copy=False)
    real *= spread(scale, x, axis, block_size)
    return real.astype(DTYPES[output_dtype] if output_dtype else scale.dtype, copy=False)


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
    "DequantizeLinear": Operation(
        dequantize_linear,
        same_shape,
        _real_dtype,
        _conversion_axes,
        widens=False,
        integer=_prepare_dequantize,
    ),
    "QuantizeLinear": Operation(
        quantize_linear,
        same_shape,
        _integer_dtype,
        _conversion_axes,
        widens=False,
        integer=_prepare_quantize,
    ),
}
