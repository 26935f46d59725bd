"""Max and average pooling, over windows that tables clip to the input."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape, ceil_div
from qnn.kernels.output import Quantization, as_multiplier
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive, derive_sizes, least
from qnn.runtime.view import FLOAT32, View, dense_strides
from qnn.shapes.geometry import Window

NARROW_WINDOW = 1 << 23  # pixels whose sum fits int32
WIDEST_JOINED_STRIDE = 64  # bytes; beyond, the dropped results cost more than a call a pixel


class PooledAxis(NamedTuple):
    outputs: int
    longest: int
    """A bound on the inputs of a window."""
    dilation: int
    extents: Any
    """Each output's first input, its number of inputs and its divisor; perhaps derived."""


def _sliding_extents(size: int, window: Window, axis: int, count_pads: int) -> Array:
    kernel, stride, gap = (each[axis] for each in window[:3])
    (before, after), outputs = window.pads[axis], window.output[axis]
    start = np.arange(outputs) * stride - before
    skipped = np.maximum(-(start // gap), 0)
    count = np.maximum(np.minimum(-((start - size) // gap), kernel) - skipped, 0)
    divisor = np.minimum(-((start - size - after) // gap), kernel) if count_pads else count
    return np.array([(start + skipped * gap) * (count > 0), count, np.maximum(divisor, 1)]).T


def sliding_axes(sizes: Shape, window: Window, count_pads: int) -> list[PooledAxis]:
    axes = []
    for axis, size in enumerate(sizes):
        if any(pad > window.spans[axis] + size for pad in window.pads[axis]):
            raise ValueError(f"padding {window.pads} is far wider than the kernel and the input")
        extents = derive(_sliding_extents, size, window, axis, count_pads)
        longest = least(window.kernel[axis], size)
        axes.append(PooledAxis(window.output[axis], longest, window.dilations[axis], extents))
    return axes


def _adaptive_extents(size: int, outputs: int) -> Array:
    first = np.arange(outputs) * size // outputs
    count = -(-np.arange(1, outputs + 1) * size // outputs) - first
    return np.array([first, count, count]).T


def adaptive_axis(size: int, outputs: int) -> PooledAxis:
    if outputs == 1:
        return PooledAxis(1, size, 1, [(0, size, size)])
    extents = derive(_adaptive_extents, size, outputs)
    return PooledAxis(outputs, ceil_div(size, outputs) + 1, 1, extents)


def _in_bytes(extents: Any, stride: int) -> Array:
    return np.asarray(np.multiply(extents, (stride, 1, 1)))


def _joinable_columns(table: Array, channels: int) -> tuple[int, int, int]:
    """Return the span of columns that are faster to pool as one, and the bytes between them."""
    middle = len(table) // 2
    stride = int(table[middle, 0] - table[middle - 1, 0])
    if stride != channels and not channels < stride <= WIDEST_JOINED_STRIDE:
        return 0, 0, 0
    regular = table[middle] + np.outer(np.arange(len(table)) - middle, [stride, 0, 0])
    (odd,) = np.nonzero((table != regular).any(axis=1))
    return odd[odd < middle].max(initial=-1) + 1, odd[odd > middle].min(initial=len(table)), stride


def _walk_windows(
    schedule: Schedule, step_of: Callable[..., native.PoolStep], x: View, axes: list[PooledAxis]
) -> tuple[native.PoolStep, View, int]:
    """Return a step that walks the windows, the input that it reads, and their number."""
    itemsize = x.dtype.itemsize
    if x.strides[-1] != itemsize and x.shape[-1] > 1:
        x = schedule.copy(x)
    rows, columns = (adaptive_axis(1, 1), *axes)[-2:]
    (row_stride, column_stride), pixel = (0, *x.strides[1:-1])[-2:], x.shape[-1] * itemsize
    tables = (
        derive(_in_bytes, rows.extents, row_stride),
        derive(_in_bytes, columns.extents, column_stride),
    )
    step = step_of(*tables, pixel, row_stride * rows.dilation, column_stride * columns.dilation)
    if columns.outputs > 1 and column_stride == pixel > 0:
        begin, end, stride = derive_sizes(_joinable_columns, tables[1], pixel)
        step.join(begin, end, stride, pixel)
    grid = (x.shape[0], rows.outputs, columns.outputs)
    step.loop_over(grid, [dense_strides(grid, pixel), (x.strides[0], 0, 0)])
    return step, x, math.prod(grid)


def emit_pool(
    schedule: Schedule, x: View, axes: list[PooledAxis], output: Quantization | None
) -> View:
    """Pool (n, length, c) or (n, h, w, c): into averages, or without an `output` into maxima."""
    shape = (x.shape[0], *(axis.outputs for axis in axes), x.shape[-1])
    area = math.prod(axis.longest for axis in axes)
    isa = schedule.isa if area < NARROW_WINDOW else settings.PORTABLE
    step_of = functools.partial(native.PoolStep, isa)
    step, x, windows = _walk_windows(schedule, step_of, schedule.unsigned(x), axes)
    result = output.new(schedule, shape) if output else schedule.new_like(x, shape)
    if output:
        assert x.scale
        ratio = float(as_multiplier(x.scale / output.scale))
        step.average(x.unsigned_zero_point, ratio, output.range)
    cycles = windows * (15 + area * x.shape[-1] / (8 if output else 16))
    kernel = "average_pool" if output else "max_pool"
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=True)
    return result


def emit_float_pool(
    schedule: Schedule, x: View, axes: list[PooledAxis], averages: bool, by_axis: bool = False
) -> View:
    """Pool channels-last floats. Beyond two axes, or `by_axis`, the inner ones go first."""
    shape = (x.shape[0], *(axis.outputs for axis in axes), x.shape[-1])
    if len(axes) > 2 - by_axis:
        planes = schedule.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        planes = emit_float_pool(schedule, planes, axes[1:], averages)
        lines = schedule.reshape(planes, (*x.shape[:2], math.prod(shape[2:])))
        return schedule.reshape(emit_float_pool(schedule, lines, axes[:1], averages), shape)
    step_of = functools.partial(native.FloatPoolStep, schedule.isa, averages=averages)
    step, x, windows = _walk_windows(schedule, step_of, x, axes)
    result = schedule.new(shape, FLOAT32)
    cycles = windows * (15 + math.prod(axis.longest for axis in axes) * x.shape[-1] / 8)
    kernel = "average_pool_f32" if averages else "max_pool_f32"
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=True)
    return result
