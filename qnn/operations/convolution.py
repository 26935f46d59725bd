"""Convolutions. Their references return channels-first views of channels-last memory, which the
next one reads without a copy."""

import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.transposed import TransposedFilter
from qnn.operations.linear import (
    constant_bias,
    integer_weight,
    layer_requantization,
    new_result,
    per_output_channel,
)
from qnn.operations.record import Operation, Role, first_axis, or_same_rank
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.windows import channels_first, channels_last, patches
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.shapes.geometry import (
    Ints,
    SlidingAttribute,
    TransposedAttribute,
    Window,
    sliding_window,
    transposed_window,
    window_steps,
)
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, unknown
from qnn.tensor import QTensor

# Patches are gathered about this many elements at a time: enough rows for BLAS to be efficient.
_BLOCK_ELEMENTS = 1 << 21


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
    **window_attrs: SlidingAttribute,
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
    **window_attrs: TransposedAttribute,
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


def window_of(node: Node, sizes: Shape, kernel: Shape) -> Window:
    resolve = transposed_window if node.op == "ConvTranspose" else sliding_window
    attrs = {
        key: value for key, value in node.attrs.items() if key not in ("group", "kernel_shape")
    }
    return resolve(sizes, kernel, **attrs)


def convolved_shape(
    x: TensorType,
    weight: TensorType,
    *others: Any,
    group: int = 1,
    kernel_shape: Any = None,
    **window_attrs: Any,
) -> Shape:
    if x.dims is None:
        return (unknown(), weight.shape[0], *(unknown() for _ in weight.shape[2:]))
    window = sliding_window(x.shape[2:], weight.shape[2:], **window_attrs)
    return (x.shape[0], weight.shape[0], *window.output)


def _transposed_shape(
    x: TensorType,
    weight: TensorType,
    *others: Any,
    group: int = 1,
    kernel_shape: Any = None,
    **window_attrs: Any,
) -> Shape:
    window = transposed_window(x.shape[2:], weight.shape[2:], **window_attrs)
    return (x.shape[0], weight.shape[1] * group, *window.output)


def _supports(x: TensorType, weight: TensorType, *others: Any, **attrs: Any) -> None:
    if weight.rank not in (3, 4, 5):
        raise Unsupported(f"its weight has {weight.rank} dimensions")


def _outputs_first(weight: QTensor, groups: int) -> QTensor:
    """Turn a transposed convolution's (in, out / groups, ...) into (out, in / groups, ...)."""
    inputs, outputs, *kernel = weight.shape
    values = weight.values.reshape(groups, -1, outputs, *kernel).swapaxes(1, 2)
    values = values.reshape(groups * outputs, -1, *kernel)
    if weight.axis is None:
        return QTensor(values, weight.scale, weight.zero_point)
    if weight.axis == 1:
        return QTensor(values, np.tile(weight.scale, groups), np.tile(weight.zero_point, groups), 0)
    if weight.axis == 0 and groups == inputs:
        return QTensor(values, weight.scale.repeat(outputs), weight.zero_point.repeat(outputs), 0)
    raise Unsupported("its weight's scales do not run along the output channels")


def _pack(node: Node, weight: Input) -> Filter | TransposedFilter:
    q, groups, transposed = (
        integer_weight(weight),
        node.attrs.get("group", 1),
        node.op == "ConvTranspose",
    )
    if groups < 1 or q.shape[0] % groups:
        raise ValueError(f"group is {groups}, which does not divide {q.shape[0]} filters")
    if node.attrs.get("kernel_shape", q.shape[2:]) != q.shape[2:]:
        raise ValueError(f"kernel_shape does not match the weight's shape {q.shape}")
    q = per_output_channel(_outputs_first(q, groups) if transposed else q)
    geometry = Geometry(
        q.shape[2:],
        *window_steps(q.ndim - 2, node.attrs.get("strides"), node.attrs.get("dilations")),
        groups,
    )
    return (TransposedFilter if transposed else Filter)(
        q.transpose(0, *range(2, q.ndim), 1), geometry
    )


def _prepare(
    site: Site, x: Input, weight: Input, bias: Input | None = None, **attrs: Any
) -> Native:
    node, scale, addend = site.node, x.quantization().scale, constant_bias(site, bias)
    layer = site.packed(weight, lambda: _pack(node, weight))
    parameters = layer_requantization(site, scale, layer.weight, addend)

    def emit(schedule: Schedule, x: View) -> View:
        outputs, *kernel, inputs = layer.weight.shape
        channels = inputs * layer.geometry.groups
        if x.ndim != layer.weight.ndim or x.shape[1] != channels:
            raise ValueError(f"it takes {len(kernel) + 2} dimensions and {channels} channels")
        window = window_of(node, x.shape[2:], tuple(kernel))
        result = new_result(schedule, site, (x.shape[0], *window.output, outputs))
        layer.emit(schedule, channels_last(schedule.unsigned(x)), window.pads, result, parameters)
        return channels_first(result)

    return Native(emit, (x,), held=site.output, nodes=site.with_clamp if site.output else ())


_SHARED: dict[str, Any] = {
    "axes": first_axis,
    "role": Role.PRODUCT,
    "supports": _supports,
    "integer": _prepare,
}
OPERATIONS = {
    "Conv": Operation(conv, convolved_shape, **_SHARED),
    "ConvTranspose": Operation(conv_transpose, or_same_rank(_transposed_shape), **_SHARED),
}
