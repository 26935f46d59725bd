"""Operators of two inputs, which broadcast."""

from typing import ClassVar

from numpy.typing import DTypeLike

from qnn.kernels.rows.maps import emit_floats
from qnn.ops.arguments import Activation, Shaped, activation_bounds
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View


class Binary(Operator):
    op: ClassVar[str]
    arity = 2
    elementwise = keeps_floats = needs_scale = True

    def __init__(
        self,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
        activation: Activation = None,
    ) -> None:
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        self._set_activation(activation)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode(self.op)

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        result = super().emit(schedule, *inputs)
        if self.output_scale is not None or self.activation is None:
            return result
        return emit_floats(schedule, "clip", result, *activation_bounds(self.activation))


class Add(Binary):
    """`a + b`; for QTensors in fixed point: the scale ratios are integers over a power of two."""

    op = "Add"


class Sub(Binary):
    """`a - b`; for QTensors in the fixed point of Add."""

    op = "Sub"


class Mul(Binary):
    """`a * b`; for QTensors the exact product of the integers, times one float32 multiplier."""

    op = "Mul"
