"""Max and average pooling."""

import abc
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Array, Shape
from qnn.ops import arguments
from qnn.ops.arguments import Padding, Sizes
from qnn.ops.base import Operator
from qnn.ops.requantization import Output, check_output
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, dense_strides

NARROW_WINDOW = 1 << 23  # pixels whose sum fits int32
WIDEST_JOINED_STRIDE = 64  # bytes; beyond, the dropped results cost more than a call a pixel


def _joinable_columns(table: Array, channels: int) -> tuple[int, int, int]:
    """Return the span of columns that are faster to pool as one, and the bytes between them."""
    middle = len(table) // 2
    stride = int(table[middle, 0] - table[middle - 1, 0])
    if stride != channels and not channels < stride <= WIDEST_JOINED_STRIDE:
        return 0, 0, 0
    regular = table[middle] + np.outer(np.arange(len(table)) - middle, [stride, 0, 0])
    (odd,) = np.nonzero((table != regular).any(axis=1))
    return odd[odd < middle].max(initial=-1) + 1, odd[odd > middle].min(initial=len(table)), stride


class Pool(Operator):
    """Pooling of one or two axes. Without an `output` of its own, it takes maxima."""

    rank: ClassVar[int]
    output: Output | None = None
    dilation: Shape = (1, 1)

    @abc.abstractmethod
    def _windows(self, axis: int, size: int) -> tuple[Array, Array, Array]:
        """Return each output's first input, its number of inputs, and its divisor."""

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        arguments.check_rank(x, self.rank, self)
        if 0 in x.shape[1:-1]:
            raise ValueError(f"x of {type(self).__name__} has no pixels: its shape is {x.shape}")
        windows = [self._windows(axis, size) for axis, size in enumerate(x.shape[1:-1])]
        shape = (x.shape[0], *(len(first) for first, _, _ in windows), x.shape[-1])
        x = schedule.unsigned(x)
        if x.strides[-1] != 1 and x.shape[-1] > 1:
            x = schedule.copy(x)
        result = (self.output or Output()).new(schedule, x, shape)

        axes = list(zip(windows, x.strides[1:], self.dilation, strict=False))
        tables = [
            np.stack([first * stride, count, divisor], 1)
            for (first, count, divisor), stride, _ in axes
        ]
        steps = [stride * gap for _, stride, gap in axes]
        if self.rank == 1:
            tables, steps = [np.array([[0, 1, 1]]), *tables], [0, *steps]
        area = int(tables[0][:, 1].max()) * int(tables[1][:, 1].max())
        isa = schedule.isa if area < NARROW_WINDOW else settings.PORTABLE
        step = native.PoolStep(isa, tables[0], tables[1], shape[-1], *steps)
        if self.output is not None:
            assert x.scale and result.scale
            ratio = float(arguments.as_multiplier(x.scale / result.scale))
            step.average(x.unsigned_zero_point, ratio, self.output.range(result))
        if x.strides[-2] == shape[-1] > 0:
            step.join(*_joinable_columns(tables[1], shape[-1]), shape[-1])
        grid = (shape[0], len(tables[0]), len(tables[1]))
        step.loop_over(grid, [dense_strides(grid, shape[-1]), (x.strides[0], 0, 0)])
        cycles = np.prod(grid) * (15 + area * shape[-1] / (16 if self.output is None else 8))
        kernel = "max_pool" if self.output is None else "average_pool"
        schedule.emit(step, kernel, result, x, cycles=float(cycles), takes_followers=True)
        return result


class SlidingPool(Pool):
    count_include_pad = False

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

    def _windows(self, axis: int, size: int) -> tuple[Array, Array, Array]:
        kernel, stride, gap = self.kernel_size[axis], self.stride[axis], self.dilation[axis]
        reach = (kernel - 1) * gap + 1
        padding = self.padding if isinstance(self.padding, str) else (self.padding[axis],)
        ((before, after),) = arguments.resolve_padding(padding, (size,), (reach,), (stride,))
        if max(before, after) > reach + size:
            raise ValueError(f"padding {self.padding} is far wider than the kernel and the input")
        outputs, rest = divmod(size + before + after - reach + stride, stride)
        # A last, partial window must start inside the input or its leading padding.
        outputs += bool(self.ceil_mode and rest and outputs * stride < size + before)
        if outputs < 1:
            raise ValueError(
                f"x has {size} pixels on axis {axis + 1}, but the kernel spans {reach}"
            )
        start = np.arange(outputs) * stride - before
        skipped = np.maximum(-(start // gap), 0)
        count = np.maximum(np.minimum(-((start - size) // gap), kernel) - skipped, 0)
        padded_count = np.minimum(-((start - size - after) // gap), kernel)
        divisor = padded_count if self.count_include_pad else count
        return np.where(count > 0, start + skipped * gap, 0), count, np.maximum(divisor, 1)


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
        self.output = check_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__(kernel_size, stride, padding, ceil_mode)


class AdaptiveAvgPool(Pool):
    """Average into a fixed size; None keeps an axis as it is."""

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
        self.output = check_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def _windows(self, axis: int, size: int) -> tuple[Array, Array, Array]:
        outputs = self.output_size[axis] or size
        first = np.arange(outputs) * size // outputs
        count = -(-np.arange(1, outputs + 1) * size // outputs) - first
        return first, count, count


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

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        if x.ndim < 3:
            raise ValueError(
                f"x of GlobalAvgPool must have 3 or more dimensions, got shape {x.shape}"
            )
        batch, *sizes, channels = x.shape
        pixels = schedule.reshape(x, (batch, int(np.prod(sizes)), channels))
        kept = [1] * len(sizes) * self.keepdim
        return schedule.reshape(super().emit(schedule, pixels), (batch, *kept, channels))
