"""Steps that copy the elements, of any type, that indices name."""

from dataclasses import replace

from qnn.arrays import Shape
from qnn.kernels.rows.maps import emit_cast
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import is_free
from qnn.runtime.view import INT64, View, loop_nest

CYCLES_PER_INDEX = 4


def _emit(schedule: Schedule, result: View, x: View, axis: int, table: View, indices: View) -> View:
    """`table` is what `result` would be if every index were 0. All three have one shape."""
    shape, strides = loop_nest(result, table, indices)
    run = x.dtype.itemsize
    if strides[1][-1] == run and strides[2][-1] == 0:
        run *= shape[-1]
        shape, strides = shape[:-1] or (1,), [each[:-1] or (0,) for each in strides]
    length = x.shape[axis]
    step = native.GatherStep(schedule.isa, length, x.strides[axis], run)
    step.loop_over(shape, strides)
    step.complaint = f"an index is out of range for axis {axis}"
    step.complaint += "" if is_free(length) else f", which has {length} elements"
    size = result.size * x.dtype.itemsize
    cycles = size / BYTES_PER_CYCLE + CYCLES_PER_INDEX * size / (run or 1)
    schedule.emit(step, "gather", result, table, indices, cycles=cycles, takes_followers=True)
    return result


def emit_gather(schedule: Schedule, x: View, indices: View, axis: int) -> View:
    """Put the axes of `indices` in place of `axis`, also in the order of memory."""
    indices, added = emit_cast(schedule, indices, INT64), indices.ndim

    def spliced(outer: Shape, inner: Shape) -> Shape:
        return (*outer[:axis], *inner, *outer[axis + 1 :])

    shape, order = spliced(x.shape, indices.shape), list[int]()
    for each in x.order:
        order += range(axis, axis + added) if each == axis else [each + (added - 1) * (each > axis)]
    table = replace(x, shape=shape, strides=spliced(x.strides, (0,) * added))
    indices = replace(indices, shape=shape, strides=spliced((0,) * x.ndim, indices.strides))
    return _emit(schedule, schedule.new_like(x, shape, order), x, axis, table, indices)


def emit_gather_elements(schedule: Schedule, x: View, indices: View, axis: int) -> View:
    others = (each for each in range(x.ndim) if each != axis)
    if indices.ndim != x.ndim or any(indices.shape[each] > x.shape[each] for each in others):
        raise ValueError(f"indices of shape {indices.shape} do not fit x of shape {x.shape}")
    indices = emit_cast(schedule, indices, INT64)
    strides = (*x.strides[:axis], 0, *x.strides[axis + 1 :])
    table = replace(x, shape=indices.shape, strides=strides)
    return _emit(schedule, schedule.new_like(x, indices.shape), x, axis, table, indices)
