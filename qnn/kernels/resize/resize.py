"""Nearest and bilinear resizing of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.output import Quantization, as_multiplier
from qnn.kernels.rows.quantized import emit_requantize
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive, derive_sizes
from qnn.runtime.view import View

WEIGHT_BITS = 15


def _blends(positions: Array, stride: int) -> Array:
    """Return a qnn_blend for each position along an axis."""
    fixed = np.rint(positions.astype(np.float64) * 2**WEIGHT_BITS)
    first, weight = np.divmod(fixed.astype(np.int64), 2**WEIGHT_BITS)
    return np.stack([first * stride, (first + (weight > 0)) * stride, weight], 1)


def _classify(positions: Sequence[Array], sizes: Shape) -> tuple[int, int]:
    """Return whether some position lies between pixels, and whether all pixels stay in place."""
    between = any((each != np.rint(each)).any() for each in positions)
    return between, all(map(np.array_equal, positions, map(np.arange, sizes)))


def emit_resize(
    schedule: Schedule, x: View, positions: Sequence[Any], counts: Shape, output: Quantization
) -> View:
    """Sample (n, h, w, c) at `counts` positions within the image, along each of its two axes."""
    shape = (x.shape[0], *counts, x.shape[-1])
    blends, unmoved = derive_sizes(_classify, positions, x.shape[1:3])
    x = schedule.unsigned(x) if blends else emit_requantize(schedule, x, output)
    if unmoved:
        return x
    if x.strides[-1] != 1 and x.shape[-1] > 1:
        x = schedule.copy(x)
    rows, columns = (derive(_blends, *each) for each in zip(positions, x.strides[1:3], strict=True))
    step: native.ResizeStep
    if blends:
        assert x.scale
        result, ratio = output.new(schedule, shape), float(as_multiplier(x.scale / output.scale))
        step = native.BilinearStep(schedule.isa, rows, columns, *shape[2:])
        step.round_into(x.unsigned_zero_point, ratio, output.range, shape[2] * shape[3])
    else:
        result = schedule.new_like(x, shape)
        step = native.NearestStep(schedule.isa, rows, columns, *shape[2:])
    step.loop_over(shape[:2], [result.strides[:2], (x.strides[0], 0)])
    kernel, cycles = "resize_bilinear" if blends else "resize_nearest", result.size / 4
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=bool(blends))
    return result
