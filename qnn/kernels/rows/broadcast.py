"""Element-wise steps whose second input repeats, such as one number for each channel."""

import math

from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive_sizes
from qnn.runtime.view import View, dense_strides, loop_nest

# A tile this long hides the cost of a kernel call, and stays in L1.
TILE_BYTES = 4096
VECTOR = 64


def _tile_length(period: int, itemsize: int) -> tuple[int]:
    whole_vectors = math.lcm(period, VECTOR)
    unit = whole_vectors if whole_vectors * itemsize <= 4 * TILE_BYTES else period
    return (max(TILE_BYTES // itemsize // unit, 1) * unit,)


def emit_broadcast(
    schedule: Schedule, step: native.RowStep, kernel: str, output: View, a: View, b: View
) -> View:
    """Like `Schedule.rows` into a dense output, but `b` is never spread out to its size."""
    a, b = a.broadcast_to(output.shape), b.broadcast_to(output.shape)
    shape, (_, strides) = loop_nest(output, b)
    itemsize = b.dtype.itemsize
    if not output.size:
        return output
    if strides[-1] == 0:
        period = 1
    elif strides[-2:] == (0, itemsize) and shape[-1] * itemsize <= TILE_BYTES // 2:
        period, shape, strides = shape[-1], (*shape[:-2], shape[-2] * shape[-1]), strides[:-1]
    else:
        return schedule.rows(step, kernel, output, a, b)
    if not a.is_dense(output.order):
        a = schedule.copy(a, output.order)
    step.repeat(period, derive_sizes(_tile_length, period, itemsize)[0], itemsize)
    dense = [dense_strides(shape, view.dtype.itemsize) for view in (output, a)]
    step.loop_over(shape, [*dense, strides], unit=256)
    schedule.emit(step, kernel, output, a, b, takes_followers=True)
    return output
