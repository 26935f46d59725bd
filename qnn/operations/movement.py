"""Operations that rearrange a tensor and compute nothing.

The planner calls these on its own views, so all but Expand touch the data only through `shape`,
`ndim`, `reshape(tuple)`, `transpose(tuple)` and a tuple of slices.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations import geometry
from qnn.operations.geometry import Ints, integers, normal_axes, normal_axis
from qnn.operations.limits import check_result_shape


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
    target = np.broadcast_shapes(x.shape, check_result_shape(integers(shape)))
    return np.broadcast_to(x, check_result_shape(target))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Identity": lambda x: x,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
