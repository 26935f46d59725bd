"""Steps along whole axes of tensors without a scale: reductions, running sums, softmax and norms.

Elements are numbered in the order of the axes, not of memory, so the layout changes no result.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qnn.arrays import DType, Shape
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.kernels.rows.maps import emit_cast, emit_floats, emit_where, joint_shape, number
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import is_free
from qnn.runtime.view import FLOAT32, INT64, View, loop_nest

CYCLES_PER_ROW, CYCLES_PER_PASS = 30, 0.25  # the second for each element
SHORT_ROW = 16  # up to here, two transpositions cost a softmax less than a call for each row
_SMALLEST, _LARGEST = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)


def _length(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _starts(x: View, axes: Sequence[int]) -> View:
    """Return the first element of each line."""
    return replace(x, shape=tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))


def _stride(x: View, axes: Sequence[int]) -> int | None:
    """Return the one stride that walks the axes in their order, if there is one."""
    long = [axis for axis in axes if x.shape[axis] > 1]
    if any(x.strides[a] != x.strides[b] * x.shape[b] for a, b in itertools.pairwise(long)):
        return None
    return x.strides[long[-1]] if long else x.dtype.itemsize


def _rows_last(x: View, axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in x.order if axis not in axes), *axes]


def emit_rows(
    schedule: Schedule,
    kernel: str,
    x: View,
    axes: Sequence[int],
    *weights: View,
    reduced_to: DType | None = None,
    kept: int = 1,
    passes: float = 1,
    **details: float,
) -> View:
    """Run a kernel on each line. It gives a line again, or `kept` elements of type `reduced_to`."""
    order, length, starts = _rows_last(x, axes), _length(x, axes), _starts(x, axes)
    if _stride(x, axes) != x.dtype.itemsize:
        x = schedule.copy(x, order)
    if reduced_to is None:
        result = schedule.new(x.shape, x.dtype, order)
    else:
        shape = tuple(kept if axis in axes[:1] else n for axis, n in enumerate(starts.shape))
        result = schedule.new(shape, reduced_to, order)
    result_bytes = _length(result, axes) * result.dtype.itemsize
    step = native.WholeRowStep(schedule.isa, kernel, length, result_bytes, kept=kept, **details)
    step.loop_over(*loop_nest(_starts(result, axes), _starts(x, axes)))
    cycles = starts.size * passes * (CYCLES_PER_ROW + CYCLES_PER_PASS * length)
    name = kernel.removesuffix("_float32")
    schedule.emit(step, name, result, x, *weights, cycles=cycles, takes_followers=True)
    return result


def emit_reduction(
    schedule: Schedule, x: View, axes: Sequence[int], name: str, *, mean: bool = False
) -> View:
    """Keep the sorted `axes` at size 1. `name` is sum, sum_squares, highest or lowest."""
    if x.dtype != FLOAT32:
        wide = emit_cast(schedule, x, INT64)
        return emit_rows(schedule, f"{name}_int64", wide, axes, reduced_to=INT64)
    length, stride, starts = _length(x, axes), _stride(x, axes), _starts(x, axes)
    divisor = length if mean else 1
    shape, (strides,) = loop_nest(starts)
    if stride is None or strides[-1] != 4 or shape == (1,) or (stride == 4 and length > 1):
        return emit_rows(schedule, f"{name}_float32", x, axes, reduced_to=FLOAT32, divisor=divisor)
    result = schedule.new(starts.shape, FLOAT32, starts.order)
    step = native.ColumnStep(schedule.isa, f"{name}_columns", length, stride, divisor)
    step.loop_over(*loop_nest(result, starts), unit=16)
    schedule.emit(step, name, result, x, takes_followers=True)
    return result


def _reversed(x: View, axis: int) -> View:
    return x[(*[slice(None)] * axis, slice(None, None, -1))]


def _negated(schedule: Schedule, x: View) -> View:
    """Reverse the order of values. For integers that is -1 - x, which cannot overflow."""
    return emit_binary(schedule, "subtract", number(schedule, -(x.dtype != FLOAT32), x.dtype), x)


def emit_top_indices(schedule: Schedule, x: View, axis: int, count: int, *, lowest: bool) -> View:
    """Return the indices of the `count` extremes of float32 or int32, in their order."""
    if not 0 <= count <= x.shape[axis] < 1 << 32:
        raise ValueError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    x = _negated(schedule, x) if lowest else x
    return emit_rows(schedule, f"top_{x.dtype}", x, [axis], reduced_to=INT64, kept=count, passes=16)


def emit_arg_extreme(schedule: Schedule, x: View, axis: int, *, lowest: bool, last: bool) -> View:
    """Return the first or the last index of the extreme as int64, with `axis` kept at size 1."""
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} is empty, so it has no extreme")
    if x.dtype != FLOAT32:
        x = emit_cast(schedule, x, INT64)
    x = _negated(schedule, x) if lowest else x
    x = _reversed(x, axis) if last else x
    index = emit_rows(schedule, f"arg_max_{x.dtype}", x, [axis], reduced_to=INT64, passes=2)
    if last:
        return emit_binary(schedule, "subtract", number(schedule, x.shape[axis] - 1, INT64), index)
    return index


def emit_running_sum(
    schedule: Schedule, x: View, axis: int, *, exclusive: bool, reverse: bool
) -> View:
    x = x if x.dtype == FLOAT32 else emit_cast(schedule, x, INT64)
    x = _reversed(x, axis) if reverse else x
    if exclusive:
        shifted = schedule.pad(x, [(int(each == axis), 0) for each in range(x.ndim)], 0)
        x = replace(shifted, shape=x.shape)
    sums = emit_rows(schedule, f"running_sum_{x.dtype}", x, [axis], passes=12)
    return _reversed(sums, axis) if reverse else sums


def emit_softmax(schedule: Schedule, x: View, axis: int, *, logarithm: bool = False) -> View:
    length = x.shape[axis]
    short = not is_free(length) and length <= SHORT_ROW
    if logarithm or x.size <= length or (x.strides[axis] == 4 and not short):
        return emit_rows(schedule, "log_softmax" if logarithm else "softmax", x, [axis], passes=6)
    # The same operations in the same order, with a vector across rows.
    order, across = x.order, x.strides[axis] != 4
    if not across:
        x = schedule.copy(x, [axis, *(each for each in order if each != axis)])
    below = emit_binary(schedule, "subtract", x, emit_reduction(schedule, x, [axis], "highest"))
    powers = emit_floats(schedule, "exp", below)
    share = emit_floats(
        schedule, "divide_number", emit_reduction(schedule, powers, [axis], "sum"), 1
    )
    result = emit_binary(schedule, "multiply", powers, share)
    return result if across else schedule.copy(result, order)


def emit_norm(
    schedule: Schedule, kernel: str, x: View, axis: int, epsilon: float, *weights: View
) -> View:
    """Run layer_norm or rms_norm over the axes from `axis` on, with a scale and perhaps a bias."""
    axes, shape = range(axis, x.ndim), x.shape[axis:]
    if joint_shape(x, *weights) != x.shape:
        raise ValueError("its scale and bias do not broadcast to the shape of x")
    if any(n != 1 for each in weights for n in each.shape[: -len(shape)]):  # they differ by row
        x = emit_norm(schedule, kernel, x, axis, epsilon, number(schedule, 1))
        for name, each in zip(("multiply", "add"), weights, strict=False):
            x = emit_binary(schedule, name, x, each)
        return x
    lines = (schedule.reshape(each, each.shape[-len(shape) :]) for each in weights)
    dense = [schedule.contiguous(each.broadcast_to(shape)) for each in lines]
    return emit_rows(schedule, kernel, x, axes, *dense, passes=3, epsilon=epsilon)


def emit_group_norm(
    schedule: Schedule, x: View, scale: View, bias: View, groups: int, epsilon: float
) -> View:
    """Statistics are taken for each channel first, which reads any layout in place."""
    if x.ndim < 2 or x.shape[1] % groups:
        raise ValueError(f"x of shape {x.shape} does not have channels for {groups} groups")
    batch, channels, *spatial = x.shape
    per_channel: Shape = (groups, channels // groups, *[1] * len(spatial))
    grouped = schedule.reshape(x, (batch, *per_channel[:2], *spatial))

    def group_mean(name: str, values: View) -> View:
        means = emit_reduction(schedule, values, range(3, values.ndim), name, mean=True)
        return (
            means if groups == channels else emit_reduction(schedule, means, [2], "sum", mean=True)
        )

    def by_channel(values: View) -> View:
        return schedule.reshape(
            values.broadcast_to((batch, *per_channel)), (batch, channels, *per_channel[2:])
        )

    centred = emit_binary(schedule, "subtract", x, by_channel(group_mean("sum", grouped)))
    variance = group_mean("sum_squares", schedule.reshape(centred, grouped.shape))
    deviation = emit_floats(schedule, "sqrt", emit_binary(schedule, "add", variance, epsilon))
    gain = emit_binary(schedule, "divide", schedule.reshape(scale, per_channel), deviation)
    scaled = emit_binary(schedule, "multiply", centred, by_channel(gain))
    return emit_binary(
        schedule, "add", scaled, schedule.reshape(bias, (channels, *per_channel[2:]))
    )


def emit_length(schedule: Schedule, x: View, axes: Sequence[int], p: int) -> View:
    """Return the L1 or the L2 norm."""
    if p == 1:
        return emit_reduction(schedule, emit_floats(schedule, "magnitude", x), axes, "sum")
    return emit_floats(schedule, "sqrt", emit_reduction(schedule, x, axes, "sum_squares"))


def emit_scaled_length(schedule: Schedule, x: View, axes: Sequence[int]) -> View:
    """Return the L2 norm also where squares would overflow or vanish."""
    peak = emit_reduction(schedule, emit_floats(schedule, "magnitude", x), axes, "highest")
    peak = emit_floats(schedule, "clip", peak, _SMALLEST, _LARGEST)
    length = emit_length(schedule, emit_binary(schedule, "divide", x, peak), axes, 2)
    return emit_binary(schedule, "multiply", length, peak)


def emit_unit_length(schedule: Schedule, x: View, axis: int, p: int) -> View:
    length = emit_length(schedule, x, [axis], p)
    is_zero = emit_binary(schedule, "equal", length, 0)
    return emit_binary(
        schedule, "divide", x, emit_where(schedule, is_zero, number(schedule, 1), length)
    )


def emit_log_sum_exp(schedule: Schedule, x: View, axes: Sequence[int]) -> View:
    # A finite peak keeps infinity minus infinity out.
    peak = emit_floats(
        schedule, "clip", emit_reduction(schedule, x, axes, "highest"), -_LARGEST, _LARGEST
    )
    powers = emit_floats(schedule, "exp", emit_binary(schedule, "subtract", x, peak))
    total = emit_floats(schedule, "log", emit_reduction(schedule, powers, axes, "sum"))
    return emit_binary(schedule, "add", total, peak)
