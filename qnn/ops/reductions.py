"""Softmax: an operator that looks along one whole axis."""

from numpy.typing import DTypeLike

from qnn.arrays import MAX_RANK
from qnn.kernels.output import Quantization
from qnn.ops import arguments
from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.view import INT8, View


class Softmax(Operator):
    """`exp(x) / sum(exp(x))` along `dim`.

    Unless told otherwise, the result has scale 1 / 256, and its dtype's lowest value stands for 0.
    """

    def __init__(
        self,
        dim: int = -1,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        self.dim = arguments.check_int(dim, "dim", -MAX_RANK)
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def quantization(self, *inputs: View) -> Quantization | None:
        output = super().quantization(*inputs)
        if output is None or self.output_scale is not None:
            return output
        return Quantization(1 / 256, -128 if output.dtype == INT8 else 0, output.dtype)

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Softmax", attrs={"axis": arguments.check_dim(self.dim, inputs[0], self)})
