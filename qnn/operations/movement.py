"""Operations that rearrange a tensor and compute nothing.

Their references serve types and views too, so all but Expand touch the data only through `shape`,
`ndim`, `reshape(tuple)`, `transpose(tuple)` and a tuple of slices.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.operations.evaluation import as_tuple
from qnn.operations.record import (
    Operation,
    Role,
    all_axes_but,
    first_axis,
    or_same_rank,
    sizes_in,
    value_of,
)
from qnn.operations.site import Input, Native, Site
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.shapes import geometry
from qnn.shapes.geometry import Ints, integers, normal_axes, normal_axis
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, is_known, unknown


def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    order = normal_axes(range(x.ndim)[::-1] if perm is None else perm, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"perm {order} does not name all {x.ndim} axes")
    return x.transpose(order)


def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(geometry.reshape_target(x.shape, shape, allowzero))


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Array, axes: Array | None = None) -> Array:
    if axes is None or not axes.size:
        return x.reshape(tuple(size for size in x.shape if size != 1))
    dropped = normal_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"axes {dropped} do not all have size 1")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Array, axes: Array) -> Array:
    shape = list(x.shape)
    for axis in sorted(normal_axes(axes, x.ndim + axes.size)):
        shape.insert(axis, 1)
    return x.reshape(check_result_shape(shape))


def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    return x[geometry.slices(x.shape, starts, ends, axes, steps)]


def split(
    x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[Array, ...]:
    axis = normal_axis(axis, x.ndim)
    ends = itertools.accumulate(geometry.split_sizes(x.shape[axis], sizes, num_outputs), initial=0)
    whole = (slice(None),) * x.ndim
    return tuple(
        x[(*whole[:axis], slice(start, end), *whole[axis + 1 :])]
        for start, end in itertools.pairwise(ends)
    )


def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), block = x.shape, blocksize
    depth = channels // block**2
    parts, order = {
        "DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    blocks = x.reshape((batch, *parts, height, width)).transpose(order)
    return blocks.reshape((batch, depth, height * block, width * block))


def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), block = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    blocks = x.reshape((batch, channels, height // block, block, width // block, block))
    shape = (batch, channels * block**2, height // block, width // block)
    return blocks.transpose(order).reshape(shape)


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, _expanded_shape(x, shape))


def _expanded_shape(x: Any, shape: Array) -> Shape:
    return check_result_shape(
        geometry.broadcast_shapes(x.shape, check_result_shape(integers(shape)))
    )


@dataclass(frozen=True)
class _Movable:
    """Enough of an array's interface for the references."""

    schedule: Schedule
    view: View

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return self.view.ndim

    def reshape(self, shape: Shape) -> "_Movable":
        return _Movable(self.schedule, self.schedule.reshape(self.view, shape))

    def transpose(self, axes: Sequence[int]) -> "_Movable":
        return _Movable(self.schedule, self.view.transpose(axes))

    def __getitem__(self, slices: tuple[slice, ...]) -> "_Movable":
        return _Movable(self.schedule, self.view[slices])


def _reshaped_axis(
    axis: int, index: int, result: TensorType, /, x: TensorType, *_: Any, **attrs: Any
) -> int | None:
    """An axis stays outermost in the one that has as many elements before it."""
    if index:
        return axis
    before = math.prod(x.shape[:axis])
    places = (at for at, size in enumerate(result.shape) if not (is_known([size]) and size == 1))
    return next((at for at in places if math.prod(result.shape[:at]) == before), None)


def _transposed_axis(
    axis: int, index: int, result: TensorType, x: TensorType, perm: Ints | None = None
) -> int:
    return x.ndim - 1 - axis if perm is None else normal_axes(perm, x.ndim).index(axis)


def _sliced_axis(axis: int, index: int, result: TensorType, x: TensorType, *bounds: Any) -> Any:
    """Only a slice that takes the whole axis in order leaves an unknown size as it is."""
    steps = bounds[3] if len(bounds) > 3 and is_known([x.shape[axis]]) else None
    may_reverse = steps is not None and (value_of(steps) < 0).any()
    return axis if index == 0 and result.shape[axis] == x.shape[axis] and not may_reverse else None


def _expanded_axis(
    axis: int, index: int, result: TensorType, x: TensorType, shape: TensorType
) -> int:
    return axis + result.ndim - (shape.size if index else x.ndim)


def _reshaped_shape(x: TensorType, shape: TensorType, allowzero: int = 0) -> Shape:
    if x.dims is None:
        return tuple(unknown() if size in (0, -1) else size for size in integers(sizes_in(shape)))
    return geometry.reshape_target(x.shape, sizes_in(shape), allowzero)


def _squeezed_shape(x: TensorType, axes: TensorType | None = None) -> Shape | None:
    return squeeze(x, value_of(axes)).shape if (axes and axes.size) or is_known(x.shape) else None  # type: ignore[arg-type]


def _movement(
    reference: Callable[..., Any], axes: Any, shapes: Any = None, view: Any = None
) -> Operation:
    """Make a record whose rule and steps are, unless given, the reference on a type or a view."""

    def moved_shapes(x: TensorType, *arguments: TensorType | None, **attrs: Any) -> list[Shape]:
        return [y.shape for y in as_tuple(reference(x, *map(value_of, arguments), **attrs))]

    def prepare(site: Site, x: Input, *arguments: Input | None, **attrs: Any) -> Native:
        def emit(schedule: Schedule, x: View, *values: Array | None) -> Any:
            if view:
                return view(x, *values)
            return tuple(
                y.view for y in as_tuple(reference(_Movable(schedule, x), *values, **attrs))
            )

        return Native(emit, (x,), arguments, x.held)

    def on_sizes(x: Array, *arguments: Array | None, **attrs: Any) -> Any:
        return reference(x, *(a if a is None else a.astype(np.int64) for a in arguments), **attrs)

    if shapes is None:
        shapes = moved_shapes if axes is _reshaped_axis else or_same_rank(moved_shapes)
    return Operation(
        reference,
        shapes,
        axes=axes,
        role=Role.MOVEMENT,
        arguments=(1, 2, 3, 4),
        on_sizes=on_sizes,
        commutes_with_rounding=True,
        widens=False,
        integer=prepare,
    )


OPERATIONS = {
    "DepthToSpace": _movement(depth_to_space, first_axis),
    "Expand": _movement(
        expand,
        _expanded_axis,
        lambda x, shape: _expanded_shape(x, sizes_in(shape)),
        lambda x, shape: x.broadcast_to(_expanded_shape(x, shape)),
    ),
    "Flatten": _movement(flatten, _reshaped_axis),
    "Identity": _movement(lambda x: x, _reshaped_axis),
    "Reshape": _movement(reshape, _reshaped_axis, _reshaped_shape),
    "Slice": _movement(slice_, _sliced_axis),
    "SpaceToDepth": _movement(space_to_depth, first_axis),
    "Split": _movement(split, all_axes_but(0)),
    "Squeeze": _movement(squeeze, _reshaped_axis, _squeezed_shape),
    "Transpose": _movement(transpose, _transposed_axis),
    "Unsqueeze": _movement(unsqueeze, _reshaped_axis),
}
