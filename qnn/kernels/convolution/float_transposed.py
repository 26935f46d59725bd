"""Transposed convolution of floats."""

import math

import numpy as np

from qnn.arrays import Array, Pairs, Shape, ceil_div
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.transposed import phase_views, phases, read_window
from qnn.kernels.matrix.floating import Ending
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View


class PhasedFloats:
    """A convolution for each phase."""

    def __init__(self, weight: Array, geometry: Geometry) -> None:
        self.outputs, self.geometry = len(weight), geometry
        self._phases = [
            (phase, None if values is None else FloatFilter(values, phase.geometry))
            for phase, values in phases(weight, geometry)
        ]

    def emit_new(
        self, schedule: Schedule, x: View, cropped: Pairs, sizes: Shape, ending: Ending
    ) -> View:
        result = schedule.new((x.shape[0], *sizes, self.outputs), FLOAT32)
        x = schedule.contiguous(x)
        for phase, part in self._phases:
            read, padding, outputs = phase_views(phase, self.geometry.stride, x, cropped, result)
            if part:
                part.emit(schedule, read, padding, outputs, ending)
            else:  # weights of 0 would turn an infinite input into NaN
                bias = schedule.constant(ending.bias[: self.outputs].clip(*ending.bounds))
                schedule.copy_into(outputs, bias.broadcast_to(outputs.shape))
        return result


class JoinedPhases:
    """Where the stride divides the kernel, all phases read the same inputs.

    They are then the output channels of one convolution, which fill its vectors however few the
    layer's own are, as in an inverse Fourier transform.
    """

    def __init__(self, weight: Array, geometry: Geometry) -> None:
        self.outputs, self.stride, rank = len(weight), geometry.stride, len(geometry.stride)
        kernel = tuple(size // step for size, step in zip(*geometry[:2], strict=True))
        pairs = (size for pair in zip(kernel, self.stride, strict=True) for size in pair)
        split = weight.reshape(self.outputs, *pairs, -1)
        taps, remainders = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
        joined = np.flip(split, tuple(taps)).transpose(*remainders, 0, *taps, -1)
        own = Geometry(kernel, (1,) * rank, (1,) * rank)
        self._filter = FloatFilter(joined.reshape(-1, *kernel, weight.shape[-1]), own)

    def emit_new(
        self, schedule: Schedule, x: View, cropped: Pairs, sizes: Shape, ending: Ending
    ) -> View:
        inputs, padding, counts, kept, rank = [slice(None)], [], [], [slice(None)], len(sizes)
        for axis, (step, (before, _)) in enumerate(zip(self.stride, cropped, strict=True)):
            taps, skipped = self._filter.geometry.kernel[axis], before % step
            counts.append(ceil_div(skipped + sizes[axis], step))
            start = before // step - taps + 1
            cut, pads = read_window(start, counts[-1] + taps - 1, x.shape[axis + 1])
            inputs.append(cut)
            padding.append(pads)
            kept.append(slice(skipped, skipped + sizes[axis]))
        bias = np.tile(ending.bias[: self.outputs], math.prod(self.stride))
        ending = Ending.of(bias, ending.bounds)
        y = self._filter.emit_new(schedule, x[tuple(inputs)], tuple(padding), tuple(counts), ending)
        y = schedule.reshape(y, (x.shape[0], *counts, *self.stride, self.outputs))
        order = (axis + each for axis in range(1, rank + 1) for each in (0, rank))
        whole = (count * step for count, step in zip(counts, self.stride, strict=True))
        y = y.transpose((0, *order, 2 * rank + 1))
        return schedule.reshape(y, (x.shape[0], *whole, self.outputs))[tuple(kept)]


def pack_transposed(weight: Array, geometry: Geometry) -> PhasedFloats | JoinedPhases:
    """Pack an immutable float32 weight of shape (out, *kernel, in / groups)."""
    divides = not any(size % step for size, step in zip(*geometry[:2], strict=True))
    joins = divides and geometry.groups == 1 and set(geometry.dilation) == {1}
    return (JoinedPhases if joins else PhasedFloats)(weight, geometry)
