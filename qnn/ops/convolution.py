"""Convolution, transposed convolution and linear layers."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Shape
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.geometry import Geometry
from qnn.ops import arguments
from qnn.ops.arguments import Padding, Sizes
from qnn.ops.base import Operator
from qnn.ops.requantization import Activation, Output, Requantization, check_output, requantization
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, View
from qnn.tensor import QTensor

# A model may ask a layer for its real results, or for its bare sums, in place of bytes.
REAL, SUMS = Output(dtype=FLOAT32), Output(dtype=INT32)


class Weighted(Operator):
    """A layer that multiplies by a weight and adds a bias."""

    rank: ClassVar[int]

    def __init__(self, weight: QTensor, bias: Any, output: Output, geometry: Geometry) -> None:
        self.weight, self.output, self.geometry = weight, output, geometry
        self.bias = arguments.check_bias(bias, weight.shape[0])
        super().__init__()

    def _create(self) -> None:
        self._filter = Filter(self.weight, self.geometry)

    def _new_result(
        self, schedule: Schedule, x: View, pixels: Shape
    ) -> tuple[View, Requantization]:
        shape = (*pixels, self.weight.shape[0])
        if self.output.dtype is not None and self.output.dtype.itemsize > 1:
            result, limits = schedule.new(shape, self.output.dtype), None
        else:
            result = self.output.new(schedule, x, shape)
            limits = self.output.range(result)
        return result, requantization(x.scale, self.weight, self.bias, result.scale or 1, limits)


class Linear(Weighted):
    """`x @ weight.T + bias` on the last axis of `x`; the weight is (out, in)."""

    def __init__(
        self,
        weight: QTensor,
        bias: Any = None,
        *,
        output_scale: float,
        output_zero_point: int,
        output_dtype: DTypeLike | None = None,
        activation: Activation = None,
    ) -> None:
        output = check_output(output_scale, output_zero_point, output_dtype, activation)
        super().__init__(
            arguments.check_weight(weight, "out, in"), bias, output, Geometry((), (), ())
        )

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        arguments.check_channels(x, self.weight.shape[1], self)
        rows = schedule.reshape(schedule.unsigned(x), (math.prod(x.shape[:-1]), x.shape[-1]))
        result, parameters = self._new_result(schedule, x, rows.shape[:1])
        self._filter.emit(schedule, rows, (), result, parameters)
        return schedule.reshape(result, (*x.shape[:-1], result.shape[-1]))


class Conv(Weighted):
    """Convolution of a channels-last input; the weight is (out, *kernel, in / groups)."""

    def __init__(
        self,
        weight: QTensor,
        bias: Any = None,
        *,
        output_scale: float,
        output_zero_point: int,
        output_dtype: DTypeLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        activation: Activation = None,
    ) -> None:
        kernel = ", ".join(["kd", "kh", "kw"][3 - self.rank :])
        weight = arguments.check_weight(weight, f"out, {kernel}, in / groups")
        geometry = Geometry(
            weight.shape[1:-1],
            arguments.per_axis(stride, "stride", self.rank),
            arguments.per_axis(dilation, "dilation", self.rank),
            arguments.check_int(groups, "groups"),
        )
        if weight.shape[0] % geometry.groups:
            raise ValueError(f"groups must divide the {weight.shape[0]} outputs, got {groups}")
        self.padding = arguments.check_padding(padding, self.rank)
        output = check_output(output_scale, output_zero_point, output_dtype, activation)
        super().__init__(weight, bias, output, geometry)

    def _checked_input(self, schedule: Schedule, x: View) -> View:
        arguments.check_rank(x, self.rank, self)
        arguments.check_channels(x, self.weight.shape[-1] * self.geometry.groups, self)
        return schedule.unsigned(x)

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        x = self._checked_input(schedule, *inputs)
        reach, stride = self.geometry.reach, self.geometry.stride
        padding = arguments.resolve_padding(self.padding, x.shape[1:-1], reach, stride)
        sizes = [
            (size + sum(pair) - span) // step + 1
            for size, pair, span, step in zip(x.shape[1:-1], padding, reach, stride, strict=True)
        ]
        if min(sizes) < 1:
            raise ValueError(
                f"x of shape {x.shape} is smaller than the kernel, which spans {reach}"
            )
        result, parameters = self._new_result(schedule, x, (x.shape[0], *sizes))
        self._filter.emit(schedule, x, padding, result, parameters)
        return result


class ConvTranspose(Conv):
    """Transposed convolution; the weight is (out, *kernel, in / groups) here too.

    The outputs that share a remainder modulo the stride see the same taps. Each such phase is an
    ordinary convolution with its own small kernel, so no inserted zero is ever multiplied.
    """

    def __init__(
        self, weight: QTensor, bias: Any = None, *, output_padding: Sizes = 0, **options: Any
    ) -> None:
        self.output_padding = arguments.per_axis(output_padding, "output_padding", self.rank, 0)
        super().__init__(weight, bias, **options)

    def _create(self) -> None:
        weight, geometry = self.weight, self.geometry
        if math.prod(geometry.stride) > 1 << 12:
            raise ValueError(f"stride must multiply to at most 4096, got {geometry.stride}")
        axes = list(zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True))
        dilation = tuple(gap // math.gcd(gap, step) for _, step, gap in axes)
        self._phases = []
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
                values = np.empty(
                    (weight.shape[0], *[1] * self.rank, weight.shape[-1]), weight.dtype
                )
                values.T[...] = weight.zero_point
                lags = [0] * self.rank
            own = Geometry(values.shape[1:-1], (1,) * self.rank, dilation, geometry.groups)
            part = QTensor._trusted(values, weight.scale, weight.zero_point, weight.axis)
            self._phases.append((phase, lags, Filter(part, own)))

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        x = schedule.contiguous(self._checked_input(schedule, *inputs))
        stride, reach = np.array(self.geometry.stride), np.array(self.geometry.reach)
        length = np.array(x.shape[1:-1])
        full = (length - 1) * stride + reach + self.output_padding
        if isinstance(self.padding, str):
            cropped = full - length * stride
            before = np.maximum(cropped, 0) // 2
        else:
            before, cropped = np.array(self.padding)[:, 0], np.sum(self.padding, axis=1)
        if (full - cropped).min() < 1 or length.min() < 1:
            raise ValueError(f"x of shape {x.shape} leaves no output with padding {self.padding}")
        result, parameters = self._new_result(schedule, x, (x.shape[0], *(full - cropped).tolist()))
        for phase, lags, part in self._phases:
            first = (phase - before) % stride
            cuts = map(slice, first.tolist(), [None] * self.rank, stride.tolist())
            outputs = result[(slice(None), *cuts)]
            # The phase reads inputs from `start` up to `stop`; what lies outside is padding.
            start = (first + before) // stride - lags
            stop = start + outputs.shape[1:-1] + part.geometry.reach - 1
            low, high = start.clip(0, length), stop.clip(0, length)
            left = (low - start).clip(0, stop - start)
            right = stop - start - left - (high - low)
            read = x[(slice(None), *map(slice, low.tolist(), high.tolist()))]
            padding = tuple(zip(left.tolist(), right.tolist(), strict=True))
            part.emit(schedule, read, padding, outputs, parameters)
        return result


class Conv1d(Conv):
    """Convolution of (n, length, c); the weight is (out, k, in / groups)."""

    rank = 1


class Conv2d(Conv):
    """Convolution of (n, h, w, c); the weight is (out, kh, kw, in / groups)."""

    rank = 2


class Conv3d(Conv):
    """Convolution of (n, d, h, w, c); the weight is (out, kd, kh, kw, in / groups)."""

    rank = 3


class ConvTranspose1d(ConvTranspose):
    """Transposed convolution of (n, length, c); the weight is (out, k, in / groups)."""

    rank = 1


class ConvTranspose2d(ConvTranspose):
    """Transposed convolution of (n, h, w, c); the weight is (out, kh, kw, in / groups)."""

    rank = 2


class ConvTranspose3d(ConvTranspose):
    """Transposed convolution of (n, d, h, w, c); the weight is (out, kd, kh, kw, in / groups)."""

    rank = 3
