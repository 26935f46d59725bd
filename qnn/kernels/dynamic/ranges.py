"""Quantizing floats by their own range: that of each row, of each sample or of a whole tensor."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn.arrays import Shape, round_up
from qnn.runtime import native
from qnn.runtime.memory import CACHE_LINE
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, UINT8, View

CYCLES_PER_FLOAT, CYCLES_PER_ROW = 0.25, 50
BOUNDS = np.dtype([("low", FLOAT32), ("high", FLOAT32)])


class Ranged(NamedTuple):
    """Unsigned bytes with their scale and zero point: vectors over the first axis, or scalars."""

    values: View
    scales: View | None
    zero_points: View


def _emit_zeros(schedule: Schedule, target: View) -> None:
    zero = schedule.constant(np.zeros((), target.dtype))
    schedule.copy_into(target, zero.broadcast_to(target.shape))


def _emit_summary(
    schedule: Schedule, step: native.RowStep, kernel: str, result: View, x: View, cycles: float
) -> None:
    """Append a step on dense floats whose result is one place. It can be a follower."""
    everywhere = View(result.buffer, (x.size,), (0,), result.dtype)
    schedule.emit(
        step, kernel, everywhere, replace(x, shape=(x.size,), strides=(4,)), cycles=cycles
    )


def emit_quantize_rows(schedule: Schedule, x: View) -> Ranged:
    """`x` is a matrix."""
    x, (count, length) = schedule.contiguous(x), x.shape
    offsets = 4 * count, 8 * count, round_up(9 * count, CACHE_LINE)
    memory = schedule.new((offsets[2] + x.size,), UINT8)
    _emit_zeros(schedule, View(memory.buffer, (count,), (4,), INT32))
    step = native.QuantizeRowsStep(schedule.isa, x.size, length, *offsets)
    cycles = count * (CYCLES_PER_ROW + 2 * CYCLES_PER_FLOAT * length)
    _emit_summary(schedule, step, "quantize_rows", memory, x, cycles)
    return Ranged(
        View(memory.buffer, x.shape, (length, 1), UINT8, offsets[2]),
        View(memory.buffer, (count,), (4,), FLOAT32, offsets[0]),
        View(memory.buffer, (count,), (1,), UINT8, offsets[1]),
    )


def _emit_quantize(schedule: Schedule, x: View, order: Shape, kept: int) -> tuple[View, View, View]:
    """Find a range for each index of the first `kept` axes, which lead the memory `order`."""
    x, isa = x if x.is_dense(order) else schedule.copy(x, order), schedule.isa
    count, length = math.prod(x.shape[:kept]), math.prod(x.shape[kept:])
    bounds, cycles = schedule.new((count,), BOUNDS), CYCLES_PER_FLOAT * x.size
    _emit_zeros(schedule, bounds)
    _emit_summary(schedule, native.RangeStep(isa, x.size, length), "range", bounds, x, cycles)
    values = schedule.new(x.shape, UINT8, order)
    grid = schedule.new(x.shape[:kept], FLOAT32), schedule.new(x.shape[:kept], UINT8)
    step = native.QuantizeSamplesStep(isa, count, length, is_onnx=not kept)
    schedule.emit(step, "quantize", values, x, bounds, more_outputs=grid, cycles=cycles)
    return values, *grid


def emit_quantize_samples(schedule: Schedule, x: View) -> Ranged:
    return Ranged(*_emit_quantize(schedule, x, (0, *filter(None, x.order)), 1))


def emit_quantize_tensor(schedule: Schedule, x: View) -> tuple[View, View, View]:
    """Return what ONNX's DynamicQuantizeLinear does."""
    return _emit_quantize(schedule, x, x.order, 0)
