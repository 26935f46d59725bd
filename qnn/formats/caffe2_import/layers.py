"""Operators that compute. An Int8 one is its float form between a dequantize and a quantize."""

from functools import reduce
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.caffe2_import.builder import (
    Blob,
    Caffe2Builder,
    output_steps,
    translates,
    with_int8,
)
from qnn.formats.caffe2_import.schema import Caffe2Op

CONVOLUTIONS = [*with_int8("Conv", "ConvRelu", "ConvTranspose"), "Conv1D", "Conv2D", "Conv3D"]
POOLS = [*with_int8("AveragePool", "MaxPool"), "Int8AveragePoolRelu", "Int8MaxPoolRelu"]
POOLS += ["AveragePool2D", "MaxPool2D"]
VALID, SAME, CAFFE_POOLING = 1, 2, 3  # of the argument legacy_pad


def _per_axis(op: Caffe2Op, name: str, default: int, count: int) -> tuple[int, ...]:
    """Read `strides`, `stride`, or `stride_h` with `stride_w`. Caffe2 ignores a partial set."""
    parts = [f"{name}_{side}" for side in ("tlbr" if name == "pad" else "hw")]
    values = op.integers(f"{name}s")
    if not values and name not in op and all(part in op for part in parts):
        values = tuple(map(op.integer, parts))
    values = values or (op.integer(name, default),) * count
    if len(values) != count or min(values) < (name not in ("pad", "adj")):
        raise ValueError(f"its {name}s are {values}")
    return values


def window_rank(op: Caffe2Op) -> int:
    return 2 + (len(op.integers("kernels")) or 2)


def _window(op: Caffe2Op, kernel: tuple[int, ...]) -> dict[str, Any]:
    count, legacy = len(kernel), op.integer("legacy_pad", 0)
    strides, pads = _per_axis(op, "stride", 1, count), _per_axis(op, "pad", 0, 2 * count)
    slack = [size - stride for size, stride in zip(kernel, strides, strict=True)]
    if legacy == SAME and min(slack) >= -1:  # beyond that Caffe2 pads by a negative amount
        return {"strides": strides, "auto_pad": "SAME_UPPER"}
    if legacy == CAFFE_POOLING and all(np.less_equal(pads[:count], slack)):
        # Caffe rounds the size up, which is more padding at the end.
        ends = (pad + stride - 1 for pad, stride in zip(pads, strides, strict=False))
        return {"strides": strides, "pads": (*pads[:count], *ends)}
    if legacy not in (0, VALID):
        raise ValueError(f"its legacy_pad is {legacy}, with kernel {kernel} and strides {strides}")
    return {"strides": strides, "pads": pads}


def _bias(b: Caffe2Builder, op: Caffe2Op) -> str:
    """Caffe2 adds an integer bias to the accumulator, whatever scale its fill gives it."""
    if len(op.inputs) < 3:
        return ""
    bias, x, weight = b.array(op, 2).reshape(-1), b.operand(op), b.operand(op, 1)
    if bias.dtype != np.int32 or x.scale is None or weight.scale is None:
        return b.real(b.blob(op, 2))
    return b.dequantize(
        bias, np.float32(x.scale) * np.float32(weight.scale), np.zeros((), np.int32)
    )


@translates(*CONVOLUTIONS)
def convolution(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    shape = b.array(op, 1).shape
    rank, kernel = len(shape), shape[1:-1] if op.channels_last else shape[2:]
    inputs = b.image(op, rank), b.image(op, rank, 1), _bias(b, op)
    attrs: dict[str, Any] = {"group": op.integer("group", 1)}
    if op.base == "ConvTranspose":
        attrs["output_padding"] = _per_axis(op, "adj", 0, rank - 2)
        attrs["strides"] = _per_axis(op, "stride", 1, rank - 2)
        attrs["pads"] = _per_axis(op, "pad", 0, 2 * rank - 4)  # legacy_pad adds none here
        if "output_shape" in op:
            raise ValueError("it has an output_shape; qnn reads pads and adjs")
    else:
        attrs |= _window(op, kernel) | {"dilations": _per_axis(op, "dilation", 1, rank - 2)}
    y = b.add("ConvTranspose" if op.base == "ConvTranspose" else "Conv", *inputs, **attrs)
    return b.image_result(op, y, rank)


@translates(*with_int8("FC"), "Int8FCRelu")
def fully_connected(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x, weight, axis = b.operand(op), b.operand(op, 1), op.integer("axis", 1)
    if op.is_int8 and not op.on_server:
        axis = 1  # QNNPACK's form has no such argument
    axis += b.rank(x) if axis < 0 else 0
    if not 0 < axis < 8:
        raise ValueError(f"its axis is {axis}")
    b.array(op, 1)
    matrix = b.add("Flatten", weight.value, axis=op.integer("axis_w", 1))
    rows = (
        x.value if b.rank(x, 0) == axis + 1 else b.add("Reshape", x.value, int64([0] * axis + [-1]))
    )
    y = b.add("Linear", b.real(x.holding(rows)), b.real(weight.holding(matrix)), _bias(b, op))
    return b.result(op, y)


@translates(*POOLS)
def pool(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x, kind = b.operand(op), "MaxPool" if op.base.startswith("Max") else "AveragePool"
    like = x if kind == "MaxPool" else None
    if op.integer("global_pooling", 0):
        rank = b.rank(x, window_rank(op))
        return b.image_result(op, b.add(f"Global{kind}", b.image(op, rank)), rank, like)
    rank = window_rank(op)
    kernel = _per_axis(op, "kernel", 0, rank - 2)
    attrs = _window(op, kernel)
    if max(_per_axis(op, "dilation", 1, rank - 2)) > 1:
        raise ValueError("it is dilated, which Caffe2's pools do not define")
    if kind == "AveragePool":  # QNNPACK always counts the padding, and FBGEMM never
        counts = not op.on_server if op.is_int8 else op.integer("count_include_pad", 0)
        attrs["count_include_pad"] = int(counts)
    return b.image_result(
        op, b.add(kind, b.image(op, rank), kernel_shape=kernel, **attrs), rank, like
    )


@translates(*with_int8("SpatialBN"), "Int8SpatialBNRelu", "AffineChannel")
def scale_channels(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    rank = b.rank(b.operand(op), 4)
    factor, offset = (b.array(op, index).astype(np.float64) for index in (1, 2))
    if op.base != "AffineChannel":
        if not op.integer("is_test", 0):
            raise ValueError("it is in training mode; export the net for inference")
        factor = factor / np.sqrt(b.array(op, 4).astype(np.float64) + op.real("epsilon", 1e-5))
        offset = offset - factor * b.array(op, 3)
    along = (-1, *[1] * (rank - 2))
    y = b.add("Mul", b.image(op, rank), factor.astype(np.float32).reshape(along))
    return b.image_result(op, b.add("Add", y, offset.astype(np.float32).reshape(along)), rank)


@translates("LRN")
def local_response_normalization(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    attrs = {"alpha": op.real("alpha"), "beta": op.real("beta"), "bias": op.real("bias", 1)}
    return b.image_result(op, b.add("LRN", b.image(op, 4), size=op.integer("size"), **attrs), 4)


@translates("PRelu")
def parametric_relu(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x, slopes = b.operand(op), b.array(op, 1).reshape(-1)
    if slopes.size > 1 and not op.channels_last:
        slopes = slopes.reshape(-1, *[1] * (b.rank(x) - 2))
    return b.result(op, b.add("PRelu", x.value, slopes))


@translates(*with_int8("Relu"))
def relu(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x = b.operand(op)
    if op.is_int8 and x.zero_point == 0:
        return x
    return b.result(op, b.real(x), like=x)  # which applies it, as if it were fused


@translates(*with_int8("LeakyRelu", "Sigmoid"), "Clip", "Elu", "Scale", "Tanh")
def activation(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x = b.real(b.operand(op))
    match op.base:
        case "LeakyRelu" | "Elu":
            y = b.add(op.base, x, alpha=op.real("alpha", 1 if op.base == "Elu" else 0.01))
        case "Clip":
            y = b.add(
                "Clip", x, np.float32(op.real("min", -np.inf)), np.float32(op.real("max", np.inf))
            )
        case "Scale":
            y = b.add("Mul", x, np.float32(op.real("scale", 1)))
        case _:
            y = b.add(op.base, x)
    return b.result(op, y)


@translates(*with_int8("Softmax"))
def softmax(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    """All the axes from `axis` on are one distribution."""
    x, axis = b.operand(op), 1 if op.is_int8 else op.integer("axis", 1)
    if axis == -1 or b.rank(x, 0) == axis + 1:
        return b.result(op, b.add("Softmax", b.real(x), axis=-1))
    rows = x.holding(b.add("Flatten", x.value, axis=axis))
    y = b.result(op, b.add("Softmax", b.real(rows), axis=-1))
    return y.holding(b.add("Reshape", y.value, b.add("Shape", x.value)))


@translates(*with_int8("Add", "Mul", "Sum", "SumRelu"), "Int8AddRelu", "Div", "Sub")
def arithmetic(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    blobs = [b.operand(op, index) for index in range(len(op.inputs) or 1)]
    axis = op.integer("axis", -1)
    if "axis_str" in op:
        axis = op.text("order", "NCHW").index(op.text("axis_str", ""))
    if op.integer("broadcast", 0) and axis != -1:  # the second operand's axes start there
        first, second = blobs
        if trailing := range(b.rank(second), b.rank(first) - axis):
            blobs[1] = second.holding(b.add("Unsqueeze", second.value, int64(trailing[:8])))
    kind = op.base.removesuffix("Relu").replace("Sum", "Add")
    y = reduce(lambda total, x: b.add(kind, total, x), map(b.real, blobs))
    if op.on_server and op.base.startswith("Sum") and not op.integer("dequantize_output", 0):
        return _rounded_like_fbgemm(b, op, y)
    return b.result(op, y)


def _rounded_like_fbgemm(b: Caffe2Builder, op: Caffe2Op, total: str) -> Blob:
    """FBGEMM sums in float, and multiplies by the reciprocal of the scale.

    qnn's fixed-point Add rounds a few values the other way, which costs a ResNet-50 over 4 dB.
    """
    scale, zero_point = output_steps(op)
    steps = b.add("Mul", total, np.float32(1 / scale))
    if op.base == "SumRelu" and zero_point:
        steps = b.add("Relu", steps)
    y = b.quantize(steps, 1, np.array(zero_point, np.uint8))
    return Blob(y, scale, zero_point, np.uint8)


@translates(*with_int8("RoIAlign"))
def align_regions(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    """A region's four coordinates may follow the index of its image, which is otherwise 0."""
    regions = b.add("Pad", b.blob(op, 1).value, int64([0, 1, 0, 0]))
    images = b.cast(b.add("Gather", regions, int64(-5), axis=1), np.int64)
    y = b.add(
        "RoiAlign",
        b.image(op, 4),
        b.add("Slice", regions, int64([-4]), int64([6]), int64([1])),
        images,
        coordinate_transformation_mode=("output_" * (not op.integer("aligned", 0))) + "half_pixel",
        output_height=op.integer("pooled_h", 1),
        output_width=op.integer("pooled_w", 1),
        sampling_ratio=max(op.integer("sampling_ratio", 0), 0),
        spatial_scale=op.real("spatial_scale", 1),
    )
    return b.image_result(op, y, 4)


@translates("Int8Quantize")
def quantize(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    if len(op.inputs) > 1:
        raise ValueError("it takes its scale as an input; qnn needs a fixed Y_scale")
    x = b.blob(op)
    return b.result(op, b.real(x))


@translates("Int8Dequantize")
def dequantize(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x = b.operand(op)
    return Blob(b.real(x))
