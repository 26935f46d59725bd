"""Convolution, transposed convolution and linear layers."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import Array, int64
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.float_transposed import pack_transposed
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import NO_WINDOW, Geometry
from qnn.kernels.convolution.requantization import requantization
from qnn.kernels.convolution.transposed import TransposedFilter
from qnn.operations.convolution import swap_channels
from qnn.ops import arguments
from qnn.ops.arguments import Activation, Padding, Shaped, Sizes
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode, NodeWriter
from qnn.tensor import QTensor, as_float32


class Weighted(Operator):
    """A layer that multiplies by a weight and adds a bias. With a float weight, in floats."""

    def __init__(
        self, weight: QTensor | Array, bias: Any, activation: Activation, *output: Any
    ) -> None:
        self.weight, self.bias = weight, arguments.check_bias(bias, weight.shape[0])
        if not self.takes_floats:
            self._set_output(*output)
        elif any(each is not None for each in output):
            raise TypeError("weight must be a QTensor (see qnn.quantize) for a quantized output")
        elif isinstance(self.bias, QTensor):
            raise TypeError("bias must be real numbers if the weight is, got a QTensor")
        self._set_activation(activation)
        super().__init__()

    @property
    def takes_floats(self) -> bool:  # type: ignore[override]
        return isinstance(self.weight, np.ndarray)

    def _filter(self, geometry: Geometry) -> Filter | FloatFilter:
        if isinstance(self.weight, QTensor):
            return Filter(self.weight, geometry)
        return FloatFilter(self.weight, geometry)

    def _addend(self, x: Any, outputs: slice = slice(None)) -> tuple[QTensor | Array, ...]:
        """Return the bias as the integers that the layer adds, which float32 would not hold."""
        if self.bias is None:
            return ()
        if isinstance(self.weight, np.ndarray):
            return (as_float32(self.bias, "bias"),)  # type: ignore[arg-type]
        steps = requantization(x.scale, self.weight, self.bias, 1, None).bias[outputs]
        with np.errstate(all="ignore"):
            unit = np.float32(x.scale) * np.full(
                self.weight.shape[0], self.weight.scale, np.float32
            )
        if np.abs(steps).max() < 2**31 and unit.min() > 0 and unit.max() < np.inf:
            return (QTensor(steps.astype(np.int32), unit[outputs], 0, axis=0),)
        real = self.bias
        if isinstance(real, QTensor):
            real = (real.values.astype(np.float64) - real.zero_point) * real.scale
        return (real[outputs],)


class Linear(Weighted):
    """`x @ weight.T + bias` on the last axis of `x`; the weight is (out, in)."""

    def __init__(
        self,
        weight: QTensor | Array,
        bias: Any = None,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
        activation: Activation = None,
    ) -> None:
        weight = arguments.check_any_weight(weight, "out, in")
        super().__init__(weight, bias, activation, output_scale, output_zero_point, output_dtype)

    def _pack(self) -> Any:
        return self._filter(NO_WINDOW)

    def node(self, *inputs: Shaped) -> HeldNode:
        arguments.check_channels(inputs[0], self.weight.shape[1], self)
        return HeldNode("Linear", (self.weight, *self._addend(inputs[0])))


class Conv(Weighted):
    """Convolution of a channels-last input; the weight is (out, *kernel, in / groups)."""

    rank: ClassVar[int]

    def __init__(
        self,
        weight: QTensor | Array,
        bias: Any = None,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        activation: Activation = None,
    ) -> None:
        kernel = ", ".join(["kd", "kh", "kw"][3 - self.rank :])
        weight = arguments.check_any_weight(weight, f"out, {kernel}, in / groups")
        self.stride = arguments.per_axis(stride, "stride", self.rank)
        self.dilation = arguments.per_axis(dilation, "dilation", self.rank)
        self.groups = arguments.check_int(groups, "groups")
        if weight.shape[0] % self.groups:
            raise ValueError(f"groups must divide the {weight.shape[0]} outputs, got {groups}")
        self.padding = arguments.check_padding(padding, self.rank)
        super().__init__(weight, bias, activation, output_scale, output_zero_point, output_dtype)

    def _geometry(self) -> Geometry:
        return Geometry(self.weight.shape[1:-1], self.stride, self.dilation, self.groups)

    def _pack(self) -> Any:
        return self._filter(self._geometry())

    def node(self, *inputs: Shaped) -> HeldNode:
        arguments.check_rank(inputs[0], self.rank, self)
        arguments.check_channels(inputs[0], self.weight.shape[-1] * self.groups, self)
        weight = self.weight.transpose(0, -1, *range(1, self.rank + 1))
        attrs = {"strides": self.stride, "dilations": self.dilation, "group": self.groups}
        attrs |= arguments.padding_attributes(self.padding)
        return HeldNode("Conv", (weight, *self._addend(inputs[0])), attrs, channels_first=True)


class ConvTranspose(Conv):
    """Transposed convolution; the weight is (out, *kernel, in / groups) here too."""

    def __init__(
        self,
        weight: QTensor | Array,
        bias: Any = None,
        *,
        output_padding: Sizes = 0,
        **options: Any,
    ) -> None:
        self.output_padding = arguments.per_axis(output_padding, "output_padding", self.rank, 0)
        super().__init__(weight, bias, **options)

    def _pack(self) -> Any:
        if isinstance(self.weight, np.ndarray):
            return pack_transposed(self.weight, self._geometry())
        return TransposedFilter(self.weight, self._geometry())

    def node(self, *inputs: Shaped) -> HeldNode:
        """A quantized weight stays in the operator's layout, which only `write` has to leave."""
        node = super().node(*inputs)
        if isinstance(weight := node.constants[0], np.ndarray):
            node = node._replace(
                constants=(swap_channels(weight, self.groups), *node.constants[1:])
            )
        return node._replace(
            op="ConvTranspose", attrs=node.attrs | {"output_padding": self.output_padding}
        )

    def write(self, writer: NodeWriter) -> str:
        """ONNX's weight is (in, out / groups, *kernel), where groups share the scales of axis 1."""
        if isinstance(self.weight, np.ndarray):
            return super().write(writer)
        weight, groups, (x,) = self.weight, self.groups, writer.reals(channels_first=True)
        outputs, *kernel, inputs = weight.shape
        values = np.moveaxis(weight.values.reshape(groups, -1, *kernel, inputs), -1, 1)
        example = writer.inputs[0].example
        attrs, depthwise = self.node(example).attrs, outputs == groups and inputs == 1
        if weight.axis is None or groups == 1 or depthwise:
            axis = None if weight.axis is None else int(not depthwise)
            joined = QTensor(np.concatenate(list(values)), weight.scale, weight.zero_point, axis)
            return writer.finish(
                writer.add("ConvTranspose", x, joined, *self._addend(example), **attrs), True
            )
        parts = []
        for group in range(groups):
            own = slice(group * outputs // groups, (group + 1) * outputs // groups)
            part = writer.add("Slice", x, *int64([[group * inputs], [(group + 1) * inputs], [1]]))
            matrix = QTensor(values[group], weight.scale[own], weight.zero_point[own], axis=1)
            parts.append(
                writer.add(
                    "ConvTranspose",
                    part,
                    matrix,
                    *self._addend(example, own),
                    **attrs | {"group": 1},
                )
            )
        return writer.finish(writer.add("Concat", *parts, axis=1), channels_first=True)


class Conv1d(Conv):
    """Convolution of (n, length, c); the weight is (out, k, in / groups)."""

    rank = 1


class Conv2d(Conv):
    """Convolution of (n, h, w, c); the weight is (out, kh, kw, in / groups)."""

    rank = 2


class Conv3d(Conv):
    """Convolution of (n, d, h, w, c); the weight is (out, kd, kh, kw, in / groups)."""

    rank = 3


class ConvTranspose1d(ConvTranspose):
    """Transposed convolution of (n, length, c); the weight is (out, k, in / groups)."""

    rank = 1


class ConvTranspose2d(ConvTranspose):
    """Transposed convolution of (n, h, w, c); the weight is (out, kh, kw, in / groups)."""

    rank = 2


class ConvTranspose3d(ConvTranspose):
    """Transposed convolution of (n, d, h, w, c); the weight is (out, kd, kh, kw, in / groups)."""

    rank = 3
