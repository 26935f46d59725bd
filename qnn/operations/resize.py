"""Resampling: Resize, one axis at a time, and GridSample."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations import geometry
from qnn.operations.geometry import Ints
from qnn.operations.limits import check_result_shape
from qnn.operations.windows import channels_first, channels_last

_RADII = {"linear": 1, "cubic": 2}


def _tap_weights(distance: Array, mode: str, a: float) -> Any:
    """Return the triangle filter, or Keys' cubic filter with parameter `a`."""
    d = np.abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _take(x: Array, indices: Array, axis: int) -> Array:
    """Gather along an axis and keep the memory order, which `np.take` would reset."""
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable").tolist()
    return x.transpose(order).take(indices, order.index(axis)).transpose(np.argsort(order))


def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    shape, factors = geometry.resize_target(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    crops = {}
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        bounds = roi.reshape(2, -1).T.tolist()
        crops = dict(zip(geometry.normal_axes(axes, x.ndim), bounds, strict=True))
    result = x if mode == "nearest" else x.astype(np.result_type(x, np.float32), copy=False)
    outside = np.zeros((), bool)
    for axis in sorted(range(x.ndim), key=factors.__getitem__):  # Shrink first: less to move.
        size, scale, crop = x.shape[axis], factors[axis], crops.get(axis, (0.0, 1.0))
        if scale == 1 and axis not in crops:
            continue
        along = (-1, *(1,) * (x.ndim - axis - 1))
        coordinates = geometry.resize_coordinates(
            size, shape[axis], scale, coordinate_transformation_mode, crop
        )
        if crops:
            outside = outside | ((coordinates < 0) | (coordinates > size - 1)).reshape(along)
        if mode == "nearest":
            result = _take(result, geometry.nearest_indices(coordinates, size, nearest_mode), axis)
            continue
        narrowing = min(scale, 1) if antialias else 1
        radius = math.ceil(_RADII[mode] / narrowing)
        taps = np.floor(coordinates).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
        weights = _tap_weights((taps - coordinates) * narrowing, mode, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < size)
        weights = (weights / weights.sum(0)).astype(result.dtype)
        terms = (
            _take(result, tap, axis) * weight.reshape(along)
            for tap, weight in zip(taps.clip(0, size - 1), weights, strict=True)
        )
        result = functools.reduce(np.add, terms)
    if crops:
        result = np.where(outside, extrapolation_value, result)
    if x.dtype.kind in "iu" and result.dtype.kind == "f":
        result = np.rint(result).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result.astype(x.dtype, copy=False)


def _reflect(position: Array, low: float, high: float) -> Any:
    span = high - low
    return high - np.abs((position - low) % (2 * span) - span) if span else position * 0 + low


def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    check_result_shape((*grid.shape[:-1], x.shape[1]))
    margin = 0 if align_corners else 0.5
    taps_by_axis = []
    for size, unit in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        low, high = -margin, size - 1 + margin
        position = (unit + 1) / 2 * (high - low) + low
        if mode == "nearest":
            taps = [(np.rint(position), np.ones_like(position))]
        else:
            points = (np.floor(position) + k for k in range(1 - _RADII[mode], _RADII[mode] + 1))
            taps = [(point, _tap_weights(point - position, mode, -0.75)) for point in points]
        if padding_mode == "zeros":
            taps = [(point, weight * ((point >= 0) & (point < size))) for point, weight in taps]
        elif padding_mode == "reflection":
            taps = [(np.rint(_reflect(point, low, high)), weight) for point, weight in taps]
        taps_by_axis.append([(p.clip(0, size - 1).astype(np.int64), w) for p, w in taps])
    images = np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2))
    result: Any = 0
    for corner in itertools.product(*taps_by_axis):
        indices, weights = zip(*corner, strict=True)
        result += channels_last(x)[(images, *indices)] * np.prod(weights, 0)[..., None]
    return channels_first(result.astype(x.dtype, copy=False))


OPERATIONS: dict[str, Callable[..., Any]] = {"GridSample": grid_sample, "Resize": resize}
