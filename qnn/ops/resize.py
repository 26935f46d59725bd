"""Nearest and bilinear resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Array, Shape, check_shape
from qnn.ops import arguments
from qnn.ops.activations import emit_requantize
from qnn.ops.arguments import MAX_SIZE, Sizes
from qnn.ops.base import Operator
from qnn.ops.requantization import Output, check_output
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View

MODES = ("nearest", "nearest-exact", "linear", "bilinear")
WEIGHT_BITS = 15


def _blends(positions: Array, stride: int) -> Array:
    """Return a qnn_blend for each position along an axis."""
    fixed = np.rint(positions.astype(np.float64) * 2**WEIGHT_BITS)
    first, weight = np.divmod(fixed.astype(np.int64), 2**WEIGHT_BITS)
    return np.stack([first * stride, (first + (weight > 0)) * stride, weight], 1)


def emit_resize(schedule: Schedule, x: View, positions: Sequence[Array], output: Output) -> View:
    """Sample (n, length, c) or (n, h, w, c) at the given positions along each spatial axis.

    Between pixels it interpolates; beyond the border it repeats the border.
    """
    shape = (x.shape[0], *map(len, positions), x.shape[-1])
    if len(positions) == 1:
        image = schedule.reshape(x, (x.shape[0], 1, *x.shape[1:]))
        return schedule.reshape(
            emit_resize(schedule, image, [np.zeros(1), *positions], output), shape
        )
    positions = [each.clip(0, size - 1) for each, size in zip(positions, x.shape[1:], strict=False)]
    blends = any((each != np.rint(each)).any() for each in positions)
    x = schedule.unsigned(x) if blends else emit_requantize(schedule, x, output)
    if not blends and all(map(np.array_equal, positions, map(np.arange, x.shape[1:-1]))):
        return x
    if x.strides[-1] != 1 and x.shape[-1] > 1:
        x = schedule.copy(x)
    rows, columns = map(_blends, positions, x.strides[1:])
    step: native.ResizeStep
    if blends:
        result = output.new(schedule, x, shape)
        assert x.scale and result.scale
        ratio = float(arguments.as_multiplier(x.scale / result.scale))
        step = native.BilinearStep(schedule.isa, rows, columns, *shape[-2:])
        step.round_into(x.unsigned_zero_point, ratio, output.range(result), shape[-2] * shape[-1])
    else:
        result = schedule.new_like(x, shape)
        step = native.NearestStep(schedule.isa, rows, columns, *shape[-2:])
    step.loop_over(shape[:2], [result.strides[:2], (x.strides[0], 0)])
    kernel, cycles = "resize_bilinear" if blends else "resize_nearest", result.size / 4
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=blends)
    return result


def _check_factor(value: Any) -> float:
    if not 0 < (factor := arguments.check_number(value, "scale_factor")) < MAX_SIZE:
        raise ValueError(f"scale_factor must be positive and under {MAX_SIZE}, got {value}")
    return factor


class Resize(Operator):
    """Resize (n, length, c) or (n, h, w, c), as `torch.nn.Upsample` does.

    Without an output scale and zero point, the result keeps the input's.
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"give either size or scale_factor, got {size} and {scale_factor}")
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
        if align_corners and "nearest" in mode:
            raise ValueError(f"align_corners needs the mode bilinear, got {mode!r}")
        self.size = self.scale_factor = None
        if size is not None:
            self.size = arguments.one_or_each(size, lambda n: arguments.check_int(n, "size"))
        else:
            self.scale_factor = arguments.one_or_each(scale_factor, _check_factor)
        self.mode, self.align_corners = mode, bool(align_corners)
        self.output = check_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def target(self, sizes: Shape) -> list[tuple[int, float]]:
        """Return the output's size, and the factor that gives it, for each spatial axis."""
        if self.size is not None:
            counts = arguments.for_each_axis(self.size, "size", len(sizes))
            return [(count, count / size) for count, size in zip(counts, sizes, strict=True)]
        factors = arguments.for_each_axis(self.scale_factor, "scale_factor", len(sizes))
        return [(int(np.float32(size * f)), f) for f, size in zip(factors, sizes, strict=True)]

    def _positions(self, size: int, count: int, factor: float) -> Array:
        """These round as in the Graph's Resize, so that a traced call gives the same bytes."""
        index = np.arange(count)
        if self.align_corners:
            return np.asarray(index * (size - 1) / max(count - 1, 1), np.float32)
        positions = np.asarray((index + 0.5 * (self.mode != "nearest")) / factor, np.float32)
        return np.asarray(np.floor(positions) if "nearest" in self.mode else positions - 0.5)

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        arguments.check_rank(x, 1 if x.ndim == 3 else 2, self)
        sizes = x.shape[1:-1]
        if 0 in sizes:
            raise ValueError(f"x of Resize has no pixels: its shape is {x.shape}")
        target = self.target(sizes)
        counts = [count for count, _ in target]
        check_shape([x.shape[0], *counts, x.shape[-1]], "the result of Resize")
        if 0 in counts:
            raise ValueError(f"scale_factor {self.scale_factor} leaves no pixel of {x.shape}")
        positions = [self._positions(size, *each) for size, each in zip(sizes, target, strict=True)]
        return emit_resize(schedule, x, positions, self.output)
