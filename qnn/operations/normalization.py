"""Softmax and the normalization layers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.copies.movement import emit_constant_pad
from qnn.kernels.reductions import lines
from qnn.kernels.reductions.quantized import emit_softmax
from qnn.kernels.rows.arithmetic import emit_binary, emit_power
from qnn.kernels.rows.maps import emit_floats, number
from qnn.operations.floating import computing
from qnn.operations.record import Operation, all_axes_but, first_axis, same_shape
from qnn.operations.reduction import lowest, mean
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.tables import prepare_scale_and_shift
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.shapes.geometry import Ints, normal_axes, normal_axis
from qnn.shapes.types import TensorType


def _below_peak(x: Array, axis: int) -> Any:
    return x - x.max(axis, keepdims=True, initial=lowest(x.dtype))


def softmax(x: Array, *, axis: int = -1) -> Any:
    powers = np.exp(_below_peak(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Array, *, axis: int = -1) -> Any:
    shifted = _below_peak(x, axis)
    # The peak's own term, 1, stays out of the sum, so that a probability near 1 keeps its digits.
    others = (np.exp(shifted) - hardmax(x, axis=axis)).sum(axis, keepdims=True)
    return shifted - np.log1p(others)


def hardmax(x: Array, *, axis: int = -1) -> Array:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


def _standardize(x: Array, axes: Shape, epsilon: float) -> tuple[Array, Array, Array]:
    """Return the standardized values, the mean and the inverse of the standard deviation."""
    x = x.astype(np.result_type(x, np.float32), copy=False)
    centre = mean(x, axes)
    deviations = x - centre
    inverse = 1 / np.sqrt(mean(np.square(deviations), axes) + epsilon)
    return deviations * inverse, centre, inverse


def batch_normalization(
    x: Array, scale: Array, bias: Array, centre: Array, variance: Array, *, epsilon: float = 1e-5
) -> Array:
    factor = _per_channel(scale / np.sqrt(variance + epsilon), x)
    return np.asarray((x - _per_channel(centre, x)) * factor + _per_channel(bias, x), x.dtype)


def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    standard = _standardize(groups, tuple(range(2, groups.ndim)), epsilon)[0].reshape(x.shape)
    return np.asarray(standard * _per_channel(scale, x) + _per_channel(bias, x), x.dtype)


def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def _axes_from(axis: int, x: Array) -> Shape:
    return tuple(range(normal_axis(axis, x.ndim), x.ndim))


def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    standard, centre, inverse = _standardize(x, _axes_from(axis, x), epsilon)
    result = standard * scale if bias is None else standard * scale + bias
    return result.astype(x.dtype, copy=False), centre, inverse


def rms_normalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5) -> Array:
    return np.asarray(
        x / np.sqrt(mean(np.square(x), _axes_from(axis, x)) + epsilon) * scale, x.dtype
    )


def mean_variance_normalization(x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    _, centre, inverse = _standardize(x, normal_axes(axes, x.ndim), 0)
    return ((x - centre) / (1 / inverse + epsilon)).astype(x.dtype, copy=False)


def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Any:
    norm = np.linalg.norm(x, p, axis, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    squares, sums = np.square(x), np.zeros_like(x)
    for channel in range(x.shape[1]):
        near = slice(max(0, channel - (size - 1) // 2), channel + size // 2 + 1)
        sums[:, channel] = squares[:, near].sum(1)
    return x / (bias + alpha / size * sums) ** beta


def _prepare_softmax(site: Site, x: Input, *, axis: int = -1) -> Native:
    x.quantization()

    def emit(schedule: Schedule, x: View) -> View:
        return emit_softmax(schedule, x, normal_axis(axis, x.ndim), site.output)

    return Native(emit, (x,), held=site.output)


def _gain_and_shift(statistics: Sequence[Input], epsilon: float) -> tuple[Array, Array] | None:
    """Fold the statistics of a batch normalization in float64, if they are constants."""
    constants = [each.real() for each in statistics]
    if any(each is None for each in constants):
        return None
    scale, bias, centre, variance = (np.asarray(each, np.float64) for each in constants)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + epsilon)
        return gain, bias - centre * gain


def _prepare_batch_normalization(
    site: Site, x: Input, *statistics: Input, epsilon: float = 1e-5
) -> Native:
    if (folded := _gain_and_shift(statistics, epsilon)) is None:
        raise Unsupported("its statistics are not constants")
    with np.errstate(all="ignore"):
        return prepare_scale_and_shift(site, x, *folded, first_axis=1)


def _emit_by_channel(schedule: Schedule, x: View, gain: View, shift: View) -> View:
    shape = gain.shape + (1,) * (x.ndim - 1 - gain.ndim)
    scaled = emit_binary(schedule, "multiply", x, schedule.reshape(gain, shape))
    return emit_binary(schedule, "add", scaled, schedule.reshape(shift, shape))


def _emit_batch_normalization(
    schedule: Schedule,
    x: View,
    scale: View,
    bias: View,
    centre: View,
    variance: View,
    epsilon: float,
) -> View:
    deviation = emit_floats(schedule, "sqrt", emit_binary(schedule, "add", variance, epsilon))
    gain = emit_binary(schedule, "divide", scale, deviation)
    shift = emit_binary(schedule, "subtract", bias, emit_binary(schedule, "multiply", centre, gain))
    return _emit_by_channel(schedule, x, gain, shift)


def _prepare_float_batch_normalization(
    site: Site, x: Input, *statistics: Input, epsilon: float = 1e-5
) -> Native:
    if (folded := _gain_and_shift(statistics, epsilon)) is None:
        return computing(_emit_batch_normalization, result=x.dtype)(
            site, x, *statistics, epsilon=epsilon
        )
    with np.errstate(all="ignore"):
        constants = [each.astype(FLOAT32) for each in folded]
    return computing(lambda s, x, **_: _emit_by_channel(s, x, *map(s.constant, constants)))(site, x)


def _norm(kernel: str) -> Callable[..., Native]:
    def emit(schedule: Schedule, x: View, *weights: View | None, axis: int, epsilon: float) -> View:
        return lines.emit_norm(
            schedule, kernel, x, normal_axis(axis, x.ndim), epsilon, *filter(None, weights)
        )

    return lambda site, x, *weights, **attrs: computing(emit, result=x.dtype)(
        site, x, *weights, **attrs
    )


def _emit_group_norm(
    schedule: Schedule, x: View, scale: View, bias: View, epsilon: float, num_groups: int = 0
) -> View:
    return lines.emit_group_norm(schedule, x, scale, bias, num_groups or x.shape[1], epsilon)


def _emit_local_response(
    schedule: Schedule, x: View, size: int, alpha: float, beta: float, bias: float
) -> View:
    widths = ((0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2))
    squares = emit_constant_pad(schedule, emit_binary(schedule, "multiply", x, x), widths, 0)
    near = replace(squares, shape=(*x.shape, size), strides=(*squares.strides, squares.strides[1]))
    sums = schedule.reshape(lines.emit_reduction(schedule, near, [x.ndim], "sum"), x.shape)
    base = emit_binary(schedule, "add", emit_binary(schedule, "multiply", sums, alpha / size), bias)
    return emit_binary(schedule, "divide", x, emit_power(schedule, base, number(schedule, beta)))


def _emit_softmax(schedule: Schedule, x: View, axis: int, logarithm: bool = False) -> View:
    return lines.emit_softmax(schedule, x, normal_axis(axis, x.ndim), logarithm=logarithm)


def _prepare_unit_length(site: Site, x: Input, axis: int = -1, p: int = 2) -> Native:
    if p not in (1, 2):
        raise Unsupported(f"its p is {p}")
    return computing(lambda s, x, **_: lines.emit_unit_length(s, x, normal_axis(axis, x.ndim), p))(
        site, x
    )


def _normalized_shapes(x: TensorType, *others: Any, axis: int = -1, **attrs: Any) -> list[Shape]:
    axis = normal_axis(axis, x.ndim)
    return [x.shape, *[x.shape[:axis] + (1,) * (x.ndim - axis)] * 2]


def _axes_before(
    along: int, index: int, result: TensorType, /, *inputs: Any, axis: int = -1, **attrs: Any
) -> int | None:
    return along if index == 0 and along < normal_axis(axis, result.ndim) else None


_AlongAnAxis = functools.partial(Operation, shapes=same_shape, axes=all_axes_but(-1))
_OfEachSample = functools.partial(Operation, shapes=same_shape, axes=first_axis)
OPERATIONS = {
    "GroupNormalization": _OfEachSample(group_normalization, floating=computing(_emit_group_norm)),
    "Hardmax": _AlongAnAxis(hardmax),
    "InstanceNormalization": _OfEachSample(
        instance_normalization, floating=computing(_emit_group_norm)
    ),
    "LogSoftmax": _AlongAnAxis(
        log_softmax, floating=computing(functools.partial(_emit_softmax, logarithm=True))
    ),
    "LpNormalization": _AlongAnAxis(lp_normalization, floating=_prepare_unit_length),
    "LRN": _OfEachSample(local_response_normalization, floating=computing(_emit_local_response)),
    "BatchNormalization": Operation(
        batch_normalization,
        same_shape,
        axes=first_axis,
        integer=_prepare_batch_normalization,
        floating=_prepare_float_batch_normalization,
    ),
    # It widens by itself, and its statistics stay float32.
    "LayerNormalization": Operation(
        layer_normalization,
        _normalized_shapes,
        (0, FLOAT32),
        _axes_before,
        widens=False,
        floating=_norm("layer_norm"),
    ),
    "MeanVarianceNormalization": Operation(mean_variance_normalization, same_shape),
    "RMSNormalization": Operation(
        rms_normalization,
        same_shape,
        axes=_axes_before,
        floating=_norm("rms_norm"),
    ),
    "Softmax": Operation(
        softmax,
        same_shape,
        axes=all_axes_but(-1),
        integer=_prepare_softmax,
        floating=computing(_emit_softmax),
    ),
}
