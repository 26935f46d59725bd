"""Operators that move or repeat values. As in LiteRT, quantized ones move as plain integers."""

import numpy as np

from qnn.arrays import check_shape, int64
from qnn.formats.tflite_import.builder import TFLiteBuilder, translates
from qnn.formats.tflite_import.schema import Tensor, TFLiteOp, vector

FAR = np.iinfo(np.int64).max  # Slice clamps this to the end of an axis


def _axis(axis: int, tensor: Tensor) -> int:
    """Count from the front, since a complex tensor has one more axis than the file says."""
    return axis + tensor.rank if axis < 0 and tensor.dtype.kind == "c" else axis


@translates("RESHAPE")
def reshape(b: TFLiteBuilder, op: TFLiteOp) -> None:
    sizes = op.optional(1)
    if sizes and sizes.rank == 1:
        shape = b.indices(sizes)
    else:
        listed = vector(op.options, "NewShape").tolist()
        shape = b.graph.constant(int64([] if listed == [0] else listed))  # the old form of a scalar
    if op[0].dtype.kind == "c":
        shape = b.add("Concat", shape, int64([2]), axis=0)
    target = b.known(shape)
    zeros = {} if target is not None and target.all() else {"allowzero": 1}
    b.store(op.output, b.add("Reshape", b.raw(op[0]), shape, **zeros))


@translates("SQUEEZE")
def squeeze(b: TFLiteBuilder, op: TFLiteOp) -> None:
    axes = [_axis(axis, op[0]) for axis in vector(op.options, "SqueezeDims").tolist()]
    b.store(op.output, b.add("Squeeze", b.raw(op[0]), int64(axes) if axes else ""))


@translates("EXPAND_DIMS")
def expand_dims(b: TFLiteBuilder, op: TFLiteOp) -> None:
    axis = _axis(b.constant(op[1]).item(), op.output)
    b.store(op.output, b.add("Unsqueeze", b.raw(op[0]), int64([axis])))


@translates("TRANSPOSE")
def transpose(b: TFLiteBuilder, op: TFLiteOp) -> None:
    order = b.constant(op[1]).tolist()
    pair = [len(order)] if op[0].dtype.kind == "c" else []
    b.store(op.output, b.transpose(b.raw(op[0]), [axis % len(order) for axis in order] + pair))


@translates("DENSIFY")
def densify(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.store(op.output, b.raw(op[0]))


@translates("CONCATENATION")
def concatenation(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.finish(op, b.add("Concat", *map(b.real, op.inputs), axis=op.option("Axis")))


@translates("PACK")
def pack(b: TFLiteBuilder, op: TFLiteOp) -> None:
    axis = op.option("Axis")
    parts = [b.add("Unsqueeze", b.raw(tensor), int64([axis])) for tensor in op.inputs]
    parts = [b.real(b.like(*pair)) for pair in zip(op.inputs, parts, strict=True)]
    b.finish(op, b.add("Concat", *parts, axis=axis))


@translates("SPLIT", "SPLIT_V", "UNPACK")
def split(b: TFLiteBuilder, op: TFLiteOp) -> None:
    count = len(op.outputs)
    if op.kind == "SPLIT_V":
        axis, sizes = b.constant(op[2]).item(), int64(b.constant(op[1]))
        if (sizes < 0).any():
            sizes[sizes < 0] = op[0].size(axis) - sizes[sizes >= 0].sum()
        parts = b.add_many("Split", count, b.raw(op[0]), sizes, axis=axis)
    else:
        unpack = op.kind == "UNPACK"
        x, axis = (op[0], op.option("Axis")) if unpack else (op[1], b.constant(op[0]).item())
        parts = b.add_many("Split", count, b.raw(x), axis=axis, num_outputs=count)
    for tensor, part in zip(op.outputs, parts, strict=True):
        b.store(tensor, b.add("Squeeze", part, int64([axis])) if op.kind == "UNPACK" else part)


@translates("SLICE")
def slice_(b: TFLiteBuilder, op: TFLiteOp) -> None:
    starts, sizes = b.indices(op[1]), b.indices(op[2])
    ends = b.add("Where", b.add("Less", sizes, int64(0)), int64(FAR), b.add("Add", starts, sizes))
    b.store(op.output, b.add("Slice", b.raw(op[0]), starts, ends))


@translates("STRIDED_SLICE")
def strided_slice(b: TFLiteBuilder, op: TFLiteOp) -> None:
    steps = int64(b.constant(op[3]))
    open_start, open_end, ellipsis, new, shrink = (
        (op.option(f"{name}Mask") >> np.arange(steps.size)) & 1 == 1
        for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    )
    # Once the new axes are in, each entry has an axis; those after an ellipsis count from the end.
    axes = np.arange(steps.size)
    if ellipsis.any():
        axes[ellipsis.argmax() :] += op[0].rank + (new & ~ellipsis).sum() - steps.size
    new, shrink = new & ~ellipsis, shrink & ~new & ~ellipsis
    x = b.raw(op[0])
    if new.any():
        x = b.add("Unsqueeze", x, axes[new])
    steps[shrink] = 1
    starts, ends = b.indices(op[1]), b.indices(op[2])
    if op.option("Offset"):
        ends = b.add("Add", starts, ends)
    starts = b.add("Where", open_start, np.where(steps > 0, 0, FAR), starts)
    ends = b.add("Where", open_end, np.where(steps > 0, FAR, -FAR), ends)
    if shrink.any():
        last = b.add("Equal", starts, int64(-1))
        next_ones = b.add("Where", last, int64(FAR), b.add("Add", starts, int64(shrink)))
        ends = b.add("Where", shrink, next_ones, ends)
    if (cut := np.flatnonzero(~(new | ellipsis))).size:
        starts, ends = b.add("Gather", starts, cut), b.add("Gather", ends, cut)
        first, backwards = b.known(starts), steps[cut] < 0
        if backwards.any() and (first is None or (first[backwards] < -1).any()):
            # Going back from before the axis gives nothing, where ONNX gives the first element.
            lowest = b.add("Neg", b.add("Gather", b.add("Shape", x), axes[cut]))
            ends = b.add(
                "Where", b.add("And", backwards, b.add("Less", starts, lowest)), int64(0), ends
            )
        x = b.add("Slice", x, starts, ends, axes[cut], steps[cut])
    b.store(op.output, b.add("Squeeze", x, axes[shrink]) if shrink.any() else x)


@translates("REVERSE_V2")
def reverse(b: TFLiteBuilder, op: TFLiteOp) -> None:
    axes = int64(b.constant(op[1])).ravel()
    starts, ends, steps = (np.full_like(axes, value) for value in (-1, -FAR, -1))
    b.store(op.output, b.add("Slice", b.raw(op[0]), starts, ends, axes, steps))


@translates("REVERSE_SEQUENCE")
def reverse_sequence(b: TFLiteBuilder, op: TFLiteOp) -> None:
    leading = op.option("BatchDim"), op.option("SeqDim")  # ONNX wants these two axes first
    order = (*leading, *(axis for axis in range(op[0].rank) if axis not in leading))
    x = b.transpose(b.raw(op[0]), order)
    y = b.add("ReverseSequence", x, b.indices(op[1]), batch_axis=0, time_axis=1)
    b.store(op.output, b.transpose(y, np.argsort(order).tolist()))


@translates("PAD", "PADV2", "MIRROR_PAD")
def pad(b: TFLiteBuilder, op: TFLiteOp) -> None:
    if op.kind == "MIRROR_PAD" and op.option("Mode"):
        return _pad_symmetrically(b, op)
    # Padding an image channels first puts it next to the convolution that will absorb it.
    image = op[0].rank == 4
    order = (0, 3, 1, 2) if image else range(op[1].shape[0])
    pairs = b.add("Gather", b.indices(op[1]), int64(order))
    pads = b.add("Reshape", b.transpose(pairs, (1, 0)), int64([-1]))
    fill = []
    if value := op.optional(2):
        fill = [b.constant(value, real=True).reshape(())]
    x = b.channels_first(op[0]) if image else b.real(op[0])
    y = b.add("Pad", x, pads, *fill, mode="reflect" if op.kind == "MIRROR_PAD" else "constant")
    return b.finish_channels_first(op, y) if image else b.finish(op, y)


def _pad_symmetrically(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """Mirror with the edge repeated, a mode that ONNX lacks."""
    x = b.raw(op[0])
    for axis, (before, after) in enumerate(b.constant(op[1]).tolist()):
        if before or after:
            axes, back = int64([axis]), int64([-1])
            head = b.add("Slice", x, int64([before - 1]), int64([-FAR]), axes, back)
            tail = b.add("Slice", x, back, int64([-after - 1]), axes, back)
            x = b.add("Concat", *[head] * (before > 0), x, *[tail] * (after > 0), axis=axis)
    b.store(op.output, x)


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(b: TFLiteBuilder, op: TFLiteOp) -> None:
    name = "DepthToSpace" if op.kind == "DEPTH_TO_SPACE" else "SpaceToDepth"
    y = b.add(name, b.transpose(b.raw(op[0]), (0, 3, 1, 2)), blocksize=op.option("BlockSize"))
    b.store(op.output, b.transpose(y, (0, 2, 3, 1)))


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(b: TFLiteBuilder, op: TFLiteOp) -> None:
    blocks, pads = b.constant(op[1]).tolist(), int64(b.constant(op[2]))
    count, channels = len(blocks), op[0].size(-1)
    padded = b.add("Pad", b.real(op[0]), pads.T.ravel(), "", int64(range(1, count + 1)))
    sizes = [(op[0].size(1 + i) + int(pads[i].sum())) // blocks[i] for i in range(count)]
    tiles = [size for pair in zip(sizes, blocks, strict=True) for size in pair]
    y = b.add("Reshape", b.encode(op.output, padded), int64([-1, *tiles, channels]))
    y = b.transpose(y, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))
    b.store(op.output, b.add("Reshape", y, int64([-1, *sizes, channels])))


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(b: TFLiteBuilder, op: TFLiteOp) -> None:
    blocks, crops = int64(b.constant(op[1])), int64(b.constant(op[2]))
    count, channels = len(blocks), op[0].size(-1)
    sizes = int64([op[0].size(1 + axis) for axis in range(count)])
    y = b.add("Reshape", b.raw(op[0]), int64([*blocks, -1, *sizes, channels]))
    tiles = [axis for block in range(count) for axis in (count + 1 + block, block)]
    y = b.transpose(y, (count, *tiles, 2 * count + 1))
    y = b.add("Reshape", y, int64([-1, *sizes * blocks, channels]))
    starts, ends = crops[:, 0], sizes * blocks - crops[:, 1]
    b.store(op.output, b.add("Slice", y, starts, ends, int64(range(1, count + 1))))


@translates("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
def gather(b: TFLiteBuilder, op: TFLiteOp) -> None:
    table, positions = (op[1], op[0]) if op.kind == "EMBEDDING_LOOKUP" else (op[0], op[1])
    per_axis = table.scale is not None and table.scale.ndim > 0
    x, indices = b.real(table) if per_axis else b.raw(table), b.indices(positions)
    axis, batch_dims = op.option("Axis"), op.option("BatchDims")
    if op.kind == "GATHER_ND":
        y = b.add("GatherND", x, indices)
    elif batch_dims == 0:
        y = b.add("Gather", x, indices, axis=axis)
    elif batch_dims == axis % table.rank:
        y = b.add("GatherND", x, b.add("Unsqueeze", indices, int64([-1])), batch_dims=batch_dims)
    else:
        raise ValueError(f"its batch_dims is {batch_dims}; qnn supports 0 and the axis, {axis}")
    if per_axis:
        b.finish(op, y)
    else:
        b.store(op.output, y if table.dtype == op.output.dtype else b.real(b.like(table, y)))


@translates("SCATTER_ND")
def scatter(b: TFLiteBuilder, op: TFLiteOp) -> None:
    zeros = b.add("Expand", np.zeros((), op.output.dtype), b.indices(op[2]))
    b.store(op.output, b.add("ScatterND", zeros, b.indices(op[0]), b.raw(op[1]), reduction="add"))


@translates("DYNAMIC_UPDATE_SLICE")
def update_slice(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x, update = b.raw(op[0]), b.raw(op[1])
    shape = b.add("Shape", update)
    room = b.add("Sub", b.add("Shape", x), shape)
    before = b.add("Min", b.add("Max", b.indices(op[2]), int64(0)), room)
    pads = b.add("Concat", before, b.add("Sub", room, before), axis=0)
    covered = b.add("Pad", b.add("Expand", np.True_, shape), pads)
    b.store(op.output, b.add("Where", covered, b.add("Pad", update, pads), x))


@translates("ONE_HOT")
def one_hot(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """ONNX's OneHot wraps a negative index around, where TFLite's selects nothing."""
    axis = op.option("Axis") % (op[0].rank + 1)
    shape = check_shape([b.constant(op[1]).item(), *[1] * (op[0].rank - axis)], "its depth")
    classes = b.add("Reshape", b.add("Range", int64(0), int64(shape[0]), int64(1)), int64(shape))
    hot = b.add("Equal", b.add("Unsqueeze", b.indices(op[0]), int64([axis])), classes)
    b.store(op.output, b.add("Where", hot, b.raw(op[2]), b.raw(op[3])))


@translates("TILE", "BROADCAST_TO")
def repeat(b: TFLiteBuilder, op: TFLiteOp) -> None:
    name = "Tile" if op.kind == "TILE" else "Expand"
    b.store(op.output, b.add(name, b.raw(op[0]), b.indices(op[1])))


@translates("FILL")
def fill(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.store(op.output, b.add("Expand", b.raw(op[1]), b.indices(op[0])))


@translates("ZEROS_LIKE")
def zeros_like(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.store(op.output, b.add("Expand", np.zeros((), op[0].dtype), b.add("Shape", b.raw(op[0]))))


@translates("RANGE")
def range_(b: TFLiteBuilder, op: TFLiteOp) -> None:
    start, limit, step = (b.raw(op[index]) for index in range(3))
    if op[0].dtype != np.float32:
        return b.store(op.output, b.add("Range", start, limit, step))
    count = b.add("Div", b.add("Sub", limit, start), step)  # rounded to float32, as in LiteRT
    steps = b.add("Range", np.float32(0), count, np.float32(1))
    return b.store(op.output, b.add("Add", b.add("Mul", steps, step), start))


@translates("SHAPE", "RANK", "BROADCAST_ARGS")
def measure(b: TFLiteBuilder, op: TFLiteOp) -> None:
    if op.kind == "BROADCAST_ARGS":
        x = b.add("Expand", b.add("Expand", np.False_, b.indices(op[0])), b.indices(op[1]))
    else:
        x = b.raw(op[0])
    shape = b.add("Shape", x)
    b.store(
        op.output, b.cast(b.add("Size", shape) if op.kind == "RANK" else shape, op.output.dtype)
    )
