"""Operators of two inputs, which broadcast."""

from typing import ClassVar

from numpy.typing import DTypeLike

from qnn.ops.arguments import Activation, Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode


class Binary(Operator):
    op: ClassVar[str]
    arity = 2
    elementwise = True

    def __init__(
        self,
        *,
        output_scale: float,
        output_zero_point: int,
        output_dtype: DTypeLike | None = None,
        activation: Activation = None,
    ) -> None:
        self._set_output(output_scale, output_zero_point, output_dtype)
        self._set_activation(activation)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode(self.op)


class Add(Binary):
    """`a + b`, in fixed point: each scale ratio is an integer over a common power of two."""

    op = "Add"


class Sub(Binary):
    """`a - b`, in the fixed point of Add."""

    op = "Sub"


class Mul(Binary):
    """`a * b`: the exact product of the integers, times one float32 multiplier."""

    op = "Mul"
