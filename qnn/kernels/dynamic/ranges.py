"""Quantizing floats by their own range: that of each row, of each sample or of a whole tensor."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn.arrays import Shape
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, UINT8, View

CYCLES_PER_FLOAT, CYCLES_PER_ROW = 0.25, 50
BOUNDS = np.dtype([("low", FLOAT32), ("high", FLOAT32)])


class Ranged(NamedTuple):
    """Unsigned bytes with their scale and zero point: vectors over the first axis, or scalars."""

    values: View
    scales: View | None
    zero_points: View


def emit_quantize_rows(schedule: Schedule, x: View) -> Ranged:
    count, length = math.prod(x.shape[:-1]), x.shape[-1]
    rows = schedule.reshape(x, (count, length))
    rows = rows if length == 1 or rows.strides[1] == 4 else schedule.copy(rows)
    values = schedule.new(rows.shape, UINT8)
    ranges = schedule.new((count,), FLOAT32), schedule.new((count,), UINT8)
    step = native.QuantizeRowsStep(schedule.isa, length)
    step.loop_over((count,), [view.strides[:1] for view in (values, *ranges, rows)])
    cycles = count * (CYCLES_PER_ROW + 2 * CYCLES_PER_FLOAT * length)
    schedule.emit(step, "quantize_rows", values, rows, more_outputs=ranges, cycles=cycles)
    return Ranged(values, *ranges)


def _emit_quantize(schedule: Schedule, x: View, order: Shape, kept: int) -> tuple[View, View, View]:
    """Find a range for each index of the first `kept` axes, which lead the memory `order`."""
    x, isa = x if x.is_dense(order) else schedule.copy(x, order), schedule.isa
    count, length = math.prod(x.shape[:kept]), math.prod(x.shape[kept:])
    floats, cycles = replace(x, shape=(x.size,), strides=(4,)), CYCLES_PER_FLOAT * x.size
    bounds = schedule.copy(schedule.constant(np.zeros((), BOUNDS)).broadcast_to((count,)))
    widened = replace(bounds, shape=floats.shape, strides=(0,))
    schedule.emit(native.RangeStep(isa, x.size, length), "range", widened, floats, cycles=cycles)
    values = schedule.new(x.shape, UINT8, order)
    grid = schedule.new(x.shape[:kept], FLOAT32), schedule.new(x.shape[:kept], UINT8)
    step = native.QuantizeSamplesStep(isa, count, length, is_onnx=not kept)
    schedule.emit(step, "quantize", values, floats, bounds, more_outputs=grid, cycles=cycles)
    return values, *grid


def emit_quantize_samples(schedule: Schedule, x: View) -> Ranged:
    return Ranged(*_emit_quantize(schedule, x, (0, *filter(None, x.order)), 1))


def emit_quantize_tensor(schedule: Schedule, x: View) -> tuple[View, View, View]:
    """Return what ONNX's DynamicQuantizeLinear does."""
    return _emit_quantize(schedule, x, x.order, 0)
