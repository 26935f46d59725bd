"""Fitting camera frames of any size into a model's input."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import clamp, derive, derive_sizes
from qnn.runtime.view import View

FITS = ("crop", "stretch", "letterbox")
MOST_CHANNELS = 4
CUBIC = -0.5  # Keys' parameter, as in Pillow's default filter


class Box(NamedTuple):
    """A part of an image; each is (rows, columns)."""

    corner: Shape
    sizes: Shape

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(*self, strict=True))


def _inscribed(outer: Shape, like: Shape) -> Box:
    """Return the largest centred box of whole pixels that has the proportions of `like`."""
    sizes = tuple(
        clamp((2 * outer[1 - axis] * like[axis] + like[1 - axis]) // (2 * like[1 - axis]), 1, n)
        for axis, n in enumerate(outer)
    )
    return Box(tuple((n - size) // 2 for n, size in zip(outer, sizes, strict=True)), sizes)


def boxes(frame: Shape, size: Shape, fit: str) -> tuple[Box, Box]:
    """Return the part of a frame that is resized, and the part of the result that it fills."""
    if frame[0] < 1 or frame[1] < 1:
        raise ValueError("the frame has no pixels")
    source = _inscribed(frame, size) if fit == "crop" else Box((0, 0), frame)
    return source, _inscribed(size, frame) if fit == "letterbox" else Box((0, 0), size)


def cubic_weights(distance: Array, a: float) -> Array:
    """Return Keys' cubic filter with parameter `a`."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def taps(size: int, count: int) -> tuple[Array, Array]:
    """Return the first input of each of `count` outputs, and a row of weights from there on.

    The cubic filter widens as an axis shrinks, so that every input counts and nothing aliases.
    """
    if size == count:
        return np.arange(size), np.ones((size, 1), np.float32)
    width = max(size / count, 1)
    length = min(int(np.ceil(4 * width)), size)
    centres = (np.arange(count) + 0.5) * size / count - 0.5
    starts = (np.floor(centres - 2 * width).astype(np.int64) + 1).clip(0, size - length)
    distances = (starts[:, None] + np.arange(length) - centres[:, None]) / width
    weights = cubic_weights(distances, CUBIC)
    # Unlike a sum, a running sum has one order on every CPU.
    return starts, (weights / weights.cumsum(1)[:, -1:]).astype(np.float32)


def _derived_taps(size: int, count: int) -> tuple[Any, Any, int]:
    both = derive(taps, size, count)
    (length,) = derive_sizes(lambda pair: pair[1].shape[1:], both)
    return derive(lambda pair: pair[0], both), derive(lambda pair: pair[1], both), length


def emit_frames(
    schedule: Schedule, result: View, x: View, fit: str, fill: int, tables: Array
) -> View:
    """Fit uint8 (n, h, w, c) into the fresh `result`, through a table for each channel."""
    source, target = boxes(x.shape[1:3], result.shape[1:3], fit)
    x, channels = x[(slice(None), *source.slices)], len(tables)
    # RGB, BGR and either of them without alpha are read in place.
    if channels == 1:
        x = replace(x, strides=(*x.strides[:3], 1))
    if abs(x.strides[3]) != 1 or not channels <= x.strides[2] <= MOST_CHANNELS:
        x = schedule.copy(x)
    axes = map(_derived_taps, source.sizes, target.sizes)
    step = native.FrameStep(schedule.isa, tables, fill, *axes)
    step.place(source.sizes[1], x.strides[1:], *target, result.shape[2])
    step.loop_over(result.shape[:2], [result.strides[:2], (x.strides[0], 0)])
    x = x[:, :, :, ::-1] if x.strides[3] < 0 else x
    schedule.emit(step, "fit_frame", result, x, cycles=x.size / 2 + 4 * result.size)
    return result
