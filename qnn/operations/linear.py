"""Matrix products, and what all layers with a quantized weight share."""

import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.geometry import NO_WINDOW
from qnn.kernels.convolution.requantization import Requantization, requantization
from qnn.operations import blas
from qnn.operations.float_layers import prepare_gemm, prepare_linear, prepare_matmul
from qnn.operations.record import Operation, Role
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.memory import frozen
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, View
from qnn.shapes.geometry import broadcast_shapes
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, unknown
from qnn.tensor import QTensor


def matmul(a: Array, b: Array) -> Any:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    check_result_shape(batch + a.shape[-2:-1] + b.shape[1:][-1:])
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than a stack of small ones.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return blas.product(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return blas.product(a, b)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    product = matmul(x, weight.T)
    return product if bias is None else product + bias


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = alpha * matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    return np.asarray(product if c is None or not beta else product + beta * c, a.dtype)


def einsum(first: Array, *rest: Array, equation: str) -> Array:
    return np.asarray(blas.contraction(equation, first, *rest), first.dtype)


def product_shape(a: TensorType, b: TensorType, *others: Any) -> Shape:
    return broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]


def _product_axes(axis: int, index: int, result: TensorType, a: TensorType, b: TensorType) -> Any:
    x = (a, b)[index]
    independent = min(a.ndim, b.ndim) > 1 and axis < x.ndim - 1 - index
    return axis + result.ndim - x.ndim if independent else None


def linear_shape(x: TensorType, weight: TensorType, bias: Any = None) -> Shape:
    return (*x.shape[:-1], weight.shape[0])


def linear_axes(axis: int, index: int, result: TensorType, *inputs: Any) -> int | None:
    return axis if index == 0 and axis < result.ndim - 1 else None


def _gemm_shape(
    a: TensorType, b: TensorType, c: Any = None, transA: int = 0, transB: int = 0, **attrs: Any
) -> Shape | None:
    return (a.shape[transA], b.shape[1 - transB]) if a.ndim == b.ndim == 2 else None


def _einsum_shape(*inputs: TensorType, equation: str) -> Shape | None:
    result = equation.split("->")[1].replace(" ", "")
    return None if "." in result else tuple(unknown() for _ in result)


def integer_weight(weight: Input) -> QTensor:
    """Return a layer's weight, in memory that nobody can change."""
    q = weight.quantized
    if q is None or q.dtype == INT32 or not q.values.size:
        raise Unsupported("its weight is not an 8-bit constant")
    return QTensor(frozen(q.values), q.scale, q.zero_point, q.axis)


def per_output_channel(weight: QTensor) -> QTensor:
    if weight.axis not in (None, 0):
        raise Unsupported("its weight's scales do not run along the output channels")
    return weight


def constant_bias(site: Site, bias: Input | None) -> QTensor | Array | None:
    """Return int32 steps as they are, and any other bias as real numbers."""
    if bias is None or (bias.quantized and bias.quantized.dtype == INT32):
        return bias.quantized if bias else None
    if (real := site.graph.constant(bias)) is None:
        raise Unsupported("its bias is not a constant")
    if not np.isfinite(real).all():
        raise ValueError("bias must be finite, but holds NaN or infinity")
    return real.astype(np.float64)


def check_bias(bias: QTensor | Array | None, weight: QTensor) -> None:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")


def layer_requantization(
    site: Site, scale: float, weight: QTensor, bias: QTensor | Array | None
) -> Requantization:
    """Return what follows a layer's sums: its quantized output, or floats if it has none."""
    check_bias(bias, weight)
    if site.output is None:
        return requantization(scale, weight, bias, 1, None)
    return requantization(scale, weight, bias, site.output.scale, site.clamped_output().range)


def new_result(schedule: Schedule, site: Site, shape: Shape) -> View:
    return site.output.new(schedule, shape) if site.output else schedule.new(shape, FLOAT32)


def _packed_matrix(site: Site, weight: Input) -> Filter:
    def pack() -> Filter:
        return Filter(per_output_channel(integer_weight(weight)), NO_WINDOW)

    if weight.ndim != 2:
        raise ValueError(f"its weight has shape {weight.shape}")
    return site.packed(weight, pack)


def _check_inputs(x: View, layer: Filter) -> None:
    if x.shape[-1:] != layer.weight.shape[1:]:
        raise ValueError(f"it takes {layer.weight.shape[1]} channels on the last axis")


def _prepare_linear(site: Site, x: Input, weight: Input, bias: Input | None = None) -> Native:
    scale, addend = x.quantization().scale, constant_bias(site, bias)
    layer = _packed_matrix(site, weight)
    parameters = layer_requantization(site, scale, layer.weight, addend)

    def emit(schedule: Schedule, x: View) -> View:
        _check_inputs(x, layer)
        rows = schedule.reshape(schedule.unsigned(x), (math.prod(x.shape[:-1]), x.shape[-1]))
        result = new_result(schedule, site, (rows.shape[0], layer.weight.shape[0]))
        layer.emit(schedule, rows, (), result, parameters)
        return schedule.reshape(result, (*x.shape[:-1], result.shape[-1]))

    return Native(emit, (x,), held=site.output, nodes=site.with_clamp if site.output else ())


OPERATIONS = {
    "Einsum": Operation(einsum, _einsum_shape),
    "Gemm": Operation(gemm, _gemm_shape, floating=prepare_gemm),
    "Linear": Operation(
        linear,
        linear_shape,
        axes=linear_axes,
        role=Role.PRODUCT,
        integer=_prepare_linear,
        floating=prepare_linear,
    ),
    "MatMul": Operation(matmul, product_shape, axes=_product_axes, floating=prepare_matmul),
}
