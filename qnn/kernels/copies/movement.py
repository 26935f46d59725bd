"""Joining, interleaving and padding views."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qnn.arrays import Pairs, Shape
from qnn.kernels.rows.maps import known_number
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, loop_nest
from qnn.shapes.geometry import joined_shape


def _cut(x: View, axis: int, start: int, count: int, step: int = 1) -> View:
    """Return `count` positions along an axis, from `start` on; a step of 0 repeats that one."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = count, step * x.strides[axis]
    offset = x.offset + start * x.strides[axis]
    return replace(x, shape=tuple(shape), strides=tuple(strides), offset=offset)


def _stored_alike(schedule: Schedule, parts: Sequence[View]) -> Sequence[View]:
    return [schedule.unsigned(x) for x in parts] if any(x.flipped for x in parts) else parts


def emit_concat(schedule: Schedule, parts: Sequence[View], axis: int) -> View:
    """Join views of one dtype and quantization, in the memory order of the largest."""
    shape, parts = joined_shape([x.shape for x in parts], axis), _stored_alike(schedule, parts)
    leader = max(parts, key=lambda x: x.shape[axis])
    result, start = schedule.new_like(leader, shape, leader.order), 0
    for x in parts:
        schedule.copy_into(_cut(result, axis, start, x.shape[axis]), x)
        start += x.shape[axis]
    return result


def _emit_interleave(schedule: Schedule, a: View, b: View, planes: int) -> View:
    """Return a byte of each plane in turn. A third and a fourth follow `b` as that follows `a`."""
    last, length = a.ndim - 1, a.shape[-1]
    order = [*(axis for axis in a.order if axis != last), last]
    result = schedule.new_like(a, (*a.shape[:-1], planes * length), order)
    step = native.InterleaveStep(schedule.isa, length, planes)
    step.loop_over(*loop_nest(*(_cut(x, last, 0, 1) for x in (result, a, b))))
    schedule.emit(step, "interleave", result, a, b, cycles=result.size / 8)
    return result


def emit_interleaved_stack(schedule: Schedule, a: View, b: View, axis: int) -> View:
    """Stack 8-bit views on a new axis before `axis`, which is innermost in memory, then `axis`."""
    order = [*(other for other in a.order if other != axis), axis]
    halves = [x.transpose(order) for x in _stored_alike(schedule, (a, b))]
    a, b = (x if x.strides[-1] == 1 else schedule.copy(x) for x in halves)
    pairs = schedule.reshape(_emit_interleave(schedule, a, b, 2), (*a.shape, 2))
    axes = np.argsort(order).tolist()
    return pairs.transpose([*axes[:axis], a.ndim, *axes[axis:]])


def emit_shuffle(schedule: Schedule, x: View, groups: int) -> View:
    """Cut the last axis into `groups`, and take an element from each in turn."""
    shape, last = x.shape, x.ndim - 1
    for planes in (4, 3, 2):  # shuffling by a product is shuffling by each factor
        while groups % planes == 0 and x.strides[-1] == x.dtype.itemsize == 1:
            length, groups = shape[-1] // planes, groups // planes
            halves = _cut(x, last, 0, length), _cut(x, last, length, length)
            x = _emit_interleave(schedule, *halves, planes)
    grouped = schedule.reshape(x, (*shape[:-1], groups, shape[-1] // groups))
    return schedule.reshape(grouped.transpose((*range(last), -1, -2)), shape)


def emit_constant_pad(schedule: Schedule, x: View, widths: Pairs, fill: int) -> View:
    """Pad an 8-bit view with an integer, or any view with 0, and keep its memory order."""
    order, byte = x.order, (fill + 128 * x.flipped) % 256
    padded = schedule.pad(x.transpose(order), [widths[axis] for axis in order], byte)
    return padded.transpose(np.argsort(order).tolist())


def emit_value_pad(schedule: Schedule, x: View, widths: Pairs, value: View | None) -> View:
    """Pad a view of any type with the one element of `value`, or else with 0."""
    if value is None or (known_number(value) == 0 and not any(value.buffer.constant.tobytes())):
        return emit_constant_pad(schedule, x, widths, 0)
    x, value = _stored_alike(schedule, (x, schedule.reshape(value, ())))
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    inside = result = schedule.new_like(x, shape, x.order)
    for axis in x.order:
        (before, after), size = widths[axis], x.shape[axis]
        for border in (_cut(inside, axis, 0, before), _cut(inside, axis, before + size, after)):
            schedule.copy_into(border, value.broadcast_to(border.shape))
        inside = _cut(inside, axis, before, size)
    schedule.copy_into(inside, x)
    return result


def emit_tile(schedule: Schedule, x: View, counts: Shape) -> View:
    """Repeat a view along each axis, and keep its memory order."""
    shape = tuple(count * size for count, size in zip(counts, x.shape, strict=True))
    repeated = replace(
        x,
        shape=tuple(n for pair in zip(counts, x.shape, strict=True) for n in pair),
        strides=tuple(n for stride in x.strides for n in (0, stride)),
    )
    order = [2 * axis + inner for axis in x.order for inner in (0, 1)]
    return schedule.reshape(schedule.copy(repeated, order), shape)


def emit_repeating_pad(schedule: Schedule, x: View, widths: Pairs, mode: str) -> View:
    """Pad a view with its own values, in the mode edge, reflect or wrap."""
    for axis, (size, pair) in enumerate(zip(x.shape, widths, strict=True)):
        if not size and any(pair):
            raise ValueError(f"axis {axis} is empty, so it has nothing to repeat")
        period = size - (mode == "reflect")
        if mode != "edge" and (pair[0] > period or pair[1] > period):
            # Whole periods on both sides keep the pattern; reflecting one value repeats it.
            reach = period or max(pair)
            own = tuple((reach, reach) if a == axis else (0, 0) for a in range(x.ndim))
            x = emit_repeating_pad(schedule, x, own, mode if period else "edge")
            rest = (max(pair[0] - reach, 0), max(pair[1] - reach, 0))
            x = emit_repeating_pad(schedule, x, (*widths[:axis], rest, *widths[axis + 1 :]), mode)
            return _cut(x, axis, max(reach - pair[0], 0), size + sum(pair))
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    result = schedule.new_like(x, shape, x.order)
    inside = [slice(pair[0], pair[0] + size) for size, pair in zip(x.shape, widths, strict=True)]
    schedule.copy_into(result[tuple(inside)], x)
    for axis in x.order[::-1]:
        inside[axis] = slice(None)
        part, (before, after) = result[tuple(inside)], widths[axis]
        end = before + x.shape[axis]
        first, second, step = {
            "edge": (before, end - 1, 0),
            "reflect": (2 * before, end - 2, -1),
            "wrap": (end - before, before, 1),
        }[mode]
        schedule.copy_into(_cut(part, axis, 0, before), _cut(part, axis, first, before, step))
        schedule.copy_into(_cut(part, axis, end, after), _cut(part, axis, second, after, step))
    return result
