"""Exported files are valid ONNX, and ONNX Runtime and qnn compute from them what the model does."""

import itertools

import numpy as np
import onnx
import pytest

import qnn
from qnn import ops
from qnn.graph.ir import Graph, TensorInfo
from tests.support.arrays import bytes_, floats
from tests.support.float_graphs import (
    batches,
    conv,
    decibels,
    float_model,
    residual_classifier,
    weights,
)
from tests.support.onnx_models import LEVELS, run_onnxruntime
from tests.support.small_models import write_tflite


def exported(model, x, folder, level=LEVELS.ORT_ENABLE_ALL):
    """Return ONNX Runtime's result and qnn's from the exported file."""
    model.save(path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (y,) = run_onnxruntime(path, {model.inputs[0].name: x}, level, precise=False).values()
    return y, qnn.load(path)(x)


def decoder(add, x):
    y = add("Swish", conv(add, x, "conv", 3))
    y = add("ConvTranspose", y, weights(8, 3, 2, 2), floats(6), group=2, strides=(2, 2))
    return add("Sigmoid", add("Resize", y, "", np.float32([1, 1, 2, 2])))


def tokens(add, x):
    return add("Relu", add("Linear", add("Tanh", add("Linear", x, weights(8, 12))), weights(4, 8)))


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
@pytest.mark.parametrize("build", [residual_classifier, decoder, tokens])
def test_a_calibrated_model_runs_in_onnxruntime(build, level, tmp_path):
    samples = batches(2, 3, 12, 12)
    model = qnn.quantize_model(float_model(build, x=("n", 3, 12, 12)), samples)
    x = np.concatenate(samples[:3])
    theirs, reloaded = exported(model, x, tmp_path, level)
    np.testing.assert_array_equal(reloaded, model(x))
    np.testing.assert_allclose(theirs, reloaded, atol=np.ptp(reloaded) / 200)
    assert decibels(reloaded, theirs) > 55


def test_a_tflite_model_exports_with_its_integer_input_and_output(tmp_path):
    model, x = qnn.load(write_tflite(tmp_path / "a.tflite")), bytes_(1, 32, 32, 3, dtype=np.int8)
    theirs, reloaded = exported(model, x, tmp_path)
    np.testing.assert_array_equal(reloaded, model(x))
    assert theirs.dtype == np.int8
    assert np.abs(theirs.astype(int) - reloaded).max() <= 1


def test_a_traced_model_exports(tmp_path):
    weight = qnn.QTensor(bytes_(4, 3, 3, 3, dtype=np.int8), 0.01, 0)
    layer = ops.Conv2d(weight, floats(4), output_scale=0.2, output_zero_point=9, activation="relu")
    x = qnn.QTensor(bytes_(1, 6, 6, 3), 0.05, 120)
    for y in exported(qnn.trace(layer, x), x.values, tmp_path):
        assert np.abs(y.astype(int) - layer(x).values).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (3, 4), (9, 2)])
def test_adaptive_pooling_is_spelled_in_standard_operators(size, tmp_path):
    def build(add, x):
        return add("AdaptiveAveragePool", x, output_size=size)

    model, x = float_model(build, x=("n", 3, "h", "w")), floats(2, 3, 7, 10)
    for y in exported(model, x, tmp_path):
        np.testing.assert_allclose(y, model(x), atol=1e-6)


@pytest.mark.parametrize("value", [(), (np.float32([1.5]),)])
def test_a_constant_of_the_inputs_shape_exports(value, tmp_path):
    def build(add, x):  # as exporters write the first state of a recurrent layer
        return add("Add", x, add("ConstantOfShape", add("Shape", x), *value))

    model, x = float_model(build, x=("n", 3)), floats(2, 3)
    for y in exported(model, x, tmp_path):
        np.testing.assert_array_equal(y, model(x))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_resize_to_a_height_and_width_exports(mode, tmp_path):
    def build(add, x):  # as the TFLite and PyTorch importers write it
        y = add("Resize", conv(add, x, "a", 3), "", "", np.array([9, 20]), axes=(2, 3), mode=mode)
        return conv(add, y, "b")

    samples = batches(2, 3, 12, 12)
    model = qnn.quantize_model(float_model(build, x=("n", 3, 12, 12)), samples)
    theirs, reloaded = exported(model, samples[0], tmp_path)
    np.testing.assert_array_equal(reloaded, model(samples[0]))
    assert decibels(reloaded, theirs) > 40


def kernels_of(model, x):
    return [step.kernel for step in model.profile(x, repeats=1)]


def weight_types(path):
    """Return the type of the integers behind each product's second factor."""
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {node.output[0]: types.get(node.input[0]) for node in graph.node}
    products = ("Conv", "Gemm", "MatMul")
    return {types[node.input[1]] for node in graph.node if node.op_type.startswith(products)}


@pytest.mark.parametrize("build", [residual_classifier, decoder, tokens])
def test_weights_are_unsigned_and_load_back_onto_the_same_kernels(build, tmp_path):
    samples = batches(2, 3, 12, 12)
    model = qnn.quantize_model(float_model(build, x=("n", 3, 12, 12)), samples)
    model.save(path := tmp_path / "model.onnx")
    # The quantizer may leave a layer in float.
    assert weight_types(path) - {onnx.TensorProto.FLOAT} == {onnx.TensorProto.UINT8}
    assert kernels_of(qnn.load(path), samples[0]) == kernels_of(model, samples[0])


@pytest.mark.parametrize("shape", [("n", 12), ("n", 3, 12)])
def test_dynamic_linear_layers_load_back_as_they_were(shape, tmp_path):
    def build(add, x):
        for outputs, bias in ((12, [floats(12)]), (5, [])):
            integers = bytes_(outputs, 12, dtype=np.int8)
            weight = add("DequantizeLinear", integers, abs(floats(outputs)) / 100, axis=0)
            x = add("DynamicLinear", x, weight, *bias)
        return x

    model, x = float_model(build, x=shape), floats(2, *shape[1:])
    theirs, reloaded = exported(model, x, tmp_path)
    np.testing.assert_array_equal(reloaded, model(x))
    assert kernels_of(qnn.load(tmp_path / "model.onnx"), x) == kernels_of(model, x)
    assert decibels(reloaded, theirs) > 35


def test_a_dynamic_convolution_loads_back_as_it_was(tmp_path):
    def build(add, x):
        integers = bytes_(6, 4, 3, dtype=np.int8)
        weight = add("DequantizeLinear", integers, abs(floats(6)) / 100, axis=0)
        return add("DynamicConv", x, weight, floats(6), pads=(1, 1))

    model, x = float_model(build, x=("n", 4, 9)), floats(2, 4, 9)
    theirs, reloaded = exported(model, x, tmp_path)
    np.testing.assert_array_equal(reloaded, model(x))
    assert decibels(reloaded, theirs) > 35


def test_the_weights_of_integer_products_are_unsigned_too(tmp_path):
    def build(add, x):
        steps = add("QuantizeLinear", x, np.float32(0.01), np.uint8(128))
        return add("MatMulInteger", steps, bytes_(64, 5, dtype=np.int8), np.uint8(128))

    model, x = float_model(build, x=("n", 64)), floats(3, 64)
    for y in exported(model, x, tmp_path):
        np.testing.assert_array_equal(y, model(x))
    assert weight_types(tmp_path / "model.onnx") == {onnx.TensorProto.UINT8}


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"dilations": (2, 1)}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
    ],
)
def test_pools_with_ceil_mode_export_for_every_size(op, attrs, tmp_path):
    def rounded(add, x):
        parameters = np.float32(1 / 64), np.uint8(3)
        return add("DequantizeLinear", add("QuantizeLinear", x, *parameters), *parameters)

    for kernel, stride, pad, size in itertools.product((2, 3), (2, 3), (0, 1), (6, 7)):
        window = {"kernel_shape": (kernel,) * 2, "strides": (stride,) * 2, "pads": (pad,) * 4}

        def build(add, x, window=window):
            return rounded(add, add(op, rounded(add, x), ceil_mode=1, **window, **attrs))

        model, x = float_model(build, x=(1, 4, size, 8)), abs(floats(1, 4, size, 8)) + 1
        theirs, reloaded = exported(model, x, tmp_path)
        np.testing.assert_array_equal(reloaded, model(x))
        np.testing.assert_allclose(theirs, reloaded, 0, 1 / 64, strict=True)


def test_integers_too_wide_for_onnx_are_converted_by_arithmetic(tmp_path):
    def build(add, x):
        bias = add("DequantizeLinear", np.int64([1 << 34, -5, 7]), np.float32(1e-10))
        parameters = np.float32(1e-3), np.int32(9)
        steps = add("QuantizeLinear", add("Add", x, bias), *parameters)
        return add("DequantizeLinear", steps, *parameters)

    model, x = float_model(build, x=(3,)), np.float32([0.3, -1e9, 1e9])
    for y in exported(model, x, tmp_path):
        np.testing.assert_array_equal(y, model(x))


@pytest.mark.parametrize("declared", [None, (7, 7, 7)])
def test_outputs_get_the_type_and_rank_that_they_have(declared, tmp_path):
    graph = Graph([TensorInfo("x", ("n", 3), np.dtype(np.float32))])
    graph.add("ArgMax", graph.add("Squeeze", "x") if declared is None else "x", output="y")
    graph.outputs = [TensorInfo("y", declared, np.dtype(np.float32))]
    model, x = qnn.Model(graph), floats(1, 3)
    for y in exported(model, x, tmp_path):
        np.testing.assert_array_equal(y, model(x), strict=True)


def test_a_file_that_would_fail_the_check_is_not_written(tmp_path):
    model = float_model(lambda add, x: add("Relu", add("Cast", x, to=2)), x=(3,))
    with pytest.raises(qnn.ModelError, match=r"not valid as ONNX.*Relu"):
        model.save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_what_onnx_cannot_hold_is_refused_and_an_old_file_is_kept(tmp_path):
    model = float_model(lambda add, x: add("Expm1", x), x=(1,))
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(qnn.ModelError, match=r"Expm1 node .* save the model as \.qnn"):
        model.save(path)
    assert path.read_bytes() == b"old"


def test_pixel_unshuffle(tmp_path):
    graph = Graph([TensorInfo("x", (None, 3, None, None), np.dtype(np.float32))])
    graph.outputs = [TensorInfo("y", None, np.dtype(np.float32))]
    graph.add("SpaceToDepth", "x", output="y", blocksize=2, mode="CRD")
    x = floats(2, 3, 4, 6)
    expected = x.reshape(2, 3, 2, 2, 3, 2).transpose(0, 1, 3, 5, 2, 4).reshape(2, 12, 2, 3)
    for y in exported(qnn.Model(graph), x, tmp_path):
        np.testing.assert_array_equal(y, expected)


def test_branches_become_subgraphs_again(tmp_path):
    """The square of a long input would not fit its Reshape, so that branch must not run."""
    graph, real = Graph(), np.dtype(np.float32)
    graph.inputs, graph.outputs = [TensorInfo("x", (None,), real)], [TensorInfo("y", None, real)]
    add = graph.add
    short = add("Equal", add("Size", "x"), np.int64(4))
    positive = add("Greater", add("ReduceSum", "x", keepdims=0), np.float32(0))
    row = add("ReduceMax", add("Reshape", "x", np.int64([2, 2])), np.int64([0]), keepdims=0)
    inner = add("If", positive, row, add("Neg", row))
    first, second = add("If", short, inner, "x"), add("If", short, row, "x")
    add("If", short, add("Add", first, second), first, output="y")
    for x, expected in [([1, 2, 3, 4], [6, 8]), ([1, 2, 3, -9], [0, 0]), ([1, 2, 3], [1, 2, 3])]:
        for y in exported(qnn.Model(graph), np.float32(x), tmp_path):
            assert y.tolist() == expected
