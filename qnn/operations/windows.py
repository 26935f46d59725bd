"""The channels-last sliding windows under convolutions and pools."""

from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qnn.arrays import Array
from qnn.runtime.view import View
from qnn.shapes.geometry import Window
from qnn.shapes.limits import check_result_shape

Movable = TypeVar("Movable", Array, View)


def channels_last(x: Movable) -> Movable:
    return x.transpose((0, *range(2, x.ndim), 1))


def channels_first(x: Movable) -> Movable:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))


def patches(x: Array, window: Window, fill: Any = 0) -> Array:
    """Pad (batch, channels, *sizes) with `fill`; view as (batch, *output, *kernel, channels)."""
    batch, channels, *sizes = x.shape
    extents, inside = [], []
    for axis, (size, (before, _)) in enumerate(zip(sizes, window.pads, strict=True)):
        reach = (window.output[axis] - 1) * window.strides[axis] + window.spans[axis]
        extents.append(max(reach, before + size))
        inside.append(slice(before, before + size))
    if extents == sizes:
        padded = np.ascontiguousarray(channels_last(x))
    else:
        padded = np.full(check_result_shape((batch, *extents, channels)), fill, x.dtype)
        padded[(slice(None), *inside)] = channels_last(x)
    spatial = tuple(range(1, x.ndim - 1))
    view: Array = sliding_window_view(padded, window.spans, spatial)
    starts = (
        slice(0, count * stride, stride)
        for count, stride in zip(window.output, window.strides, strict=True)
    )
    taps = (slice(None, None, dilation) for dilation in window.dilations)
    return np.moveaxis(view[(slice(None), *starts, slice(None), *taps)], x.ndim - 1, -1)
