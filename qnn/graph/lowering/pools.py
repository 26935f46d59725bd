"""Rules for pooling, means and maxima."""

import math
from typing import Any

from qnn import ops
from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.graph.lowering.context import (
    Context,
    Instruction,
    Unsupported,
    channels_first,
    channels_last,
    output_arguments,
)
from qnn.operations import geometry
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View

MEANS = ("GlobalAveragePool", "ReduceMean")
WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")


def lower_sliding_pool(context: Context, node: Node) -> Instruction:
    attrs, rank = node.attrs, len(node.attrs["kernel_shape"])
    if rank not in (1, 2):
        raise Unsupported(f"it has {rank} spatial axes")
    options: dict[str, Any]
    if node.op == "MaxPool":
        if any(node.outputs[1:]):
            raise Unsupported("it returns indices")
        kinds: Any = (ops.MaxPool1d, ops.MaxPool2d)
        options = {"dilation": attrs.get("dilations", 1)}
    else:
        if set(attrs.get("dilations", ())) - {1}:
            raise Unsupported("it is dilated")
        kinds, options = (
            (ops.AvgPool1d, ops.AvgPool2d),
            output_arguments(context.quantized_output(node)),
        )
        options["count_include_pad"] = attrs.get("count_include_pad", 0)

    def emit(schedule: Schedule, x: View) -> View:
        given = {key: attrs[key] for key in WINDOW_ATTRIBUTES if key in attrs}
        window = geometry.sliding_window(x.shape[2:], **given)
        pool = kinds[rank - 1](
            window.kernel,
            window.strides,
            window.pads,
            ceil_mode=attrs.get("ceil_mode", 0),
            **options,
        )
        return channels_first(pool.emit(schedule, channels_last(x)))

    if node.op == "MaxPool":
        return context.rearranging(node, emit)
    context.require_quantized(node.inputs[0])
    return context.native(node, emit)


def lower_adaptive_pool(context: Context, node: Node) -> Instruction:
    context.require_quantized(node.inputs[0])
    options = output_arguments(context.quantized_output(node))

    def emit(schedule: Schedule, x: View) -> View:
        if x.ndim not in (3, 4):
            raise Unsupported(f"its input has {x.ndim} dimensions")
        kind = ops.AdaptiveAvgPool1d if x.ndim == 3 else ops.AdaptiveAvgPool2d
        pool = kind(node.attrs["output_size"], **options)
        return channels_first(pool.emit(schedule, channels_last(x)))

    return context.native(node, emit)


def lower_reduction(context: Context, node: Node) -> Instruction:
    context.require_quantized(node.inputs[0])
    mean = None
    if node.op in MEANS:
        mean = ops.GlobalAvgPool(**output_arguments(context.quantized_output(node)))

    def emit(schedule: Schedule, x: View, axes: Array | None = None) -> View:
        if node.op.startswith("Global"):
            reduced = tuple(range(2, x.ndim))
        elif axes is not None and axes.size:
            reduced = geometry.normal_axes(axes, x.ndim)
        else:
            reduced = () if node.attrs.get("noop_with_empty_axes") else tuple(range(x.ndim))
        if not x.size:
            raise Unsupported("its input is empty")
        # Kept axes that lie inside the reduced ones in memory serve as the channels.
        innermost = min((abs(x.strides[axis]) for axis in reduced if x.shape[axis] > 1), default=0)
        kept = [axis for axis in x.order if axis not in reduced]
        inner = [axis for axis in kept if abs(x.strides[axis]) < innermost]
        groups = ([a for a in kept if a not in inner], [a for a in x.order if a in reduced], inner)
        source = x.transpose([axis for group in groups for axis in group])
        shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
        pool = mean or ops.MaxPool1d(shape[1])
        pooled = pool.emit(schedule, schedule.reshape(source, shape))
        order = groups[0] + inner
        pooled = schedule.reshape(pooled, tuple(x.shape[axis] for axis in order))
        pooled = pooled.transpose([order.index(axis) for axis in sorted(order)])
        if not node.attrs.get("keepdims", 1):
            return pooled
        return schedule.reshape(
            pooled, tuple(1 if a in reduced else n for a, n in enumerate(x.shape))
        )

    return context.native(node, emit, node.inputs[1:])


RULES = {
    "MaxPool": lower_sliding_pool,
    "AveragePool": lower_sliding_pool,
    "AdaptiveAveragePool": lower_adaptive_pool,
    **dict.fromkeys((*MEANS, "GlobalMaxPool", "ReduceMax"), lower_reduction),
}
