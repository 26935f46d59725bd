"""QTensor: integers with the scale and zero point that say which real numbers they stand for."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn.arrays import Array, DType, Shape, check_shape
from qnn.kernels.rows.conversion import AFFINE, CHANNEL, emit_conversion
from qnn.runtime import native, settings
from qnn.runtime.cache import Binder, ProgramCache
from qnn.runtime.link import Template
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8

SHORTEST_ROW = 8  # elements that are worth a kernel call of their own
_BYTE_RANGES = {UINT8: range(256), INT8: range(-128, 128)}
_programs, _binder = ProgramCache[native.Program](1 << 20), Binder([])


def check_dtype(dtype: DTypeLike, name: str, allowed: tuple[DType, ...] = (UINT8, INT8)) -> DType:
    try:
        found = None if dtype is None else np.dtype(dtype)  # NumPy takes None for float64
    except TypeError:
        found = None
    if found is None or found not in allowed:
        given = repr(dtype) if found is None else found
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {given}")
    return found


def _numbers(value: ArrayLike, name: str, channels: int | None) -> Array:
    """Return one number, or one for each channel."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, got {value!r}")
    if array.size == 1:
        return array.reshape(()) if channels is None else np.full(channels, array.item())
    if array.shape != (channels,):
        wanted = "one number" if channels is None else f"{channels} numbers, one for each channel"
        raise ValueError(f"{name} must be {wanted}, got shape {array.shape}")
    return array


def check_scale(scale: ArrayLike, name: str, channels: int | None = None) -> Any:
    """Return a float, or a float32 array if there are `channels`, rounded to float32."""
    if channels is None and isinstance(scale, float | np.float32) and 1e-30 < scale < 1e30:
        return float(np.float32(scale))  # the usual case, without the cost of arrays
    with np.errstate(over="ignore"):
        rounded = _numbers(scale, name, channels).astype(np.float32)
    if (bad := ~((rounded > 0) & (rounded < np.inf))).any():
        found = scale if channels is None else rounded[bad][0]
        raise ValueError(f"{name} must be positive and finite in float32, got {found}")
    return float(rounded) if channels is None else rounded


def check_zero_point(value: ArrayLike, name: str, dtype: DType, channels: int | None = None) -> Any:
    """Return an int, or an array if there are `channels`; only those may be fractional."""
    if channels is None and type(value) is int and value in _BYTE_RANGES.get(dtype, ()):
        return value
    array, limits = _numbers(value, name, channels), np.iinfo(dtype)
    whole = bool((array == np.rint(array)).all())
    if channels is not None and not whole and np.isfinite(array).all():
        return array.astype(np.float32)
    if not whole or ((array < limits.min) | (array > limits.max)).any():
        raise ValueError(
            f"{name} must be an integer from {limits.min} to {limits.max} for {dtype}, got {array}"
        )
    return int(array) if channels is None else array.astype(np.int32)


class QTensor:
    """`real = scale * (values - zero_point)`, per tensor or for each index along `axis`.

    `values` is a uint8, int8 or int32 array with any strides, and is not copied.
    """

    __slots__ = ("__weakref__", "axis", "scale", "values", "zero_point")
    values: Array
    scale: Any
    zero_point: Any
    axis: int | None

    def __init__(
        self, values: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, axis: int | None = None
    ) -> None:
        self.values = np.asarray(values)
        check_dtype(self.values.dtype, "the dtype of values", (UINT8, INT8, INT32))
        self.axis, channels = None, None
        if axis is None and not isinstance(scale, float) and np.size(scale) > 1:
            raise ValueError(f"scale must be one number without an axis, got {np.size(scale)}")
        if axis is not None:
            if not -self.ndim <= operator.index(axis) < self.ndim:
                raise ValueError(f"axis must index {self.ndim} dimensions, got {axis}")
            self.axis, channels = int(axis) % self.ndim, self.shape[axis]
        self.scale = check_scale(scale, "scale", channels)
        self.zero_point = check_zero_point(zero_point, "zero_point", self.dtype, channels)

    @classmethod
    def _trusted(cls, values: Array, scale: Any, zero_point: Any, axis: int | None) -> "QTensor":
        """Wrap what has been checked before; checking takes longer than a small operator."""
        tensor = cls.__new__(cls)
        tensor.values, tensor.scale, tensor.zero_point = values, scale, zero_point
        tensor.axis = axis
        return tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def dequantize(self) -> Array:
        # The attributes can be reassigned, and the kernels trust what they are given.
        checked = QTensor(self.values, self.scale, self.zero_point, self.axis)
        return _convert(checked.values, checked, FLOAT32)

    def transpose(self, *axes: Any) -> "QTensor":
        """Return a view with the axes permuted, as `numpy.ndarray.transpose` does."""
        values, axis = self.values.transpose(*axes), self.axis
        if axis is not None:
            marker = np.empty([1 + (index == axis) for index in range(self.ndim)])
            axis = marker.transpose(*axes).shape.index(2)
        return QTensor._trusted(values, self.scale, self.zero_point, axis)

    def astype(self, dtype: DTypeLike) -> "QTensor":
        """Return the same real numbers as uint8 or int8: values and zero point shift by 128."""
        if np.dtype(dtype) == self.dtype:
            return self
        dtype = check_dtype(dtype, "dtype")
        check_dtype(self.dtype, "a tensor that changes its dtype")
        values = np.asarray(self.values.view(UINT8) ^ np.uint8(128)).view(dtype)
        shift = 128 if dtype == UINT8 else -128
        return QTensor._trusted(values, self.scale, self.zero_point + shift, self.axis)

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self.values, self.scale, self.zero_point, self.axis)

    def __repr__(self) -> str:
        axis = "" if self.axis is None else f", axis={self.axis}"
        return f"QTensor({self.values!r}, scale={self.scale}, zero_point={self.zero_point}{axis})"


def as_float32(x: ArrayLike, name: str) -> Array:
    array = np.asarray(x)
    if array.dtype.kind not in "fiub":
        found = array.dtype if isinstance(x, np.ndarray) else type(x).__name__
        raise TypeError(f"{name} must be an array of real numbers, got {found}")
    if array.dtype == FLOAT32:
        return array
    check_shape(array.shape, name)
    with np.errstate(over="ignore"):
        return array.astype(FLOAT32)


def _parameter_table(q: QTensor, source: Array) -> Array:
    """Return the scales and zero points as a kernel reads them, shaped to broadcast.

    They are an input of the plan, so that it serves every scale.
    """
    flip = 128 * (q.dtype == INT8)
    if q.axis is None:
        if q.dtype == INT32:
            return np.array((q.scale, 0, q.zero_point), CHANNEL)
        return np.array((q.scale, q.zero_point + flip, flip), AFFINE)
    gap, fractional = abs(source.strides[q.axis]), q.zero_point.dtype == FLOAT32
    run = math.prod(
        n for n, step in zip(q.shape, source.strides, strict=True) if 0 < abs(step) < gap
    )
    by_row = run >= SHORTEST_ROW and q.dtype != INT32 and not fractional
    table = np.zeros(q.shape[q.axis], AFFINE if by_row else CHANNEL)
    table["scale"] = q.scale
    if by_row:
        table["zero_point"], table["flip"] = q.zero_point + flip, flip
    else:
        table["fraction" if fractional else "whole"] = q.zero_point
    return table.reshape(len(table), *[1] * (q.ndim - 1 - q.axis))


def _convert(source: Array, q: QTensor, dtype: DType) -> Array:
    """Quantize or dequantize an array to `dtype`, with the parameters of `q`."""
    inputs = (source, _parameter_table(q, source))
    kind = (inputs[1].itemsize, dtype, settings.active)
    key = (native.program_key(inputs, ()), kind)

    def plan() -> Template:
        schedule = Schedule(inputs)
        x, table = (schedule.input(range(array.ndim)) for array in inputs)
        schedule.output(emit_conversion(schedule, x, table, dtype))
        return Template(schedule)

    if (program := _programs.get(key)) is None:
        check_shape(source.shape, "the tensor")
        program = _programs.add(key, _binder.bind(inputs, plan, kind, 0))
    (result,) = program(inputs)
    if program.arena_bytes:
        _binder.arenas.clear()  # it held a copy of a strided input, which may be large
    return result


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike,
    dtype: DTypeLike = np.uint8,
    axis: int | None = None,
) -> QTensor:
    """Return `clamp(rint(x / scale) + zero_point)` in the memory order of `x`.

    The division is in float32, ties go to even, and NaN gives the zero point. Fractional zero
    points, which need an `axis`, are added before the rounding.
    """
    if hasattr(x, "traced_quantize"):  # a stand-in of qnn.trace
        return x.traced_quantize(scale, zero_point, dtype, axis)  # type: ignore[no-any-return]
    real = as_float32(x, "x")
    dtype = check_dtype(dtype, "dtype", (UINT8, INT8, INT32))
    hollow = np.ndarray(real.shape, dtype, bytes(4), strides=(0,) * real.ndim)
    q = QTensor(hollow, scale, zero_point, axis)
    q.values = _convert(real, q, dtype)
    return q


def dequantize(q: QTensor) -> Array:
    """Return `scale * (values - zero_point)` as float32, in the memory order of the values."""
    if not isinstance(q, QTensor):
        raise TypeError(f"q must be a QTensor, got {type(q).__name__}")
    return q.dequantize()


def choose_quantization(
    low: ArrayLike, high: ArrayLike, dtype: DTypeLike = np.uint8, *, symmetric: bool = False
) -> tuple[Any, Any]:
    """Return the scale and zero point that cover `low` to `high`, with 0 exactly on a step.

    Arrays of bounds give one pair for each channel. With `symmetric`, as is usual for weights,
    the zero point is the middle of the dtype and the range spans 127 steps on each side of it.
    """
    limits = np.iinfo(check_dtype(dtype, "dtype"))
    low, high = as_float32(low, "low"), as_float32(high, "high")
    if not (np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
        raise ValueError(f"low and high must be finite and in order, got {low} and {high}")
    below, above = np.maximum(-low, 0, dtype=float), np.maximum(high, 0, dtype=float)
    step = np.maximum(below, above) / 127 if symmetric else (below + above) / 255
    scale = np.where(step > 0, np.maximum(step, np.finfo(FLOAT32).tiny), 1).astype(FLOAT32)
    steps_below = np.full(scale.shape, 128) if symmetric else np.rint(below / scale)
    zero_point = (limits.min + steps_below).astype(INT32)
    return (scale, zero_point) if scale.ndim else (float(scale), int(zero_point))
