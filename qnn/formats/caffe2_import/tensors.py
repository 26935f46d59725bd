"""Operators that make or move values. Quantized ones move as plain integers."""

import math

import numpy as np

from qnn.arrays import check_shape, int64
from qnn.formats.builder import MAX_KNOWN, channels_first, channels_last
from qnn.formats.caffe2_import.builder import (
    Blob,
    Caffe2Builder,
    output_steps,
    translates,
    with_int8,
)
from qnn.formats.caffe2_import.schema import Caffe2Op

FILLS: dict[str, type[np.generic]] = {
    "GivenTensorByteStringToUInt8Fill": np.uint8,
    "GivenTensorFill": np.float32,
    "GivenTensorInt64Fill": np.int64,
    "GivenTensorIntFill": np.int32,
    "Int8GivenIntTensorFill": np.int32,
    "Int8GivenTensorFill": np.uint8,
}
FLOAT = 1  # of the argument dtype


@translates(*FILLS, "ConstantFill")
def fill(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    shape, dtype = check_shape(op.integers("shape"), "it"), FILLS.get(op.kind, np.float32)
    if op.inputs or op.integer("dtype", FLOAT) != FLOAT:
        raise ValueError("it has an input or a dtype; qnn reads the plain form")
    if op.kind in FILLS:
        values = op.values(dtype)
    elif math.prod(shape) <= MAX_KNOWN:
        values = np.full(math.prod(shape), op.real("value", 0), dtype)
    else:
        raise ValueError(f"it has shape {shape}; the limit is {MAX_KNOWN} elements")
    if values.size != math.prod(shape):
        raise ValueError(f"it has shape {shape} and {values.size} values")
    value = b.graph.constant(values.reshape(shape), op.outputs[0])
    scale, zero_point = output_steps(op) if op.is_int8 else (None, 0)
    return Blob(value, scale, zero_point, dtype)


@translates("Alias", "Copy", "Dropout", "StopGradient", "Int8ConvPackWeight", "Int8FCPackWeight")
def pass_on(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    if op.kind == "Dropout" and not op.integer("is_test", 0):
        raise ValueError("it is in training mode; export the net for inference")
    return b.blob(op)


def permutation(op: Caffe2Op, rank: int) -> tuple[int, ...]:
    if op.kind in ("NCHW2NHWC", "NHWC2NCHW"):
        return (channels_last if op.kind == "NCHW2NHWC" else channels_first)(rank or 4)
    return op.integers("axes")


@translates(*with_int8("Transpose"), "NCHW2NHWC", "NHWC2NCHW")
def transpose(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x = b.blob(op)
    order = permutation(op, b.rank(x, 4)) or range(b.rank(x))[::-1]
    return x.holding(b.transpose(x.value, order))


@translates(*with_int8("Flatten", "Reshape"), "ExpandDims", "Squeeze")
def reshape(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x = b.blob(op)
    if op.base == "Flatten":
        return x.holding(b.add("Flatten", x.value, axis=op.integer("axis", 1)))
    if op.base == "Reshape":
        shape = int64(b.array(op, 1) if len(op.inputs) > 1 else op.integers("shape"))
        return x.holding(b.add("Reshape", x.value, shape))
    axes = int64(sorted(set(op.integers("dims"))))
    return x.holding(b.add("Squeeze" if op.base == "Squeeze" else "Unsqueeze", x.value, axes))


@translates(*with_int8("Slice"))
def slice_(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    """A negative position counts from one past the end, so -1 is the end itself."""
    x, end = b.blob(op), np.iinfo(np.int64).max
    if len(op.inputs) > 1:
        bounds = int64([b.array(op, 1), b.array(op, 2)])
    else:
        bounds = int64([op.integers("starts"), op.integers("ends")])
    bounds = np.where(bounds == -1, end, bounds + (bounds < 0))
    return x.holding(b.add("Slice", x.value, *bounds))


@translates(*with_int8("Concat"))
def concat(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    parts = [b.operand(op, index) for index in range(len(op.inputs) or 1)]
    mobile = op.is_int8 and not op.on_server
    default = 3 if op.channels_last else 0 if mobile and "order" not in op else 1
    axis = op.integer("axis", default)
    if "axis" in op and op.integer("add_axis", 0) and not mobile:
        parts = [x.holding(b.add("Unsqueeze", x.value, int64([axis]))) for x in parts]
    y = b.add("Concat", *map(b.real, parts), axis=axis)
    return b.result(op, y, like=parts[0] if mobile else None)


@translates(*with_int8("ChannelShuffle"))
def channel_shuffle(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x, groups = b.blob(op), op.integer("group", 1)
    rank = b.rank(x, 4)
    last = x.value if op.channels_last else b.transpose(x.value, channels_last(rank))
    pixels = [0] * (rank - 1)
    y = b.add("Reshape", last, int64([*pixels, groups, -1]))
    y = b.transpose(y, (*range(rank - 1), rank, rank - 1))
    y = b.add("Reshape", y, int64([*pixels, -1]))
    return x.holding(y if op.channels_last else b.transpose(y, channels_first(rank)))


@translates(*with_int8("ResizeNearest"))
def resize_nearest(b: Caffe2Builder, op: Caffe2Op) -> Blob:
    x, last = b.blob(op), op.is_int8 or op.channels_last  # the Int8 form ignores its order
    scales = np.array([op.real(f"{side}_scale", 1) for side in ("height", "width")], np.float32)
    if len(op.inputs) > 1:
        scales = b.array(op, 1).astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"its scales are {scales}")
    sizes = op.integers("output_size")
    y = b.add(
        "Resize",
        b.transpose(x.value, channels_first()) if last else x.value,
        *(("", "", int64(sizes)) if sizes else ("", scales)),
        axes=(2, 3),
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    return x.holding(b.transpose(y, channels_last()) if last else y)
