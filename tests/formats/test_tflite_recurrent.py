"""TFLite's recurrent cells, variables and loops, against LiteRT."""

import numpy as np
import pytest

import qnn
from tests.support.tflite_files import (
    RELU,
    TANH,
    TFLiteFile,
    assert_agree,
    check,
    ints,
    invoke,
    litert,
    random_values,
)


def lstm_inputs(file, x, batch, coupled=False, peepholes=False, norm=False, width=None):
    cells, seeds = 5, iter(range(99))

    def gates(shape, count=4, present=True):
        values = [random_values(shape, seed=next(seeds)) if present else -1 for _ in range(count)]
        return [-1, *values[1:]] if coupled else values

    return [
        *(x, *gates((cells, 3)), *gates((cells, width or cells))),
        *(*gates((cells,), 3, peepholes), *gates((cells,))),
        *([random_values((width, cells)), random_values((width,))] if width else [-1, -1]),
        *(file.tensor((batch, size), isVariable=True) for size in (width or cells, cells)),
        *gates((cells,), present=norm),
    ]


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"coupled": True},
        {"coupled": True, "peepholes": True},
        {"peepholes": True, "norm": True, "width": 4},
    ],
)
def test_sequence_lstm(time_major, variant):
    file = TFLiteFile()
    inputs = lstm_inputs(file, file.input((6, 2, 3)), 2 if time_major else 6, **variant)
    options = {"timeMajor": time_major, "cellClip": 0.9, "projClip": 1.5}
    file.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *(inputs, file.output(), "UnidirectionalSequenceLSTM"),
        fusedActivationFunction=TANH,
        **options,
    )
    operations = [node.op for node in check(file).graph.nodes]
    assert ("SequenceLSTM" if "peepholes" in variant else "LSTM") in operations


@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1 / 128, 1 / 128), (1 / 32, 1 / 24)])
def test_integer_lstm_runs_in_float_and_saturates_alike(x_scale, weight_scale):
    file, scale = TFLiteFile(), 1 / 128
    x = file.input((1, 6, 3), "int8", x_scale)
    weights = [
        file.constant(random_values((5, 3 + i // 4 * 2), "int8", i), weight_scale) for i in range(8)
    ]
    biases = [
        file.constant(999 * random_values((5,), "int32", i), x_scale * weight_scale)
        for i in range(4)
    ]
    hidden = file.tensor((1, 5), "int8", scale, 3, isVariable=True)
    cell = file.tensor((1, 5), "int16", 2**-11, isVariable=True)
    inputs = [x, *weights, -1, -1, -1, *biases, -1, -1, hidden, cell, -1, -1, -1, -1]
    y = file.output((), "int8", scale, 3)
    options = "UnidirectionalSequenceLSTM"
    file.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, options, fusedActivationFunction=TANH)
    file.graph.operators[0].intermediates = [file.tensor((0,), "int8", scale, 3) for _ in range(5)]
    check(file, steps=1)


@pytest.mark.parametrize("activation", [0, RELU, TANH])
def test_sequence_rnn(activation):
    file = TFLiteFile()
    inputs = [file.input((2, 4, 3)), *map(random_values, [(5, 3), (5, 5), (5,)])]
    inputs.append(file.tensor((2, 5), isVariable=True))
    kind = "UNIDIRECTIONAL_SEQUENCE_RNN"
    file.op(kind, inputs, file.output(), "SequenceRNN", fusedActivationFunction=activation)
    check(file)


def streaming_file(kind):
    file = TFLiteFile()
    if kind == "integer SVDF":
        inputs = [
            file.input((1, 3), "int8", 0.02, 5),
            file.constant(random_values((8, 3), "int8"), 0.01),
        ]
        inputs.append(file.constant(random_values((8, 5), "int16") // 64, 1e-3))
        inputs.append(file.constant(99999 * random_values((4,), "int32"), 1e-6))
        inputs.append(file.tensor((1, 40), "int16", 1e-3, isVariable=True))
        y = file.output((1, 4), "int8", 0.05, -128)
        file.op("SVDF", inputs, y, "SVDF", rank=2, fusedActivationFunction=RELU)
        return file
    x, y = file.input((1, 3)), file.output()
    if kind == "SVDF":
        weights = map(random_values, [(8, 3), (8, 5), (4,)])
        state = file.tensor((1, 40), isVariable=True)
        file.op(kind, [x, *weights, state], y, kind, rank=2, fusedActivationFunction=RELU)
    elif kind == "RNN":
        weights = map(random_values, [(5, 3), (5, 5), (5,)])
        state = file.tensor((1, 5), isVariable=True)
        file.op(kind, [x, *weights, state], y, kind, fusedActivationFunction=TANH)
    elif kind == "sequence of one":
        x = file.op("RESHAPE", [x, ints(1, 1, 3)], file.tensor((1, 1, 3)))
        kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
        file.op(kind, lstm_inputs(file, x, 1), y, options, fusedActivationFunction=TANH)
    elif kind == "LSTM":
        file.op(kind, lstm_inputs(file, x, 1), y, kind, fusedActivationFunction=TANH)
    else:
        with_variable(file, x, y, ["read", "assign"])
    return file


def with_variable(file, x, y, steps):
    """y = x + variable, where the variable starts at (1, 2, 3) and each "assign" stores x or y."""

    def handle():
        return file.op("VAR_HANDLE", [], file.tensor((), "resource"), "VarHandle", sharedName="v")

    file.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    variable, latest = handle(), x
    for step in steps:
        if step == "read":
            value = file.op("READ_VARIABLE", [variable], file.tensor((1, 3)))
            latest = file.op("ADD", [x, value], y, "Add")
        else:
            file.op("ASSIGN_VARIABLE", [variable, latest], [])
    file.new_subgraph()
    file.op("ASSIGN_VARIABLE", [handle(), np.float32([[1, 2, 3]])], [])


@pytest.mark.parametrize(
    "kind", ["SVDF", "integer SVDF", "RNN", "LSTM", "sequence of one", "resource variable"]
)
def test_a_streaming_file_needs_a_choice_and_then_streams_like_litert(tmp_path, kind):
    file = streaming_file(kind)
    check(file, carry_state=False, steps=1)
    path = file.save(tmp_path / "stream.tflite")
    with pytest.raises(qnn.ModelError, match=r"streaming model.*carry_state=True"):
        qnn.load(path)
    model = qnn.load(path, carry_state=True)
    assert (model.inputs[1].name, model.outputs[1].name) == ("state0", "state0.next")
    model.save(tmp_path / "stream.qnn")
    stream = qnn.load(tmp_path / "stream.qnn").stream()
    for _ in range(2):
        interpreter = litert(path)
        for step in range(7):
            x = random_values((1, 3), model.inputs[0].dtype, step)
            assert_agree([stream(x)], invoke(interpreter, x), steps=1)
        stream.reset()


@pytest.mark.parametrize("steps", [["read"], ["assign", "read"]])
def test_a_variable_that_carries_nothing_over_is_no_state(tmp_path, steps):
    file = TFLiteFile()
    with_variable(file, file.input((1, 3)), file.output(), steps)
    check(file)
    assert len(check(file, carry_state=True).inputs) == 1


def test_a_whole_sequence_starts_afresh_unless_asked(tmp_path):
    file, x = TFLiteFile(), random_values((1, 4, 3))
    inputs, options = lstm_inputs(file, file.input(x.shape), 1), "UnidirectionalSequenceLSTM"
    y = file.output((1, 4, 5))
    file.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, options, fusedActivationFunction=TANH)
    path = file.save(tmp_path / "model.tflite")
    fresh, stream = qnn.load(path), qnn.load(path, carry_state=True).stream()
    interpreter = litert(path)
    for _ in range(3):
        assert_agree([fresh(x)], invoke(litert(path), x))
        assert_agree([stream(x)], invoke(interpreter, x))


def loop_file(limit):
    """x = tanh(x) * 2, `limit` times."""
    file = TFLiteFile()
    x, counter = file.input((1, 3)), file.tensor((), "int32")
    fields = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    file.op("WHILE", [np.int32(0), x], [counter, file.output((1, 3))], "While", **fields)
    file.new_subgraph()
    counter, x = file.input((), "int32"), file.input((1, 3))
    file.op("LESS", [counter, np.int32(limit)], file.output((), "bool"))
    file.new_subgraph()
    counter, x = file.input((), "int32"), file.input((1, 3))
    file.op("ADD", [counter, np.int32(1)], file.output((), "int32"), "Add")
    squashed = file.op("TANH", [x], file.tensor((1, 3)))
    file.op("MUL", [squashed, np.float32(2)], file.output((1, 3)), "Mul")
    return file


@pytest.mark.parametrize("limit", [0, 1, 5])
def test_a_loop_with_a_fixed_count_is_unrolled(limit):
    assert [node.op for node in check(loop_file(limit)).graph.nodes].count("Tanh") == limit
