"""A stream owns the state that a model takes as inputs and returns as outputs."""

import copy
import pickle

import numpy as np
import pytest

import qnn
from qnn.graph.ir import Graph, State, TensorInfo

FLOAT = np.dtype(np.float32)
X = np.float32([[1, 2]])


def accumulator(state=None, shape=(None, 2)):
    """`y` is twice the sum so far. The state comes first, to show that its place is free."""
    inputs = [TensorInfo("sum", shape, FLOAT, state=state), TensorInfo("x", (None, 2), FLOAT)]
    graph = Graph(inputs, [TensorInfo(name, (None, 2), FLOAT) for name in ("next", "y")])
    graph.add("Add", "sum", "x", output="next")
    graph.add("Mul", "next", np.float32(2), output="y")
    return qnn.Model(graph)


def test_named_pairs_start_from_zeros_and_reset():
    stream = accumulator().stream({"sum": "next"})
    assert [info.name for info in stream.inputs + stream.outputs] == ["x", "y"]
    for _ in range(2):
        assert [stream(X).tolist() for _ in range(2)] == [[[2, 4]], [[4, 8]]]
        assert stream.run({"x": X})["y"].tolist() == [[6, 12]]
        stream.reset()


def test_streams_share_nothing_with_each_other_or_the_caller():
    model, first = accumulator(), np.float32([[10, 20]])
    one, other = (model.stream({"sum": "next"}, initial={"sum": first}) for _ in range(2))
    first[:] = 0
    one(X)[:] = 0
    one.state["sum"][:] = 0
    assert one.state["sum"].tolist() == [[11, 22]]
    assert other.state["sum"].tolist() == [[10, 20]]


@pytest.mark.parametrize("clone", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_same_place(clone):
    stream = accumulator().stream({"sum": "next"})
    stream(X)
    twin = clone(stream)
    assert twin(X).tolist() == stream(X).tolist() == [[4, 8]]
    twin.reset()
    assert twin(X).tolist() == [[2, 4]]


def test_a_failed_call_keeps_the_state():
    stream = accumulator().stream({"sum": "next"})
    stream(X)
    with pytest.raises(ValueError, match="must have shape"):
        stream(X.T)
    with pytest.raises(TypeError, match=r"takes 1 input\(s\), \['x'\], got 2"):
        stream(X, X)
    assert stream(X).tolist() == [[4, 8]]


@pytest.mark.parametrize("suffix", [".qnn", ".onnx", "pickle"])
def test_declared_state_is_stored(tmp_path, suffix):
    model = accumulator(State("next", (1, 2), (0.1, -np.inf)))
    if suffix == "pickle":
        loaded = pickle.loads(pickle.dumps(model))
    else:
        model.save(tmp_path / f"model{suffix}")
        loaded = qnn.load(tmp_path / f"model{suffix}")
    np.testing.assert_array_equal(loaded.stream()(X), 2 * (np.float32([0.1, -np.inf]) + X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "declares no state"),
        ({"pairs": {"total": "next"}}, r"no input 'total'; it has \['sum', 'x'\]"),
        ({"pairs": {"sum": "z"}}, "no output 'z'"),
        ({"pairs": {"sum": "next"}, "initial": {"x": X}}, "not state"),
        ({"pairs": {"sum": "next"}, "initial": {"sum": X.T}}, "must have shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        accumulator().stream(**arguments)


def test_state_of_unknown_shape_needs_a_first_value():
    with pytest.raises(ValueError, match="give its value in initial"):
        accumulator(shape=None).stream({"sum": "next"})
