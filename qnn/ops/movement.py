"""Operators that move values: Concat, ChannelShuffle and Pad."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import MAX_RANK, Pairs, int64
from qnn.kernels.copies.movement import emit_shuffle
from qnn.kernels.output import Quantization
from qnn.ops import arguments
from qnn.ops.arguments import Padding, Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode, NodeWriter
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""PyTorch's names, and those of ONNX and NumPy."""


class Concat(Operator):
    """Join any number of inputs along `dim`, which may also be called `axis`.

    Inputs that share a scale and zero point need no output scale and zero point.
    """

    arity = None
    keeps_floats = True

    def __init__(
        self,
        dim: int = -1,
        *,
        axis: int | None = None,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        if axis is not None and dim not in (-1, axis):
            raise ValueError(f"give either dim or axis, got {dim} and {axis}")
        self.dim = arguments.check_int(dim if axis is None else axis, "dim", -MAX_RANK)
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Concat", attrs={"axis": arguments.check_dim(self.dim, inputs[0], self)})

    def quantization(self, *inputs: View) -> Quantization | None:
        if (
            self.output_scale is None
            and len({(x.scale, x.unsigned_zero_point) for x in inputs}) > 1
        ):
            found = ", ".join(f"({x.scale:g}, {x.zero_point})" for x in inputs)
            raise ValueError(
                f"Concat needs output_scale and output_zero_point: its inputs have {found}"
            )
        return super().quantization(*inputs)


class ChannelShuffle(Operator):
    """Cut the last axis into `groups`, and take a channel from each in turn."""

    keeps_floats = True

    def __init__(self, groups: int) -> None:
        self.groups = arguments.check_int(groups, "groups")
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,), groups = inputs, self.groups
        if not x.ndim or x.shape[-1] % groups:
            raise ValueError(
                f"groups of ChannelShuffle is {groups}, which must divide the last axis of x, "
                f"got shape {x.shape}"
            )
        return emit_shuffle(schedule, x, groups)

    def write(self, writer: NodeWriter) -> str:
        """A Graph has no one node for it."""
        last, channels = writer.result.ndim - 1, writer.result.shape[-1]
        groups = int64([*[0] * last, self.groups, channels // self.groups])
        grouped = writer.add("Reshape", *writer.reals(), groups)
        swapped = writer.add("Transpose", grouped, perm=(*range(last), last + 1, last))
        return writer.finish(writer.add("Reshape", swapped, int64([*[0] * last, channels])))


def _check_width(value: Any) -> int:
    return arguments.check_int(value, "padding", 0)


class Pad(Operator):
    """Pad the axes between the first and the last, or every axis if given a pair for each.

    The constant mode pads with the real number `value`, rounded to the input's scale.
    """

    keeps_floats = True

    def __init__(self, padding: Padding, value: float = 0.0, mode: str = "constant") -> None:
        if mode not in PAD_MODES:
            raise ValueError(f"mode must be one of {', '.join(PAD_MODES)}, got {mode!r}")
        self.padding = arguments.one_or_each(
            padding, lambda n: arguments.one_or_each(n, _check_width)
        )
        self.value, self.mode = arguments.check_number(value, "value"), mode
        super().__init__()

    def _widths(self, ndim: int) -> Pairs:
        """Return (before, after) for each of an input's axes."""
        entries = self.padding if isinstance(self.padding, tuple) else ()
        every_axis = len(entries) == ndim and all(isinstance(each, tuple) for each in entries)
        if ndim < 3 and not every_axis:
            raise ValueError(f"padding must be a pair for each of {ndim} axes, got {self.padding}")
        pairs = arguments.check_padding(self.padding, ndim if every_axis else ndim - 2)
        assert not isinstance(pairs, str)
        return pairs if every_axis else ((0, 0), *pairs, (0, 0))

    def node(self, *inputs: Shaped) -> HeldNode:
        (x,), mode = inputs, PAD_MODES[self.mode]
        widths = self._widths(x.ndim)
        for size, pair in zip(x.shape, widths, strict=True) if mode != "constant" else ():
            if max(pair) > ({"reflect": size - 1, "wrap": size}.get(mode, math.inf) if size else 0):
                raise ValueError(
                    f"x of shape {x.shape} is too small to {self.mode} by {self.padding}"
                )
        return HeldNode(
            "Pad", (int64(widths).T.ravel(), np.array(self.value, FLOAT32)), {"mode": mode}
        )
