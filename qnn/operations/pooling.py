"""Pools over any number of spatial axes."""

import functools
import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.pooling.pooling import adaptive_axis, emit_float_pool, emit_pool, sliding_axes
from qnn.kernels.reductions.lines import emit_reduction
from qnn.operations.float_layers import float_type, in_float32
from qnn.operations.floating import computing
from qnn.operations.record import (
    Operation,
    Role,
    same_rank,
)
from qnn.operations.reduction import emit_byte_reduction, lowest, mean, reduced_shape
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.windows import channels_first, channels_last, patches
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT64, View
from qnn.shapes.geometry import (
    Ints,
    SlidingAttribute,
    Window,
    adaptive_bounds,
    integers,
    sliding_window,
    transposed_window,
)
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType

# Up to this many taps a pass for each beats NumPy's reduction over short strided axes.
_FEW_TAPS = 256


def _spatial_axes(x: Any) -> Shape:
    return tuple(range(2, x.ndim))


def _pool(x: Array, window: Window, combine: np.ufunc, fill: Any) -> Array:
    view = patches(x, window, fill)
    if math.prod(window.kernel) > _FEW_TAPS:
        check_result_shape((view.size,))
        taps = tuple(range(x.ndim - 1, view.ndim - 1))
        return channels_first(np.asarray(combine.reduce(view, taps)))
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
    **window_attrs: SlidingAttribute,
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
    x: Array, *, kernel_shape: Ints, count_include_pad: int = 0, **window_attrs: SlidingAttribute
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


def lp_pool(x: Array, *, kernel_shape: Ints, p: int = 2, **window_attrs: SlidingAttribute) -> Any:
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


def pool_window(sizes: Shape, attrs: dict[str, Any]) -> Window:
    own = ("count_include_pad", "num_outputs", "p", "storage_order")
    return sliding_window(sizes, **{key: value for key, value in attrs.items() if key not in own})


def _pooled_shape(x: TensorType, **attrs: Any) -> Shape:
    return x.shape[:2] + pool_window(x.shape[2:], attrs).output


def _supports_sliding(
    x: TensorType, *, kernel_shape: Ints, num_outputs: int = 1, **attrs: Any
) -> None:
    if len(kernel_shape) not in (1, 2):
        raise Unsupported(f"it has {len(kernel_shape)} spatial axes")
    if num_outputs > 1:
        raise Unsupported("it returns indices")


def _check_pixels(x: View) -> None:
    if x.ndim not in (3, 4) or 0 in x.shape[2:]:
        raise ValueError("it takes one or two spatial axes, with some pixels on each")


def _prepare_sliding(site: Site, x: Input, **attrs: Any) -> Native:
    averages = site.node.op == "AveragePool"
    held = None if x.is_bytes and not averages else x.quantization()
    output = site.quantized_output() if averages else None

    def emit(schedule: Schedule, x: View) -> View:
        _check_pixels(x)
        sizes = x.shape[2:]
        axes = sliding_axes(sizes, pool_window(sizes, attrs), attrs.get("count_include_pad", 0))
        return channels_first(emit_pool(schedule, channels_last(x), axes, output))

    return Native(emit, (x,), held=output or held)


def _supports_adaptive(x: TensorType, *, output_size: Ints) -> None:
    if len(output_size) not in (1, 2):
        raise Unsupported(f"it has {len(output_size)} spatial axes")


def _prepare_adaptive(site: Site, x: Input, *, output_size: Ints) -> Native:
    x.quantization()
    output = site.quantized_output()

    def emit(schedule: Schedule, x: View) -> View:
        _check_pixels(x)
        check_result_shape((*x.shape[:2], *output_size))
        axes = [adaptive_axis(*pair) for pair in zip(x.shape[2:], output_size, strict=True)]
        return channels_first(emit_pool(schedule, channels_last(x), axes, output))

    return Native(emit, (x,), held=output)


def _prepare_floating(site: Site, x: Input, num_outputs: int = 1, **attrs: Any) -> Native:
    if num_outputs > 1:
        raise Unsupported("it returns indices")
    op = site.node.op
    # Large windows that overlap share most of their rows' maxima.
    overlap = math.prod(attrs.get("kernel_shape", ())) / math.prod(attrs.get("strides") or ())
    by_axis = op == "MaxPool" and overlap > 9

    def emit(schedule: Schedule, x: View) -> View:
        if not (sizes := x.shape[2:]) or 0 in sizes:
            raise ValueError("it takes spatial axes with some pixels on each")
        if op == "AdaptiveAveragePool":
            check_result_shape((*x.shape[:2], *attrs["output_size"]))
            axes = [adaptive_axis(*pair) for pair in zip(sizes, attrs["output_size"], strict=True)]
        else:
            axes = sliding_axes(sizes, pool_window(sizes, attrs), attrs.get("count_include_pad", 0))
        y = emit_float_pool(schedule, channels_last(x), axes, op != "MaxPool", by_axis)
        return channels_first(y)

    return Native(in_float32(emit, float_type(x)), (x,))


def _global_shape(x: TensorType, **attrs: Any) -> Shape:
    return reduced_shape(x.shape, _spatial_axes(x))


def _prepare_global(site: Site, x: Input) -> Native:
    held = x.quantization()
    output = site.quantized_output() if site.node.op == "GlobalAveragePool" else None

    def emit(schedule: Schedule, x: View) -> View:
        return emit_byte_reduction(schedule, x, _spatial_axes(x), output)

    return Native(emit, (x,), held=output or held)


def _sample_or_channel(axis: int, index: int, /, *types: Any, **attrs: Any) -> int | None:
    return axis if axis < 2 else None


_Pool = functools.partial(Operation, axes=_sample_or_channel)
_SLIDING: dict[str, Any] = {
    "shapes": _pooled_shape,
    "supports": _supports_sliding,
    "integer": _prepare_sliding,
    "floating": _prepare_floating,
}
OPERATIONS = {
    "AdaptiveAveragePool": _Pool(
        adaptive_average_pool,
        lambda x, output_size: (*x.shape[:2], *output_size),
        role=Role.AVERAGE,
        supports=_supports_adaptive,
        integer=_prepare_adaptive,
        floating=_prepare_floating,
    ),
    "AveragePool": _Pool(average_pool, role=Role.AVERAGE, **_SLIDING),
    "GlobalAveragePool": _Pool(
        lambda x: mean(x, _spatial_axes(x)),
        _global_shape,
        role=Role.AVERAGE,
        integer=_prepare_global,
        floating=computing(lambda s, x: emit_reduction(s, x, _spatial_axes(x), "sum", mean=True)),
    ),
    "GlobalLpPool": _Pool(global_lp_pool, _global_shape),
    "GlobalMaxPool": _Pool(
        lambda x: x.max(_spatial_axes(x), keepdims=True),
        _global_shape,
        role=Role.MOVEMENT,
        integer=_prepare_global,
        floating=computing(lambda s, x: emit_reduction(s, x, _spatial_axes(x), "highest")),
    ),
    "LpPool": _Pool(lp_pool, _pooled_shape),
    "MaxPool": _Pool(
        max_pool, dtypes=(0, INT64), role=Role.MOVEMENT, commutes_with_rounding=True, **_SLIDING
    ),
    "MaxUnpool": Operation(max_unpool, same_rank),
}
