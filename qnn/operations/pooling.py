"""Pools over any number of spatial axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.operations.geometry import (
    Ints,
    Window,
    adaptive_bounds,
    integers,
    sliding_window,
    transposed_window,
)
from qnn.operations.limits import check_result_shape
from qnn.operations.reduction import lowest, mean
from qnn.operations.windows import channels_first, patches

# Up to this many taps a pass for each beats NumPy's reduction over short strided axes.
_FEW_TAPS = 256


def _spatial_axes(x: Array) -> Shape:
    return tuple(range(2, x.ndim))


def _pool(x: Array, window: Window, combine: np.ufunc, fill: Any) -> Array:
    view = patches(x, window, fill)
    if math.prod(window.kernel) > _FEW_TAPS:
        check_result_shape((view.size,))
        return channels_first(combine.reduce(view, tuple(range(x.ndim - 1, view.ndim - 1))))
    first, *rest = (view[(..., *tap, slice(None))] for tap in np.ndindex(*window.kernel))
    result = first.copy()
    for tap in rest:
        combine(result, tap, out=result)
    return channels_first(result)


def _indices_of(maxima: Array, x: Array, window: Window, storage_order: int) -> Array:
    positions = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if storage_order:
        reverse = (0, 1, *_spatial_axes(x)[::-1])
        positions = positions.reshape(x.transpose(reverse).shape).transpose(reverse)
    values, places = patches(x, window), patches(positions, window, -1)
    result = np.full(maxima.shape, -1, np.int64)
    for tap in np.ndindex(*window.kernel):
        index = (..., *tap, slice(None))
        found = (result < 0) & (channels_first(values[index]) == maxima)
        np.copyto(result, channels_first(places[index]), where=found)
    return result


def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    storage_order: int = 0,
    num_outputs: int = 1,
    **window_attrs: Any,
) -> Array | tuple[Array, Array]:
    window = sliding_window(x.shape[2:], kernel_shape, **window_attrs)
    maxima = _pool(x, window, np.maximum, lowest(x.dtype))
    return maxima if num_outputs == 1 else (maxima, _indices_of(maxima, x, window, storage_order))


def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Array:
    sizes = transposed_window(x.shape[2:], kernel_shape, strides=strides, pads=pads).output
    shape = x.shape[:2] + sizes if output_shape is None else integers(output_shape)
    result = np.zeros(check_result_shape(shape), x.dtype)
    result.put(indices, x)
    return result


def average_pool(
    x: Array, *, kernel_shape: Ints, count_include_pad: int = 0, **window_attrs: Any
) -> Array:
    window = sliding_window(x.shape[2:], kernel_shape, **window_attrs)
    sums = _pool(x, window, np.add, 0)
    counts = np.ones((), sums.dtype)
    for axis, (size, (before, after)) in enumerate(zip(x.shape[2:], window.pads, strict=True)):
        starts = np.arange(window.output[axis]) * window.strides[axis] - before
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        low, high = (-before, size + after) if count_include_pad else (0, size)
        counts = np.multiply.outer(counts, ((low <= taps) & (taps < high)).sum(1, sums.dtype))
    return np.asarray(sums / np.maximum(counts, 1), x.dtype)


def lp_pool(x: Array, *, kernel_shape: Ints, p: int = 2, **window_attrs: Any) -> Any:
    window = sliding_window(x.shape[2:], kernel_shape, **window_attrs)
    return _pool(np.abs(x) ** p, window, np.add, 0) ** (1 / p)


def global_lp_pool(x: Array, *, p: int = 2) -> Any:
    return (np.abs(x) ** p).sum(_spatial_axes(x), keepdims=True) ** (1 / p)


def adaptive_average_pool(x: Array, *, output_size: Ints) -> Array:
    check_result_shape((*x.shape[:2], *output_size))
    for axis, count in zip(_spatial_axes(x), output_size, strict=True):
        windows = (slice(*bounds) for bounds in adaptive_bounds(x.shape[axis], count))
        whole = (slice(None),) * axis
        x = np.concatenate([mean(x[(*whole, window)], (axis,)) for window in windows], axis)
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    "AdaptiveAveragePool": adaptive_average_pool,
    "AveragePool": average_pool,
    "GlobalAveragePool": lambda x: mean(x, _spatial_axes(x)),
    "GlobalLpPool": global_lp_pool,
    "GlobalMaxPool": lambda x: x.max(_spatial_axes(x), keepdims=True),
    "LpPool": lp_pool,
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
}
