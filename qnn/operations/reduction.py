"""Reductions and running sums along axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.kernels.output import Quantization
from qnn.kernels.pooling.pooling import adaptive_axis, emit_pool
from qnn.kernels.reductions import lines
from qnn.kernels.reductions.quantized import emit_arg_max
from qnn.kernels.rows.maps import emit_floats
from qnn.operations.floating import FLOATS, NUMBERS, computing
from qnn.operations.record import (
    Operation,
    Role,
    same_shape,
    value_of,
)
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT64, View
from qnn.shapes.geometry import normal_axes, normal_axis
from qnn.shapes.types import TensorType


def lowest(dtype: DType) -> Any:
    """Return the value that never wins a maximum."""
    return -np.inf if dtype.kind == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def _highest(dtype: DType) -> Any:
    return np.inf if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max


def _sum(x: Array, axes: Shape) -> Any:
    # NumPy sums pairwise only along a contiguous axis; elsewhere float32 would lose digits.
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


def _mean(x: Array, axes: Shape) -> Any:
    return _sum(_real(x), axes) / np.prod([x.shape[axis] for axis in axes])


def mean(x: Array, axes: Shape) -> Array:
    """Average over `axes`, keeping them."""
    return np.asarray(_mean(x, axes), x.dtype)


def _max(x: Array, axes: Shape) -> Any:
    return x.max(axes, keepdims=True, initial=lowest(x.dtype))


def _real(x: Array) -> Array:
    """Return integers as floats, for results that fit the type although steps on the way do not."""
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _log_sum_exp(x: Array, axes: Shape) -> Any:
    x = _real(x)
    peak = np.nan_to_num(_max(x, axes), posinf=0, neginf=0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


def reduced_axes(rank: int, axes: Array | None, noop_with_empty_axes: int = 0) -> Shape:
    if axes is not None and axes.size:
        return normal_axes(axes, rank)
    return () if noop_with_empty_axes else tuple(range(rank))


def reduced_shape(shape: Shape, reduced: Shape, keepdims: int = 1) -> Shape:
    return tuple(
        1 if a in reduced else n for a, n in enumerate(shape) if keepdims or a not in reduced
    )


def _kept_axis(axis: int, reduced: Shape, keepdims: int) -> int | None:
    return None if axis in reduced else axis - (not keepdims) * sum(a < axis for a in reduced)


def emit_byte_reduction(
    schedule: Schedule, x: View, reduced: Shape, mean: Quantization | None
) -> View:
    """Return the mean of a quantized view, or else its maximum, with the axes kept."""
    shape = reduced_shape(x.shape, reduced)
    if not x.size:  # NaN becomes the zero point, and no maximum is the lowest value.
        blank = schedule.constant(np.array(mean.unsigned_zero_point if mean else 0, np.uint8))
        like = mean.new(schedule, ()) if mean else schedule.unsigned(x)
        return replace(like, buffer=blank.buffer, offset=0, shape=shape, strides=(0,) * len(shape))
    # Kept axes that lie inside the reduced ones in memory serve as the channels.
    innermost = min((abs(x.strides[axis]) for axis in reduced if x.shape[axis] > 1), default=0)
    kept = [axis for axis in x.order if axis not in reduced]
    inner = [axis for axis in kept if abs(x.strides[axis]) < innermost]
    groups = ([a for a in kept if a not in inner], [a for a in x.order if a in reduced], inner)
    source = x.transpose([axis for group in groups for axis in group])
    sizes = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    pooled = emit_pool(
        schedule, schedule.reshape(source, sizes), [adaptive_axis(sizes[1], 1)], mean
    )
    order = groups[0] + inner
    pooled = schedule.reshape(pooled, tuple(x.shape[axis] for axis in order))
    return schedule.reshape(pooled.transpose([order.index(axis) for axis in sorted(order)]), shape)


def _emit_log_sum(schedule: Schedule, x: View, axes: Shape) -> View:
    return emit_floats(schedule, "log", lines.emit_reduction(schedule, x, axes, "sum"))


_ON_PLAIN_VALUES: dict[str, tuple[Callable[[Schedule, View, Shape], View], str]] = {
    "ReduceL1": (functools.partial(lines.emit_length, p=1), FLOATS),
    "ReduceL2": (lines.emit_scaled_length, FLOATS),
    "ReduceLogSum": (_emit_log_sum, FLOATS),
    "ReduceLogSumExp": (lines.emit_log_sum_exp, FLOATS),
    "ReduceMax": (functools.partial(lines.emit_reduction, name="highest"), NUMBERS),
    "ReduceMean": (functools.partial(lines.emit_reduction, name="sum", mean=True), FLOATS),
    "ReduceMin": (functools.partial(lines.emit_reduction, name="lowest"), NUMBERS),
    "ReduceSum": (functools.partial(lines.emit_reduction, name="sum"), NUMBERS),
    "ReduceSumSquare": (functools.partial(lines.emit_reduction, name="sum_squares"), FLOATS),
}


def _prepare_plain(site: Site, x: Input, axes: Input | None = None, **attrs: int) -> Native:
    emit_kept, kinds = _ON_PLAIN_VALUES[site.node.op]

    def emit(
        schedule: Schedule, view: View, axes: Array | None, keepdims: int, noop_with_empty_axes: int
    ) -> View:
        reduced = tuple(sorted(reduced_axes(view.ndim, axes, noop_with_empty_axes)))
        shape = reduced_shape(view.shape, reduced, keepdims)
        if not view.size:  # What nothing reduces to depends on the type before widening.
            with np.errstate(all="ignore"):
                nothing = OPERATIONS[site.node.op].reference(np.empty(0, x.dtype), keepdims=0)
            return schedule.constant(nothing).broadcast_to(shape)
        return schedule.reshape(emit_kept(schedule, view, reduced), shape)

    return computing(emit, kinds)(site, x, axes, **attrs)


def _reduction(reduce: Callable[[Array, Shape], Any]) -> Operation:
    def reference(
        x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        reduced = reduced_axes(x.ndim, axes, noop_with_empty_axes)
        result = np.asarray(reduce(x, reduced)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(reduced)

    def shapes(x: TensorType, axes: Any = None, keepdims: int = 1, **attrs: int) -> Shape:
        return reduced_shape(x.shape, reduced_axes(x.ndim, value_of(axes), **attrs), keepdims)

    def kept(
        axis: int,
        index: int,
        result: Any,
        x: Any,
        axes: Any = None,
        keepdims: int = 1,
        **attrs: int,
    ) -> int | None:
        return (
            None
            if index
            else _kept_axis(axis, reduced_axes(x.ndim, value_of(axes), **attrs), keepdims)
        )

    def prepare(
        site: Site, x: Input, axes: Input | None = None, keepdims: int = 1, **attrs: int
    ) -> Native:
        held = x.quantization()
        mean = site.quantized_output() if reduce is _mean else None

        def emit(schedule: Schedule, x: View, axes: Array | None) -> View:
            reduced = reduced_axes(x.ndim, axes, **attrs)
            result = emit_byte_reduction(schedule, x, reduced, mean)
            return schedule.reshape(result, reduced_shape(x.shape, reduced, keepdims))

        return Native(emit, (x,), (axes,), mean or held)

    operation = Operation(reference, shapes, axes=kept, arguments=(1,))
    if reduce in (_mean, _max):
        return replace(
            operation, role=Role.MOVEMENT if reduce is _max else Role.AVERAGE, integer=prepare
        )
    return replace(operation, on_sizes=reference) if reduce is _product else operation


def _product(x: Array, axes: Shape) -> Any:
    return x.prod(axes, keepdims=True)


def _arg_reduction(find: Callable[..., Any]) -> Callable[..., Array]:
    def operation(
        x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        index = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - index if select_last_index else index, np.int64)

    return operation


def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    direction = -1 if reverse else 1
    sums = np.moveaxis(x, axis.item(), 0)[::direction].cumsum(0, x.dtype)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::direction], 0, axis.item())


_REDUCERS: dict[str, Callable[[Array, Shape], Any]] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.float64), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=_highest(x.dtype)),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def _summed_axes(along: int, index: int, result: Any, /, x: Any, axis: Any, **attrs: int) -> Any:
    return None if index or along == normal_axis(value_of(axis).item(), x.ndim) else along


def _index_shape(x: TensorType, axis: int = 0, keepdims: int = 1, **attrs: int) -> Shape:
    return reduced_shape(x.shape, (normal_axis(axis, x.ndim),), keepdims)


def _index_axes(
    along: int, index: int, result: Any, /, x: Any, axis: int = 0, keepdims: int = 1, **attrs: int
) -> int | None:
    return _kept_axis(along, (normal_axis(axis, x.ndim),), keepdims)


def _prepare_arg_max(
    site: Site, x: Input, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Native:
    if not x.is_bytes:
        x.quantization()
    if select_last_index:
        raise Unsupported("it selects the last index")

    def emit(schedule: Schedule, x: View) -> View:
        along = normal_axis(axis, x.ndim)
        return schedule.reshape(
            emit_arg_max(schedule, x, along), reduced_shape(x.shape, (along,), keepdims)
        )

    return Native(emit, (x,))


def _emit_index(
    schedule: Schedule, x: View, lowest: bool, axis: int, keepdims: int, select_last_index: int
) -> View:
    axis = normal_axis(axis, x.ndim)
    index = lines.emit_arg_extreme(schedule, x, axis, lowest=lowest, last=bool(select_last_index))
    return schedule.reshape(index, reduced_shape(x.shape, (axis,), keepdims))


def _emit_running_sum(
    schedule: Schedule, x: View, axis: Array, exclusive: int, reverse: int
) -> View:
    along = normal_axis(int(axis.item()), x.ndim)
    return lines.emit_running_sum(
        schedule, x, along, exclusive=bool(exclusive), reverse=bool(reverse)
    )


OPERATIONS = {
    **{
        name: replace(
            _reduction(reduce), floating=_prepare_plain if name in _ON_PLAIN_VALUES else None
        )
        for name, reduce in _REDUCERS.items()
    },
    "ArgMax": Operation(
        _arg_reduction(np.argmax),
        _index_shape,
        (INT64,),
        _index_axes,
        integer=_prepare_arg_max,
        floating=computing(functools.partial(_emit_index, lowest=False), NUMBERS, INT64),
    ),
    "ArgMin": Operation(
        _arg_reduction(np.argmin),
        _index_shape,
        (INT64,),
        _index_axes,
        floating=computing(functools.partial(_emit_index, lowest=True), NUMBERS, INT64),
    ),
    "CumSum": Operation(
        cumulative_sum,
        same_shape,
        axes=_summed_axes,
        arguments=(1,),
        floating=computing(_emit_running_sum, "fiu"),
    ),
}
