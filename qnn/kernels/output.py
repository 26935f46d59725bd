"""How an exact result becomes bytes: a scale, a zero point and a clamp."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT8, View

UNBOUNDED = (-math.inf, math.inf)


class OutputRange(NamedTuple):
    """A zero point and the clamp, as unsigned bytes."""

    zero_point: int
    low: int
    high: int


class Quantization(NamedTuple):
    """That of an 8-bit tensor, with the real bounds of a fused activation."""

    scale: float
    zero_point: int
    dtype: DType
    bounds: tuple[float, float] = UNBOUNDED

    @classmethod
    def of(cls, x: View) -> "Quantization":
        assert x.scale is not None
        return cls(x.scale, x.zero_point, x.dtype)

    @property
    def unsigned_zero_point(self) -> int:
        return self.zero_point + 128 * (self.dtype == INT8)

    @property
    def range(self) -> OutputRange:
        """Clamping commutes with rounding, so the bounds are quantized like any other value."""
        with np.errstate(over="ignore"):
            steps = np.rint(np.array(self.bounds, np.float32) / np.float32(self.scale))
        low, high = np.clip(steps + self.unsigned_zero_point, 0, 255)
        return OutputRange(self.unsigned_zero_point, int(low), int(high))

    def new(self, schedule: Schedule, shape: Shape, order: Sequence[int] | None = None) -> View:
        return schedule.new(shape, self.dtype, order).quantized(self.scale, self.zero_point)


def as_multiplier(ratio: float | Array) -> Array:
    """Round to float32, but never to infinity, whose product with 0 would be NaN."""
    return np.asarray(np.clip(ratio, -1e30, 1e30), np.float32)
