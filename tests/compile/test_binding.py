"""A model is prepared once, and a new shape only binds."""

import gc
import weakref

import numpy as np
import pytest

import qnn
from qnn.compile import planner
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from tests.support.arrays import floats
from tests.support.small_models import quantized, write_float_onnx

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
FREE = ("n", 3, "h", "w")


def finished(graph, y):
    graph.outputs.append(TensorInfo(y, None, FLOAT32))
    return graph


@pytest.fixture(params=["int8", "float"])
def model(request, tmp_path):
    if request.param == "int8":
        return quantized(tmp_path, FREE)
    return qnn.load(write_float_onnx(tmp_path / "float.onnx", FREE))


def test_new_widths_are_bound_and_give_the_bytes_of_a_fresh_plan(model, planned_kernels):
    widths, plannings = range(40, 140), 0
    for width in widths:
        x = floats(1, 3, 24, width)
        planned_kernels.clear()
        y = model(x)
        plannings += bool(planned_kernels)
        if width % 9 == 0:
            np.testing.assert_array_equal(y, qnn.Model(model.graph)(x))
    assert 1 <= plannings <= len(widths) // 10


def test_programs_are_kept_by_last_use_within_a_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(planner, "PROGRAM_BYTES", 200_000)
    model = quantized(tmp_path, FREE)
    (programs,) = model._planner.programs.values()
    favourite = floats(1, 3, 8, 8)
    model(favourite)
    (program,) = programs.values()
    for width in range(9, 300):
        model(floats(1, 3, 8, width))
        model(favourite)
        assert sum(each.nbytes for each in programs.values()) <= 200_000
    assert 8 < len(programs) < 200
    assert program in programs.values()


def test_arithmetic_on_sizes_leaves_no_step():
    graph = Graph([TensorInfo("x", (None, None, 6), FLOAT32)])
    rows = graph.add("ReduceProd", graph.add("Shape", "x", end=2))
    target = graph.add("Concat", graph.add("Mul", rows, np.array([2])), np.array([3]), axis=0)
    model = qnn.Model(finished(graph, graph.add("Relu", graph.add("Reshape", "x", target))))
    for shape in (2, 5, 6), (3, 4, 6), (1, 1, 6):
        x = floats(*shape)
        np.testing.assert_array_equal(model(x), np.maximum(x, 0).reshape(-1, 3))
        assert len(model.profile(x, repeats=1)) == 1


def branching(on_size):
    graph = Graph([TensorInfo("x", (None, 4), FLOAT32), TensorInfo("rate", (), INT64)])
    subject = graph.add("Squeeze", graph.add("Shape", "x", end=1)) if on_size else "rate"
    condition = graph.add("Greater", subject, np.array(2))
    then = graph.add("Relu", graph.add("Reshape", "x", np.array([3, 4])))  # fits three rows only
    return finished(graph, graph.add("If", condition, then, graph.add("Neg", "x")))


@pytest.mark.parametrize("on_size", [True, False])
def test_an_if_is_decided_at_bind_and_its_branch_is_native(on_size):
    graph = branching(on_size)
    model = qnn.Model(graph, strict=True)
    assert len(model._planner.stages) == 1
    for count in 3, 2, 3, 1:
        feeds = {"x": floats(count, 4), "rate": np.array(count)}
        (expected,) = run_graph(graph, feeds).values()
        np.testing.assert_array_equal(model(*feeds.values()), expected)


def test_a_scalar_that_decides_is_read_on_every_call():
    model, x, rate = qnn.Model(branching(on_size=False)), floats(3, 4), np.array(3)
    for rate[...] in 3, 1, 3:
        np.testing.assert_array_equal(model(x, rate), np.maximum(x, 0) if rate > 2 else -x)


def test_a_program_keeps_no_view_of_a_scalar_that_decides():
    graph = Graph([TensorInfo("x", (None, 4), FLOAT32), TensorInfo("gain", (1,), FLOAT32)])
    scalar = graph.add("Squeeze", "gain")
    condition = graph.add("Greater", scalar, np.float32(0))
    y = graph.add("If", condition, graph.add("Mul", "x", scalar), "x")
    model, x, gain = qnn.Model(finished(graph, y)), floats(3, 4), np.float32([2])
    model(x, gain)
    gain[0] = 7
    np.testing.assert_array_equal(model(x, np.float32([2])), 2 * x)


def test_strict_gives_its_verdict_at_load():
    graph = Graph([TensorInfo("x", (None, None), FLOAT32)])
    graph = finished(graph, graph.add("Cast", graph.add("NonZero", "x", name="rare"), to=1))
    with pytest.raises(qnn.ModelError, match=r"strict=True.*NonZero node 'rare'"):
        qnn.Model(graph, strict=True)


def test_a_dropped_model_frees_its_weights_without_the_collector(model):
    own = qnn.Model(model.graph)
    own(floats(1, 3, 8, 8))
    prepared = weakref.ref(own._planner.instructions[1])
    gc.disable()
    try:
        del own
        assert prepared() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("pads", [[4, -3], [-3, 4]])
def test_a_pad_may_crop_more_than_there_is(pads):
    graph = Graph([TensorInfo("x", (None,), FLOAT32)])
    model = qnn.Model(finished(graph, graph.add("Pad", "x", np.array(pads))), strict=True)
    for length in 5, 2, 3:
        x = floats(length)
        np.testing.assert_array_equal(model(x), *run_graph(graph, {"x": x}).values(), strict=True)
