"""Transposed convolution, as ordinary ones that never multiply an inserted zero."""

import itertools
import math

import numpy as np

from qnn.arrays import Pairs, Shape
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import clamp
from qnn.runtime.view import View
from qnn.tensor import QTensor

MOST_PHASES = 1 << 12


class TransposedFilter:
    """The outputs that share a remainder modulo the stride see the same taps.

    Each such phase is an ordinary convolution with its own small kernel.
    """

    def __init__(self, weight: QTensor, geometry: Geometry) -> None:
        """Pack an immutable weight of shape (out, *kernel, in / groups)."""
        if math.prod(geometry.stride) > MOST_PHASES:
            raise ValueError(
                f"stride must multiply to at most {MOST_PHASES}, got {geometry.stride}"
            )
        self.weight, self.geometry, rank = weight, geometry, len(geometry.kernel)
        axes = list(zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True))
        dilation = tuple(gap // math.gcd(gap, step) for _, step, gap in axes)
        self._phases: list[tuple[Shape, list[int], Filter]] = []
        for phase in itertools.product(*map(range, geometry.stride)):
            taps = [
                [tap for tap in reversed(range(size)) if tap * gap % step == remainder]
                for (size, step, gap), remainder in zip(axes, phase, strict=True)
            ]
            if all(taps):
                values = weight.values[np.ix_(range(weight.shape[0]), *taps)]
                lags = [
                    each[0] * gap // step for each, (_, step, gap) in zip(taps, axes, strict=True)
                ]
            else:  # no tap reaches these outputs, which get the bias alone
                values = np.empty((weight.shape[0], *[1] * rank, weight.shape[-1]), weight.dtype)
                values.T[...] = weight.zero_point
                lags = [0] * rank
            own = Geometry(values.shape[1:-1], (1,) * rank, dilation, geometry.groups)
            part = QTensor._trusted(values, weight.scale, weight.zero_point, weight.axis)
            self._phases.append((phase, lags, Filter(part, own)))

    def emit(
        self, schedule: Schedule, x: View, cropped: Pairs, result: View, parameters: Requantization
    ) -> None:
        """Fill `result`, which lacks the `cropped` outputs of the full one."""
        x = schedule.contiguous(x)
        for phase, lags, part in self._phases:
            outputs, inputs, padding = result, [slice(None)], []
            for axis, (stride, (before, _)) in enumerate(
                zip(self.geometry.stride, cropped, strict=True)
            ):
                first, length = (phase[axis] - before) % stride, x.shape[axis + 1]
                outputs = outputs[(*[slice(None)] * (axis + 1), slice(first, None, stride))]
                # The phase reads inputs from `start` up to `stop`; what lies outside is padding.
                start = (first + before) // stride - lags[axis]
                stop = start + outputs.shape[axis + 1] + part.geometry.reach[axis] - 1
                low, high = clamp(start, 0, length), clamp(stop, 0, length)
                left = clamp(low - start, 0, stop - start)
                inputs.append(slice(low, high))
                padding.append((left, stop - start - left - (high - low)))
            part.emit(schedule, x[tuple(inputs)], tuple(padding), outputs, parameters)
