"""Layers with weights or windows. ONNX wants their channels first, so Transposes wrap them."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import ceil_div, int64
from qnn.formats.builder import channels_last
from qnn.formats.tflite_import.builder import TFLiteBuilder, translates
from qnn.formats.tflite_import.schema import QUANT_SPEC, Tensor, TFLiteOp, raw_field, tflite

SHORTEST_DYNAMIC_SUM = 64  # a shorter one is as fast in float, and more accurate
POOLS = {"MAX_POOL_2D": "MaxPool", "AVERAGE_POOL_2D": "AveragePool", "L2_POOL_2D": "AveragePool"}


def weights_of(op: TFLiteOp, index: int) -> Tensor:
    """Return weights. The first hybrid converters labelled their int8 bytes as uint8."""
    weights = op[index]
    if op[0].dtype.kind != "f" or weights.type != "UINT8" or weights.data is None:
        return weights
    if weights.zero_point is None or weights.zero_point.any():
        return weights
    data, zero_point = weights.data.view(np.int8), weights.zero_point.view(np.int8)
    return replace(weights, type="INT8", data=data, zero_point=zero_point)


def _bias(b: TFLiteBuilder, bias: Tensor | None, x: Tensor, weights: Tensor) -> list[str]:
    """LiteRT adds an integer bias to the accumulator, whatever scale the file gives it."""
    if bias is None or 0 in bias.shape:
        return []
    if bias.dtype.kind == "i" and x.scale is not None and weights.scale is not None:
        scale = np.asarray(x.scale * weights.scale)
        data = b.constant(bias).reshape(-1)
        bias = replace(bias, data=data, scale=scale, zero_point=np.zeros_like(scale, bias.dtype))
    return [b.real(bias)]


def _is_hybrid(x: Tensor, weights: Tensor) -> bool:
    """Whether LiteRT quantizes a layer's input by the range that it finds at run time."""
    is_bytes = weights.dtype == np.int8 and weights.data is not None and not weights.block_size
    return is_bytes and x.dtype == np.float32


def _per_axis(op: TFLiteOp, field: str, axes: Sequence[str]) -> tuple[int, ...]:
    values = tuple(op.option(field.format(axis)) for axis in axes)
    if min(values) < 1:
        raise ValueError(f"its {field.format('')} is {values}; each must be at least 1")
    return values


def _padding(op: TFLiteOp, strides: tuple[int, ...], spans: tuple[int, ...]) -> dict[str, Any]:
    if op.option("Padding") == tflite.Padding.VALID or max(spans) == 1:
        return {}
    if max(strides) > 1:  # only then does the amount depend on the input's size
        return {"auto_pad": "SAME_UPPER"}
    return {"pads": (*((span - 1) // 2 for span in spans), *(span // 2 for span in spans))}


@translates("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def convolution(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x, weights = op[0], weights_of(op, 1)
    axes, order = {
        "CONV_2D": ("HW", (0, 3, 1, 2)),
        "DEPTHWISE_CONV_2D": ("HW", (3, 0, 1, 2)),
        "CONV_3D": ("DHW", (4, 3, 0, 1, 2)),
    }[op.kind]
    _, group_inputs, *kernel = (weights.shape[axis] for axis in order)
    strides, dilations = _per_axis(op, "Stride{}", axes), _per_axis(op, "Dilation{}Factor", axes)
    spans = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
    if x.signature[-1:] not in [(), (None,)]:
        groups = x.size(-1) // group_inputs
    elif op.kind == "DEPTHWISE_CONV_2D":
        groups = weights.shape[-1] // op.option("DepthMultiplier")
    else:
        groups = 1
    is_long = groups == 1 and group_inputs * math.prod(kernel) >= SHORTEST_DYNAMIC_SUM
    y = b.add(
        "DynamicConv" if is_long and _is_hybrid(x, weights) else "Conv",
        b.channels_first(x, len(order)),
        b.real(weights, order),
        *_bias(b, op.optional(2), x, weights),
        strides=strides,
        dilations=dilations,
        group=groups,
        **_padding(op, strides, spans),
    )
    b.finish_channels_first(op, y, len(order))


@translates("TRANSPOSE_CONV", "Convolution2DTransposeBias")
def transposed_convolution(b: TFLiteBuilder, op: TFLiteOp) -> None:
    weights = op[1]
    if op.kind == "TRANSPOSE_CONV":
        x, bias, target = op[2], op.optional(3), b.indices(op[0])
        same = op.option("Padding") == tflite.Padding.SAME
        strides = _per_axis(op, "Stride{}", "HW")
        # A converter that marks free sizes has inferred the others, as for a Keras layer's batch.
        wanted = op.output.signature[1:3] if None in op.output.signature else (None, None)
        wanted = wanted if (sizes := b.known(target)) is None else tuple(sizes[1:3].tolist())
    else:  # MediaPipe's form, whose options are the C struct TfLiteTransposeConvParams
        x, bias, target = op[0], op[2], ""
        padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options.data)
        same, strides = padding == 1, (stride_h, stride_w)
        wanted = op.output.signature[1:3]
    operands = b.channels_first(x), b.real(weights, (3, 0, 1, 2)), *_bias(b, bias, x, weights)
    excess = []  # of the full result over the wanted one; negative where zeros are appended
    for size, count, kernel, stride in zip(
        x.signature[1:3], wanted, weights.shape[1:3], strides, strict=True
    ):
        if count is not None:  # LiteRT takes only an input whose size a convolution would give
            size = size or ceil_div(count if same else count - kernel + 1, stride)
            excess.append((size - 1) * stride + kernel - count)
        elif target:
            return _transposed_to_any_size(b, op, operands, strides, target)
        else:
            excess.append(kernel - stride if same else min(kernel - stride, 0))
    crops = [max(total, 0) for total in excess]
    y = b.add(
        "ConvTranspose",
        *operands,
        strides=strides,
        pads=(*(crop // 2 for crop in crops), *(crop - crop // 2 for crop in crops)),
        output_padding=tuple(max(-total, 0) for total in excess),
    )
    return b.finish_channels_first(op, y)


def _transposed_to_any_size(
    b: TFLiteBuilder, op: TFLiteOp, operands: Sequence[str], strides: tuple[int, ...], target: str
) -> None:
    """Compute the largest result that the input allows, and cut out the wanted one."""
    spare = tuple(stride - 1 for stride in strides)
    y = b.add("ConvTranspose", *operands, strides=strides, output_padding=spare)
    y = b.transpose(b.encode(op.output, b.fused_activation(op, y)), channels_last())
    wanted = b.add("Slice", target, int64([1]), int64([3]))
    excess = b.add("Sub", b.add("Sub", b.add("Shape", y, start=1, end=3), int64(spare)), wanted)
    starts = b.add("Div", b.add("Max", excess, int64(0)), int64(2))
    b.store(op.output, b.add("Slice", y, starts, b.add("Add", starts, wanted), int64([1, 2])))


def _linear(
    b: TFLiteBuilder, op: TFLiteOp, x: str, weights: Tensor, order: tuple[int, int]
) -> None:
    inputs = x, b.real(weights, order), *_bias(b, op.optional(2), op[0], weights)
    b.finish(op, b.add("DynamicLinear" if _is_hybrid(op[0], weights) else "Linear", *inputs))


@translates("FULLY_CONNECTED")
def fully_connected(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x, weights = op[0], weights_of(op, 1)
    if op.option("WeightsFormat"):
        raise ValueError("its weights are shuffled; qnn reads the default format")
    if isinstance(op.options, tflite.FullyConnectedOptions) and raw_field(op.options, QUANT_SPEC):
        raise ValueError("it has a quant_spec, which qnn does not read")
    if not op.option("KeepNumDims") and x.signature[1:] != weights.shape[1:]:
        x = b.like(x, b.add("Reshape", b.raw(x), int64([-1, weights.shape[1]])))
    _linear(b, op, b.real(x), weights, (0, 1))


@translates("BATCH_MATMUL")
def batch_matmul(b: TFLiteBuilder, op: TFLiteOp) -> None:
    def operand(tensor: Tensor, adjoint: bool) -> str:
        last = tensor.rank - 1
        return b.real(tensor, (*range(last - 1), last, last - 1) if adjoint else None)

    x = operand(op[0], op.option("AdjX"))
    if op[1].rank == 2 and op[1].data is not None:
        _linear(b, op, x, op[1], (0, 1) if op.option("AdjY") else (1, 0))
    else:
        b.finish(op, b.add("MatMul", x, operand(op[1], op.option("AdjY"))))


@translates(*POOLS)
def pool(b: TFLiteBuilder, op: TFLiteOp) -> None:
    kernel = _per_axis(op, "Filter{}", ("Height", "Width"))
    strides = _per_axis(op, "Stride{}", "HW")
    x = b.channels_first(op[0])
    if op.kind == "L2_POOL_2D":
        x = b.add("Mul", x, x)
    padding = _padding(op, strides, kernel)
    y = b.add(POOLS[op.kind], x, kernel_shape=kernel, strides=strides, **padding)
    b.finish_channels_first(op, b.add("Sqrt", y) if op.kind == "L2_POOL_2D" else y)


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(b: TFLiteBuilder, op: TFLiteOp) -> None:
    size = 2 * op.option("Radius") + 1
    alpha, beta, bias = op.option("Alpha") * size, op.option("Beta"), op.option("Bias")
    y = b.add("LRN", b.channels_first(op[0]), size=size, alpha=alpha, beta=beta, bias=bias)
    b.finish_channels_first(op, y)
