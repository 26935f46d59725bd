"""Concat and Pad: copies of tensors side by side."""

from typing import Any

import numpy as np

from qnn.arrays import Array, Pairs, Shape
from qnn.graph.ir import Node
from qnn.kernels.copies.movement import (
    emit_concat,
    emit_constant_pad,
    emit_interleaved_stack,
    emit_repeating_pad,
    emit_value_pad,
)
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.kernels.rows.maps import emit_cast
from qnn.kernels.rows.quantized import emit_requantize
from qnn.operations.floating import NUMBERS, common_type
from qnn.operations.record import Operation, Role, or_same_rank, value_of
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import least
from qnn.runtime.view import View
from qnn.shapes.geometry import joined_shape, normal_axis, pad_pairs, reshape_target
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType
from qnn.tensor import quantize


def concat(first: Array, *rest: Array, axis: int) -> Array:
    check_result_shape((first.size + sum(part.size for part in rest),))
    return np.concatenate((first, *rest), axis)


def _concat_shape(*parts: TensorType, axis: int) -> Shape:
    return joined_shape([x.shape for x in parts], normal_axis(axis, parts[0].ndim))


def _concat_axes(along: int, index: int, result: TensorType, /, *parts: Any, axis: int) -> Any:
    return None if along == normal_axis(axis, result.ndim) else along


def _shuffling_reshape(site: Site, axis: int) -> Node | None:
    """Return the Reshape with which a channel shuffle of two joined halves would begin."""
    reshape = site.graph.only_reader(site.node, "Reshape")
    if (
        len(site.node.inputs) != 2
        or not reshape
        or site.graph.inputs[reshape.inputs[1]].real() is None
    ):
        return None
    transpose = site.graph.only_reader(reshape, "Transpose")
    perm = transpose.attrs.get("perm", ()) if transpose else ()
    if axis < 0:  # The Reshape adds one axis to the Concat's.
        axis += len(perm) - 1
    return reshape if perm[axis : axis + 2] == (axis + 1, axis) else None


def _prepare_concat(site: Site, *parts: Input, axis: int) -> Native:
    if len({x.dtype for x in parts}) > 1:
        raise Unsupported("its inputs differ in type")
    helds, reshape = {x.held for x in parts}, _shuffling_reshape(site, axis)
    held = site.output if site.output and any(helds) else parts[0].held if len(helds) == 1 else None

    def emit(schedule: Schedule, *views: View) -> View:
        along = normal_axis(axis, views[0].ndim)
        # The last input was computed last, so its conversion can fuse if it comes first.
        views = tuple(
            emit_requantize(schedule, x, held) if held else emit_dequantize(schedule, x)
            for x in views[::-1]
        )[::-1]
        if reshape is None:
            return emit_concat(schedule, views, along)
        (a, b), target = views, value_of(site.graph.inputs[reshape.inputs[1]])
        shape = reshape_target(joined_shape([a.shape, b.shape], along), target, **reshape.attrs)
        stacked = (*a.shape[:along], 2, *a.shape[along:])
        if shape == stacked and a.shape == b.shape and a.dtype.itemsize == 1:
            # With the halves interleaved in memory, the rest of the shuffle is a view.
            return emit_interleaved_stack(schedule, a, b, along)
        return schedule.reshape(emit_concat(schedule, views, along), shape)

    return Native(emit, parts, held=held, nodes=(site.node, reshape) if reshape else ())


def _padded_shape(x: Any, pads: Array, axes: Array | None) -> Shape:
    pairs = zip(x.shape, pad_pairs(pads, x.ndim, axes), strict=True)
    return check_result_shape([size + sum(pair) for size, pair in pairs])


def _cropped(x: Any, pads: Array, axes: Array | None) -> tuple[Any, Pairs]:
    """Return an array or a view less what negative pads take off, and the pads that remain."""
    _padded_shape(x, pads, axes)
    pairs = pad_pairs(pads, x.ndim, axes)
    cuts = (
        slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, pairs, strict=True)
    )
    # What a crop takes beyond the whole axis comes off the pad at its other end.
    widths = (
        tuple(
            own + least(n + other, 0) if other < 0 < own else max(own, 0)
            for own, other in (pair, pair[::-1])
        )
        for n, pair in zip(x.shape, pairs, strict=True)
    )
    return x[tuple(cuts)], tuple((before, after) for before, after in widths)


def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Array:
    shape, (x, widths) = _padded_shape(x, pads, axes), _cropped(x, pads, axes)
    if mode == "constant":
        result = np.full_like(x, 0 if value is None else value.item(), shape=shape)
        inside = (slice(w[0], w[0] + size) for w, size in zip(widths, x.shape, strict=True))
        result[tuple(inside)] = x
        return result
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"mode is {mode!r}; use constant, edge, reflect, symmetric or wrap")
    return np.asarray(np.pad(x, widths, mode))  # type: ignore[call-overload]


def _pad_shape(
    x: TensorType, pads: TensorType, value: Any = None, axes: Any = None, **attrs: Any
) -> Shape:
    return _padded_shape(x, value_of(pads), value_of(axes))


def _pad_axes(
    axis: int,
    index: int,
    result: TensorType,
    /,
    x: Any,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    **attrs: Any,
) -> int | None:
    untouched = pad_pairs(value_of(pads), x.ndim, value_of(axes))[axis] == (0, 0)
    return axis if index == 0 and untouched else None


def _supports_pad(*inputs: TensorType, mode: str = "constant") -> None:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"its mode is {mode}")


def _prepare_pad(
    site: Site,
    x: Input,
    pads: Input,
    value: Input | None = None,
    axes: Input | None = None,
    *,
    mode: str = "constant",
) -> Native:
    held = None if x.is_bytes else x.quantization()
    real = np.zeros(()) if value is None or mode != "constant" else value.real()
    if real is None:
        raise Unsupported("its value is not a constant")
    fill, held = real.item(), held and (site.output or held)
    if held:
        rounded = quantize(fill, held.scale, held.zero_point, held.dtype)
        if site.output is None and rounded.dequantize() != fill:
            raise Unsupported(f"its input's scale cannot express the value {fill}")
        fill = rounded.values.item()

    def emit(schedule: Schedule, x: View, pads: Array, axes: Array | None) -> View:
        x, widths = _cropped(x, pads, axes)
        x = emit_requantize(schedule, x, held) if held else x
        if mode == "constant":
            return emit_constant_pad(schedule, x, widths, int(fill))
        return emit_repeating_pad(schedule, x, widths, mode)

    return Native(emit, (x,), (pads, axes), held)


def _prepare_plain_pad(
    site: Site,
    x: Input,
    pads: Input,
    value: Input | None = None,
    axes: Input | None = None,
    *,
    mode: str = "constant",
) -> Native:
    _supports_pad(mode=mode)
    if value and value.dtype != x.dtype:
        common_type(NUMBERS, x), common_type(NUMBERS, value)

    def emit(
        schedule: Schedule, x: View, value: View | None, pads: Array, axes: Array | None
    ) -> View:
        x, widths = _cropped(x, pads, axes)
        if mode == "constant":
            return emit_value_pad(
                schedule, x, widths, value and emit_cast(schedule, value, x.dtype)
            )
        return emit_repeating_pad(schedule, x, widths, mode)

    return Native(emit, (x, value), (pads, axes))


OPERATIONS = {
    "Concat": Operation(
        concat,
        or_same_rank(_concat_shape),
        axes=_concat_axes,
        role=Role.MOVEMENT,
        on_sizes=concat,
        commutes_with_rounding=True,
        widens=False,
        integer=_prepare_concat,
    ),
    "Pad": Operation(
        pad,
        or_same_rank(_pad_shape),
        axes=_pad_axes,
        role=Role.MOVEMENT,
        arguments=(1, 3),
        widens=False,
        supports=_supports_pad,
        integer=_prepare_pad,
        floating=_prepare_plain_pad,
    ),
}
