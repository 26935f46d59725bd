"""View: what planning knows of a tensor. It has a layout and a quantization, but no address."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qnn.arrays import DType, Shape
from qnn.runtime.sizes import clamp, is_free, most

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)
INT32, INT64, BOOL = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.bool_)
FLOAT32, FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)


@dataclass(eq=False)
class Buffer:
    """Memory that steps read or write. It lies in the arena unless it is given a slot."""

    size: int
    slot: int | None = None
    constant: Any = None
    """The array, perhaps derived, of a buffer in the constants' slot."""
    slack: int = 0
    """Bytes beyond either end that a kernel reads and ignores. Only the arena has any to offer."""


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """Return gapless strides, with the axes in `order` from outermost to innermost."""
    strides, stride = [0] * len(shape), itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * (shape[axis] or 1)
    return tuple(strides)


def slice_bounds(cut: slice, size: int) -> tuple[int, int, int]:
    """Return the first index that a slice takes, how many it takes, and the step between them."""
    if not is_free((size, cut.start, cut.stop)):
        kept = range(size)[cut]
        return kept.start if kept else 0, len(kept), kept.step if len(kept) > 1 else 1
    step = int(cut.step or 1)
    low, high = (0, size) if step > 0 else (-1, size - 1)
    start, stop = (
        default if index is None else clamp(index + size * (index < 0), low, high)
        for index, default in zip(
            (cut.start, cut.stop), (low, high)[:: 1 if step > 0 else -1], strict=True
        )
    )
    count = most(-((start - stop) // step), 0)
    return start * (count > 0), count, step if step == 1 or count > 1 else 1


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    dtype: DType
    offset: int = 0
    scale: float | None = None
    zero_point: int = 0
    flipped: bool = False
    """Kernels know only uint8, so between steps int8 values are stored with 128 added."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_unsigned(self) -> bool:
        """Whether the bytes of an 8-bit view are what kernels expect."""
        return self.flipped or self.dtype != INT8

    @property
    def unsigned_zero_point(self) -> int:
        return self.zero_point + 128 * (self.dtype == INT8)

    @functools.cached_property
    def order(self) -> Shape:
        """The axes from outermost to innermost in memory; broadcast ones come first."""
        steps = [abs(stride) or math.inf for stride in self.strides]
        return tuple(sorted(range(self.ndim), key=steps.__getitem__, reverse=True))

    def has_strides(self, strides: Shape) -> bool:
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True)
        )

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        return self.has_strides(dense_strides(self.shape, self.dtype.itemsize, order))

    @property
    def fills_buffer(self) -> bool:
        whole = self.offset == 0 and self.size * self.dtype.itemsize == self.buffer.size
        return whole and self.is_dense(self.order)

    def quantized(self, scale: float | None, zero_point: int = 0) -> "View":
        return replace(self, scale=scale, zero_point=zero_point)

    def transpose(self, axes: Sequence[int]) -> "View":
        if sorted(axis + self.ndim * (axis < 0) for axis in axes) != list(range(self.ndim)):
            raise ValueError(f"axes {tuple(axes)} are no permutation of {self.ndim} dimensions")
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def __getitem__(self, slices: tuple[slice, ...]) -> "View":
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, cut in enumerate(slices):
            start, shape[axis], step = slice_bounds(cut, shape[axis])
            offset += start * strides[axis]
            strides[axis] *= step
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast_to(self, shape: Shape) -> "View":
        """The caller has checked that the shapes are compatible."""
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.ndim) + tuple(own))

    def merged_axes(self, shape: Shape) -> list[list[int]]:
        """Group the axes longer than 1 into the runs that reshaping to `shape` mixes."""
        borders = list(itertools.accumulate(shape, operator.mul))
        groups: list[list[int]] = [[]]
        for axis, elements in enumerate(itertools.accumulate(self.shape, operator.mul)):
            if self.shape[axis] > 1:
                groups[-1].append(axis)
                groups += [[]] * (elements in borders)
        return [group for group in groups if group]

    def reshaped(self, shape: Shape) -> "View | None":
        """Return a view with another shape of the same size, or None if that takes a copy."""
        if self.size <= 1:
            return replace(self, shape=shape, strides=dense_strides(shape, self.dtype.itemsize))
        spans = []
        for group in self.merged_axes(shape):
            for outer, inner in itertools.pairwise(group):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
            spans.append((math.prod(self.shape[axis] for axis in group), self.strides[group[-1]]))
        strides, remaining, stride = [], 1, self.dtype.itemsize
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, stride = spans.pop()
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))


def loop_nest(*views: View) -> tuple[Shape, list[Shape]]:
    """Return the fewest loops that walk equally shaped views, in the first one's memory order."""
    sizes: list[int] = []
    strides: list[Shape] = []
    for axis in views[0].order:
        size, steps = views[0].shape[axis], tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if sizes and strides[-1] == tuple(size * step for step in steps):
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            strides.append(steps)
    if not sizes:
        return (1,), [(view.dtype.itemsize,) for view in views]
    return tuple(sizes), list(zip(*strides, strict=True))
