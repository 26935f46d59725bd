"""Operations that make a tensor: from a shape, another type, or copies of other tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations.dtypes import DTYPES
from qnn.operations.geometry import integers, normal_axis, pad_pairs
from qnn.operations.limits import check_result_shape


def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def require(value: Array, condition: Array, *, message: str) -> Array:
    if not condition.all():
        raise ValueError(message)
    return value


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


def concat(first: Array, *rest: Array, axis: int) -> Array:
    check_result_shape((first.size + sum(part.size for part in rest),))
    return np.concatenate((first, *rest), axis)


def tile(x: Array, repeats: Array) -> Array:
    counts = integers(repeats)
    check_result_shape([size * count for size, count in zip(x.shape, counts, strict=True)])
    return np.tile(x, counts)


def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Array:
    pairs = list(zip(x.shape, pad_pairs(pads, x.ndim, axes), strict=True))
    shape = check_result_shape([size + sum(pair) for size, pair in pairs])
    x = x[
        tuple(
            slice(max(-before, 0), max(size + min(after, 0), 0)) for size, (before, after) in pairs
        )
    ]
    widths = [(max(before, 0), max(after, 0)) for _, (before, after) in pairs]
    if mode == "constant":
        result = np.full_like(x, 0 if value is None else value.item(), shape=shape)
        inside = (slice(w[0], w[0] + size) for w, size in zip(widths, x.shape, strict=True))
        result[tuple(inside)] = x
        return result
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"mode is {mode!r}; use constant, edge, reflect, symmetric or wrap")
    return np.asarray(np.pad(x, widths, mode))  # type: ignore[call-overload]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Cast": cast,
    "CastLike": lambda x, like: x.astype(like.dtype, copy=False),
    "Concat": concat,
    "ConstantOfShape": constant_of_shape,
    "EyeLike": eye_like,
    "OneHot": one_hot,
    "Pad": pad,
    "Range": range_,
    "Require": require,
    "Shape": shape_of,
    "Size": lambda x: np.array(math.prod(x.shape), np.int64),
    "Tile": tile,
}
