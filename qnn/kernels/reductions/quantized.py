"""Softmax and the index of the maximum, along one whole axis of bytes."""

import math

import numpy as np

from qnn.arrays import Array
from qnn.kernels.output import Quantization
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import derive
from qnn.runtime.view import FLOAT32, INT64, View


def emit_by_row(
    schedule: Schedule, step: native.LoopStep, kernel: str, cycles: float, *operands: View
) -> None:
    """Append a step that loops over the first axis of its operands, the output first."""
    step.loop_over(operands[0].shape[:1], [view.strides[:1] for view in operands])
    schedule.emit(step, kernel, *operands, cycles=cycles, takes_followers=True)


def _as_rows(schedule: Schedule, x: View, axis: int) -> tuple[View, list[int]]:
    """Return a contiguous matrix whose rows run along `axis`, and the order of its axes."""
    order = [*(other for other in x.order if other != axis), axis]
    rows = schedule.contiguous(schedule.unsigned(x).transpose(order))
    return schedule.reshape(rows, (math.prod(rows.shape[:-1]), x.shape[axis])), order


def _from_rows(schedule: Schedule, rows: View, x: View, order: list[int], length: int) -> View:
    shape = (*(x.shape[axis] for axis in order[:-1]), length)
    return schedule.reshape(rows, shape).transpose(np.argsort(order).tolist())


def emit_arg_max(schedule: Schedule, x: View, axis: int) -> View:
    """Return the first index of the maximum as int64, with `axis` kept at size 1."""
    rows, order = _as_rows(schedule, x, axis)
    count, length = rows.shape
    if not length:
        raise ValueError(f"axis {axis} is empty, so it has no maximum")
    result, rows = schedule.new((count, 1), INT64), schedule.with_slack(rows, native.SPARE_BYTES)
    step = native.ArgMaxStep(schedule.isa, length)
    emit_by_row(schedule, step, "arg_max", count * (4 + length / 16), result, rows)
    return _from_rows(schedule, result, x, order, 1)


def _fixed_point(powers: Array, length: int) -> Array:
    return np.asarray(np.rint(powers * 2.0 ** (62 - length.bit_length())))  # a row's sum fits int64


def emit_softmax(schedule: Schedule, x: View, axis: int, output: Quantization | None) -> View:
    """Without an `output`, the probabilities are float32."""
    rows, order = _as_rows(schedule, x, axis)
    count, length = rows.shape
    result = output.new(schedule, rows.shape) if output else schedule.new(rows.shape, FLOAT32)
    powers = np.exp(np.arange(-255, 1) * np.float64(x.scale)).astype(FLOAT32)
    counts = derive(_fixed_point, powers, length)
    step = native.SoftmaxStep(
        schedule.isa, length, powers, counts, result.scale, result.unsigned_zero_point
    )
    emit_by_row(schedule, step, "softmax", count * (60 + length), result, rows)
    return _from_rows(schedule, result, x, order, length)
