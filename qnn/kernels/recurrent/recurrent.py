"""RNN, GRU and LSTM: one product for the inputs of all times, then a loop over time."""

import math
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import NO_WINDOW
from qnn.kernels.matrix.floating import Ending, multiply_adds_per_cycle, pack_strips, strip_bytes
from qnn.kernels.matrix.packing import pad_axis
from qnn.runtime import native, settings
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, View

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
KINDS = {gates: kind for kind, gates in GATES.items()}
BACKWARD = {"forward": -1, "reverse": 0, "bidirectional": 1}  # which direction that is


class CellFunctions(NamedTuple):
    """The fields of a qnn_cell, which isa/float_tiles.h explains."""

    clip: float = math.inf
    cell_clip: float = math.inf
    slope: float = 0.0
    middle: float = 0.0
    rectifies: bool = False


USUAL_FUNCTIONS = CellFunctions()


class Recurrent:
    def __init__(
        self,
        weight: Array,
        recurrence: Array,
        bias: Array | None,
        direction: str,
        functions: CellFunctions = USUAL_FUNCTIONS,
        linear_before_reset: bool = False,
    ) -> None:
        """The arrays are ONNX's W, R and B."""
        self.isa, self.backward = settings.active, BACKWARD[direction]
        self.directions, columns, self.units = recurrence.shape
        self.gates = columns // self.units
        self.kind, self.functions = KINDS[self.gates], functions
        if bias is None:
            bias = np.zeros((self.directions, 2 * columns), np.float32)
        start, self.candidate_bias = bias[:, :columns] + bias[:, columns:], None
        if linear_before_reset:  # the reset gate multiplies this part of the bias too
            start[:, -self.units :] = bias[:, columns - self.units : columns]
            self.candidate_bias = pad_axis(bias[:, -self.units :], 1, self.isa.float_tile.lanes)
        rows = weight.reshape(-1, weight.shape[-1])
        self.projection = FloatFilter(rows, NO_WINDOW)
        self.ending = Ending.of(start.ravel())

        joined = 2 * self.units if self.kind == "GRU" else columns
        self.gate_bytes = strip_bytes(self.isa, joined, self.units)
        size = self.gate_bytes + strip_bytes(self.isa, columns - joined, self.units)
        self.weights = aligned_memory(self.directions * size).reshape(self.directions, size)
        for packed, matrix in zip(self.weights, recurrence, strict=True):
            pack_strips(self.isa, matrix[:joined], packed[: self.gate_bytes])
            pack_strips(self.isa, matrix[joined:], packed[self.gate_bytes :])

    def _step(self) -> native.RecurrentStep:
        arguments = (self.isa, self.weights, self.gates, self.units, self.functions, self.backward)
        if self.kind != "GRU":
            return (native.LstmStep if self.kind == "LSTM" else native.RnnStep)(*arguments)
        step = native.GruStep(*arguments)
        step.set_candidate(self.gate_bytes, self.candidate_bias)
        return step

    def emit(
        self,
        schedule: Schedule,
        x: View,
        lengths: View | None,
        hidden: View | None,
        cell: View | None,
    ) -> tuple[View, ...]:
        """Return (time, direction, sequence, unit) and the last states, from (time, sequence, in).

        States are (direction, sequence, unit), and lengths int32.
        """
        steps, sequences, _ = x.shape
        shape = (self.directions, sequences, self.units)
        for name, state in (("initial_h", hidden), ("initial_c", cell)):
            if state is not None and state.shape != shape:
                raise ValueError(f"{name} has shape {state.shape}, but must have {shape}")
        if lengths is not None and lengths.shape != (sequences,):
            raise ValueError(f"sequence_lens has shape {lengths.shape} for {sequences} sequences")
        projected = schedule.reshape(
            self.projection.emit_linear(schedule, x, self.ending),
            (steps, sequences, self.directions, self.gates * self.units),
        ).transpose((0, 2, 1, 3))
        # Most models go on to join the directions of each sequence, which is then no copy.
        history = schedule.new((steps, *shape), FLOAT32, (0, 2, 1, 3))
        nothing = schedule.new((0, 0, 0), FLOAT32)
        last_cell = schedule.new(shape, FLOAT32) if self.kind == "LSTM" else nothing
        last = (schedule.new(shape, FLOAT32), last_cell)
        first = [nothing if each is None else schedule.contiguous(each) for each in (hidden, cell)]

        step = self._step()
        given = tuple(each is not None for each in (hidden, cell, lengths))
        step.set_time(steps, history.strides[0], projected.strides[0], given)
        walked = (history, *last, projected, *first)
        step.loop_over(shape[:2], [view.strides[-3:-1] for view in walked])
        multiply_adds = history.size * self.gates * self.units
        schedule.emit(
            step,
            f"{self.kind.lower()}_f32_{self.isa.name}",
            history,
            projected,
            *first,
            schedule.new((0,), INT32) if lengths is None else schedule.contiguous(lengths),
            more_outputs=last,
            cycles=2 * multiply_adds / multiply_adds_per_cycle(self.isa),
            multiply_adds=multiply_adds,
        )
        return (history, *last) if self.kind == "LSTM" else (history, last[0])
