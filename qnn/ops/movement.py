"""Operators that move values: Concat, ChannelShuffle and Pad."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import MAX_RANK, Shape
from qnn.ops import arguments
from qnn.ops.activations import emit_requantize
from qnn.ops.arguments import Padding, Pairs
from qnn.ops.base import Operator
from qnn.ops.requantization import Output, check_output
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, loop_nest
from qnn.tensor import quantize

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""PyTorch's names, and those of ONNX and NumPy."""


def _cut(x: View, axis: int, start: int, count: int, step: int = 1) -> View:
    """Return `count` positions along an axis, from `start` on; a step of 0 repeats that one."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = count, step * x.strides[axis]
    offset = x.offset + start * x.strides[axis]
    return replace(x, shape=tuple(shape), strides=tuple(strides), offset=offset)


def joined_shape(parts: Sequence[View], axis: int) -> Shape:
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ValueError(f"the inputs of Concat may differ only along axis {axis}, got {shapes}")
    shape = parts[0].shape
    return (*shape[:axis], sum(x.shape[axis] for x in parts), *shape[axis + 1 :])


def _stored_alike(schedule: Schedule, parts: Sequence[View]) -> Sequence[View]:
    return [schedule.unsigned(x) for x in parts] if any(x.flipped for x in parts) else parts


def emit_concat(schedule: Schedule, parts: Sequence[View], axis: int) -> View:
    """Join views of one dtype and quantization, in the memory order of the largest."""
    shape, parts = joined_shape(parts, axis), _stored_alike(schedule, parts)
    leader = max(parts, key=lambda x: x.size)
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


def has_enough_to_repeat(shape: Shape, widths: Sequence[tuple[int, int]], mode: str) -> bool:
    return all(
        max(pair) <= ({"reflect": size - 1, "wrap": size}.get(mode, math.inf) if size else 0)
        for size, pair in zip(shape, widths, strict=True)
    )


def emit_pad(
    schedule: Schedule, x: View, widths: Sequence[tuple[int, int]], mode: str, fill: int
) -> View:
    """Pad an 8-bit view and keep its memory order. `fill` is the integer of the constant mode."""
    if mode == "constant":
        order, byte = x.order, (fill + 128 * x.flipped) % 256
        padded = schedule.pad(x.transpose(order), [widths[axis] for axis in order], byte)
        return padded.transpose(np.argsort(order).tolist())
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


class Concat(Operator):
    """Join any number of inputs along `dim`, which may also be called `axis`.

    Inputs that share a scale and zero point need no output scale and zero point.
    """

    arity = None

    def __init__(
        self,
        dim: int = -1,
        *,
        axis: int | None = None,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        if axis is not None and dim not in (-1, axis):
            raise ValueError(f"give either dim or axis, got {dim} and {axis}")
        self.dim = arguments.check_int(dim if axis is None else axis, "dim", -MAX_RANK)
        self.output = check_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        first, axis = inputs[0], arguments.check_dim(self.dim, inputs[0], self)
        if (
            self.output.scale is None
            and len({(x.scale, x.unsigned_zero_point) for x in inputs}) > 1
        ):
            found = ", ".join(f"({x.scale:g}, {x.zero_point})" for x in inputs)
            raise ValueError(
                f"Concat needs output_scale and output_zero_point: its inputs have {found}"
            )
        result = self.output.new(schedule, first, ())
        output = Output(result.scale, result.zero_point, result.dtype)
        return emit_concat(schedule, [emit_requantize(schedule, x, output) for x in inputs], axis)


class ChannelShuffle(Operator):
    """Cut the last axis into `groups`, and take a channel from each in turn."""

    def __init__(self, groups: int) -> None:
        self.groups = arguments.check_int(groups, "groups")
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,), groups = inputs, self.groups
        if not x.ndim or x.shape[-1] % groups:
            raise ValueError(
                f"groups of ChannelShuffle is {groups}, which must divide the last axis of x, "
                f"got shape {x.shape}"
            )
        shape, last = x.shape, x.ndim - 1
        for planes in (4, 3, 2):  # shuffling by a product is shuffling by each factor
            while groups % planes == 0 and x.strides[-1] == 1:
                length, groups = shape[-1] // planes, groups // planes
                x = _emit_interleave(
                    schedule, _cut(x, last, 0, length), _cut(x, last, length, length), planes
                )
        grouped = schedule.reshape(x, (*shape[:-1], groups, shape[-1] // groups))
        return schedule.reshape(grouped.transpose((*range(last), -1, -2)), shape)


def _check_width(value: Any) -> int:
    return arguments.check_int(value, "padding", 0)


class Pad(Operator):
    """Pad the axes between the first and the last, or every axis if given a pair for each.

    The constant mode pads with the real number `value`, rounded to the input's scale.
    """

    def __init__(self, padding: Padding, value: float = 0.0, mode: str = "constant") -> None:
        if mode not in PAD_MODES:
            raise ValueError(f"mode must be one of {', '.join(PAD_MODES)}, got {mode!r}")
        self.padding = arguments.one_or_each(
            padding, lambda n: arguments.one_or_each(n, _check_width)
        )
        self.value, self.mode = arguments.check_number(value, "value"), mode
        super().__init__()

    def widths(self, ndim: int) -> Pairs:
        """Return (before, after) for each of an input's axes."""
        entries = self.padding if isinstance(self.padding, tuple) else ()
        every_axis = len(entries) == ndim and all(isinstance(each, tuple) for each in entries)
        if ndim < 3 and not every_axis:
            raise ValueError(f"padding must be a pair for each of {ndim} axes, got {self.padding}")
        pairs = arguments.check_padding(self.padding, ndim if every_axis else ndim - 2)
        assert not isinstance(pairs, str)
        return pairs if every_axis else ((0, 0), *pairs, (0, 0))

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        widths, mode = self.widths(x.ndim), PAD_MODES[self.mode]
        if mode != "constant" and not has_enough_to_repeat(x.shape, widths, mode):
            raise ValueError(f"x of shape {x.shape} is too small to {self.mode} by {self.padding}")
        assert x.scale is not None
        fill = quantize(self.value, x.scale, x.zero_point, x.dtype).values.item()
        return emit_pad(schedule, x, widths, mode, fill)
