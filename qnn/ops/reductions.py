"""Softmax and the index of the maximum: operators that look along one whole axis."""

import math

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import MAX_RANK
from qnn.ops import arguments
from qnn.ops.base import Operator
from qnn.ops.requantization import Output, check_output
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, View

INT64 = np.dtype(np.int64)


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


def emit_softmax(schedule: Schedule, x: View, axis: int, output: Output | None) -> View:
    """Without an `output`, the probabilities are float32."""
    rows, order = _as_rows(schedule, x, axis)
    count, length = rows.shape
    result = output.new(schedule, x, rows.shape) if output else schedule.new(rows.shape, FLOAT32)
    powers = np.exp(np.arange(-255, 1) * np.float64(x.scale)).astype(FLOAT32)
    counts = np.rint(powers * 2.0 ** (62 - length.bit_length()))  # a row's sum fits int64
    step = native.SoftmaxStep(
        schedule.isa, length, powers, counts, result.scale, result.unsigned_zero_point
    )
    emit_by_row(schedule, step, "softmax", count * (60 + length), result, rows)
    return _from_rows(schedule, result, x, order, length)


class Softmax(Operator):
    """`exp(x) / sum(exp(x))` along `dim`.

    Unless told otherwise, the result has scale 1 / 256, and its dtype's lowest value stands for 0.
    """

    def __init__(
        self,
        dim: int = -1,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        self.dim = arguments.check_int(dim, "dim", -MAX_RANK)
        self.output = check_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        (x,), output = inputs, self.output
        if output.scale is None:
            dtype = x.dtype if output.dtype is None else output.dtype
            output = Output(1 / 256, -128 if dtype == INT8 else 0, dtype)
        return emit_softmax(schedule, x, arguments.check_dim(self.dim, x, self), output)
