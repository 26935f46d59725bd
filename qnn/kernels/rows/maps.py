"""Element-wise steps on tensors without a scale: broadcasting, and conversions between types."""

import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qnn.arrays import DType, Shape
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive
from qnn.runtime.view import BOOL, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, View

WORKING_TYPES: dict[DType, DType] = {
    **dict.fromkeys((FLOAT32, FLOAT16), FLOAT32),
    **dict.fromkeys((INT32, UINT8, INT8, BOOL), INT32),
    INT64: INT64,
}
"""The types that have kernels, and the type in which each computes."""

# For a vector unit of 256 bits. Other kernels wait for memory rather than for arithmetic.
_CYCLES_PER_ELEMENT = {
    **dict.fromkeys(("exp", "expm1", "elu", "log", "sin", "cos", "tanh", "erf", "atan"), 1.25),
    **dict.fromkeys(("sigmoid", "silu", "gelu", "gelu_tanh", "mish"), 1.5),
    **dict.fromkeys(("log1p", "softplus", "power_float32"), 4.0),
}


def joint_shape(*views: View) -> Shape:
    """Return the shape that views broadcast to."""
    shape = [1] * max(x.ndim for x in views)
    for x in views:
        for axis, size in enumerate(x.shape, len(shape) - x.ndim):
            if shape[axis] == 1:
                shape[axis] = size
            elif size not in (1, shape[axis]):
                shapes = " and ".join(str(each.shape) for each in views)
                raise ValueError(f"the shapes {shapes} do not broadcast")
    return tuple(shape)


def _result_order(schedule: Schedule, inputs: Sequence[View]) -> Shape | None:
    """Follow a whole input: the one just computed if possible, since the step may fuse with it."""
    whole = [x for x in inputs if all(n == 1 or s for n, s in zip(x.shape, x.strides, strict=True))]
    latest = [task.output.buffer for task in schedule.tasks[-1:]]
    whole.sort(key=lambda x: (x.buffer not in latest, x.buffer.slot is not None))
    return whole[0].order if whole else None


def emit_map(
    schedule: Schedule, kernel: str, dtype: DType, *inputs: View, parameters: bytes | None = None
) -> View:
    """Run a row kernel. Along an axis where every input repeats, so does the result."""
    shape = joint_shape(*inputs)
    spread = [x.broadcast_to(shape) for x in inputs]
    varies = [not size or any(x.strides[a] for x in spread) for a, size in enumerate(shape)]
    compact = tuple(size if each else 1 for size, each in zip(shape, varies, strict=True))
    spread = [replace(x, shape=compact) for x in spread]
    result = replace(schedule.new(compact, dtype, _result_order(schedule, spread)), flipped=False)
    cycles = _CYCLES_PER_ELEMENT[kernel] * result.size if kernel in _CYCLES_PER_ELEMENT else None
    step = native.RowStep(schedule.isa, kernel, parameters)
    schedule.rows(step, kernel.removesuffix("_float32"), result, *spread, cycles=cycles)
    return result if all(varies) else result.broadcast_to(shape)


def emit_floats(schedule: Schedule, kernel: str, x: View, p: float = 0.0, q: float = 0.0) -> View:
    """Run a kernel of one float32 input and up to two numbers."""
    with np.errstate(over="ignore"):
        return emit_map(
            schedule, kernel, FLOAT32, x, parameters=np.array([p, q], FLOAT32).tobytes()
        )


def number(schedule: Schedule, value: float, dtype: DType = FLOAT32) -> View:
    return schedule.constant(derive(np.array, value, dtype))


def known_number(x: View) -> float | None:
    """Return the value of a constant of one element that no size affects."""
    constant = x.buffer.constant
    is_plain = isinstance(constant, np.ndarray) and constant.size == 1 and not x.flipped
    return constant.item() if is_plain and x.size == 1 else None


def emit_cast(schedule: Schedule, x: View, dtype: DType) -> View:
    """Convert as NumPy does, through int32, int64 or float32 where no kernel does it at once."""
    if x.dtype == dtype:
        return x
    if (value := known_number(x)) is not None and np.can_cast(x.dtype, dtype):
        return number(schedule, value, dtype).broadcast_to(x.shape)
    if x.dtype.itemsize == 1:
        signed = 128 * (x.dtype == INT8)
        affine = struct.pack("fBBxx", 1, signed, 0 if x.flipped else signed)
        kernel = "dequantize" if dtype.kind == "f" else "byte_to_int32"
        x = emit_map(
            schedule, kernel, FLOAT32 if dtype.kind == "f" else INT32, x, parameters=affine
        )
    elif dtype == BOOL and x.dtype != FLOAT16:
        zeros = emit_map(schedule, f"equal_{x.dtype}", BOOL, x, number(schedule, 0, x.dtype))
        x = emit_map(schedule, "not_bool", BOOL, zeros)
    elif x.dtype == INT32 and dtype.itemsize == 1:
        x = emit_map(schedule, "int32_to_byte", dtype, x)
    else:
        if x.dtype == FLOAT32:
            target: DType = FLOAT16 if dtype == FLOAT16 else INT64
        elif "f" in (x.dtype.kind, dtype.kind):
            target = FLOAT32
        else:
            target = INT64 if x.dtype == INT32 else INT32
        x = emit_map(schedule, f"{x.dtype}_to_{target}", target, x)
    return emit_cast(schedule, x, dtype)


def emit_where(schedule: Schedule, condition: View, a: View, b: View) -> View:
    if a.flipped != b.flipped:
        a, b = schedule.unsigned(a), schedule.unsigned(b)
    chosen = emit_map(schedule, f"where_{a.dtype.itemsize}", a.dtype, condition, a, b)
    return replace(chosen, flipped=a.flipped)
