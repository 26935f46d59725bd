"""Resampling: Resize, one axis at a time, and GridSample."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.output import Quantization
from qnn.kernels.resize.frames import cubic_weights
from qnn.kernels.resize.grids import emit_grid_sample
from qnn.kernels.resize.resize import emit_resample, emit_resize
from qnn.operations.float_layers import float_type, in_float32
from qnn.operations.record import Operation, Role, or_same_rank, sizes_in, value_of
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.windows import channels_first, channels_last
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive
from qnn.runtime.view import View
from qnn.shapes import geometry
from qnn.shapes.geometry import Ints
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType

_RADII = {"linear": 1, "cubic": 2}


def _tap_weights(distance: Array, mode: str, a: float) -> Any:
    """Return the triangle filter, or Keys' cubic filter with parameter `a`."""
    return np.maximum(1 - np.abs(distance), 0) if mode == "linear" else cubic_weights(distance, a)


def _filters(
    coordinates: Array,
    size: int,
    scale: float,
    mode: str,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    **other_attrs: Any,
) -> tuple[Array, Array]:
    """Return which inputs the outputs along an axis read, and their weights, as (tap, output)."""
    narrowing = min(scale, 1) if antialias else 1
    radius = math.ceil(_RADII[mode] / narrowing)
    taps = np.floor(coordinates).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    weights = _tap_weights((taps - coordinates) * narrowing, mode, cubic_coeff_a)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < size)
    return taps.clip(0, size - 1), weights / functools.reduce(np.add, weights)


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
        taps, weights = _filters(
            coordinates, size, scale, mode, antialias, cubic_coeff_a, exclude_outside
        )
        terms = (
            _take(result, tap, axis) * weight.reshape(along)
            for tap, weight in zip(taps, weights.astype(result.dtype), strict=True)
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
    return channels_first(np.asarray(result, x.dtype))


def _target(
    x: Any, scales: Any, sizes: Any, attrs: dict[str, Any]
) -> tuple[Shape, tuple[float, ...]]:
    policy = attrs.get("keep_aspect_ratio_policy", "stretch")
    return geometry.resize_target(x.shape, scales, sizes, attrs.get("axes"), policy)


def _resized_shape(
    x: TensorType, roi: Any = None, scales: Any = None, sizes: Any = None, **attrs: Any
) -> Shape:
    return _target(x, value_of(scales), sizes and sizes_in(sizes), attrs)[0]


def _resize_axes(
    axis: int, index: int, result: TensorType, /, x: TensorType, *others: Any, **attrs: Any
) -> int | None:
    """An unknown size stays the same only under a scale of exactly 1."""
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    along = geometry.normal_axes(attrs.get("axes"), x.ndim)[axis] if index else axis
    return along if not crops and result.shape[along] == x.shape[along] else None


def _supports(
    x: TensorType,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    **attrs: Any,
) -> None:
    if mode not in ("nearest", "linear"):
        raise Unsupported(f"its mode is {mode}")
    if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("it crops")
    if mode == "linear" and attrs.get("antialias"):
        factors = scales and scales.value
        if factors is None or not factors.size or factors.min() < 1:
            raise Unsupported("it may shrink with antialiasing")


def _positions(size: int, count: int, factor: float, attrs: dict[str, Any]) -> Array:
    """Return where each output lies within an axis."""
    if factor == 1:
        return np.arange(size)
    transformation = attrs.get("coordinate_transformation_mode", "half_pixel")
    found = geometry.resize_coordinates(size, count, factor, transformation)
    if attrs.get("mode") == "linear":
        return found.clip(0, size - 1)
    return geometry.nearest_indices(found, size, attrs.get("nearest_mode", "round_prefer_floor"))


def _passes(x: View, factors: tuple[float, ...], named: Ints | None) -> list[list[list[int]]]:
    """Group the axes of `x` as (n, h, w, c), for each pass over one or two of those that change."""
    changed = [axis for axis, factor in enumerate(factors) if factor != 1]
    if tuple(named or ()) == tuple(range(2, x.ndim)) and x.ndim in (3, 4):
        return [[[0], [*range(2, x.ndim - 1)], [x.ndim - 1], [1]]]
    passes = []
    for start in range(0, len(changed) or 1, 2):
        own = changed[start : start + 2]
        kept = [axis for axis in x.order if axis not in own]
        # An axis of size 1 says nothing by its stride, and would make the worst channels.
        channels = sorted(kept, key=lambda axis: bool(x.shape[axis] > 1))[-1:]
        passes.append([[a for a in kept if a not in channels], own[:-1], own[-1:], channels])
    return passes


def emit_passes(
    schedule: Schedule,
    x: View,
    scales: Array | None,
    sizes: Array | None,
    attrs: dict[str, Any],
    resample: Callable[[View, list[Any], Shape], View],
) -> View:
    """Resize by `resample(image, positions, counts)`, which takes (n, h, w, c)."""
    shape, factors = _target(x, scales, sizes, attrs)
    if not x.size and 0 not in shape:
        raise ValueError("it has no pixels to resize")
    for groups in _passes(x, factors, attrs.get("axes")):
        order = [axis for group in groups for axis in group]
        image = schedule.reshape(
            x.transpose(order), tuple(math.prod(x.shape[a] for a in g) for g in groups)
        )
        lines = [
            (x.shape[g[0]], shape[g[0]], factors[g[0]]) if g else (1, 1, 1) for g in groups[1:3]
        ]
        positions = [derive(_positions, *line, attrs) for line in lines]
        image = resample(image, positions, tuple(count for _, count, _ in lines))
        resized = tuple((shape if a in groups[1] + groups[2] else x.shape)[a] for a in order)
        x = schedule.reshape(image, resized).transpose(np.argsort(order).tolist())
    return x


def _prepare(
    site: Site,
    x: Input,
    roi: Any = None,
    scales: Input | None = None,
    sizes: Input | None = None,
    **attrs: Any,
) -> Native:
    held = None if x.is_bytes else x.quantization()
    if held and attrs.get("mode") == "linear":
        held = site.quantized_output()
    output = held or Quantization(1.0, 0, x.dtype)

    def emit(schedule: Schedule, x: View, scales: Array | None, sizes: Array | None) -> View:
        resample = functools.partial(emit_resize, schedule, output=output)
        result = emit_passes(
            schedule, x if held else x.quantized(1.0), scales, sizes, attrs, resample
        )
        return result if held else result.quantized(None)

    return Native(emit, (x,), (scales, sizes), held)


def _axis_filters(size: int, count: int, factor: float, attrs: dict[str, Any]) -> Any:
    transformation = attrs.get("coordinate_transformation_mode", "half_pixel")
    found = geometry.resize_coordinates(size, count, factor, transformation)
    return _filters(found, size, factor, **attrs)


def _emit_filtered(
    schedule: Schedule, x: View, scales: Array | None, sizes: Array | None, attrs: dict[str, Any]
) -> View:
    shape, factors = _target(x, scales, sizes, attrs)
    if 0 in shape:
        return schedule.new(shape, x.dtype)
    if not x.size:
        raise ValueError("it has no pixels to resize")
    for axis in (axis for axis, factor in enumerate(factors) if factor != 1):
        filters = derive(_axis_filters, x.shape[axis], shape[axis], factors[axis], attrs)
        x = emit_resample(schedule, x, axis, shape[axis], filters)
    return x


def _prepare_floating(
    site: Site,
    x: Input,
    roi: Any = None,
    scales: Input | None = None,
    sizes: Input | None = None,
    **attrs: Any,
) -> Native:
    mode = attrs.get("mode", "nearest")
    if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("it crops")
    if mode not in ("nearest", *_RADII):
        raise Unsupported(f"its mode is {mode}")

    def emit(schedule: Schedule, x: View, scales: Array | None, sizes: Array | None) -> View:
        if mode == "cubic" or (mode == "linear" and attrs.get("antialias")):
            return _emit_filtered(schedule, x, scales, sizes, attrs)
        resample = functools.partial(emit_resize, schedule)
        return emit_passes(schedule, x, scales, sizes, attrs, resample)

    return Native(in_float32(emit, float_type(x)), (x,), (scales, sizes))


def _prepare_grid(
    site: Site,
    x: Input,
    grid: Input,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Native:
    if mode not in ("linear", "nearest") or padding_mode not in ("zeros", "border"):
        raise Unsupported(f"its modes are {mode} and {padding_mode}")

    def emit(schedule: Schedule, x: View, grid: View) -> View:
        options = (0 if align_corners else 0.5, mode, padding_mode)
        return channels_first(emit_grid_sample(schedule, channels_last(x), grid, *options))

    return Native(in_float32(emit, float_type(x, grid)), (x, grid))


OPERATIONS = {
    "GridSample": Operation(
        grid_sample, lambda x, grid, **attrs: x.shape[:2] + grid.shape[1:-1], floating=_prepare_grid
    ),
    "Resize": Operation(
        resize,
        or_same_rank(_resized_shape),
        axes=_resize_axes,
        role=lambda mode="nearest", **attrs: Role.MOVEMENT if mode == "nearest" else Role.AVERAGE,
        arguments=(1, 2, 3),
        widens=False,
        supports=_supports,
        integer=_prepare,
        floating=_prepare_floating,
    ),
}
