"""Where the elements of a tensor come from after reshapes, transposes and slices."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from qnn.arrays import Shape
from qnn.graph.ir import Node
from qnn.graph.sizes import Sizes
from qnn.operations import RESHAPES
from qnn.shapes.geometry import normal_axes, normal_axis
from qnn.shapes.types import may_differ, quotient

MOVES = (*RESHAPES, "Slice", "Split", "Transpose")

Runs = tuple[tuple[int, int], ...]
"""Nested loops over the source's elements, the outermost first: each a count and a stride."""


def runs(loops: Iterable[tuple[int, int]]) -> Runs:
    """Return the same loops in their shortest form."""
    result: list[tuple[int, int]] = []
    for count, stride in loops:
        if result and result[-1][1] == count * stride:
            result[-1] = result[-1][0] * count, stride
        elif may_differ(count, 1):
            result.append((count, stride))
    return tuple(result)


class Layout(NamedTuple):
    """The runs of each axis, and the first element's place. Its methods raise ValueError."""

    axes: tuple[Runs, ...]
    offset: int = 0

    @staticmethod
    def of(shape: Shape) -> "Layout":
        return Layout(tuple(runs([(n, math.prod(shape[i + 1 :]))]) for i, n in enumerate(shape)))

    def reshaped(self, shape: Shape) -> "Layout":
        left, axes = list(runs(loop for axis in self.axes for loop in axis)), []
        for size in reversed(shape):
            loops: list[tuple[int, int]] = []
            while may_differ(size, 1) and left:
                count, stride = left.pop()
                if (rest := quotient(size, count)) is None:
                    if (outer := quotient(count, size)) is None:
                        raise ValueError("the axes do not line up")
                    left.append((outer, stride * size))
                    count, rest = size, 1
                loops.insert(0, (count, stride))
                size = rest
            if may_differ(size, 1):
                raise ValueError("the new shape is larger")
            axes.append(tuple(loops))
        if left:
            raise ValueError("the new shape is smaller")
        return Layout(tuple(axes[::-1]), self.offset)

    def narrowed(self, axis: int, start: int, count: int) -> "Layout":
        ((size, stride),) = self.axes[axis] or ((1, 1),)
        if not (isinstance(size, int) and isinstance(stride, int) and isinstance(count, int)):
            raise ValueError("the place depends on a free size")
        start = range(size)[start]
        axes = (*self.axes[:axis], runs([(count, stride)]), *self.axes[axis + 1 :])
        return Layout(axes, self.offset + start * stride)

    def after(self, node: Node, output: str, sizes: Sizes) -> "Layout":
        """Return the layout of one output of a node in MOVES, given that of its input."""
        rank, shape = len(self.axes), sizes.shape(output)
        if shape is None:
            raise ValueError("the shape is not known")
        if node.op in RESHAPES:
            return self.reshaped(shape)
        if node.op == "Transpose":
            order = node.attrs.get("perm", range(rank)[::-1])
            return Layout(tuple(self.axes[axis] for axis in order), self.offset)
        if node.op == "Split":
            axis = normal_axis(node.attrs.get("axis", 0), rank)
            earlier = node.outputs[: node.outputs.index(output)]
            start = sum((sizes.shape(name) or ())[axis] for name in earlier)
            return self.narrowed(axis, start, shape[axis])
        starts, axes, steps = (sizes.fixed(node.input(index)) for index in (1, 3, 4))
        if starts is None or (node.input(4) and (steps is None or (steps != 1).any())):
            raise ValueError("the slice is not a fixed range")
        layout, before = self, sizes.shape(node.inputs[0]) or ()
        sliced = normal_axes(range(starts.size) if axes is None else axes, rank)
        for axis, start in zip(sliced, starts.tolist(), strict=True):
            if may_differ(shape[axis], before[axis]):
                layout = layout.narrowed(axis, start, shape[axis])
        return layout
