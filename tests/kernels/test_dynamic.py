"""ONNX's dynamically quantized products give the bytes of their references, node for node."""

import numpy as np
import pytest

import qnn
from qnn import ops
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from tests.support.arrays import bytes_, floats
from tests.support.layers import random_weight
from tests.support.single_nodes import Fed, assert_same_bytes, in_numpy, natively

pytestmark = pytest.mark.usefixtures("threaded")


def float_input(rank):
    return Graph([TensorInfo("x", (None,) * rank, np.dtype(np.float32))], [])


def finish(graph, *names):
    graph.outputs += [TensorInfo(name, None, np.dtype(np.float32)) for name in names]
    return graph


def product(graph, op, ranged, weight, zero_point, scales, bias=None, **attrs):
    values, scale, own_zero_point = ranged
    sums = graph.add(op, values, weight, own_zero_point, zero_point, **attrs)
    y = graph.add("Mul", graph.add("Cast", sums, to=1), graph.add("Mul", scale, scales))
    return y if bias is None else graph.add("Add", bias, y)


def check(graph, *inputs):
    """Return the kernels that ran."""
    for threads in (1, 3):
        model = qnn.Model(graph, strict=True, threads=threads)
        for x in inputs:
            found = model.run({"x": x})
            for name, y in run_graph(graph, {"x": x}).items():
                assert_same_bytes(found[name], np.where(np.isnan(y), np.float32("nan"), y))
    return [step.kernel for step in model.profile(inputs[0], repeats=1)]


def with_outliers(*shape):
    x = floats(*shape)
    x[..., 3] *= 12
    return x


@pytest.mark.parametrize(
    "x",
    [
        floats(3, 5000),
        floats(2, 3, 7).transpose(2, 0, 1),
        floats(9, 9)[::2, ::3],
        np.abs(floats(70)),
        -np.abs(floats(70)),
        floats(70) * np.float32(1e-44),
        np.float32([3e38, -3e38, 1]),
        np.zeros(5, np.float32),
        np.zeros((0, 3), np.float32),
        np.array(-2, np.float32),
        *(np.float32([*floats(4100), odd]) for odd in (np.nan, -np.nan, np.inf, -np.inf)),
    ],
)
def test_one_range_for_a_tensor(x, isa):
    graph = float_input(x.ndim)
    names = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    types = map(np.dtype, (np.uint8, np.float32, np.uint8))
    graph.outputs += map(TensorInfo, names, [None] * 3, types)
    for threads in (1, 3):
        found = qnn.Model(graph, strict=True, threads=threads).run({"x": x})
        for name, y in run_graph(graph, {"x": x}).items():
            assert_same_bytes(found[name], y)


@pytest.mark.parametrize(("inputs", "outputs"), [(5, 3), (96, 70), (203, 130)])
@pytest.mark.parametrize("form", ["int8", "7 bits", "uint8", "zero points"])
def test_query_key_and_value_are_one_step(inputs, outputs, form, isa):
    graph = float_input(3)
    ranged = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    dtype = np.uint8 if form == "uint8" else np.int8
    zero_point = {"uint8": np.uint8(131), "zero points": bytes_(outputs, dtype=dtype)}
    for seed in range(3):
        weight = bytes_(inputs, outputs, dtype=dtype, seed=seed) >> (form == "7 bits")
        constants = weight, zero_point.get(form, np.int8(0)), floats(outputs, seed=seed)
        bias = floats(outputs, seed=seed + 3) if seed else None
        finish(graph, product(graph, "MatMulInteger", ranged, *constants, bias))
    feeds = with_outliers(2, 31, inputs), floats(1, 1, inputs), np.abs(floats(1, 9, inputs))
    odd = np.full((1, 2, inputs), np.inf, np.float32), floats(2, 0, inputs)
    kernels = check(graph, *feeds, *odd)
    assert [name[:4] for name in kernels if name != "copy"] == ["rang", "quan", "gemm"]


@pytest.mark.parametrize(
    ("shape", "weight", "attrs"),
    [
        ((2, 16, 21), (64, 16, 3), {"pads": (1, 1), "strides": (2,)}),
        ((1, 3, 12, 12), (50, 3, 4, 4), {"strides": (4, 4)}),
        ((2, 64, 6, 5), (64, 64, 3, 3), {"pads": (2, 0, 1, 1), "dilations": (2, 1)}),
        ((1, 20, 7, 7), (20, 1, 3, 3), {"auto_pad": "SAME_UPPER", "group": 20}),
        ((1, 4, 3, 4, 5), (6, 2, 2, 2, 2), {"pads": (1,) * 6, "group": 2}),
    ],
)
def test_convolution(shape, weight, attrs, isa):
    graph = float_input(len(shape))
    ranged = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    bias = floats(weight[0], *(1,) * (len(shape) - 2))
    constants = bytes_(*weight), np.uint8(120), np.float32(0.01), bias
    y = product(graph, "ConvInteger", ranged, *constants, **attrs)
    kernels = check(finish(graph, graph.add("Relu", y)), floats(*shape), with_outliers(*shape))
    assert not {"multiply", "add"} & {part for name in kernels for part in name.split(" + ")}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("given", ["none", "constant", "fed"])
def test_bare_sums(dtype, given, isa):
    value = np.array(100, dtype)
    zero_point = {"none": None, "constant": value, "fed": Fed(value)}[given]
    matrices = Fed(bytes_(2, 9, 64, dtype=dtype)), bytes_(64, 50), zero_point, np.uint8(7)
    assert_same_bytes(natively("MatMulInteger", *matrices), in_numpy("MatMulInteger", *matrices))
    image = Fed(bytes_(1, 3, 5, 5, dtype=dtype)), bytes_(4, 3, 3, 3), zero_point, bytes_(4)
    found, expected = (run("ConvInteger", *image, pads=(1,) * 4) for run in (natively, in_numpy))
    assert_same_bytes(found, expected)


@pytest.mark.parametrize("terms", [0, 5, 256, 700])
def test_two_activations(terms, isa):
    a, b = bytes_(2, 3, terms), bytes_(2, terms, 4, dtype=np.int8)
    a[0, 0], b[0, :, 0] = 255, 127  # the largest sum
    for zero_points in ((), (np.uint8(0), np.int8([-128])), (bytes_(3), bytes_(4, dtype=np.int8))):
        inputs = [Fed(np.asarray(x)) for x in (a, b, *zero_points)]
        assert_same_bytes(natively("MatMulInteger", *inputs), in_numpy("MatMulInteger", *inputs))
    graph = float_input(2)
    values, _, zero_point = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    other = graph.add("Transpose", values, perm=(1, 0))
    sums = graph.add("MatMulInteger", values, other, zero_point, zero_point)
    check(finish(graph, graph.add("Cast", sums, to=1)), np.abs(floats(3, terms)) + 9)


def test_a_range_is_found_by_the_step_that_makes_the_floats(isa):
    graph, y = float_input(2), "x"
    for inputs, outputs in ((40, 200), (200, 3)):
        ranged = graph.add_many("DynamicQuantizeLinear", 3, y, name="q")
        weight = bytes_(inputs, outputs, dtype=np.int8)
        y = graph.add(
            "Relu", product(graph, "MatMulInteger", ranged, weight, np.int8(0), floats(outputs))
        )
    kernels = check(finish(graph, y), floats(150, 40), floats(3, 40) / 9)
    assert sum(name.startswith("gemm") and name.endswith("range") for name in kernels) == 1


def test_a_range_lends_its_memory_to_no_other_step():
    graph = float_input(2)
    places = graph.add("Cast", graph.add("ArgMax", "x", axis=1), to=1)
    ranged = graph.add_many("DynamicQuantizeLinear", 3, places, name="q")
    y = product(graph, "MatMulInteger", ranged, bytes_(1, 4), np.uint8(3), floats(4))
    check(finish(graph, y), floats(300, 9))


def test_another_scale_than_the_inputs_is_not_mistaken_for_it():
    graph = float_input(2)
    values, scale, zero_point = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    ranged = values, graph.add("Sqrt", scale), zero_point
    y = product(graph, "MatMulInteger", ranged, bytes_(9, 4), np.uint8(3), floats(4))
    check(finish(graph, y), floats(3, 9))


def test_sums_that_others_read_stay_integers():
    graph = float_input(2)
    ranged = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    y = product(graph, "MatMulInteger", ranged, bytes_(9, 4), np.uint8(3), floats(4), floats(3, 4))
    check(finish(graph, y, graph.nodes[2].output), floats(3, 9))


def row_layer(graph, weight, op="DynamicLinear", x="x", **attrs):
    parameters = np.float32(weight.scale), np.asarray(weight.zero_point, weight.dtype)
    real = graph.add("DequantizeLinear", weight.values, *parameters, axis=0)
    return graph.add(op, x, real, **attrs)


def test_layers_by_rows_share_their_ranges_and_their_product(isa):
    rng, graph, x = np.random.default_rng(0), float_input(2), with_outliers(70, 64)
    x += np.float32(np.linspace(-9, 9, 70))[:, None]  # zero points from 255 to 0
    weights = [random_weight(rng, outputs, 64) for outputs in (64, 7, 40)]
    finish(graph, *(row_layer(graph, weight) for weight in weights))
    model = qnn.Model(graph, strict=True, threads=3)
    for found, weight in zip(model(x), weights, strict=True):
        assert_same_bytes(found, np.stack([ops.DynamicLinear(weight)(row) for row in x]))
    kernels = [step.kernel for step in model.profile(x, repeats=1) if step.kernel != "copy"]
    assert [name.split("_")[0] for name in kernels] == ["quantize", "gemm"]


@pytest.mark.parametrize("rows", [1, 5, 110])
def test_rows_are_quantized_by_the_step_that_makes_them(rows, isa):
    """With few rows, threads make each in parts."""
    rng, graph, x = np.random.default_rng(0), float_input(2), floats(rows, 40)
    first, second = random_weight(rng, 1100, 40), random_weight(rng, 9, 1100)
    finish(graph, row_layer(graph, second, x=graph.add("Relu", row_layer(graph, first))))
    expected = ops.DynamicLinear(second)(np.maximum(ops.DynamicLinear(first)(x), 0))
    for threads in (1, 2, 4):
        model = qnn.Model(graph, strict=True, threads=threads)
        assert_same_bytes(model(x), expected)
    kernels = [step.kernel for step in model.profile(x, repeats=1)]
    assert sum(name.startswith("gemm") and name.endswith("quantize_rows") for name in kernels) == 1


def test_a_layer_does_not_join_one_of_another_branch():
    rng, graph, x = np.random.default_rng(0), float_input(2), floats(2, 8)
    graph.inputs.append(TensorInfo("taken", (), np.dtype(bool)))
    weights = [random_weight(rng, 5, 8) for _ in range(2)]
    layers = (row_layer(graph, weight) for weight in weights)
    model = qnn.Model(finish(graph, graph.add("If", "taken", *layers)))
    for taken, weight in zip((True, False), weights, strict=True):
        assert_same_bytes(model(x, np.array(taken)), ops.DynamicLinear(weight)(x))


@pytest.mark.parametrize("attrs", [{}, {"pads": (1, 2, 0, 1), "strides": (2, 1)}])
def test_a_convolution_has_a_range_for_each_sample(attrs, isa):
    weight = qnn.QTensor(bytes_(50, 16, 3, 2, dtype=np.int8), np.abs(floats(50)), 0, 0)
    graph, x = float_input(4), floats(5, 16, 9, 7)
    x[1], x[2], x[3, 4, 5, 6], x[4] = x[1] * 1e6, 0, np.inf, np.abs(x[4])
    finish(graph, row_layer(graph, weight, "DynamicConv", **attrs))
    found = (model := qnn.Model(graph, strict=True, threads=3))(x)
    assert_same_bytes(found, np.concatenate([model(sample[None]) for sample in x]))
    assert np.isnan(found[3]).all()
    for index in (0, 1, 2, 4):
        low, high = x[index].min(initial=0), x[index].max(initial=0)
        scale = np.float32((float(high) - float(low)) / 255).clip(np.finfo(np.float32).tiny)
        zero_point = np.rint(-low / scale)
        steps = (np.rint(x[[index]] / scale) + zero_point).clip(0, 255) - zero_point
        sums = in_numpy("Conv", np.float64(steps), np.float64(weight.values), **attrs)[0]
        assert_same_bytes(found[index], np.float32(sums) * weight.scale[:, None, None] * scale + 0)
