"""DynamicLinear: a linear layer on floats, which quantizes each row as it comes."""

import math
from typing import Any

import numpy as np

from qnn.kernels.convolution.bounds import INT32_LIMIT
from qnn.kernels.convolution.weights import Weights
from qnn.ops import arguments
from qnn.ops.base import Operator
from qnn.ops.convolution import SUMS, Linear
from qnn.ops.reductions import emit_by_row
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, UINT8, View
from qnn.tensor import AFFINE, QTensor, as_float32


def sums_fit(weight: QTensor) -> bool:
    return (
        255 * 255 * weight.shape[1] <= INT32_LIMIT
        or 255 * Weights(settings.active, weight).magnitudes.max() <= INT32_LIMIT
    )


class DynamicLinear(Operator):
    """`x @ weight.T + bias` from floats to floats; the weight is a QTensor (out, in).

    Each row of `x` gets its own scale and zero point, so no row depends on the others.
    """

    takes_floats = True

    def __init__(self, weight: QTensor, bias: Any = None) -> None:
        self.weight = arguments.check_weight(weight, "out, in")
        if not sums_fit(self.weight):
            raise ValueError(f"weight has {weight.shape[1]} inputs, whose sums can exceed int32")
        bias = arguments.check_bias(bias, weight.shape[0])
        real = bias.dequantize() if isinstance(bias, QTensor) else bias
        self.bias = None if real is None else arguments.frozen(as_float32(real, "bias"))
        super().__init__()

    def _create(self) -> None:
        weight = self.weight
        self._product = Linear(weight, output_scale=1, output_zero_point=0).variant(output=SUMS)
        self._weight_sums = self._product._filter.weights.sums

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,) = inputs
        outputs, length = self.weight.shape
        arguments.check_channels(x, length, self)
        count = math.prod(x.shape[:-1])
        rows = schedule.contiguous(schedule.reshape(x, (count, length)))
        integers, affine = schedule.new(rows.shape, UINT8), schedule.new((count,), AFFINE)
        step = native.QuantizeRowsStep(schedule.isa, length)
        emit_by_row(schedule, step, "quantize_rows", rows.size / 2, integers, rows, affine)

        sums = self._product.emit(schedule, integers.quantized(1.0))
        result = schedule.new(sums.shape, FLOAT32)
        scales = np.full(outputs, self.weight.scale)
        bias = np.zeros(outputs) if self.bias is None else self.bias
        finish = native.DequantizeRowsStep(schedule.isa, self._weight_sums, scales, bias)
        emit_by_row(schedule, finish, "dequantize_rows", sums.size / 2, result, sums, affine)
        return schedule.reshape(result, (*x.shape[:-1], outputs))
