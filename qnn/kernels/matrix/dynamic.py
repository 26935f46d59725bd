"""A linear layer on floats, which quantizes each row as it comes."""

import math

import numpy as np

from qnn.arrays import Array
from qnn.kernels.convolution.filter import Filter
from qnn.kernels.convolution.requantization import requantization
from qnn.kernels.reductions.quantized import emit_by_row
from qnn.kernels.rows.conversion import AFFINE
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, UINT8, View


def emit_dynamic_linear(schedule: Schedule, x: View, layer: Filter, bias: Array | None) -> View:
    outputs, length = layer.weight.shape
    count = math.prod(x.shape[:-1])
    rows = schedule.contiguous(schedule.reshape(x, (count, length)))
    integers, affine = schedule.new(rows.shape, UINT8), schedule.new((count,), AFFINE)
    step = native.QuantizeRowsStep(schedule.isa, length)
    emit_by_row(schedule, step, "quantize_rows", rows.size / 2, integers, rows, affine)

    sums = schedule.new((count, outputs), INT32)
    bare = requantization(1, layer.weight, None, 1, None)
    layer.emit(schedule, integers.quantized(1.0), (), sums, bare)
    result, scales = schedule.new(sums.shape, FLOAT32), np.full(outputs, layer.weight.scale)
    bias = np.zeros(outputs) if bias is None else bias
    finish = native.DequantizeRowsStep(schedule.isa, layer.weights.sums, scales, bias)
    emit_by_row(schedule, finish, "dequantize_rows", sums.size / 2, result, sums, affine)
    return schedule.reshape(result, (*x.shape[:-1], outputs))
