"""Operations that make a tensor: from a shape, another type, or copies of another tensor."""

import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.copies.movement import emit_tile
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.kernels.rows.maps import emit_cast, emit_where
from qnn.operations.dtypes import DTYPES
from qnn.operations.floating import NUMBERS, common_type, prepare_cast
from qnn.operations.record import Operation, broadcast_axes, same_shape, sizes_in, value_of
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.tables import prepare_pixels
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT64, View
from qnn.shapes.geometry import integers, normal_axis
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import MOST_SIZES, TensorType, unknown


def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def constant_of_shape(shape: Array, value: Array | None = None) -> Array:
    """ONNX's `value` attribute is an array, so here it is an input."""
    fill = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(fill, check_result_shape(integers(shape)))


def range_(start: Array, limit: Array, delta: Array) -> Array:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    check_result_shape((count,))
    return np.asarray(start.item() + np.arange(count) * delta.item(), start.dtype)


def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k).astype(x.dtype if dtype is None else DTYPES[dtype])


def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Any:
    count, axis = int(depth.item()), normal_axis(axis, indices.ndim + 1)
    check_result_shape((*indices.shape, count))
    positions = indices.astype(np.int64)[..., None]
    hot = np.where(positions < 0, positions + count, positions) == np.arange(count)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


def cast(x: Array, *, to: int) -> Array:
    return x.astype(DTYPES[to], copy=False)


def tile(x: Array, repeats: Array) -> Array:
    counts = integers(repeats)
    check_result_shape([size * count for size, count in zip(x.shape, counts, strict=True)])
    return np.tile(x, counts)


def _sizes_of(x: TensorType, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], object)


def _filled_with_sizes(shape: Array, value: Array) -> Array:
    if math.prod(map(int, shape)) > MOST_SIZES:
        raise LookupError("it is too long to hold sizes")
    return constant_of_shape(shape, value)


def _cast_sizes(x: Array, *, to: int) -> Array:
    if DTYPES[to].itemsize < 4:
        raise LookupError("it may change the values")
    return x * 1  # which turns truth values into numbers


def _tiled_shape(x: TensorType, repeats: TensorType) -> Shape:
    return tuple(size * count for size, count in zip(x.shape, sizes_in(repeats), strict=True))


def _tile_axes(axis: int, index: int, result: TensorType, /, x: Any, repeats: Any) -> int | None:
    return axis if index or value_of(repeats)[axis] == 1 else None


def _one_hot_shape(indices: TensorType, *others: TensorType, axis: int = -1) -> Shape:
    axis = normal_axis(axis, indices.ndim + 1)
    return (*indices.shape[:axis], unknown(), *indices.shape[axis:])


def _prepare_tile(site: Site, x: Input, repeats: Input) -> Native:
    return Native(
        lambda schedule, x, counts: emit_tile(schedule, x, integers(counts)), (x,), (repeats,)
    )


def _prepare_one_hot(
    site: Site, indices: Input, depth: Input, values: Input, axis: int = -1
) -> Native:
    common_type(NUMBERS, indices)
    if (count := depth.real()) is None:
        raise Unsupported("its depth is not a constant")
    (length,) = check_result_shape([int(count.item())])
    classes = np.arange(length)

    def emit(schedule: Schedule, indices: View, values: View) -> View:
        along, whole = normal_axis(axis, indices.ndim + 1), emit_cast(schedule, indices, INT64)
        negative = emit_binary(schedule, "less", whole, 0)
        whole = emit_where(schedule, negative, emit_binary(schedule, "add", whole, length), whole)
        hot = emit_binary(
            schedule,
            "equal",
            schedule.reshape(whole, (*whole.shape, 1)),
            schedule.constant(classes),
        )
        off, on = (schedule.reshape(values[(slice(i, i + 1),)], ()) for i in (0, 1))
        return emit_where(schedule, hot, on, off).transpose(
            (*range(along), -1, *range(along, indices.ndim))
        )

    return Native(emit, (indices, values))


OPERATIONS = {
    "Cast": Operation(
        cast,
        same_shape,
        lambda x, to: DTYPES[to],
        broadcast_axes,
        on_sizes=_cast_sizes,
        widens=False,
        integer=prepare_pixels,
        floating=lambda site, x, to: prepare_cast(x, DTYPES[to]),
    ),
    "CastLike": Operation(
        lambda x, like: x.astype(like.dtype, copy=False),
        same_shape,
        (1,),
        widens=False,
        floating=lambda site, x, like: prepare_cast(x, like.dtype),
    ),
    "ConstantOfShape": Operation(
        constant_of_shape,
        lambda shape, value=None: integers(sizes_in(shape)),
        lambda shape, value=None: value.dtype if value else FLOAT32,
        lambda axis, *types: axis,
        arguments=(0,),
        on_sizes=_filled_with_sizes,
    ),
    "EyeLike": Operation(
        eye_like,
        same_shape,
        lambda x, dtype=None, k=0: x.dtype if dtype is None else DTYPES[dtype],
        widens=False,
    ),
    "OneHot": Operation(
        one_hot,
        _one_hot_shape,
        (2,),
        widens=False,
        floating=_prepare_one_hot,
    ),
    "Range": Operation(range_, lambda *bounds: (unknown(),)),
    "Shape": Operation(
        shape_of,
        lambda x, **attrs: _sizes_of(x, **attrs).shape if x.dims is not None else (unknown(),),
        (INT64,),
        on_sizes=_sizes_of,
        widens=False,
    ),
    "Size": Operation(
        lambda x: np.array(math.prod(x.shape), np.int64),
        lambda x: (),
        (INT64,),
        on_sizes=lambda x: x.size,
        widens=False,
    ),
    "Tile": Operation(
        tile,
        _tiled_shape,
        axes=_tile_axes,
        arguments=(1,),
        widens=False,
        floating=_prepare_tile,
    ),
}
