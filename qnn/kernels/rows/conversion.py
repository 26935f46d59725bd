"""Quantizing and dequantizing, with parameters that are constants or an input of the plan."""

import struct
from dataclasses import replace

import numpy as np

from qnn.arrays import DType
from qnn.kernels.output import Quantization
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, UINT8, View, loop_nest

# The kernels' qnn_affine, which serves a whole row, and qnn_channel, which serves one element.
AFFINE = np.dtype([("scale", FLOAT32), ("zero_point", UINT8), ("flip", UINT8)], align=True)
CHANNEL = np.dtype([("scale", FLOAT32), ("fraction", FLOAT32), ("whole", INT32)])


def emit_quantize(schedule: Schedule, x: View, output: Quantization) -> View:
    affine = np.array((output.scale, output.unsigned_zero_point, 0), AFFINE)
    step = native.RowStep(schedule.isa, "quantize", affine.tobytes())
    return schedule.rows(step, "quantize", output.new(schedule, x.shape, x.order), x)


def emit_dequantize(schedule: Schedule, x: View) -> View:
    """Return a quantized view as float32, and any other as it is."""
    if x.scale is None:
        return x
    affine = np.array((x.scale, x.unsigned_zero_point, 0 if x.is_unsigned else 128), AFFINE)
    step = native.RowStep(schedule.isa, "dequantize", affine.tobytes())
    return schedule.rows(step, "dequantize", schedule.new(x.shape, FLOAT32, x.order), x)


def emit_conversion(schedule: Schedule, x: View, table: View, dtype: DType) -> View:
    """Convert `x` to `dtype` by a table of AFFINE or CHANNEL, which broadcasts against it."""
    quantizes, result = dtype != FLOAT32, schedule.new(x.shape, dtype, x.order)
    kernel = "quantize" if quantizes else "dequantize"
    if table.dtype == CHANNEL:
        limits = np.iinfo(dtype if quantizes else x.dtype)
        each = native.RowStep(
            schedule.isa, f"{kernel}_channels", struct.pack("2i", limits.min, limits.max)
        )
        return schedule.rows(each, kernel, replace(result, flipped=False), x, table)
    x = x if x.is_dense(x.order) else schedule.copy(x, x.order)
    operands = (result, x, table.broadcast_to(x.shape))
    step = native.RowParametersStep(schedule.isa, kernel)
    step.loop_over(*loop_nest(*operands), unit=256)
    schedule.emit(step, kernel, *operands, cycles=x.size / 2, takes_followers=True)
    return result
