"""Nearest and bilinear resizing."""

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

BYTE_BITS, FLOAT_BITS = 15, 24  # of a blend's weight


def _blends(positions: Array, stride: int, bits: int) -> Array:
    """Return a qnn_blend for each position along an axis."""
    fixed = np.rint(positions.astype(np.float64) * 2**bits)
    first, weight = np.divmod(fixed.astype(np.int64), 2**bits)
    return np.stack([first * stride, (first + (weight > 0)) * stride, weight], 1)


def _classify(positions: Sequence[Array], sizes: Shape) -> tuple[int, int]:
    """Return whether some position lies between pixels, and whether all pixels stay in place."""
    between = any((each != np.rint(each)).any() for each in positions)
    return between, all(map(np.array_equal, positions, map(np.arange, sizes)))


def emit_resize(
    schedule: Schedule,
    x: View,
    positions: Sequence[Any],
    counts: Shape,
    output: Quantization | None = None,
) -> View:
    """Sample (n, h, w, c) at `counts` positions within the image, along each of its two axes.

    Without an `output` it has no scale, and must be float32 if positions lie between pixels.
    """
    shape = (x.shape[0], *counts, x.shape[-1])
    blends, unmoved = derive_sizes(_classify, positions, x.shape[1:3])
    if output:
        x = schedule.unsigned(x) if blends else emit_requantize(schedule, x, output)
    if unmoved:
        return x
    if x.strides[-1] != x.dtype.itemsize and x.shape[-1] > 1:
        x = schedule.copy(x)
    rows, columns = (
        derive(_blends, along, stride, BYTE_BITS if output else FLOAT_BITS)
        for along, stride in zip(positions, x.strides[1:3], strict=True)
    )
    layout = (schedule.isa, rows, columns, shape[2], shape[3] * x.dtype.itemsize)
    step: native.ResizeStep
    if blends and output:
        assert x.scale
        result, ratio = output.new(schedule, shape), float(as_multiplier(x.scale / output.scale))
        step = native.BilinearStep(*layout)
        step.round_into(x.unsigned_zero_point, ratio, output.range, shape[2] * shape[3])
    else:
        result = schedule.new_like(x, shape)
        step = (native.FloatBilinearStep if blends else native.NearestStep)(*layout)
    step.loop_over(shape[:2], [result.strides[:2], (x.strides[0], 0)])
    kernel, cycles = "resize_bilinear" if blends else "resize_nearest", result.size / 4
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=bool(blends))
    return result
