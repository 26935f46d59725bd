"""Rules for the layers that have weights."""

from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.graph.lowering.context import (
    Context,
    Instruction,
    Unsupported,
    channels_first,
    channels_last,
)
from qnn.graph.lowering.elementwise import dequantized
from qnn.operations import evaluate, geometry
from qnn.ops import convolution, dynamic
from qnn.ops.convolution import REAL, SUMS, Conv, Linear
from qnn.ops.requantization import Output
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT8, INT32, UINT8, View
from qnn.tensor import QTensor

CONVOLUTIONS = (convolution.Conv1d, convolution.Conv2d, convolution.Conv3d)
TRANSPOSED = (convolution.ConvTranspose1d, convolution.ConvTranspose2d, convolution.ConvTranspose3d)
# Layers get their true output through `variant`, since it may be one that users cannot ask for.
ANY_OUTPUT: dict[str, Any] = {"output_scale": 1.0, "output_zero_point": 0}
_MOST_TERMS = 1 << 15  # int32 holds the sum of this many products of up to 255 * 255


def _weight(context: Context, node: Node) -> QTensor:
    context.require_quantized(node.inputs[0])
    return _constant_weight(context, node)


def _constant_weight(context: Context, node: Node) -> QTensor:
    weight = context.quantized_constant(node.inputs[1])
    if weight is None or weight.dtype == INT32 or not weight.values.size:
        raise Unsupported("its weight is not an 8-bit constant")
    return weight


def _bias(context: Context, node: Node) -> QTensor | Array | None:
    name = node.input(2)
    if not name or name in context.constants:
        return context.constants.get(name)
    bias, source = context.quantized_constant(name), context.producers.get(name)
    if bias is not None and bias.dtype == INT32:
        return bias
    if source is None or not all(each in context.constants for each in filter(None, source.inputs)):
        raise Unsupported("its bias is not a constant")
    return evaluate(source, [context.constants.get(each) for each in source.inputs])[0]


def _output(context: Context, node: Node) -> tuple[tuple[Node, ...], Output]:
    if context.demand(node.output) is None:
        return (node,), REAL
    nodes, output = context.with_activation(node)
    context.quantized.update(nodes[-1].outputs)
    return nodes, output


def _per_output_channel(weight: QTensor) -> QTensor:
    if weight.axis not in (None, 0):
        raise Unsupported("its weight's scales do not run along the output channels")
    return weight


def _convolution(node: Node, weight: QTensor, bias: Any) -> Conv:
    """Create the operator, without the padding, which may depend on the input's size."""
    rank, groups = weight.ndim - 2, node.attrs.get("group", 1)
    if not 1 <= rank <= 3:
        raise Unsupported(f"it has {rank} spatial axes")
    if node.attrs.get("kernel_shape", weight.shape[2:]) != weight.shape[2:]:
        raise ValueError(f"kernel_shape does not match the weight's shape {weight.shape}")
    if node.op == "ConvTranspose":
        weight = _outputs_first(weight, groups)
    return (TRANSPOSED if node.op == "ConvTranspose" else CONVOLUTIONS)[rank - 1](
        _per_output_channel(weight).transpose(0, *range(2, rank + 2), 1),
        bias,
        stride=node.attrs.get("strides", 1),
        dilation=node.attrs.get("dilations", 1),
        groups=groups,
        **ANY_OUTPUT,
    )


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


def _pads(node: Node, layer: Conv, shape: tuple[int, ...]) -> geometry.Pads:
    if len(shape) != layer.rank + 2:
        raise ValueError(f"its input needs {layer.rank + 2} dimensions")
    resolve = geometry.transposed_window if node.op == "ConvTranspose" else geometry.sliding_window
    attrs = {
        key: value for key, value in node.attrs.items() if key not in ("group", "kernel_shape")
    }
    return resolve(shape[2:], layer.geometry.kernel, **attrs).pads


def lower_convolution(context: Context, node: Node) -> Instruction:
    layer = _convolution(node, _weight(context, node), _bias(context, node))
    nodes, output = _output(context, node)

    def emit(schedule: Schedule, x: View) -> View:
        padded = layer.variant(output=output, padding=_pads(node, layer, x.shape))
        return channels_first(padded.emit(schedule, channels_last(x)))

    return Instruction(nodes, node.inputs[:1], emit)


def lower_linear(context: Context, node: Node) -> Instruction:
    layer = Linear(_per_output_channel(_weight(context, node)), _bias(context, node), **ANY_OUTPUT)
    nodes, output = _output(context, node)
    return Instruction(nodes, node.inputs[:1], layer.variant(output=output).emit)


def lower_dynamic_linear(context: Context, node: Node) -> Instruction:
    weight = _per_output_channel(_constant_weight(context, node))
    if weight.ndim == 2 and not dynamic.sums_fit(weight):
        raise Unsupported("its sums may wrap")
    layer = dynamic.DynamicLinear(weight, _bias(context, node))

    def emit(schedule: Schedule, x: View) -> View:
        return layer.emit(schedule, dequantized(schedule, x))

    return Instruction((node,), node.inputs[:1], emit, needs_scales=False)


def lower_integer_product(context: Context, node: Node) -> Instruction:
    """ConvInteger and MatMulInteger, whose input's zero point comes with each input."""
    values, zero_point = (context.constants.get(node.input(index)) for index in (1, 3))
    if values is None or (node.input(3) and zero_point is None) or not values.size:
        raise Unsupported("its weight is not a constant")
    if values.dtype not in (UINT8, INT8) or (node.op == "MatMulInteger" and values.ndim != 2):
        raise Unsupported("its weight is not one 8-bit matrix")
    outputs = values.shape[1] if node.op == "MatMulInteger" else len(values)
    if values.size // outputs > _MOST_TERMS:
        raise Unsupported("its sums may wrap")
    zero_points = np.ravel(0 if zero_point is None else zero_point)
    if node.op == "MatMulInteger":
        linear = Linear(QTensor(values.T, 1, zero_points, 0), **ANY_OUTPUT).variant(output=SUMS)
    else:
        conv = _convolution(node, QTensor(values, 1, zero_points, 0), None)
    padded: dict[geometry.Pads, Conv] = {}

    def call(x: Array, x_zero_point: Array | None = None) -> Array:
        if x_zero_point is not None and x_zero_point.size != 1:
            return evaluate(node, [x, values, x_zero_point, zero_point])[0]
        q = QTensor(x, 1, 0 if x_zero_point is None else x_zero_point)
        if node.op == "MatMulInteger":
            return np.asarray(linear(q))
        pads = _pads(node, conv, x.shape)
        if pads not in padded:  # there are at most as many as the strides have remainders
            padded[pads] = conv.variant(output=SUMS, padding=pads)
        sums = padded[pads](q.transpose(0, *range(2, x.ndim), 1))
        return np.asarray(np.moveaxis(sums, -1, 1))

    return Instruction((node,), (node.inputs[0], node.input(2)), call=call)


RULES = {
    "Conv": lower_convolution,
    "ConvTranspose": lower_convolution,
    "Linear": lower_linear,
    "DynamicLinear": lower_dynamic_linear,
    "ConvInteger": lower_integer_product,
    "MatMulInteger": lower_integer_product,
}
