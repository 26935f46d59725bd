"""Operators of two inputs, which broadcast."""

import abc
import math
import struct
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Array
from qnn.ops.arguments import as_multiplier
from qnn.ops.base import Operator
from qnn.ops.requantization import Activation, Output, check_output
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View

# With 15-bit multipliers and at least this shift, the error before rounding is under 1/4 step.
NARROW_BITS, SMALLEST_SHIFT, WIDE_BITS = 15, 10, 50
LARGEST_SHIFT = 22  # keeps the shifted zero point inside int32
FLOAT_PAIR = np.dtype("V8")


class Binary(Operator):
    arity = 2
    elementwise = True

    def __init__(
        self,
        *,
        output_scale: float,
        output_zero_point: int,
        output_dtype: DTypeLike | None = None,
        activation: Activation = None,
    ) -> None:
        self.output = check_output(output_scale, output_zero_point, output_dtype, activation)
        super().__init__()

    @abc.abstractmethod
    def _step(
        self, schedule: Schedule, a: View, b: View, result: View, swapped: bool
    ) -> native.RowStep:
        """Return the step for operands of which the larger comes first."""

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        a, b = map(schedule.unsigned, inputs)
        try:
            shape = np.broadcast_shapes(a.shape, b.shape)
        except ValueError:
            raise ValueError(
                f"a and b of {type(self).__name__} must broadcast, got {a.shape} and {b.shape}"
            ) from None
        swapped = b.size > a.size
        larger, smaller = (b, a) if swapped else (a, b)
        result = self.output.new(schedule, a, shape, larger.broadcast_to(shape).order)
        step = self._step(schedule, larger, smaller, result, swapped)
        return schedule.rows(step, type(self).__name__.lower(), result, larger, smaller)


class Add(Binary):
    """`a + b`, in fixed point: each scale ratio is an integer over a common power of two."""

    signs: ClassVar[tuple[int, int]] = (1, 1)

    def _step(
        self, schedule: Schedule, a: View, b: View, result: View, swapped: bool
    ) -> native.RowStep:
        assert a.scale and b.scale and result.scale
        signs = self.signs[::-1] if swapped else self.signs
        ratios = [signs[0] * a.scale / result.scale, signs[1] * b.scale / result.scale]
        # The margin keeps a ratio just under a power of two from rounding up to it.
        exponent = math.frexp(max(map(abs, ratios)) * (1 + 2**-NARROW_BITS))[1]
        isa, shift = schedule.isa, min(NARROW_BITS - exponent, LARGEST_SHIFT)
        if shift < SMALLEST_SHIFT:
            isa, shift = settings.PORTABLE, max(WIDE_BITS - exponent, 0)
        unit = 2.0 ** min(shift, WIDE_BITS - exponent)
        first, second = (round(ratio * unit) for ratio in ratios)
        limits = self.output.range(result)
        bias = (limits.zero_point << shift) + (1 << shift >> 1)
        bias -= first * a.unsigned_zero_point + second * b.unsigned_zero_point
        return native.RowStep(
            isa, "add", struct.pack("3qi2B0q", first, second, bias, shift, *limits[1:])
        )


class Sub(Add):
    """`a - b`, in the fixed point of Add."""

    signs = (1, -1)


class Mul(Binary):
    """`a * b`: the exact product of the integers, times one float32 multiplier."""

    def _step(
        self, schedule: Schedule, a: View, b: View, result: View, swapped: bool
    ) -> native.RowStep:
        assert a.scale and b.scale and result.scale
        multiplier = float(as_multiplier(a.scale * b.scale / result.scale))
        zero_points = (a.unsigned_zero_point, b.unsigned_zero_point)
        return native.RowStep(
            schedule.isa,
            "multiply",
            struct.pack("2Bf3B0f", *zero_points, multiplier, *self.output.range(result)),
        )


def emit_scale_and_shift(
    schedule: Schedule, x: View, gain: Array, shift: Array, output: Output
) -> View:
    """Return `x * gain + shift` for two arrays of one shape, which broadcast against `x`."""
    shape = np.broadcast_shapes(x.shape, gain.shape)
    result = output.new(schedule, x, shape, x.broadcast_to(shape).order)
    assert x.scale and result.scale
    pairs = np.stack([gain * x.scale, shift], -1) / result.scale
    constants = schedule.constant(as_multiplier(pairs).copy().view(FLOAT_PAIR)[..., 0])
    step = native.RowStep(
        schedule.isa,
        "scale_and_shift",
        struct.pack("2Bf3B0f", x.unsigned_zero_point, 0, 0, *output.range(result)),
    )
    return schedule.rows(step, "scale_and_shift", result, schedule.unsigned(x), constants)
