"""A convolution or a linear layer whose input brings its zero points and scales with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, Pairs, Shape
from qnn.kernels.convolution.bounds import INT32_LIMIT
from qnn.kernels.convolution.geometry import NO_WINDOW, Geometry
from qnn.kernels.convolution.requantization import UNCLAMPED, Requantization
from qnn.kernels.convolution.weights import Weights
from qnn.kernels.dynamic.ranges import Ranged
from qnn.kernels.matrix.direct import Direct, small_centre, suits_small_inputs
from qnn.kernels.matrix.floating import Ending
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, View
from qnn.tensor import QTensor

ANY_SIGNED_CENTRE = 128


class Scaling(NamedTuple):
    """What becomes of the sums; scaling.h has the formulas."""

    kind: int
    weight_scales: Array
    bias: Array

    @classmethod
    def of(cls, kind: int, scales: Sequence[Array], biases: Sequence[Array]) -> "Scaling":
        return cls(kind, *(Ending.of(np.concatenate(parts)).bias for parts in (scales, biases)))


def _joined(weights: Sequence[QTensor]) -> QTensor:
    if len(weights) == 1:
        return weights[0]
    zero_points = np.concatenate([np.full(each.shape[0], each.zero_point) for each in weights])
    return QTensor(np.concatenate([each.values for each in weights]), 1.0, zero_points, 0)


def _spread(schedule: Schedule, ranges: View, shape: Shape) -> View:
    """Repeat a scalar, or a vector over the first axis, to this shape."""
    column = schedule.reshape(ranges, ranges.shape + (1,) * (len(shape) - ranges.ndim))
    return column.broadcast_to(shape)


def _padded(schedule: Schedule, x: View, padding: Pairs, zero_points: View) -> View:
    """Surround images, channels last, with bytes that only a run knows."""
    if not sum(map(sum, padding)):
        return x
    sizes = list(zip(x.shape[1:-1], padding, strict=True))
    result = schedule.new_like(x, (x.shape[0], *(n + sum(pair) for n, pair in sizes), x.shape[-1]))
    pixel = _spread(schedule, zero_points, (x.shape[0], *(1 for _ in sizes), x.shape[-1]))
    pixel, inside = schedule.copy(pixel), [slice(None)]
    for size, (before, _) in sizes:
        for border in (slice(before), slice(before + size, None)):
            target = result[(*inside, border)]
            schedule.copy_into(target, pixel.broadcast_to(target.shape))
        inside.append(slice(before, before + size))
    schedule.copy_into(result[tuple(inside)], x)
    return result


class DynamicFilter:
    def __init__(self, weights: Sequence[QTensor], geometry: Geometry = NO_WINDOW) -> None:
        """Pack the integers of weights (out, *kernel, in / groups), one after the other."""
        isa, weight = settings.active, _joined(weights)
        self.geometry, self.shape, measured = geometry, weight.shape, Weights(isa, weight)
        self.may_wrap = bool(255 * measured.magnitudes.max() > INT32_LIMIT)
        is_small = suits_small_inputs(isa, measured, geometry.groups)
        centre = small_centre(measured, ANY_SIGNED_CENTRE) if is_small else None
        self._direct = Direct(isa, measured, geometry, centre)
        self._sums = Ending.of(np.zeros(len(measured))).bias.view(np.int32)
        self._sums[: len(measured)] = measured.sums
        zeros = np.zeros(len(measured), np.int32)
        self._bare = Requantization(zeros, zeros.view(np.float32), UNCLAMPED, native.TO_SUMS)

    def emit(
        self, schedule: Schedule, x: Ranged, padding: Pairs, pixels: Shape, scaling: Scaling
    ) -> View:
        """Return a result of shape (*pixels, out)."""
        dtype = INT32 if scaling.kind == native.UNSCALED else FLOAT32
        result = schedule.new((*pixels, self.shape[0]), dtype)
        if not result.size:
            return result
        values = _padded(schedule, x.values, padding, x.zero_points)
        ranges = [x.zero_points, x.scales] if x.scales else [x.zero_points]
        by_pixel = bool(x.zero_points.ndim and (len(pixels) == 1 or pixels[0] > 1))
        if by_pixel and len(pixels) > 1:
            ranges = [schedule.copy(_spread(schedule, each, pixels)) for each in ranges]
        step = self._direct.emit(
            schedule, values, ((0, 0),) * len(padding), result, self._bare, tuple(ranges)
        )
        assert isinstance(step, native.DynamicStep)
        step.set_scaling(scaling.kind, by_pixel, self._sums, *scaling[1:])
        return result
