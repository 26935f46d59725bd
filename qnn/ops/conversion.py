"""Operators between floats and quantized tensors."""

import numpy as np
from numpy.typing import DTypeLike

from qnn.ops.base import Operator
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.tensor import (
    check_dtype,
    check_scale,
    check_zero_point,
    emit_dequantize,
    emit_quantize,
)


class Quantize(Operator):
    """`qnn.quantize` with one scale. A call converts other real arrays; `setup` needs float32."""

    takes_floats = True

    def __init__(
        self, output_scale: float, output_zero_point: int, output_dtype: DTypeLike = np.uint8
    ) -> None:
        self.dtype = check_dtype(output_dtype, "output_dtype")
        self.scale: float = check_scale(output_scale, "output_scale")
        self.zero_point: int = check_zero_point(output_zero_point, "output_zero_point", self.dtype)
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        return emit_quantize(schedule, inputs[0], self.scale, self.zero_point, self.dtype)


class Dequantize(Operator):
    """`qnn.dequantize` of a tensor with one scale."""

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        return emit_dequantize(schedule, inputs[0])
