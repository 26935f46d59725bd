"""Softmax and the norms: operators that look along whole axes."""

from typing import ClassVar

from numpy.typing import ArrayLike, DTypeLike

from qnn.arrays import MAX_RANK
from qnn.kernels.output import Quantization
from qnn.ops import arguments
from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.memory import frozen
from qnn.runtime.view import INT8, View
from qnn.tensor import as_float32


class Softmax(Operator):
    """`exp(x) / sum(exp(x))` along `dim`.

    Unless told otherwise, a QTensor's result has scale 1 / 256, and its lowest value stands for 0.
    """

    keeps_floats = True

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


class Norm(Operator):
    op: ClassVar[str]
    takes_floats = True

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None, eps: float = 1e-5) -> None:
        self.weight = frozen(as_float32(weight, "weight"))
        self.bias = None if bias is None else frozen(as_float32(bias, "bias"))
        self.eps = arguments.check_number(eps, "eps")
        if not self.weight.ndim:
            raise ValueError("weight must have the shape of the last axes of x, got one number")
        if self.bias is not None and self.bias.shape != self.weight.shape:
            raise ValueError(
                f"bias must have weight's shape {self.weight.shape}, got {self.bias.shape}"
            )
        if self.eps < 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        (x,), axis = inputs, -self.weight.ndim
        if x.shape[axis:] != self.weight.shape:
            raise ValueError(
                f"x of {type(self).__name__} must end in weight's shape {self.weight.shape}, "
                f"got {x.shape}"
            )
        constants = (self.weight,) if self.bias is None else (self.weight, self.bias)
        return HeldNode(self.op, constants, {"axis": axis, "epsilon": self.eps})


class LayerNorm(Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` of floats, over the axes of `weight`."""

    op = "LayerNormalization"


class RMSNorm(Norm):
    """`x / sqrt(mean(x * x) + eps) * weight` of floats, over the axes of `weight`."""

    op = "RMSNormalization"

    def __init__(self, weight: ArrayLike, eps: float = 1e-5) -> None:
        super().__init__(weight, None, eps)
