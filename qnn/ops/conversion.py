"""Operators between floats and quantized tensors."""

import numpy as np
from numpy.typing import DTypeLike

from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.view import View
from qnn.tensor import check_dtype


class Quantize(Operator):
    """`qnn.quantize` with one scale. A call converts other real arrays; `setup` needs float32."""

    takes_floats = True

    def __init__(
        self, output_scale: float, output_zero_point: int, output_dtype: DTypeLike = np.uint8
    ) -> None:
        self._set_output(output_scale, output_zero_point, check_dtype(output_dtype, "output_dtype"))
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Identity")


class Dequantize(Operator):
    """`qnn.dequantize` of a tensor with one scale."""

    def quantization(self, *inputs: View) -> None:
        return None

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Identity")
