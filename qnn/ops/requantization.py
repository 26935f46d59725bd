"""How an operator's exact result becomes its output: scale, zero point, clamp and bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Array, DType, Shape
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT8, UINT8, View
from qnn.tensor import QTensor, check_dtype, check_scale, check_zero_point

Activation = str | tuple[float, float] | None
ACTIVATIONS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
FLOAT32_MAX = float(np.finfo(np.float32).max)
LARGEST_BIAS = 2.0**62


class OutputRange(NamedTuple):
    """A zero point and the clamp, as unsigned bytes."""

    zero_point: int
    low: int
    high: int


@dataclass(frozen=True)
class Output:
    """An output's quantization, and the real bounds of a fused activation.

    What is None is taken from the input.
    """

    scale: float | None = None
    zero_point: int | None = None
    dtype: DType | None = None
    bounds: tuple[float, float] = ACTIVATIONS[None]

    def new(
        self, schedule: Schedule, x: View, shape: Shape, order: Sequence[int] | None = None
    ) -> View:
        """Return memory for the result of an operator whose input is `x`."""
        dtype = x.dtype if self.dtype is None else self.dtype
        if self.zero_point is None:
            zero_point = x.unsigned_zero_point - 128 * (dtype == INT8)
        else:
            zero_point = check_zero_point(self.zero_point, "output_zero_point", dtype)
        return schedule.new(shape, dtype, order).quantized(self.scale or x.scale, zero_point)

    def range(self, result: View) -> OutputRange:
        """Clamping commutes with rounding, so the bounds are quantized like any other value."""
        with np.errstate(over="ignore"):
            steps = np.rint(np.array(self.bounds, np.float32) / np.float32(result.scale))
        low, high = np.clip(steps + result.unsigned_zero_point, 0, 255)
        return OutputRange(result.unsigned_zero_point, int(low), int(high))


def _check_activation(activation: Any) -> tuple[float, float]:
    if isinstance(activation, str | None) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if isinstance(activation, tuple | list) and len(activation) == 2:
        low, high = activation
        if isinstance(low, Real) and isinstance(high, Real) and low <= high:
            return float(low), float(high)
    raise ValueError(f'activation must be "relu", "relu6", (low, high) or None, got {activation!r}')


def check_output(
    scale: float | None,
    zero_point: int | None,
    dtype: DTypeLike | None = None,
    activation: Activation = None,
    *,
    optional: bool = False,
) -> Output:
    """Check the output arguments of an operator. With `optional`, both may be left to the input."""
    bounds = _check_activation(activation)
    checked_dtype = None if dtype is None else check_dtype(dtype, "output_dtype")
    if optional and scale is None and zero_point is None:
        return Output(None, None, checked_dtype, bounds)
    if scale is None or zero_point is None:
        raise TypeError(
            f"give both output_scale and output_zero_point, got {scale} and {zero_point}"
        )
    # Without a dtype, `Output.new` checks the zero point again, against that of the input.
    negative = isinstance(zero_point, int | np.integer) and zero_point < 0
    assumed = checked_dtype if checked_dtype is not None else INT8 if negative else UINT8
    return Output(
        check_scale(scale, "output_scale"),
        check_zero_point(zero_point, "output_zero_point", assumed),
        checked_dtype,
        bounds,
    )


UNCLAMPED = OutputRange(0, 0, 255)


class Requantization(NamedTuple):
    """What becomes of each channel's sum; `qnn_result` in kernels/isa/tiles.h has the formulas."""

    bias: Array
    multiplier: Array
    range: OutputRange
    result: int = native.TO_BYTES


def requantization(
    input_scale: float | None,
    weight: QTensor,
    bias: QTensor | Array | None,
    output_scale: float,
    limits: OutputRange | None,
) -> Requantization:
    """Return a layer's int64 biases and float32 multipliers for one input scale.

    Without `limits` the result is floats.
    """
    ending = (UNCLAMPED, native.TO_FLOATS) if limits is None else (limits, native.TO_BYTES)
    channels = weight.shape[0]
    with np.errstate(all="ignore"):
        product = np.float32(input_scale) * np.full(channels, weight.scale, np.float32)
        multiplier = np.minimum(product / np.float32(output_scale), FLOAT32_MAX)
        if bias is None:
            return Requantization(np.zeros(channels, np.int64), multiplier, *ending)
        if isinstance(bias, QTensor):
            given = bias.values.astype(np.float64) - bias.zero_point
            real = given * bias.scale
            as_it_is = np.abs(bias.scale - product) <= 2 * np.spacing(product)
            steps = np.where(as_it_is, given, real / product)
        else:
            real, steps = bias, bias / product
        steps = np.rint(np.where(real == 0, 0, steps))
        # Beside a bias beyond int64 no sum shows in float32, so the multiplier takes the excess.
        huge = np.abs(steps) > LARGEST_BIAS
        excess = np.minimum(np.abs(real) / output_scale / LARGEST_BIAS, FLOAT32_MAX)
        multiplier = np.where(huge, excess, multiplier).astype(np.float32)
    return Requantization(
        steps.clip(-LARGEST_BIAS, LARGEST_BIAS).astype(np.int64), multiplier, *ending
    )
