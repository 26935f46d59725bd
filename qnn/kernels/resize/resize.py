"""Nearest and bilinear resizing, and resampling of floats by any filter."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.matrix.floating import WIDEST_VECTOR
from qnn.kernels.output import Quantization, as_multiplier
from qnn.kernels.rows.quantized import emit_requantize
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive, derive_sizes
from qnn.runtime.view import FLOAT32, View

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
    # Nearest rows are copied from the row above, which a follower may have overwritten.
    schedule.emit(step, kernel, result, x, cycles=cycles, takes_followers=bool(blends))
    return result


def _spans(taps_and_weights: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return each output's span of inputs and their weights. It neither begins nor ends with a
    weight of 0, which would turn an infinite neighbour into NaN."""
    taps, weights = taps_and_weights
    used = weights != 0
    first, last = np.where(used, taps, taps[-1]).min(0), np.where(used, taps, taps[0]).max(0)
    joined = np.zeros(taps.shape[::-1])
    np.add.at(joined, (np.arange(len(joined)), (taps - first).clip(0)), weights)
    return np.stack([first, np.maximum(last + 1, first)], 1), joined


def emit_resample(schedule: Schedule, x: View, axis: int, count: int, filters: Any) -> View:
    """Give an axis `count` outputs. `filters` are rising inputs and weights, as (tap, output)."""
    order = list(x.order)
    if math.prod(x.shape[a] for a in order[order.index(axis) + 1 :]) < WIDEST_VECTOR:
        order.insert(0, order.pop(order.index(axis)))  # the vectors run along the other axes
    place = order.index(axis)
    x = schedule.with_slack(schedule.contiguous(x.transpose(order)), 4 * WIDEST_VECTOR)
    outer, inner = x.shape[:place], x.shape[place + 1 :]
    result, length = schedule.new((*outer, count, *inner), FLOAT32), math.prod(inner)
    tables = derive(_spans, filters)
    spans, weights = (derive(itemgetter(index), tables) for index in (0, 1))
    _, taps = derive_sizes(np.shape, weights)
    step = native.ResampleStep(schedule.isa, spans, weights, taps, length)
    strides = [(4 * count * length, 4 * length), (4 * x.shape[place] * length, 0)]
    step.loop_over((math.prod(outer), count), strides)
    cycles = result.size * taps / 8
    schedule.emit(step, "resample_f32", result, x, cycles=cycles, takes_followers=True)
    return result.transpose(np.argsort(order).tolist())
