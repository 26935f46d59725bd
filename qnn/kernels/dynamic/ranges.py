"""Quantizing floats by their own range: that of each row, or that of a whole tensor."""

import math
from typing import NamedTuple

from qnn.arrays import ceil_div
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, UINT8, View

CYCLES_PER_FLOAT, CYCLES_PER_ROW = 0.25, 50


class Ranged(NamedTuple):
    """Unsigned bytes with their scale and zero point: vectors over the rows, or else scalars."""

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


def emit_quantize_tensor(schedule: Schedule, x: View) -> tuple[View, View, View]:
    """Return what ONNX's DynamicQuantizeLinear does."""
    x = x if x.is_dense(x.order) else schedule.copy(x, x.order)
    isa, cycles = schedule.isa, CYCLES_PER_FLOAT * x.size
    pieces = schedule.new((ceil_div(x.size, native.PIECE_OF_RANGE), 2), FLOAT32)
    schedule.emit(native.RangesStep(isa, x.size), "range", pieces, x, cycles=cycles)
    values = schedule.new(x.shape, UINT8, x.order)
    grid = schedule.new((), FLOAT32), schedule.new((), UINT8)
    step = native.QuantizeTensorStep(isa, x.size)
    schedule.emit(step, "quantize_tensor", values, x, pieces, more_outputs=grid, cycles=cycles)
    return values, *grid
