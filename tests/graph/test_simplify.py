"""Each rewrite fires where it is exact, and only there."""

import tracemalloc

import numpy as np
import pytest

from qnn.errors import ModelError
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.simplify import simplify
from qnn.graph.validate import validate
from qnn.shapes.limits import MAX_NODES
from tests.support.arrays import bytes_, floats

FLOAT = np.dtype(np.float32)
Q, DQ = "QuantizeLinear", "DequantizeLinear"
HALF = np.float32(0.5)


def start(x):
    return Graph([TensorInfo("x", x.shape, x.dtype)])


def simplified(graph, x, *outputs):
    """Simplify, and check that results, names and the original stay, and that it is settled."""
    graph.outputs = [TensorInfo(name, None, FLOAT) for name in outputs]
    nodes, constants = list(graph.nodes), list(graph.constants)
    result = simplify(graph)
    validate(result)
    assert (graph.nodes, list(graph.constants)) == (nodes, constants)
    assert simplify(result).nodes == result.nodes
    expected, actual = run_graph(graph, {"x": x}), run_graph(result, {"x": x})
    assert list(actual) == list(outputs)
    for name in outputs:
        np.testing.assert_allclose(actual[name], expected[name], 1e-5, 1e-5, strict=True)
    return result


def ops(graph):
    return [node.op for node in graph.nodes]


def test_constants_fold_and_dead_code_goes():
    graph = start(x := floats(3))
    graph.add("Exp", graph.add("Add", "x", floats(3)))
    constant = graph.add("Mul", floats(3), HALF)
    result = simplified(graph, x, graph.add("Add", "x", constant), constant)
    assert (ops(result), list(result.constants)) == (["Add"], [constant])


def test_identities_vanish_but_outputs_keep_their_names():
    graph = start(x := floats(3))
    relu = graph.add("Relu", graph.add("Identity", "x"))
    first = graph.add("Identity", graph.add("Identity", relu))
    outputs = first, graph.add("Identity", relu), graph.add("Identity", "x"), "x"
    assert ops(simplified(graph, x, *outputs)) == ["Relu", "Identity", "Identity"]


def test_fake_quantized_weights_become_integers():
    graph = start(x := floats(2, 3))
    scale, zero_point = np.float32([0.1, 0.2, 0.3, 0.4]), np.zeros(4, np.int8)
    weight = graph.add(DQ, graph.add(Q, floats(3, 4), scale, zero_point), scale, zero_point)
    result = simplified(graph, x, graph.add("MatMul", "x", weight))
    integers = result.constants[result.nodes[0].inputs[0]]
    assert (ops(result), integers.dtype, integers.shape) == ([DQ, "Linear"], np.int8, (4, 3))


@pytest.mark.parametrize(
    ("op", "arguments", "attrs", "axis"),
    [
        ("Transpose", [], {"perm": (1, 2, 0)}, 0),
        ("Unsqueeze", [[0]], {}, 2),
        ("Reshape", [[2, 3, 2, 2]], {}, 1),
        ("Reshape", [[3, 2, 4]], {}, None),
        ("Flatten", [], {}, None),
        ("Slice", [[1], [3], [1]], {}, None),
    ],
)
def test_movement_goes_into_the_integers_where_the_axis_survives(op, arguments, attrs, axis):
    graph, integers = start(x := floats(1)), bytes_(2, 3, 4)
    weight = graph.add(DQ, integers, np.float32([1, 2, 3]), np.uint8([4, 5, 6]), axis=-2)
    moved = graph.add(op, weight, *map(np.array, arguments), **attrs)
    result = simplified(graph, x, graph.add("Mul", "x", moved))
    assert (op in ops(result)) == (axis is None)
    assert result.nodes[0].attrs["axis"] == (-2 if axis is None else axis)
    assert np.shares_memory(result.constants[result.nodes[0].inputs[0]], integers)


@pytest.mark.parametrize(
    ("attrs", "bias", "expected"),
    [
        ({"transB": 1}, (3,), ["Linear"]),
        ({}, (1, 3), ["Linear"]),
        ({"transA": 1}, (3,), ["Transpose", "Linear"]),
        ({"beta": 0.0}, (3,), ["Linear"]),
        ({}, (3, 1), ["Linear", "Add"]),
        ({"alpha": 2.0}, (3,), ["Gemm"]),
    ],
)
def test_gemm(attrs, bias, expected):
    graph, weight = start(x := floats(3, 3)), floats(3, 3, seed=1)
    result = simplified(graph, x, graph.add("Gemm", "x", weight, floats(*bias), **attrs))
    assert ops(result) == expected
    assert any(np.shares_memory(value, weight) for value in result.constants.values())


@pytest.mark.parametrize(
    ("shape", "merged"),
    [((3, 1, 1), True), ((1, 3, 1, 1), True), ((3,), False), ((1, 1, 3, 1, 1), False)],
)
def test_only_a_per_channel_add_becomes_a_bias(shape, merged):
    graph = start(x := floats(1, 2, 3, 3))
    y = graph.add("Add", floats(*shape), graph.add("Conv", "x", floats(3, 2, 1, 1)))
    assert ops(simplified(graph, x, y)) == (["Conv"] if merged else ["Conv", "Add"])


def test_a_product_with_other_readers_keeps_its_add():
    graph = start(x := floats(2, 3))
    product = graph.add("MatMul", "x", floats(3, 4))
    y = graph.add("Add", graph.add("Identity", product), floats(4))
    assert ops(simplified(graph, x, y, product)) == ["Linear", "Add"]


def test_an_int32_bias_stays_integer():
    graph, bias = start(x := floats(2, 3)), np.int32([2**30 + 1, 5])
    y = graph.add("Add", graph.add("MatMul", "x", floats(3, 2)), graph.add(DQ, bias, HALF))
    result = simplified(graph, x, y)
    assert ops(result) == [DQ, "Linear"]
    np.testing.assert_array_equal(result.constants[result.nodes[0].inputs[0]], bias, strict=True)


@pytest.mark.parametrize("on_integers", [False, True])
@pytest.mark.parametrize(
    ("pads", "real", "attrs", "merged"),
    [
        ([0, 1, 0, 0, 0, 2, 3, 0], 0, {}, True),
        ([0, 1, 0, 0, 0, 2, 3, 0], 0, {"pads": (1, 0, 0, 2)}, True),
        ([0, 1, 0, 0, 0, 2, 3, 0], 0, {"auto_pad": "SAME_UPPER"}, False),
        ([0, 1, 0, 0, 0, 2, 3, 0], 1, {}, False),
        ([1, 1, 0, 0, 0, 2, 3, 0], 0, {}, False),
        ([0, -1, 0, 0, 0, 2, 3, 0], 0, {}, False),
    ],
)
def test_pad_merges_only_if_it_is_real_zero(pads, real, attrs, merged, on_integers):
    graph, parameters = start(x := bytes_(1, 4, 4, 2, dtype=np.int8)), (HALF, np.int8(-5))
    if on_integers:
        padded = graph.add("Pad", "x", np.array(pads), np.int8(-5 + 2 * real))
    else:
        real_x = graph.add(DQ, "x", *parameters)
        padded = graph.add("Pad", real_x, np.array(pads), np.float32(real))
        padded = graph.add(Q, padded, *parameters)
    first = graph.add("Transpose", graph.add(DQ, padded, *parameters), perm=(0, 3, 1, 2))
    result = simplified(graph, x, graph.add("Conv", first, floats(3, 2, 3, 3), **attrs))
    assert (ops(result) == [DQ, "Transpose", "Conv"]) == merged


def test_pad_with_integer_zero_is_not_real_zero():
    graph = start(x := bytes_(1, 1, 4))
    padded = graph.add(DQ, graph.add("Pad", "x", np.array([0, 0, 1] * 2)), HALF, np.uint8(9))
    assert "Pad" in ops(simplified(graph, x, graph.add("Conv", padded, floats(1, 1, 3))))


def test_equal_conversions_merge():
    graph = start(x := floats(5))
    points = np.uint8(3), np.uint8(3), np.int8(3)
    branches = [graph.add(DQ, graph.add(Q, "x", HALF, point), HALF, point) for point in points]
    assert ops(simplified(graph, x, graph.add("Sum", *branches))) == [Q, DQ, Q, DQ, "Sum"]


@pytest.mark.parametrize(
    ("index", "expected"),
    [(1, ["Slice", "Squeeze"]), (-1, ["Slice", "Squeeze"]), ([1], ["Gather"])],
)
def test_a_gather_of_one_position_becomes_a_view(index, expected):
    graph = start(x := floats(2, 3, 4))
    assert ops(simplified(graph, x, graph.add("Gather", "x", np.array(index), axis=-2))) == expected


def test_transposes_combine():
    graph = start(x := floats(2, 3, 4))
    once = graph.add("Transpose", "x", perm=(1, 2, 0))
    outputs = [graph.add("Transpose", once, perm=perm) for perm in ((2, 0, 1), (1, 0, 2))]
    assert ops(simplified(graph, x, *outputs)) == ["Identity", "Transpose"]


def test_folding_is_bounded_in_memory():
    graph = start(floats(1))
    parts = [graph.add("Tile", floats(1), np.array([1 << 20])) for _ in range(200)]
    parts.append(graph.add("Exp", graph.add("ConstantOfShape", np.array([1 << 32]))))
    graph.outputs = [TensorInfo(name, None, FLOAT) for name in parts]
    tracemalloc.start()
    result = simplify(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert {"Tile", "Exp"} <= set(ops(result))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "nothing defines the model's output 'y'"),
        ([Node("Relu", ("z",), ("y",))], "reads 'z'"),
        ([Node("Relu", ("x",), ("y",))] * 2, "writes 'y', which is already defined"),
        ([Node("Relu", ("x",), ())], "has no output"),
        ([Node("Magic", ("x",), ("y",))], "Magic node 'y' is an operation that qnn does not have"),
        ([Node("Relu", ("x", "x"), ("y",))], "has 2 inputs; it takes at most 1"),
        ([Node("Conv", ("x", ""), ("y",))], "lacks an input"),
        ([Node("Conv", ("x", "x"), ("y",), {"stride": (1,)})], "'stride'; it takes .*strides"),
        ([Node("Conv", ("x", "x"), ("y",), {"strides": 1})], "wrong type: strides = 1"),
        ([Node("Concat", ("x",), ("y",))], "lacks the attribute 'axis'"),
        ([Node("Relu", ("x",), ("y",))] * (MAX_NODES + 1), "the limit is 100000"),
    ],
)
def test_validate(nodes, message):
    inputs, outputs = ([TensorInfo(name, None, FLOAT)] for name in "xy")
    with pytest.raises(ModelError, match=message):
        validate(Graph(inputs, outputs, nodes))
