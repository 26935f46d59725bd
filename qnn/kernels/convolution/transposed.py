"""Transposed convolution, as ordinary ones that never multiply an inserted zero."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, Pairs, Shape
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import clamp
from qnn.runtime.view import View
from qnn.tensor import QTensor

MOST_PHASES = 1 << 12


class Phase(NamedTuple):
    """The outputs that share a remainder modulo the stride, and so see the same taps.

    They are an ordinary convolution with a small kernel of its own.
    """

    remainders: Shape
    lags: list[int]
    geometry: Geometry


def phases(weight: Array, geometry: Geometry) -> Iterator[tuple[Phase, Array | None]]:
    """Yield each phase with its part of (out, *kernel, in / groups), if any tap reaches it."""
    if math.prod(geometry.stride) > MOST_PHASES:
        raise ValueError(f"stride must multiply to at most {MOST_PHASES}, got {geometry.stride}")
    axes = list(zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True))
    ones, dilation = (1,) * len(axes), tuple(gap // math.gcd(gap, step) for _, step, gap in axes)
    for remainders in itertools.product(*map(range, geometry.stride)):
        taps = [
            [tap for tap in reversed(range(size)) if tap * gap % step == remainder]
            for (size, step, gap), remainder in zip(axes, remainders, strict=True)
        ]
        values, lags, kernel = None, [0] * len(axes), ones
        if all(taps):
            values, kernel = weight[np.ix_(range(len(weight)), *taps)], tuple(map(len, taps))
            lags = [each[0] * gap // step for each, (_, step, gap) in zip(taps, axes, strict=True)]
        yield Phase(remainders, lags, Geometry(kernel, ones, dilation, geometry.groups)), values


def read_window(start: int, count: int, length: int) -> tuple[slice, tuple[int, int]]:
    """Return those of `count` inputs that lie within an axis, and the padding around them."""
    low, high = clamp(start, 0, length), clamp(start + count, 0, length)
    left = clamp(low - start, 0, count)
    return slice(low, high), (left, count - left - (high - low))


def phase_views(
    phase: Phase, strides: Shape, x: View, cropped: Pairs, result: View
) -> tuple[View, Pairs, View]:
    """Return a phase's input, its padding and its outputs. `result` lacks the `cropped` ones."""
    inputs, padding = [slice(None)], []
    for axis, (stride, (before, _)) in enumerate(zip(strides, cropped, strict=True)):
        first = (phase.remainders[axis] - before) % stride
        result = result[(*[slice(None)] * (axis + 1), slice(first, None, stride))]
        start = (first + before) // stride - phase.lags[axis]
        count = result.shape[axis + 1] + phase.geometry.reach[axis] - 1
        cut, pads = read_window(start, count, x.shape[axis + 1])
        inputs.append(cut)
        padding.append(pads)
    return x[tuple(inputs)], tuple(padding), result


class TransposedFilter:
    def __init__(self, weight: QTensor, geometry: Geometry) -> None:
        """Pack an immutable weight of shape (out, *kernel, in / groups)."""
        self.weight, self.geometry = weight, geometry
        self._phases: list[tuple[Phase, Filter]] = []
        for phase, values in phases(weight.values, geometry):
            if values is None:  # these outputs get the bias alone
                shape = (weight.shape[0], *phase.geometry.kernel, weight.shape[-1])
                values = np.empty(shape, weight.dtype)
                values.T[...] = weight.zero_point
            part = QTensor._trusted(values, weight.scale, weight.zero_point, weight.axis)
            self._phases.append((phase, Filter(part, phase.geometry)))

    def emit(
        self, schedule: Schedule, x: View, cropped: Pairs, result: View, parameters: Requantization
    ) -> None:
        x = schedule.contiguous(x)
        for phase, part in self._phases:
            views = phase_views(phase, self.geometry.stride, x, cropped, result)
            part.emit(schedule, *views, parameters)
