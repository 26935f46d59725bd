"""Reductions and running sums along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.operations.geometry import normal_axes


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


def _reduction(reduce: Callable[[Array, Shape], Any]) -> Callable[..., Array]:
    def operation(
        x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        if axes is not None and axes.size:
            reduced = normal_axes(axes, x.ndim)
        else:
            reduced = () if noop_with_empty_axes else tuple(range(x.ndim))
        result = np.asarray(reduce(x, reduced)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(reduced)

    return operation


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
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(reduce) for name, reduce in _REDUCERS.items()},
    "ArgMax": _arg_reduction(np.argmax),
    "ArgMin": _arg_reduction(np.argmin),
    "CumSum": cumulative_sum,
}
