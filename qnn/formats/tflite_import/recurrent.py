"""Recurrent cells, variables and control flow. Loops are unrolled; the Graph has none."""

from typing import Any

import numpy as np

from qnn.arrays import Array, int64
from qnn.formats.tflite_import.builder import TFLiteBuilder, translates
from qnn.formats.tflite_import.layers import weights_of
from qnn.formats.tflite_import.schema import ACTIVATIONS, TFLiteOp

SINGLE_STEP = {"LSTM", "RNN"}
INTEGER_GATE_LIMIT = 8.0  # LiteRT sums a gate in int16 with 12 fractional bits
RNN_ACTIVATIONS = {"NONE": "Affine", "RELU": "Relu", "TANH": "Tanh"}


def _time_major(b: TFLiteBuilder, op: TFLiteOp) -> str:
    """Return a cell's input as (time, batch, features). One that does a single step streams."""
    if op.kind in SINGLE_STEP or op[0].signature[0 if op.option("TimeMajor") else 1] == 1:
        b.streaming.update(tensor for tensor in op.inputs if tensor.is_variable)
    if op.kind in SINGLE_STEP:
        return b.add("Unsqueeze", b.real(op[0]), int64([0]))
    return b.real(op[0], None if op.option("TimeMajor") else (1, 0, 2))


def _store_sequence(b: TFLiteBuilder, op: TFLiteOp, y: str) -> None:
    if op.kind in SINGLE_STEP:
        y = b.add("Squeeze", y, int64([0]))
    elif not op.option("TimeMajor"):
        y = b.transpose(y, (1, 0, 2))
    b.store(op.output, b.encode(op.output, y))


def _stacked(b: TFLiteBuilder, op: TFLiteOp, indices: range) -> Array | None:
    """Join the float weights that an LSTM has, of those at the given inputs."""
    parts = [b.constant(weights_of(op, i), real=True) for i in indices if op.optional(i)]
    parts = [part for part in parts if part.size]
    return np.concatenate(parts) if parts else None


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def lstm(b: TFLiteBuilder, op: TFLiteOp) -> None:
    activation = ACTIVATIONS[op.option("FusedActivationFunction")]
    if op.option("KernelType") or op.option("DiagonalRecurrentTensors"):
        raise ValueError("it uses the basic kernel or diagonal weights; qnn runs the full LSTM")
    hidden, cell = op[18], op[19]
    groups = [(1, 5), (5, 9), (12, 16), (9, 12), (20, 24), (16, 17), (17, 18)]
    weights = [_stacked(b, op, range(*group)) for group in groups]
    x = _time_major(b, op)
    if activation == "TANH" and cell.scale is None and all(w is None for w in weights[3:]):
        y, *states = _standard_lstm(b, op, x, weights[:3])
    else:
        inputs: list[Any] = [x, b.real(hidden), b.real(cell)]
        inputs += ("" if w is None else w for w in weights)
        y, *states = b.add_many(
            "SequenceLSTM", 3, *inputs, activation=activation.lower(), **_limits(op)
        )
    for tensor, value in zip((hidden, cell), states, strict=True):
        b.store(tensor, b.encode(tensor, b.add("Reshape", value, int64([-1, *tensor.shape[1:]]))))
    _store_sequence(b, op, y)


def _standard_lstm(b: TFLiteBuilder, op: TFLiteOp, x: str, weights: list[Any]) -> tuple[str, ...]:
    """Without peepholes, normalization or projection, the cell is ONNX's."""
    units = op[2].shape[0]

    def reordered(stacked: Array) -> Array:
        *admit, forget, candidate, output = stacked.reshape(-1, units, *stacked.shape[1:])
        # A missing input gate is one minus the forget gate, which is the sigmoid of its negation.
        return np.concatenate([*(admit or [-forget]), output, forget, candidate])[None]

    w, r, bias = map(reordered, weights)
    first = (b.add("Reshape", b.real(op[index]), int64([1, -1, units])) for index in (18, 19))
    bias = np.concatenate([bias, np.zeros_like(bias)], axis=1)
    clip = {"cell_clip": op.option("CellClip")} if op.option("CellClip") > 0 else {}
    y, *states = b.add_many("LSTM", 3, x, w, r, bias, "", *first, hidden_size=units, **clip)
    return b.add("Squeeze", y, int64([1])), *states


def _limits(op: TFLiteOp) -> dict[str, float]:
    """Return the attributes with which a SequenceLSTM saturates and rounds as LiteRT's does."""
    hidden, cell = op[18], op[19]
    limits = {"cell_clip": op.option("CellClip"), "projection_clip": op.option("ProjClip")}
    limits = {name: float(limit or np.inf) for name, limit in limits.items()}
    if cell.scale is not None and hidden.scale is not None:
        limits["cell_clip"] = min(limits["cell_clip"], float(cell.scale) * np.iinfo(cell.dtype).max)
        limits["hidden_step"] = float(hidden.scale)
        if not op.optional(21):  # layer normalization gives the gates scales of their own
            limits["input_clip"] = INTEGER_GATE_LIMIT
    return limits


@translates("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN")
def rnn(b: TFLiteBuilder, op: TFLiteOp) -> None:
    activation = ACTIVATIONS[op.option("FusedActivationFunction")]
    if activation not in RNN_ACTIVATIONS:
        raise ValueError(f"its activation is {activation}; qnn runs {', '.join(RNN_ACTIVATIONS)}")
    *weights, bias = (b.constant(weights_of(op, index), real=True)[None] for index in (1, 2, 3))
    y, hidden = b.add_many(
        "RNN",
        2,
        _time_major(b, op),
        *weights,
        np.concatenate([bias, np.zeros_like(bias)], axis=1),
        "",
        b.add("Unsqueeze", b.real(op[4]), int64([0])),
        activations=(RNN_ACTIVATIONS[activation],),
        hidden_size=bias.size,
    )
    b.store(op[4], b.add("Squeeze", hidden, int64([0])))
    _store_sequence(b, op, b.add("Squeeze", y, int64([1])))


@translates("SVDF")
def svdf(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """Filter the features, remember the last few results, and filter those over time."""
    state, (filters, memory), rank = op[4], op[2].shape, op.option("Rank")
    b.streaming.add(state)
    feature_weights, time_weights = (b.constant(weights_of(op, i), real=True) for i in (1, 2))
    newest = b.add("Unsqueeze", b.add("Linear", b.real(op[0]), feature_weights), int64([2]))
    history = b.add("Reshape", b.real(state), int64([-1, filters, memory]))
    history = b.add("Slice", history, int64([1]), int64([memory]), int64([2]))
    history = b.add("Reshape", b.add("Concat", history, newest, axis=2), int64([0, -1]))
    b.store(state, b.encode(state, history))
    products = b.add("Mul", b.real(state), time_weights.ravel())
    units = b.add("Reshape", products, int64([-1, filters // rank, rank * memory]))
    y = b.add("ReduceSum", units, int64([2]), keepdims=0)
    if bias := op.optional(3):
        y = b.add("Add", y, b.real(bias))
    if op.output.scale is None:
        b.finish(op, y)
    else:  # LiteRT's integer kernel leaves the activation to the output's range
        b.store(op.output, b.encode(op.output, y))


@translates("VAR_HANDLE")
def variable_handle(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.values[op.output] = f"variable {op.option('Container')}/{op.option('SharedName')}"


@translates("ASSIGN_VARIABLE")
def assign_variable(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.variables[b.raw(op[0])] = b.raw(op[1])


@translates("READ_VARIABLE")
def read_variable(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.streaming.add(handle := b.raw(op[0]))
    b.values[op.output] = b.variable(handle, op.output)


@translates("CALL_ONCE")
def initialize_variables(b: TFLiteBuilder, op: TFLiteOp) -> None:
    during_call = b.variables, b.first_reads, b.carried
    b.variables, b.first_reads, b.carried = b.initialized, {}, ()
    b.inline(op.option("InitSubgraphIndex"), [])
    b.variables, b.first_reads, b.carried = during_call


def _decide(condition: Array | None) -> bool:
    if condition is None:
        raise ValueError("its condition depends on the model's input; qnn needs a fixed one")
    return bool(condition.item())


@translates("WHILE", "IF", "STABLEHLO_COMPOSITE")
def control_flow(b: TFLiteBuilder, op: TFLiteOp) -> None:
    values = [b.raw(tensor) for tensor in op.inputs]
    if op.kind == "WHILE":
        while _decide(b.known(b.inline(op.option("CondSubgraphIndex"), values)[0])):
            values = b.inline(op.option("BodySubgraphIndex"), values)
    elif op.kind == "IF":
        branch = "Then" if _decide(b.known(values[0])) else "Else"
        values = b.inline(op.option(f"{branch}SubgraphIndex"), values[1:])
    else:
        values = b.inline(op.option("DecompositionSubgraphIndex"), values)
    b.values.update(zip(op.outputs, values, strict=True))
