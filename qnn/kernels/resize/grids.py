"""GridSample of floats, from element-wise steps and a gather for each corner."""

import itertools
import math

import numpy as np

from qnn.kernels.copies.gather import emit_gather
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.maps import emit_cast, emit_floats
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive
from qnn.runtime.view import FLOAT32, INT64, View


def _taps(
    schedule: Schedule, unit: View, size: int, margin: float, mode: str, padding_mode: str
) -> list[tuple[View, View]]:
    """Return the indices along an axis that the coordinates `unit` read, each with its weights."""
    position = emit_binary(schedule, "add", unit, 1)
    position = emit_binary(schedule, "multiply", position, (size - 1 + 2 * margin) / 2)
    position = emit_binary(schedule, "subtract", position, margin)
    first = emit_floats(schedule, "round" if mode == "nearest" else "floor", position)
    points = [(first, schedule.constant(np.ones((), FLOAT32)).broadcast_to(unit.shape))]
    if mode == "linear":
        fraction = emit_binary(schedule, "subtract", position, first)
        rest = emit_floats(schedule, "subtract_from_number", fraction, 1)
        points = [(first, rest), (emit_binary(schedule, "add", first, 1), fraction)]
    taps = []
    for point, weight in points:
        within = emit_binary(
            schedule, "minimum", emit_binary(schedule, "maximum", point, 0), size - 1
        )
        if padding_mode == "zeros":
            is_inside = emit_cast(schedule, emit_binary(schedule, "equal", within, point), FLOAT32)
            weight = emit_binary(schedule, "multiply", weight, is_inside)
        taps.append((emit_cast(schedule, within, INT64), weight))
    return taps


def emit_grid_sample(
    schedule: Schedule, x: View, grid: View, margin: float, mode: str, padding_mode: str
) -> View:
    """Sample channels-last `x`. The grid's -1 and 1 lie `margin` beyond the outermost centres."""
    images, *sizes, channels = x.shape
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (images, len(sizes)) or 0 in sizes:
        raise ValueError(f"a grid of shape {grid.shape} cannot sample pixels of shape {sizes}")
    pixels = schedule.contiguous(schedule.reshape(x, (images * math.prod(sizes), channels)))
    units = schedule.reshape(grid, (images, math.prod(grid.shape[1:-1]), len(sizes)))
    shape, whole = units.shape[:2], (slice(None), slice(None))
    axes = []
    for size, column in zip(sizes, reversed(range(len(sizes))), strict=True):
        unit = schedule.reshape(units[(*whole, slice(column, column + 1))], shape)
        axes.append(_taps(schedule, unit, size, margin, mode, padding_mode))
    image = schedule.reshape(schedule.constant(derive(np.arange, images)), (images, 1))
    result = None
    for corner in itertools.product(*axes):
        index = image
        for size, (along, _) in zip(sizes, corner, strict=True):
            index = emit_binary(
                schedule, "add", emit_binary(schedule, "multiply", index, size), along
            )
        weight = emit_all(schedule, "multiply", *(weight for _, weight in corner))
        weight = schedule.reshape(weight, (*shape, 1))
        term = emit_binary(schedule, "multiply", emit_gather(schedule, pixels, index, 0), weight)
        result = emit_binary(schedule, "add", result, term) if result else term
    assert result
    return schedule.reshape(result, (*grid.shape[:-1], channels))
