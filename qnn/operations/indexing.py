"""Gathers, scatters and selections."""

import functools
import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.copies import gather as steps
from qnn.kernels.reductions.lines import emit_top_indices
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.kernels.rows.maps import WORKING_TYPES, emit_cast, emit_where
from qnn.operations.floating import NUMBERS, common_type
from qnn.operations.record import Operation, all_axes_but, same_shape, sizes_in
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive
from qnn.runtime.view import FLOAT32, INT8, INT64, UINT8, View
from qnn.shapes.geometry import integers, normal_axis
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, unknown

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    axis = normal_axis(axis, x.ndim)
    check_result_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return np.take(x, indices, axis)


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    check_result_shape(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :])
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batches, *np.moveaxis(indices, -1, 0))]


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = x.copy()
    if reduction == "none":
        result[index] = updates
    elif reduction == "mean":
        counts = _scatter(np.ones(x.shape, np.int64), index, np.array(1), "add")
        sums = _scatter(x.astype(np.result_type(x, np.int64)), index, updates, "add")
        result[...] = sums / counts if x.dtype.kind == "f" else sums // counts
    else:
        _COMBINERS[reduction].at(result, index, updates)
    return result


def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _element_index(indices, axis), updates, reduction)


def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


def non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    result = x.copy()
    rows = np.moveaxis(result, (batch_axis, time_axis), (0, 1))
    for row, length in zip(rows, integers(lengths), strict=True):
        row[:length] = row[:length][::-1]
    return result


def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """The result is always sorted, and of equal values the earlier comes first."""
    count, axis = k.item(), normal_axis(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    indices = np.argsort(keys, axis, kind="stable").take(np.arange(count), axis)
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64)


def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    indices = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return values.take(order, axis or 0), *(index.astype(np.int64) for index in indices)


def _gathered_shape(x: TensorType, indices: TensorType, *, axis: int = 0) -> Shape:
    axis = normal_axis(axis, x.ndim)
    return x.shape[:axis] + indices.shape + x.shape[axis + 1 :]


def _gather_axes(
    along: int, index: int, result: TensorType, /, x: Any, indices: Any, *, axis: int = 0
) -> Any:
    axis = normal_axis(axis, x.ndim)
    if index:
        return axis + along
    return None if along == axis else along + (along > axis) * (indices.ndim - 1)


def _top_shape(x: TensorType, k: TensorType, *, axis: int = -1, **attrs: int) -> Shape:
    axis = normal_axis(axis, x.ndim)
    return (*x.shape[:axis], *integers(sizes_in(k)), *x.shape[axis + 1 :])


def _gathered_nd_shape(x: TensorType, indices: TensorType, *, batch_dims: int = 0) -> Shape:
    return indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :]


def _prepare_gather(site: Site, x: Input, indices: Input, *, axis: int = 0) -> Native:
    """Of a tensor that is held or stored as bytes, only what is taken is dequantized."""
    common_type("iu", indices)
    if x.rounded is not None and x.rounded[0].dtype in (UINT8, INT8):
        return _prepare_lookup(x, indices, normal_axis(axis, x.ndim))

    def emit(schedule: Schedule, x: View, indices: View) -> View:
        return emit_dequantize(
            schedule, steps.emit_gather(schedule, x, indices, normal_axis(axis, x.ndim))
        )

    return Native(emit, (x, indices))


def _prepare_lookup(x: Input, indices: Input, axis: int) -> Native:
    assert x.rounded is not None
    values, *parameters, scale_axis = x.rounded
    table, shape = np.ascontiguousarray(values), [1] * x.ndim
    if scale_axis is not None:
        shape[scale_axis] = x.shape[scale_axis]
    scale, zero_point = (
        np.broadcast_to(np.ravel(each), math.prod(shape)).astype(FLOAT32).reshape(shape)
        for each in parameters
    )
    constants = (table, scale, zero_point) if zero_point.any() else (table, scale)

    def emit(schedule: Schedule, indices: View) -> View:
        found = steps.emit_lookup(schedule, indices, axis, *map(schedule.constant, constants))
        return emit_cast(schedule, found, x.dtype)

    return Native(emit, (indices,))


def _prepare_gather_elements(site: Site, x: Input, indices: Input, *, axis: int = 0) -> Native:
    common_type("iu", indices)

    def emit(schedule: Schedule, x: View, indices: View) -> View:
        return steps.emit_gather_elements(schedule, x, indices, normal_axis(axis, x.ndim))

    return Native(emit, (x, indices))


def _prepare_gather_nd(site: Site, x: Input, indices: Input, *, batch_dims: int = 0) -> Native:
    common_type("iu", indices)
    return Native(functools.partial(steps.emit_gather_nd, batch_dims=batch_dims), (x, indices))


def _prepare_scatter(
    site: Site, x: Input, indices: Input, updates: Input, *, axis: int = 0, reduction: str = "none"
) -> Native:
    common_type("iu", indices)
    if x.dtype != updates.dtype:
        raise Unsupported(f"it writes {updates.dtype} to {x.dtype}")
    if reduction != "none" and (reduction, x.dtype) != ("add", FLOAT32):
        raise Unsupported(f"its reduction is {reduction} of {x.dtype}")

    def emit(schedule: Schedule, x: View, indices: View, updates: View) -> View:
        if x.flipped != updates.flipped:
            x, updates = schedule.unsigned(x), schedule.unsigned(updates)
        if site.node.op == "ScatterND":
            return steps.emit_scatter_nd(schedule, x, indices, updates, reduction)
        along = normal_axis(axis, x.ndim)
        return steps.emit_scatter_elements(schedule, x, indices, updates, along, reduction)

    return Native(emit, (x, indices, updates))


def _prepare_top_k(
    site: Site, x: Input, k: Input, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Native:
    if (working := WORKING_TYPES[common_type(NUMBERS, x)]) == INT64:
        raise Unsupported(f"its input {x.name!r} is int64")

    def emit(schedule: Schedule, x: View, k: Array) -> tuple[View, View]:
        along, keys = normal_axis(axis, x.ndim), emit_cast(schedule, x, working)
        indices = emit_top_indices(schedule, keys, along, k.item(), lowest=not largest)
        return steps.emit_gather_elements(schedule, x, indices, along), indices

    return Native(emit, (x,), (k,))


def _prepare_trilu(site: Site, x: Input, k: Input | None = None, *, upper: int = 1) -> Native:
    common_type(NUMBERS, x)

    def kept(rows: int, columns: int, diagonal: int) -> Array:
        return trilu(np.ones((rows, columns), bool), np.array(diagonal), upper=upper)

    def emit(schedule: Schedule, x: View, k: Array | None) -> View:
        mask = schedule.constant(derive(kept, *x.shape[-2:], 0 if k is None else k.item()))
        return emit_where(schedule, mask, x, schedule.constant(np.zeros((), x.dtype)))

    return Native(emit, (x,), (k,))


OPERATIONS = {
    "ReverseSequence": Operation(reverse_sequence, same_shape),
    "ScatterElements": Operation(scatter_elements, same_shape, floating=_prepare_scatter),
    "ScatterND": Operation(scatter_nd, same_shape, floating=_prepare_scatter),
    "Trilu": Operation(trilu, same_shape, arguments=(1,), widens=False, floating=_prepare_trilu),
    "Compress": Operation(compress),
    "Gather": Operation(
        gather,
        _gathered_shape,
        axes=_gather_axes,
        widens=False,
        on_sizes=lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
        integer=_prepare_gather,
    ),
    "GatherElements": Operation(
        lambda x, indices, *, axis=0: x[_element_index(indices, axis)],
        lambda x, indices, axis=0: indices.shape,
        floating=_prepare_gather_elements,
    ),
    "GatherND": Operation(gather_nd, _gathered_nd_shape, floating=_prepare_gather_nd),
    "NonZero": Operation(non_zero, lambda x: (x.ndim, unknown()), (INT64,)),
    "TopK": Operation(
        top_k, _top_shape, (0, INT64), all_axes_but(-1), arguments=(1,), floating=_prepare_top_k
    ),
    "Unique": Operation(unique, dtypes=(0, INT64)),
}
