"""Max and average pooling."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from qnn.ops import arguments
from qnn.ops.arguments import Padding, Shaped, Sizes
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode


class SlidingPool(Operator):
    rank: ClassVar[int]
    keeps_floats = True

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool
    ) -> None:
        self.kernel_size = arguments.per_axis(kernel_size, "kernel_size", self.rank)
        self.stride = arguments.per_axis(
            kernel_size if stride is None else stride, "stride", self.rank
        )
        self.padding = arguments.check_padding(padding, self.rank)
        self.ceil_mode = bool(ceil_mode)
        super().__init__()

    def _node(self, op: str, x: Shaped, **attrs: Any) -> HeldNode:
        arguments.check_image(x, self.rank, self)
        attrs |= {
            "kernel_shape": self.kernel_size,
            "strides": self.stride,
            "ceil_mode": int(self.ceil_mode),
        }
        return HeldNode(
            op, (), attrs | arguments.padding_attributes(self.padding), channels_first=True
        )


class MaxPool(SlidingPool):
    """The result keeps the input's scale and zero point. Padding never wins."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> None:
        self.dilation = arguments.per_axis(dilation, "dilation", self.rank)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def node(self, *inputs: Shaped) -> HeldNode:
        return self._node("MaxPool", inputs[0], dilations=self.dilation)


class AvgPool(SlidingPool):
    """Without an output scale and zero point, the result keeps the input's."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        self.count_include_pad = bool(count_include_pad)
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def node(self, *inputs: Shaped) -> HeldNode:
        return self._node("AveragePool", inputs[0], count_include_pad=int(self.count_include_pad))


class AdaptiveAvgPool(Operator):
    """Average into a fixed size; None keeps an axis as it is."""

    rank: ClassVar[int]
    keeps_floats = True

    def __init__(
        self,
        output_size: Any,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        self.output_size = tuple(
            size if size is None else arguments.check_int(size, "output_size")
            for size in arguments.for_each_axis(output_size, "output_size", self.rank)
        )
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        arguments.check_image(inputs[0], self.rank, self)
        sizes = zip(self.output_size, inputs[0].shape[1:-1], strict=True)
        attrs = {"output_size": tuple(wanted or size for wanted, size in sizes)}
        return HeldNode("AdaptiveAveragePool", (), attrs, channels_first=True)


class MaxPool1d(MaxPool):
    """Max pooling of (n, length, c)."""

    rank = 1


class MaxPool2d(MaxPool):
    """Max pooling of (n, h, w, c)."""

    rank = 2


class AvgPool1d(AvgPool):
    """Average pooling of (n, length, c)."""

    rank = 1


class AvgPool2d(AvgPool):
    """Average pooling of (n, h, w, c)."""

    rank = 2


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    """Adaptive average pooling of (n, length, c)."""

    rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    """Adaptive average pooling of (n, h, w, c)."""

    rank = 2


class GlobalAvgPool(AdaptiveAvgPool):
    """The mean over every axis between the first and the last.

    The result is (n, c), ready for Linear, or (n, 1, ..., c) with `keepdim`.
    """

    rank = 1

    def __init__(self, *, keepdim: bool = False, **output: Any) -> None:
        self.keepdim = bool(keepdim)
        super().__init__(1, **output)

    def node(self, *inputs: Shaped) -> HeldNode:
        (x,) = inputs
        if x.ndim < 3:
            raise ValueError(
                f"x of GlobalAvgPool must have 3 or more dimensions, got shape {x.shape}"
            )
        arguments.check_image(x, x.ndim - 2, self)
        return HeldNode("ReduceMean", (np.arange(1, x.ndim - 1),), {"keepdims": int(self.keepdim)})
