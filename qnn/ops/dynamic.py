"""DynamicLinear: a linear layer on floats, which quantizes each row as it comes."""

from typing import Any

from qnn.kernels.dynamic.product import DynamicFilter
from qnn.ops import arguments
from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.memory import frozen
from qnn.tensor import QTensor, as_float32


class DynamicLinear(Operator):
    """`x @ weight.T + bias` from floats to floats; the weight is a QTensor (out, in).

    Each row of `x` gets its own scale and zero point, so no row depends on the others.
    """

    takes_floats = True

    def __init__(self, weight: QTensor, bias: Any = None) -> None:
        self.weight = arguments.check_weight(weight, "out, in")
        bias = arguments.check_bias(bias, weight.shape[0])
        real = bias.dequantize() if isinstance(bias, QTensor) else bias
        self.bias = None if real is None else frozen(as_float32(real, "bias"))
        super().__init__()

    def _pack(self) -> DynamicFilter:
        layer = DynamicFilter([self.weight])
        if layer.may_wrap:
            raise ValueError(
                f"weight has {self.weight.shape[1]} inputs, whose sums can exceed int32"
            )
        return layer

    def node(self, *inputs: Shaped) -> HeldNode:
        arguments.check_channels(inputs[0], self.weight.shape[1], self)
        return HeldNode(
            "DynamicLinear", (self.weight,) if self.bias is None else (self.weight, self.bias)
        )
