"""Steps that copy, from or to the places that indices name, elements of any type."""

import math
from dataclasses import replace

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.maps import emit_cast, known_number
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import derive, is_free, most
from qnn.runtime.view import FLOAT32, INT64, View, loop_nest

CYCLES_PER_INDEX = 4


def _emit(
    schedule: Schedule, listed: View, x: View, axis: int, table: View, indices: View, scatter: str
) -> None:
    """Fill the dense `listed` from `x`, or with a `scatter` of "none" or "add" the reverse.

    `table` is what `listed` would stand for if every index were 0. The three have one shape.
    """
    shape, strides = loop_nest(listed, table, indices)
    run, length = x.dtype.itemsize, x.shape[axis]
    if strides[1][-1] == run and strides[2][-1] == 0:
        run *= shape[-1]
        shape, strides = shape[:-1] or (1,), [each[:-1] or (0,) for each in strides]
    size = listed.size * x.dtype.itemsize
    cycles = size / BYTES_PER_CYCLE + CYCLES_PER_INDEX * size / (run or 1)
    step: native.LoopStep
    if scatter:  # on one thread and in order, since indices may repeat
        step = native.ScatterStep(schedule.isa, length, x.strides[axis], run, scatter == "add")
        step.loop_over(shape, [strides[1], strides[0], strides[2]], most(math.prod(shape), 1))
    else:
        step = native.GatherStep(schedule.isa, length, x.strides[axis], run)
        step.loop_over(shape, strides)
    step.complaint = f"an index is out of range for axis {axis}"
    step.complaint += "" if is_free(length) else f", which has {length} elements"
    if scatter:
        schedule.emit(step, "scatter", table, listed, indices, cycles=cycles)
    else:
        schedule.emit(step, "gather", listed, table, indices, cycles=cycles, takes_followers=True)


def _spliced(outer: Shape, axis: int, inner: Shape) -> Shape:
    return (*outer[:axis], *inner, *outer[axis + 1 :])


def _by_index(schedule: Schedule, x: View, indices: View, axis: int) -> tuple[View, View]:
    """Return the table and the indices of `_emit`, where the axes of `indices` replace `axis`."""
    shape, indices = _spliced(x.shape, axis, indices.shape), emit_cast(schedule, indices, INT64)
    return (
        replace(x, shape=shape, strides=_spliced(x.strides, axis, (0,) * indices.ndim)),
        replace(indices, shape=shape, strides=_spliced((0,) * x.ndim, axis, indices.strides)),
    )


def _by_element(schedule: Schedule, x: View, indices: View, axis: int) -> tuple[View, View]:
    """The same where each element has an index of its own."""
    others = (each for each in range(x.ndim) if each != axis)
    if indices.ndim != x.ndim or any(indices.shape[each] > x.shape[each] for each in others):
        raise ValueError(f"indices of shape {indices.shape} do not fit x of shape {x.shape}")
    table = replace(x, shape=indices.shape, strides=_spliced(x.strides, axis, (0,)))
    return table, emit_cast(schedule, indices, INT64)


def emit_gather(schedule: Schedule, x: View, indices: View, axis: int) -> View:
    """Put the axes of `indices` in place of `axis`, also in the order of memory."""
    added, index, length = indices.ndim, known_number(indices), x.shape[axis]
    table, indices = _by_index(schedule, x, indices, axis)
    if index is not None and -length <= index < length:  # one known position is a view
        position = int(index) + length * (index < 0)
        return replace(table, offset=x.offset + position * x.strides[axis])
    order = list[int]()
    for each in x.order:
        order += range(axis, axis + added) if each == axis else [each + (added - 1) * (each > axis)]
    result = schedule.new_like(x, table.shape, order)
    _emit(schedule, result, x, axis, table, indices, "")
    return result


def emit_gather_elements(schedule: Schedule, x: View, indices: View, axis: int) -> View:
    result = schedule.new_like(x, indices.shape)
    _emit(schedule, result, x, axis, *_by_element(schedule, x, indices, axis), "")
    return result


def _check_updates(updates: View, shape: Shape) -> None:
    if updates.shape != shape:
        raise ValueError(f"the updates must have shape {shape}")


def emit_scatter_elements(
    schedule: Schedule, x: View, indices: View, updates: View, axis: int, reduction: str
) -> View:
    _check_updates(updates, indices.shape)
    result, updates = schedule.copy(x, x.order), schedule.contiguous(updates)
    _emit(schedule, updates, result, axis, *_by_element(schedule, result, indices, axis), reduction)
    return result


def _listed_shape(x: View, places: View, batch_dims: int = 0) -> Shape:
    """Return the shape of what `places` name: its last axis holds a position on axes of `x`."""
    if places.ndim <= batch_dims or not 0 < places.shape[-1] <= x.ndim - batch_dims:
        raise ValueError(f"indices of shape {places.shape} name no elements of {x.shape}")
    if places.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"x and the indices differ on their first {batch_dims} axes")
    return places.shape[:-1] + x.shape[batch_dims + int(places.shape[-1]) :]


def _grid(x: View, places: View) -> View | None:
    """Return constant places as a view of `x`, if they are distinct and evenly spaced.

    That is how exporters write a slice that is assigned to.
    """
    values, sizes = places.buffer.constant, x.shape[: int(places.shape[-1])]
    if not isinstance(values, np.ndarray) or is_free(sizes) or not values.size:
        return None
    if (values.shape, values.strides) != (places.shape, places.strides):
        return None
    values = np.where(values < 0, values + np.array(sizes), values).astype(INT64)
    if (values < 0).any() or (values >= sizes).any():
        return None
    counts, first = values.shape[:-1], values.reshape(-1, len(sizes))[0]
    steps = [np.diff(values, axis=axis).reshape(-1, len(sizes)) for axis in range(len(counts))]
    flat = np.ravel_multi_index(tuple(np.moveaxis(values, -1, 0)), sizes)
    if any((each != each[:1]).any() for each in steps) or np.unique(flat).size < np.size(flat):
        return None

    def distance(place: Array) -> int:
        return sum(int(n) * stride for n, stride in zip(place, x.strides, strict=False))

    strides = (*(distance(each[:1].sum(0)) for each in steps), *x.strides[len(sizes) :])
    shape = counts + x.shape[len(sizes) :]
    return replace(x, shape=shape, strides=strides, offset=x.offset + distance(first))


def _flattened(schedule: Schedule, x: View, places: View, batch_dims: int) -> tuple[View, View]:
    """Merge the axes on which places lie, and return `x` with one index for each place."""
    depth, counts = batch_dims + int(places.shape[-1]), places.shape[:-1]

    def positions(count: int, step: int) -> View:
        return schedule.constant(derive(lambda n, d: np.arange(n, dtype=INT64) * d, count, step))

    terms = []
    for axis in range(batch_dims, depth):
        index = places[(*[slice(None)] * len(counts), slice(axis - batch_dims, None))]
        index = replace(index, shape=counts, strides=index.strides[:-1])
        if depth > 1:  # A lookup checks the index against its own axis.
            table = positions(x.shape[axis], math.prod(x.shape[axis + 1 : depth]))
            table = table.broadcast_to((1,) * axis + table.shape)
            index = schedule.reshape(emit_gather(schedule, table, index, axis), counts)
        terms.append(index)
    if batch_dims:
        starts = positions(math.prod(x.shape[:batch_dims]), math.prod(x.shape[batch_dims:depth]))
        shape = counts[:batch_dims] + (1,) * (len(counts) - batch_dims)
        terms.append(schedule.reshape(starts, shape))
    merged = schedule.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return merged, emit_all(schedule, "add", *terms)


def emit_gather_nd(schedule: Schedule, x: View, places: View, batch_dims: int) -> View:
    _listed_shape(x, places, batch_dims)
    if not batch_dims and (grid := _grid(x, places)):
        return grid
    return emit_gather(schedule, *_flattened(schedule, x, places, batch_dims), 0)


def emit_scatter_nd(
    schedule: Schedule, x: View, places: View, updates: View, reduction: str
) -> View:
    _check_updates(updates, _listed_shape(x, places))
    result = schedule.copy(x)
    if reduction == "none" and (grid := _grid(result, places)):
        schedule.copy_into(grid, updates)
    else:
        merged, indices = _flattened(schedule, result, places, 0)
        updates = schedule.contiguous(updates)
        _emit(schedule, updates, merged, 0, *_by_index(schedule, merged, indices, 0), reduction)
    return result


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
