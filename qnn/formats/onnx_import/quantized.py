"""ONNX's QLinear operators and ONNX Runtime's own, as dequantize, float operation, quantize."""

from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.formats.builder import unpack_bits
from qnn.formats.onnx_import.operators import Converter, OnnxOp, ignoring, is_last_axis
from qnn.formats.onnx_import.tensors import PACKED, bits_of
from qnn.graph.ir import Operand
from qnn.operations.dtypes import DTYPE_CODES


def _dequantized(node: OnnxOp, first: int, **attrs: Any) -> str:
    """Dequantize input `first` by the scale and the zero point that follow it."""
    return node.step("DequantizeLinear", *filter(None, node.inputs[first : first + 3]), **attrs)


def _quantize(node: OnnxOp, real: str, scale: int) -> None:
    """Finish with the scale at input `scale`. An omitted zero point is 0 of the input's type."""
    zero_point = node.input(scale + 1) or node.step("CastLike", np.uint8(0), _typed_input(node))
    node.step("QuantizeLinear", real, node.inputs[scale], zero_point, output=node.outputs[0])


def _typed_input(node: OnnxOp) -> str:
    """Return a tensor of the first input's type, a constant one where there is a choice."""
    return node.input(2) or node.inputs[0]


def _bias(node: OnnxOp, bias: str, input_scale: str, weight_scale: str, axis: int) -> str:
    scale = node.step("Mul", input_scale, weight_scale)
    return node.step("DequantizeLinear", bias, scale, axis=axis)


def _spatial(node: OnnxOp, op: str, x: str, *others: str) -> str:
    """Apply a channels-first operation to a tensor that may be marked as channels last."""
    if not node.attrs.pop("channels_last", 0):
        return node.main_step(op, x, *others, **node.attrs)
    kernel = node.attrs.get("kernel_shape")
    rank = len(kernel) + 2 if kernel else node.sizes.rank(others[0] if others else x)
    if rank is None:
        raise ModelError(f"{node} is channels last, and its input's rank is not known")
    x = node.step("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1)))
    result = node.main_step(op, x, *others, **node.attrs)
    return node.step("Transpose", result, perm=(0, *range(2, rank), 1))


def _conv(node: OnnxOp) -> None:
    operands = [_dequantized(node, 0), _dequantized(node, 3, axis=0)]
    if node.input(8):
        operands.append(_bias(node, node.inputs[8], node.inputs[1], node.inputs[4], axis=0))
    _quantize(node, _spatial(node, "Conv", *operands), 6)


def _matmul(node: OnnxOp) -> None:
    a, b = _dequantized(node, 0, axis=-2), _dequantized(node, 3, axis=-1)
    _quantize(node, node.main_step("MatMul", a, b), 6)


def _gemm(node: OnnxOp) -> None:
    operands = [_dequantized(node, 0), _dequantized(node, 3, axis=1 - node.attrs.get("transB", 0))]
    if node.input(6):
        operands.append(_bias(node, node.inputs[6], node.inputs[1], node.inputs[4], axis=-1))
    node.attrs["beta"] = node.attrs.get("alpha", 1.0)  # The bias joins the sum before alpha.
    if not node.input(7):
        return node.finish("Gemm", *operands, **node.attrs)
    return _quantize(node, node.main_step("Gemm", *operands, **node.attrs), 7)


def _unary(node: OnnxOp) -> None:
    _quantize(node, _spatial(node, node.op.removeprefix("QLinear"), _dequantized(node, 0)), 3)


def _binary(node: OnnxOp) -> None:
    op = node.op.removeprefix("QLinear")
    _quantize(node, node.main_step(op, _dequantized(node, 0), _dequantized(node, 3)), 6)


def _reduce_mean(node: OnnxOp) -> None:
    axes = np.array(node.attrs.pop("axes"), np.int64)
    _quantize(node, node.main_step("ReduceMean", _dequantized(node, 0), axes, **node.attrs), 3)


def _concat(node: OnnxOp) -> None:
    parts = [_dequantized(node, first) for first in range(2, len(node.inputs), 3)]
    _quantize(node, node.main_step("Concat", *parts, **node.attrs), 0)


def _where(node: OnnxOp) -> None:
    choices = _dequantized(node, 1), _dequantized(node, 4)
    _quantize(node, node.main_step("Where", node.inputs[0], *choices), 7)


def _softmax(node: OnnxOp) -> None:
    x, axis = node.inputs[0], node.attrs.get("axis", -1)
    if node.attrs["opset"] >= 13 or is_last_axis(node, axis):
        return _quantize(node, node.main_step("Softmax", _dequantized(node, 0), axis=axis), 3)
    node.inputs[0] = node.step("Flatten", x, axis=axis)
    result = node.main_step("Softmax", _dequantized(node, 0), axis=-1)
    return _quantize(node, node.step("Reshape", result, node.step("Shape", x)), 3)


def _nhwc_max_pool(node: OnnxOp) -> None:
    node.attrs["channels_last"] = 1
    node.finish("Identity", _spatial(node, "MaxPool", node.inputs[0]))


def integer_product(node: OnnxOp, *operands: str) -> str:
    """Return a product of integers as floats, in the nodes that dynamic quantization writes."""
    a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias = operands
    sums = node.main_step("MatMulInteger", a, b, a_zero_point, b_zero_point)
    result = node.step("Mul", node.step("Cast", sums, to=1), node.step("Mul", a_scale, b_scale))
    return node.step("Add", result, bias) if bias else result


def _matmul_integer_to_float(node: OnnxOp) -> None:
    node.finish("Identity", integer_product(node, *map(node.input, range(7))))


def _dynamic_quantize_matmul(node: OnnxOp) -> None:
    x, b, b_scale, b_zero_point, bias = map(node.input, range(5))
    a, a_scale, a_zero_point = node.builder.add_many("DynamicQuantizeLinear", 3, x)
    operands = a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias
    node.finish("Identity", integer_product(node, *operands))


def _dynamic_quantize_lstm(node: OnnxOp) -> None:
    """Run in float on the dequantized weights, which are (directions, inputs, 4 * hidden)."""
    directions = np.array([2 if node.attrs.get("direction") == "bidirectional" else 1, -1, 1])
    for weight, first in ((1, 8), (2, 10)):
        integers = node.step("Transpose", node.inputs[weight], perm=(0, 2, 1))
        scale, zero_point = (
            node.step("Reshape", node.inputs[first + k], directions) for k in (0, 1)
        )
        steps = (node.step("Cast", name, to=1) for name in (integers, zero_point))
        node.inputs[weight] = node.step("Mul", node.step("Sub", *steps), scale)
    node.finish("LSTM", *node.inputs[:8], **node.attrs)


def _quantize_linear(node: OnnxOp) -> None:
    """To less than 8 bits, quantize to a byte and clip."""
    dtype = PACKED.get(node.attrs.get("output_dtype", 0), node.sizes.dtype(node.input(2)))
    if dtype is None or not (bits := bits_of(dtype)):
        return ignoring("saturate", "precision")(node)
    attrs = {key: node.attrs[key] for key in ("axis", "block_size") if key in node.attrs}
    steps = node.main_step(node.op, *node.inputs, output_dtype=DTYPE_CODES[dtype], **attrs)
    low = -(1 << bits - 1) if dtype.kind == "i" else 0
    return node.finish("Clip", steps, np.array(low, dtype), np.array(low + (1 << bits) - 1, dtype))


def _matmul_bits(node: OnnxOp) -> None:
    """A Linear whose weight has a scale for each block of inputs."""
    outputs, inputs, block = (node.attrs[key] for key in ("N", "K", "block_size"))
    packed, scale, zero_point = (node.builder.known(node.input(index)) for index in (1, 2, 3))
    if packed is None or scale is None or (node.input(3) and zero_point is None):
        raise ModelError(f"{node} has weights that are not constants")
    bits, blocks = node.attrs.get("bits", 4), -(-inputs // block)
    if node.input(4) or node.attrs.get("weight_prepacked") or bits not in (2, 4, 8):
        raise ModelError(f"{node} must have 2, 4 or 8 bits, no g_idx and no prepacked weights")

    def unpacked(rows: Array, count: int) -> Array:
        values = unpack_bits(rows.reshape(outputs, -1), bits, np.dtype(np.uint8))
        return values[:, :count].reshape(outputs, count)

    integers, scale = unpacked(packed, inputs), scale.reshape(outputs, blocks)
    if zero_point is None:
        zero_point = np.full(scale.shape, 1 << bits - 1, np.uint8)
    elif zero_point.dtype == np.uint8:
        zero_point = unpacked(zero_point, blocks)
    zero_point = zero_point.reshape(scale.shape)
    weight: Operand
    if zero_point.dtype.kind == "f":
        owners = np.arange(inputs) // block
        weight = (integers - zero_point[:, owners].astype(np.float32)) * scale[:, owners]
    else:
        operands = integers, scale, zero_point
        weight = node.step("DequantizeLinear", *operands, axis=1, block_size=block)
    node.finish("Linear", node.inputs[0], weight, node.input(5))


def _gather_blocks(node: OnnxOp) -> None:
    """An embedding whose table has a scale for each block. Bytes hold several values each."""
    table, scale, zero_point = (node.builder.known(node.input(index)) for index in (0, 2, 3))
    if table is None or scale is None or (node.input(3) and zero_point is None):
        raise ModelError(f"{node} has a table that is not constant")
    bits, axis = node.attrs.get("bits", 4), node.attrs.get("quantize_axis", 1)
    if not bits_of(table.dtype):
        if bits not in (2, 4, 8):
            raise ModelError(f"{node} must have 2, 4 or 8 bits")
        table = unpack_bits(table, bits, table.dtype)
        if zero_point is None:
            zero_point = np.full(scale.shape, 1 << bits - 1, np.uint8)
        else:
            zero_point = unpack_bits(zero_point, bits, table.dtype)[..., : scale.shape[-1]]
    operands = table, scale, "" if zero_point is None else zero_point
    block = node.attrs.get("block_size", 128)
    real = node.step("DequantizeLinear", *operands, axis=axis, block_size=block)
    node.finish("Gather", real, node.inputs[1], axis=node.attrs.get("gather_axis", 0))


DYNAMIC_LINEAR = "qnn: part of a DynamicLinear"
"""The note on the Gemm, or the MatMul and the Add, as which qnn exports that layer."""
DYNAMIC_CONV = "qnn: a DynamicConv"


def dynamic_linear(node: OnnxOp) -> None:
    last = node.graph.nodes[-1] if node.graph.nodes else None
    if node.op == "Gemm" and node.attrs == {"transB": 1}:
        node.finish("DynamicLinear", *node.inputs)
    elif node.op == "MatMul" and node.sizes.rank(node.inputs[1]) == 2:
        weight = node.step("Transpose", node.inputs[1], perm=(1, 0))
        node.finish("DynamicLinear", node.inputs[0], weight)
    elif node.op == "Add" and last and (last.op, last.output) == ("DynamicLinear", node.inputs[0]):
        node.finish(last.op, *last.inputs, node.inputs[1], name=last.name)
    else:  # Another tool has changed the layer since.
        node.keep()


STANDARD: dict[str, Converter] = {
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QuantizeLinear": _quantize_linear,
}

MICROSOFT: dict[str, Converter] = {
    "DequantizeLinear": OnnxOp.keep,
    "DynamicQuantizeLSTM": _dynamic_quantize_lstm,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "MatMulNBits": _matmul_bits,
    "NhwcMaxPool": _nhwc_max_pool,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearAveragePool": _unary,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearGlobalAveragePool": _unary,
    "QLinearLeakyRelu": _unary,
    "QLinearMul": _binary,
    "QLinearReduceMean": _reduce_mean,
    "QLinearSigmoid": _unary,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _quantize_linear,
}
