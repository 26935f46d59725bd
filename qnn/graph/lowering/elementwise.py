"""Rules for conversions, arithmetic, and functions of one tensor, which become tables."""

from dataclasses import replace

import numpy as np

from qnn import ops
from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.graph.lowering.context import Context, Instruction, Unsupported, output_arguments
from qnn.operations import ELEMENTWISE, evaluate
from qnn.ops.activations import BYTES, emit_function, emit_requantize, emit_table
from qnn.ops.arithmetic import Binary, emit_scale_and_shift
from qnn.ops.requantization import Output
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8, View
from qnn.tensor import QTensor, emit_dequantize, emit_quantize

ARITHMETIC = {"Add": ops.Add, "Sub": ops.Sub, "Mul": ops.Mul}
MOST_TABLE_NODES = 32


def lower_dequantize(context: Context, node: Node) -> Instruction:
    parameters = context.conversion(node)

    def emit(schedule: Schedule, x: View) -> View:
        if x.scale is not None:
            raise ValueError("its input is real numbers already")
        if x.dtype not in (UINT8, INT8) or (node.input(2) and x.dtype != parameters.dtype):
            raise Unsupported(f"its input is {x.dtype}")
        return schedule.unsigned(x).quantized(parameters.scale, parameters.zero_point or 0)

    context.quantized.add(node.output)
    return Instruction((node,), node.inputs[:1], emit, needs_scales=False)


def requantized(schedule: Schedule, x: View, output: Output) -> View:
    """Return a float or quantized view in the quantization of `output`."""
    assert output.scale and output.zero_point is not None and output.dtype is not None
    if (x.scale, x.zero_point, x.dtype) == (output.scale, output.zero_point, output.dtype):
        return x
    if x.scale is not None:
        return emit_requantize(schedule, x, output)
    if x.dtype != FLOAT32:
        raise Unsupported(f"its input is {x.dtype}")
    return emit_quantize(schedule, x, output.scale, output.zero_point, output.dtype)


def dequantized(schedule: Schedule, x: View) -> View:
    """Return a float or quantized view as float32."""
    if x.scale is not None:
        return emit_dequantize(schedule, x)
    if x.dtype != FLOAT32:
        raise Unsupported(f"its input is {x.dtype}")
    return x


def lower_quantize(context: Context, node: Node) -> Instruction:
    output = context.conversion(node)
    context.bytes.add(node.output)

    def emit(schedule: Schedule, x: View) -> View:
        return requantized(schedule, x, output).quantized(None)

    return Instruction((node,), node.inputs[:1], emit, needs_scales=False)


def _scalar(context: Context, name: str) -> Array | None:
    """Return a constant of one element, dequantized if need be, with floats in float64."""
    value = context.real_constant(name)
    if value is None or value.size != 1:
        return None
    return value.astype(np.float64) if value.dtype.kind == "f" else value


def lower_table(context: Context, node: Node) -> Instruction:
    """Make one table of all the element-wise nodes from a quantized tensor to this one."""
    roots, nodes = set(), dict[Node, None]()
    for name in filter(None, node.inputs):
        if name in context.quantized:
            roots.add(name)
        elif name in context.tables:
            roots.add(context.tables[name][0])
            nodes.update(dict.fromkeys(context.tables[name][1]))
        elif _scalar(context, name) is None:
            raise Unsupported(f"its input {name!r} is not quantized with one scale")
    if len(roots) != 1 or len(nodes) >= MOST_TABLE_NODES:
        raise Unsupported("no integer operator combines its inputs")
    root, chain = roots.pop(), (*nodes, node)
    context.tables[node.output] = (root, chain)
    output = context.quantized_output(node)
    found = {name: _scalar(context, name) for link in chain for name in link.inputs}
    scalars = {name: value for name, value in found.items() if value is not None}
    rank = max((value.ndim for value in scalars.values()), default=0)

    def function(real: Array) -> Array:
        values = {root: real, **{name: value.reshape(()) for name, value in scalars.items()}}
        for link in chain:
            (values[link.output],) = evaluate(link, [values.get(name) for name in link.inputs])
        return values[node.output]

    def emit(schedule: Schedule, x: View) -> View:
        x = schedule.reshape(x, (1,) * (rank - x.ndim) + x.shape)
        return emit_function(schedule, function, x, output)

    context.quantized.add(node.output)
    return Instruction(chain, (root,), emit)


def constant_view(schedule: Schedule, q: QTensor) -> View:
    """Return a view of a quantized constant, in the unsigned form that kernels read."""
    view = schedule.constant(q.astype(UINT8).values).quantized(q.scale, q.zero_point)
    return replace(view, dtype=q.dtype, flipped=q.dtype == INT8)


def _emit_with_scalar(
    schedule: Schedule, operator: Binary, x: View, constants: list[QTensor | None]
) -> View:
    """Emit a table, which can fuse onto the step before, of the operator's own results."""
    assert x.scale is not None
    every_byte = QTensor(BYTES.astype(UINT8), x.scale, x.unsigned_zero_point)
    results = operator(*(q or every_byte for q in constants))
    x = schedule.reshape(x, np.broadcast_shapes(*(q.shape if q else x.shape for q in constants)))
    result = operator.output.new(schedule, x, x.shape, x.order)
    return emit_table(schedule, results.astype(UINT8).values.ravel(), x, result)


def _scale_and_shift(
    context: Context, node: Node, x: str, gain: Array, shift: Array
) -> Instruction:
    if not (np.isfinite(gain).all() and np.isfinite(shift).all()):
        raise Unsupported("its constants do not give finite results")
    context.require_quantized(x)
    nodes, output = context.with_activation(node)

    def emit(schedule: Schedule, x: View) -> View:
        # The constants of a normalization start at axis 1; others broadcast from the last.
        spatial = (None,) * (0 if node.op in ELEMENTWISE else x.ndim - 1 - gain.ndim)
        return emit_scale_and_shift(
            schedule, x, gain[(..., *spatial)], shift[(..., *spatial)], output
        )

    context.quantized.update(nodes[-1].outputs)
    return Instruction(nodes, (x,), emit)


def lower_batch_normalization(context: Context, node: Node) -> Instruction:
    constants = [context.real_constant(name) for name in node.inputs[1:]]
    if any(each is None for each in constants) or set(node.attrs) - {"epsilon"}:
        raise Unsupported("its statistics are not constants")
    scale, bias, centre, variance = (np.asarray(each, np.float64) for each in constants)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _scale_and_shift(context, node, node.inputs[0], gain, bias - centre * gain)


def lower_with_real_constant(context: Context, node: Node) -> Instruction:
    """Add, Sub, Mul or Div of a quantized tensor and floats. A single float makes a table."""
    constant_first = node.inputs[1] in context.quantized and node.inputs[0] in context.static
    x, name = node.inputs[::-1] if constant_first else node.inputs
    constant = context.real_constant(name)
    if constant is None or constant.size == 1 or (constant_first and node.op == "Div"):
        return lower_table(context, node)
    with np.errstate(all="ignore"):
        real, sign = constant.astype(np.float64), -1 if constant_first else 1
        one, zero = np.ones_like(real), np.zeros_like(real)
        gain, shift = {
            "Add": (one, real),
            "Sub": (sign * one, -sign * real),
            "Mul": (real, zero),
            "Div": (1 / real, zero),
        }[node.op]
    return _scale_and_shift(context, node, x, gain, shift)


def lower_arithmetic(context: Context, node: Node) -> Instruction:
    constants = [context.quantized_constant(name) for name in node.inputs]
    usable = [q if q and q.axis is None and q.dtype != INT32 else None for q in constants]
    variables = tuple(name for name, q in zip(node.inputs, usable, strict=True) if q is None)
    if not context.quantized.issuperset(variables) or context.demand(node.output) is None:
        return lower_with_real_constant(context, node)
    nodes, output = context.with_activation(node)
    operator = ARITHMETIC[node.op](**output_arguments(output), activation=output.bounds)

    def emit(schedule: Schedule, *views: View) -> View:
        if len(views) == 1 and all(q is None or q.values.size == 1 for q in usable):
            return _emit_with_scalar(schedule, operator, views[0], usable)
        remaining = iter(views)
        operands = (next(remaining) if q is None else constant_view(schedule, q) for q in usable)
        return operator.emit(schedule, *operands)

    context.quantized.update(nodes[-1].outputs)
    return Instruction(nodes, variables, emit)


def lower_prelu(context: Context, node: Node) -> Instruction:
    weight = context.real_constant(node.inputs[1])
    if weight is None or node.inputs[0] not in context.quantized or not np.isfinite(weight).all():
        return lower_table(context, node)
    operator = ops.PReLU(weight, **output_arguments(context.quantized_output(node)))
    return context.native(node, operator.emit)


RULES = {
    **dict.fromkeys(ELEMENTWISE, lower_table),
    **dict.fromkeys(ARITHMETIC, lower_arithmetic),
    "BatchNormalization": lower_batch_normalization,
    "Div": lower_with_real_constant,
    "PRelu": lower_prelu,
    "DequantizeLinear": lower_dequantize,
    "QuantizeLinear": lower_quantize,
}
