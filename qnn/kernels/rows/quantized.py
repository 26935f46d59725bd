"""Element-wise steps from bytes to bytes. docs/guarantees.md has their formulas."""

import math
import struct
from collections.abc import Callable

import numpy as np

from qnn.arrays import Array
from qnn.kernels.output import Quantization, as_multiplier
from qnn.kernels.rows.conversion import emit_quantize
from qnn.runtime import native, settings
from qnn.runtime.fuse import ByteMap
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, loop_nest
from qnn.shapes.geometry import broadcast_shapes

BYTES = np.arange(256)
# With 15-bit multipliers and at least this shift, the error before rounding is under 1/4 step.
NARROW_BITS, SMALLEST_SHIFT, WIDE_BITS = 15, 10, 50
LARGEST_SHIFT = 22  # keeps the shifted zero point inside int32
ADD, MULTIPLY = struct.Struct("3qi2B0q"), struct.Struct("2Bf3B0f")  # qnn_add and qnn_multiply
FLOAT_PAIR = np.dtype("V8")


def tabulate(function: Callable[[Array], Array], x: Quantization, output: Quantization) -> Array:
    """Return the unsigned byte of the output for each unsigned byte of `x`, from float64."""
    with np.errstate(all="ignore"):
        real = function((BYTES - x.unsigned_zero_point) * np.float64(x.scale))
        steps = np.rint(np.nan_to_num(real / np.float64(output.scale)))
    return np.asarray((steps + output.unsigned_zero_point).clip(0, 255), np.uint8)


def emit_table(schedule: Schedule, x: View, table: Array, output: Quantization) -> View:
    """Map `x` through a table, with the cheapest kernel that gives the same bytes."""
    flip, low, high = 0 if x.is_unsigned else 128, int(table[0]), int(table[-1])
    kernel, parameters = "clamp", bytes([flip, low, high])
    if low > high or not np.array_equal(table, BYTES.clip(low, high)):
        kernel, parameters = "lookup", table[BYTES ^ flip].tobytes()
    elif (low, high) == (0, 255) and x.dtype == output.dtype:
        return x.quantized(output.scale, output.zero_point)
    result = output.new(schedule, x.shape, x.order)
    return schedule.byte_rows(ByteMap(schedule.isa, kernel, parameters), kernel, result, x)


def emit_requantize(schedule: Schedule, x: View, output: Quantization) -> View:
    """Return a float or quantized view as `output`, with the bytes of dequantize and quantize."""
    if x.scale is None:
        return emit_quantize(schedule, x, output)
    if (x.scale, x.unsigned_zero_point) == (output.scale, output.unsigned_zero_point):
        return emit_table(schedule, x, BYTES.astype(np.uint8), output)
    scale = np.float32(output.scale)

    def rounded(real: Array) -> Array:
        return np.asarray(np.rint(real.astype(np.float32) / scale) * np.float64(scale))

    return emit_table(schedule, x, tabulate(rounded, Quantization.of(x), output), output)


def emit_channel_tables(
    schedule: Schedule, x: View, tables: Array, axis: int, output: Quantization
) -> View:
    """Map each position along an axis through its own table, which stored bytes index."""
    result = output.new(schedule, x.shape, [*(a for a in range(x.ndim) if a != axis), axis])
    pixels = [view[(slice(None),) * axis + (slice(1),)] for view in (result, x)]
    step = native.ChannelLookupStep(schedule.isa, tables, x.strides[axis])
    step.loop_over(*loop_nest(*pixels), unit=64)
    schedule.emit(step, "lookup per channel", result, x, cycles=result.size)
    return result


def _add_step(
    isa: native.InstructionSet, a: View, b: View, ratios: list[float], output: Quantization
) -> ByteMap:
    """Each ratio of scales becomes an integer over a common power of two."""
    # The margin keeps a ratio just under a power of two from rounding up to it.
    exponent = math.frexp(max(map(abs, ratios)) * (1 + 2**-NARROW_BITS))[1]
    shift = min(NARROW_BITS - exponent, LARGEST_SHIFT)
    if shift < SMALLEST_SHIFT:
        isa, shift = settings.PORTABLE, max(WIDE_BITS - exponent, 0)
    unit = 2.0 ** min(shift, WIDE_BITS - exponent)
    first, second = (round(ratio * unit) for ratio in ratios)
    zero_point, low, high = output.range
    bias = (zero_point << shift) + (1 << shift >> 1)
    bias -= first * a.unsigned_zero_point + second * b.unsigned_zero_point
    return ByteMap(isa, "add", ADD.pack(first, second, bias, shift, low, high))


def emit_arithmetic(schedule: Schedule, op: str, a: View, b: View, output: Quantization) -> View:
    """Add, Sub or Mul of two quantized views, which broadcast."""
    shape, a, b = broadcast_shapes(a.shape, b.shape), schedule.unsigned(a), schedule.unsigned(b)
    assert a.scale and b.scale
    order = (b if b.size > a.size else a).broadcast_to(shape).order
    if op == "Mul":
        ratio = as_multiplier(a.scale * b.scale / output.scale)
        packed = MULTIPLY.pack(a.unsigned_zero_point, b.unsigned_zero_point, ratio, *output.range)
        step = ByteMap(schedule.isa, "multiply", packed)
    else:
        ratios = [a.scale / output.scale, (-1 if op == "Sub" else 1) * b.scale / output.scale]
        step = _add_step(schedule.isa, a, b, ratios, output)
    return schedule.byte_rows(step, op.lower(), output.new(schedule, shape, order), a, b)


def _emit_with_floats(
    schedule: Schedule, kernel: str, x: View, floats: Array, output: Quantization
) -> View:
    assert x.scale
    shape, ratio = broadcast_shapes(x.shape, floats.shape), as_multiplier(x.scale / output.scale)
    parameters = MULTIPLY.pack(x.unsigned_zero_point, 0, ratio, *output.range)
    result = output.new(schedule, shape, x.broadcast_to(shape).order)
    step = native.RowStep(schedule.isa, kernel, parameters)
    return schedule.rows(step, kernel, result, schedule.unsigned(x), schedule.constant(floats))


def emit_prelu(schedule: Schedule, x: View, slopes: Array, output: Quantization) -> View:
    assert x.scale
    multipliers = as_multiplier(slopes.astype(np.float64, order="C") * (x.scale / output.scale))
    return _emit_with_floats(schedule, "prelu", x, multipliers, output)


def emit_scale_and_shift(
    schedule: Schedule, x: View, gain: Array, shift: Array, output: Quantization
) -> View:
    """Return `x * gain + shift` for two arrays of one shape, which broadcast against `x`."""
    assert x.scale
    pairs = as_multiplier(np.stack([gain * x.scale, shift], -1) / output.scale).copy()
    return _emit_with_floats(schedule, "scale_and_shift", x, pairs.view(FLOAT_PAIR)[..., 0], output)
