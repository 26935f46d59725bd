"""Activations. All but PReLU are a table of 256 results, computed in float64."""

import abc
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn import functions
from qnn.arrays import Array
from qnn.ops.arguments import as_multiplier, check_number, frozen
from qnn.ops.base import Operator
from qnn.ops.requantization import Output, check_output
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.tensor import QTensor, as_float32

BYTES = np.arange(256)


def tabulate(function: Callable[[Array], Array], x: View, result: View) -> Array:
    """Return the unsigned byte of `result` for each unsigned byte of `x`."""
    with np.errstate(all="ignore"):
        real = function((BYTES - x.unsigned_zero_point) * np.float64(x.scale))
        steps = np.rint(np.nan_to_num(real / np.float64(result.scale)))
    return np.asarray((steps + result.unsigned_zero_point).clip(0, 255), np.uint8)


def emit_table(schedule: Schedule, table: Array, x: View, result: View) -> View:
    """Map `x` through a table, with the cheapest kernel that gives the same bytes."""
    flip = 0 if x.is_unsigned else 128
    low, high = int(table[0]), int(table[-1])
    if low > high or not np.array_equal(table, BYTES.clip(low, high)):
        return schedule.rows(
            native.RowStep(schedule.isa, "lookup", table[BYTES ^ flip]), "lookup", result, x
        )
    if (low, high) == (0, 255) and x.dtype == result.dtype:
        return x.quantized(result.scale, result.zero_point)
    return schedule.rows(
        native.RowStep(schedule.isa, "clamp", bytes([flip, low, high])), "clamp", result, x
    )


def emit_function(
    schedule: Schedule, function: Callable[[Array], Array], x: View, output: Output
) -> View:
    result = output.new(schedule, x, x.shape, x.order)
    return emit_table(schedule, tabulate(function, x, result), x, result)


def emit_requantize(schedule: Schedule, x: View, output: Output) -> View:
    """Give the bytes of dequantizing and then quantizing, both of which round to float32."""
    scale = np.float32(output.scale or x.scale)

    def rounded(real: Array) -> Array:
        return np.asarray(np.rint(real.astype(np.float32) / scale) * np.float64(scale))

    return emit_function(schedule, rounded if output.scale else lambda real: real, x, output)


class Table(Operator):
    """Without an output scale and zero point, the result keeps the input's where that suits it."""

    elementwise = True
    keeps_range = False
    """Whether results lie within the range of the inputs."""

    def __init__(
        self,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        if output_scale is None and not self.keeps_range:
            raise TypeError(f"{type(self).__name__} needs output_scale and output_zero_point")
        self.output: Output = check_output(
            output_scale, output_zero_point, output_dtype, optional=True
        )
        super().__init__()

    @abc.abstractmethod
    def function(self, x: Array) -> Array: ...

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        return emit_function(schedule, self.function, inputs[0], self.output)


class Clamp(Table):
    """Limit to the real numbers from `min` to `max`."""

    keeps_range = True

    def __init__(self, min: float | None = None, max: float | None = None, **output: Any) -> None:
        self.min = -math.inf if min is None else check_number(min, "min")
        self.max = math.inf if max is None else check_number(max, "max")
        if self.min > self.max:
            raise ValueError(f"min must not exceed max, got {min} and {max}")
        super().__init__(**output)

    def function(self, x: Array) -> Array:
        return x.clip(self.min, self.max)


class ReLU(Clamp):
    """`max(x, 0)`."""

    def __init__(self, **output: Any) -> None:
        super().__init__(0, None, **output)


class ReLU6(Clamp):
    """`min(max(x, 0), 6)`."""

    def __init__(self, **output: Any) -> None:
        super().__init__(0, 6, **output)


class Requantize(Table):
    """The same real numbers with another scale, zero point or dtype."""

    keeps_range = True

    def function(self, x: Array) -> Array:
        return x


class LeakyReLU(Table):
    """`x` where it is positive, else `negative_slope * x`."""

    keeps_range = True

    def __init__(self, negative_slope: float = 0.01, **output: Any) -> None:
        self.negative_slope = check_number(negative_slope, "negative_slope")
        super().__init__(**output)

    def function(self, x: Array) -> Array:
        return functions.leaky_relu(x, self.negative_slope)


class ELU(Table):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, **output: Any) -> None:
        self.alpha = check_number(alpha, "alpha")
        super().__init__(**output)

    def function(self, x: Array) -> Array:
        return functions.elu(x, self.alpha)


class GELU(Table):
    """`x` times the normal distribution function of `x`, or its approximation by "tanh"."""

    def __init__(self, approximate: str = "none", **output: Any) -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
        self.approximate = approximate
        super().__init__(**output)

    def function(self, x: Array) -> Array:
        return functions.gelu(x, self.approximate)


class Sigmoid(Table):
    """`1 / (1 + exp(-x))`."""

    def function(self, x: Array) -> Array:
        return functions.sigmoid(x)


class Tanh(Table):
    """The hyperbolic tangent."""

    def function(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


class Hardsigmoid(Table):
    """`min(max(x / 6 + 1 / 2, 0), 1)`."""

    def function(self, x: Array) -> Array:
        return functions.hardsigmoid(x)


class Hardswish(Table):
    """`x * hardsigmoid(x)`."""

    def function(self, x: Array) -> Array:
        return functions.hardswish(x)


class SiLU(Table):
    """`x * sigmoid(x)`."""

    def function(self, x: Array) -> Array:
        return functions.silu(x)


class PReLU(Operator):
    """`x` where it is positive, else `weight * x`, with one slope or one for each channel.

    The weight, floats or a QTensor, may have any shape that broadcasts to that of `x`.
    """

    elementwise = True

    def __init__(
        self,
        weight: ArrayLike | QTensor,
        *,
        output_scale: float,
        output_zero_point: int,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        real = weight.dequantize() if isinstance(weight, QTensor) else weight
        self.weight = frozen(as_float32(real, "weight"))
        if not np.isfinite(self.weight).all():
            raise ValueError("weight must be finite, but holds NaN or infinity")
        self.output = check_output(output_scale, output_zero_point, output_dtype)
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        sizes = zip(self.weight.shape[::-1], x.shape[::-1], strict=False)
        if self.weight.ndim > x.ndim or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"weight of PReLU has shape {self.weight.shape}, which does not broadcast to that "
                f"of x, {x.shape}; the channels are the last axis"
            )
        result = self.output.new(schedule, x, x.shape, x.order)
        assert x.scale and result.scale
        ratio, limits = x.scale / result.scale, self.output.range(result)
        slopes = schedule.constant(as_multiplier(self.weight.astype(np.float64, order="C") * ratio))
        multiplier = float(as_multiplier(ratio))
        step = native.RowStep(
            schedule.isa,
            "prelu",
            struct.pack("2Bf3B0f", x.unsigned_zero_point, 0, multiplier, *limits),
        )
        return schedule.rows(step, "prelu", result, schedule.unsigned(x), slopes)
