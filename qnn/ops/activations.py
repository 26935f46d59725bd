"""Activations. On a QTensor all but PReLU are a table of 256 results, computed in float64."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.kernels.output import Quantization
from qnn.kernels.rows.quantized import emit_table, tabulate
from qnn.operations import evaluate
from qnn.ops import arguments
from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.memory import frozen
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.tensor import QTensor, as_float32


class Table(Operator):
    """Without an output scale and zero point, the result keeps the input's where that suits it."""

    elementwise = keeps_floats = needs_scale = True

    def __init__(
        self,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def function(self, x: Array) -> Array:
        """Map real numbers. A subclass without a node overrides this."""
        op, constants, attrs, _ = self.node()
        return evaluate(Node(op, (), ("y",), attrs), [x, *constants])[0]  # type: ignore[list-item]

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,), output = inputs, self.quantization(*inputs)
        if output is None:
            return super().emit(schedule, x)
        return emit_table(schedule, x, tabulate(self.function, Quantization.of(x), output), output)


class Clamp(Table):
    """Limit to the real numbers from `min` to `max`."""

    needs_scale = False

    def __init__(self, min: float | None = None, max: float | None = None, **output: Any) -> None:
        self.min = -math.inf if min is None else arguments.check_number(min, "min")
        self.max = math.inf if max is None else arguments.check_number(max, "max")
        if self.min > self.max:
            raise ValueError(f"min must not exceed max, got {min} and {max}")
        super().__init__(**output)

    def node(self, *inputs: Shaped) -> HeldNode:
        if (self.min, self.max) == (0, math.inf):
            return HeldNode("Relu")
        return HeldNode("Clip", (np.array(self.min, FLOAT32), np.array(self.max, FLOAT32)))


class ReLU(Clamp):
    """`max(x, 0)`."""

    def __init__(self, **output: Any) -> None:
        super().__init__(0, None, **output)


class ReLU6(Clamp):
    """`min(max(x, 0), 6)`."""

    def __init__(self, **output: Any) -> None:
        super().__init__(0, 6, **output)


class Requantize(Table):
    """The same real numbers with another scale, zero point or dtype."""

    needs_scale = keeps_floats = False

    def node(self, *inputs: Shaped) -> HeldNode:
        # Alone, the two conversions would round through float32, as Dequantize and Quantize do.
        return HeldNode("Clip", (np.array(-np.inf, FLOAT32), np.array(np.inf, FLOAT32)))


class LeakyReLU(Table):
    """`x` where it is positive, else `negative_slope * x`."""

    needs_scale = False

    def __init__(self, negative_slope: float = 0.01, **output: Any) -> None:
        self.negative_slope = arguments.check_number(negative_slope, "negative_slope")
        super().__init__(**output)

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("LeakyRelu", attrs={"alpha": self.negative_slope})


class ELU(Table):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, **output: Any) -> None:
        self.alpha = arguments.check_number(alpha, "alpha")
        super().__init__(**output)

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Elu", attrs={"alpha": self.alpha})


class GELU(Table):
    """`x` times the normal distribution function of `x`, or its approximation by "tanh"."""

    def __init__(self, approximate: str = "none", **output: Any) -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
        self.approximate = approximate
        super().__init__(**output)

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Gelu", attrs={"approximate": self.approximate})


class Sigmoid(Table):
    """`1 / (1 + exp(-x))`."""

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Sigmoid")


class Tanh(Table):
    """The hyperbolic tangent."""

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Tanh")


class Hardsigmoid(Table):
    """`min(max(x / 6 + 1 / 2, 0), 1)`."""

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("HardSigmoid", attrs={"alpha": 1 / 6, "beta": 0.5})


class Hardswish(Table):
    """`x * hardsigmoid(x)`."""

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("HardSwish")


class SiLU(Table):
    """`x * sigmoid(x)`."""

    def node(self, *inputs: Shaped) -> HeldNode:
        return HeldNode("Swish")


class PReLU(Operator):
    """`x` where it is positive, else `weight * x`, with one slope or one for each channel.

    The weight, floats or a QTensor, may have any shape that broadcasts to that of `x`.
    """

    elementwise = keeps_floats = needs_scale = True

    def __init__(
        self,
        weight: ArrayLike | QTensor,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        real = weight.dequantize() if isinstance(weight, QTensor) else weight
        self.weight = frozen(as_float32(real, "weight"))
        if not np.isfinite(self.weight).all():
            raise ValueError("weight must be finite, but holds NaN or infinity")
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        (x,) = inputs
        sizes = zip(self.weight.shape[::-1], x.shape[::-1], strict=False)
        if self.weight.ndim > x.ndim or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"weight of PReLU has shape {self.weight.shape}, which does not broadcast to that "
                f"of x, {x.shape}; the channels are the last axis"
            )
        return HeldNode("PRelu", (self.weight,))
