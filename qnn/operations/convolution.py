"""Convolutions. Their references return channels-first views of channels-last memory, which the
next one reads without a copy."""

import functools
import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.float_transposed import pack_transposed
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.transposed import TransposedFilter
from qnn.kernels.convolution.unpacked import emit_unpacked
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.operations import blas
from qnn.operations.float_layers import float_constant, float_type, fold_layer, in_float32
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
    return np.asarray(blas.product(rows.swapaxes(0, 1), filters)).swapaxes(0, 1)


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


def geometry_of(node: Node, shape: Shape) -> Geometry:
    """Check a node against the shape of its weight."""
    attrs, groups = node.attrs, node.attrs.get("group", 1)
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"group is {groups}, which does not divide {shape[0]} filters")
    if attrs.get("kernel_shape", shape[2:]) != shape[2:]:
        raise ValueError(f"kernel_shape does not match the weight's shape {shape}")
    steps = window_steps(len(shape) - 2, attrs.get("strides"), attrs.get("dilations"))
    return Geometry(shape[2:], *steps, groups)


def swap_channels(weight: Array, groups: int) -> Array:
    """Turn (in, out / groups, ...), as ConvTranspose has it, into (out, in / groups, ...)."""
    _, outputs, *kernel = weight.shape
    swapped = weight.reshape(groups, -1, outputs, *kernel).swapaxes(1, 2)
    return swapped.reshape(groups * outputs, -1, *kernel)


def _outputs_first(weight: QTensor, groups: int) -> QTensor:
    (inputs, outputs), values = weight.shape[:2], swap_channels(weight.values, groups)
    if weight.axis is None:
        return QTensor(values, weight.scale, weight.zero_point)
    if weight.axis == 1:
        return QTensor(values, np.tile(weight.scale, groups), np.tile(weight.zero_point, groups), 0)
    if weight.axis == 0 and groups == inputs:
        return QTensor(values, weight.scale.repeat(outputs), weight.zero_point.repeat(outputs), 0)
    raise Unsupported("its weight's scales do not run along the output channels")


def checked_window(node: Node, x: View, geometry: Geometry, inputs: int) -> Window:
    rank, channels = len(geometry.kernel) + 2, inputs * geometry.groups
    if x.ndim != rank or x.shape[1] != channels:
        raise ValueError(f"it takes {rank} dimensions and {channels} channels")
    return window_of(node, x.shape[2:], geometry.kernel)


def _pack(node: Node, weight: Input) -> Filter | TransposedFilter:
    q, transposed = integer_weight(weight), node.op == "ConvTranspose"
    geometry = geometry_of(node, q.shape)
    q = per_output_channel(_outputs_first(q, geometry.groups) if transposed else q)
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
        outputs, *_, inputs = layer.weight.shape
        window = checked_window(node, x, layer.geometry, inputs)
        result = new_result(schedule, site, (x.shape[0], *window.output, outputs))
        layer.emit(schedule, channels_last(schedule.unsigned(x)), window.pads, result, parameters)
        return channels_first(result)

    return Native(emit, (x,), held=site.output, nodes=site.with_clamp if site.output else ())


def _emit_unpacked(
    node: Node, schedule: Schedule, x: View, weight: View, bias: View | None
) -> View:
    geometry = geometry_of(node, tuple(map(int, weight.shape)))
    window = checked_window(node, x, geometry, weight.shape[1])
    if bias and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    operands = (channels_last(x), channels_last(weight))
    y = emit_unpacked(schedule, *operands, geometry, window.pads, window.output)
    return channels_first(emit_binary(schedule, "add", y, bias) if bias else y)


def _prepare_floating(
    site: Site, x: Input, weight: Input, bias: Input | None = None, **attrs: Any
) -> Native:
    _supports(x, weight)
    node, dtype = site.node, float_type(x, weight, bias)
    try:
        values = float_constant(site, weight, "weight")
        if bias:
            float_constant(site, bias, "bias")
    except Unsupported:
        if node.op != "Conv" or 0 in weight.shape:
            raise
        return Native(in_float32(functools.partial(_emit_unpacked, node), dtype), (x, weight, bias))
    geometry, transposed = geometry_of(node, values.shape), node.op == "ConvTranspose"
    values = channels_last(swap_channels(values, geometry.groups) if transposed else values)
    pack = functools.partial(pack_transposed if transposed else FloatFilter, geometry=geometry)
    layer, ending, tail, axes, nodes = fold_layer(
        site, weight, values, bias, (1, values.ndim), pack
    )
    inputs = values.shape[-1]

    def emit(schedule: Schedule, x: View, addend: View | None) -> View:
        window = checked_window(node, x, geometry, inputs)
        arguments = (schedule, channels_last(x), window.pads, window.output)
        product = functools.partial(layer.emit_new, *arguments)
        shape, addend = (x.shape[0], *window.output, layer.outputs), tail.addend_view(addend)
        y = tail.emit(schedule, product, ending, shape, addend and channels_last(addend))
        return channels_first(y).transpose(axes)

    return Native(in_float32(emit, dtype), (x, tail.addend), nodes=nodes)


_SHARED: dict[str, Any] = {
    "axes": first_axis,
    "role": Role.PRODUCT,
    "supports": _supports,
    "integer": _prepare,
    "floating": _prepare_floating,
}
OPERATIONS = {
    "Conv": Operation(conv, convolved_shape, **_SHARED),
    "ConvTranspose": Operation(conv_transpose, or_same_rank(_transposed_shape), **_SHARED),
}
