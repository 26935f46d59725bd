"""Matrix products and convolutions. Convolutions return channels-first views of channels-last
memory, which the next one reads without a copy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations.geometry import Ints, sliding_window, transposed_window
from qnn.operations.limits import check_result_shape
from qnn.operations.windows import channels_first, channels_last, patches

# Patches are gathered about this many elements at a time: enough rows for BLAS to be efficient.
_BLOCK_ELEMENTS = 1 << 21


def matmul(a: Array, b: Array) -> Any:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    check_result_shape(batch + a.shape[-2:-1] + b.shape[1:][-1:])
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than a stack of small ones.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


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


def _check_weight(x: Array, weight: Array, channels: int, group: int, kernel: Ints | None) -> None:
    if x.ndim != weight.ndim or x.ndim < 3:
        raise ValueError(f"the input has {x.ndim} dimensions and the weight {weight.ndim}")
    if group < 1 or len(weight) % group:
        raise ValueError(f"group is {group}, which does not divide {len(weight)} filters")
    if x.shape[1] != channels:
        raise ValueError(f"the input has {x.shape[1]} channels and the weight takes {channels}")
    if kernel is not None and tuple(kernel) != weight.shape[2:]:
        raise ValueError(f"kernel_shape is {tuple(kernel)} and the weight's {weight.shape[2:]}")


def _grouped_product(rows: Array, filters: Array) -> Array:
    """Multiply (rows, group, depth) by (group, depth, outputs) into (rows, group, outputs)."""
    return np.asarray(rows.swapaxes(0, 1) @ filters).swapaxes(0, 1)


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **window_attrs: Any,
) -> Array:
    outputs, depth, *kernel = weight.shape
    _check_weight(x, weight, depth * group, group, kernel_shape)
    window, rank = sliding_window(x.shape[2:], kernel, **window_attrs), len(kernel)
    result = np.empty(check_result_shape((len(x), *window.output, outputs)), x.dtype)
    if depth == 1 and outputs == group:
        taps = np.ascontiguousarray(np.moveaxis(weight[:, 0], 0, -1))
        axes = "ijklmn"[:rank]
        np.einsum(f"...{axes}c,{axes}c->...c", patches(x, window), taps, out=result)
    else:
        length = depth * math.prod(kernel)
        filters = channels_last(weight).reshape(group, outputs // group, length).swapaxes(1, 2)
        view = patches(x, window)
        view = np.moveaxis(view.reshape(*view.shape[:-1], group, depth), -2, rank + 1)
        lines = max(1, _BLOCK_ELEMENTS // max(1, math.prod(view.shape[2:])))
        images = max(1, lines // window.output[0])
        for image in range(0, len(x), images):
            for line in range(0, window.output[0], lines):
                block = slice(image, image + images), slice(line, line + lines)
                product = _grouped_product(view[block].reshape(-1, group, length), filters)
                result[block] = product.reshape(result[block].shape)
    if bias is not None:
        result += bias
    return channels_first(result)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **window_attrs: Any,
) -> Array:
    channels, width, *kernel = weight.shape
    _check_weight(x, weight, channels, group, kernel_shape)
    sizes, outputs = x.shape[2:], width * group
    window = transposed_window(sizes, kernel, **window_attrs)
    extents = [
        count + before + max(after, 0)
        for count, (before, after) in zip(window.output, window.pads, strict=True)
    ]
    full = np.zeros(check_result_shape((len(x), *extents, outputs)), x.dtype)
    rows = channels_last(x).reshape(-1, group, channels // group)
    for tap in np.ndindex(*kernel):
        filters = np.ascontiguousarray(weight[(..., *tap)]).reshape(group, -1, width)
        product = rows * filters[:, 0] if group == channels else _grouped_product(rows, filters)
        targets = (
            slice(index * dilation, index * dilation + size * stride, stride)
            for index, dilation, size, stride in zip(
                tap, window.dilations, sizes, window.strides, strict=True
            )
        )
        full[(slice(None), *targets)] += product.reshape(len(x), *sizes, outputs)
    kept = (
        slice(before, before + count)
        for count, (before, _) in zip(window.output, window.pads, strict=True)
    )
    result = full[(slice(None), *kept)]
    return channels_first(result if bias is None else result + bias)


def einsum(first: Array, *rest: Array, equation: str) -> Array:
    return np.asarray(np.einsum(equation, first, *rest, optimize=True), first.dtype)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DynamicLinear": linear,
    "Einsum": einsum,
    "Gemm": gemm,
    "Linear": linear,
    "MatMul": matmul,
}
