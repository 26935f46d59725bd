"""Steps that copy the elements, of any type, that indices name."""

from dataclasses import replace

from qnn.arrays import Shape
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.kernels.rows.maps import emit_cast, known_number
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import is_free
from qnn.runtime.view import FLOAT32, INT64, View, loop_nest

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
    added, index, length = indices.ndim, known_number(indices), x.shape[axis]

    def spliced(outer: Shape, inner: Shape) -> Shape:
        return (*outer[:axis], *inner, *outer[axis + 1 :])

    shape, order = spliced(x.shape, indices.shape), list[int]()
    if index is not None and -length <= index < length:  # one known position is a view
        offset = x.offset + (int(index) + length * (index < 0)) * x.strides[axis]
        return replace(x, shape=shape, strides=spliced(x.strides, (0,) * added), offset=offset)
    indices = emit_cast(schedule, indices, INT64)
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


def emit_lookup(
    schedule: Schedule,
    indices: View,
    axis: int,
    table: View,
    scale: View,
    zero_point: View | None = None,
) -> View:
    """Gather from integers and dequantize only what is taken. The floats have the table's rank."""

    def picked(parameter: View) -> View:
        if parameter.shape[axis] > 1:
            return emit_gather(schedule, parameter, indices, axis)
        shape = (*parameter.shape[:axis], *[1] * indices.ndim, *parameter.shape[axis + 1 :])
        return schedule.reshape(parameter, shape)

    indices = emit_cast(schedule, indices, INT64)
    scale, zero_point = picked(scale), zero_point and picked(zero_point)
    steps = emit_cast(schedule, emit_gather(schedule, table, indices, axis), FLOAT32)
    steps = emit_binary(schedule, "subtract", steps, zero_point) if zero_point else steps
    return emit_binary(schedule, "multiply", steps, scale)
