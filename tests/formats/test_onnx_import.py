"""The ONNX importer: old opsets, quantized operators and control flow, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node
from onnxruntime.quantization import QuantType, quantize_dynamic

import qnn
from qnn.formats.onnx_import import graph_from_onnx
from qnn.graph.interpreter import run_graph
from qnn.graph.simplify import simplify
from tests.support.arrays import bytes_, floats
from tests.support.onnx_models import assert_like_onnxruntime, make_model, one_node, run_onnxruntime

MS = "com.microsoft"
X = floats(2, 4, 5, 6)
SCALES = np.float32([1, 1, 2, 1.5])
ROIS = np.float32([[0, 0, 4, 3], [1, 1, 1.2, 4]]), np.array([1, 0])


@pytest.mark.parametrize(
    ("opset", "op", "constants", "attrs"),
    [
        (7, "BatchNormalization", [floats(4, 5, 6) ** 2] * 4, {"spatial": 0}),
        (7, "Clip", [], {"max": 0.5}),
        (7, "Dropout", [], {"ratio": 0.3}),
        (7, "ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0, 4.0]}),
        (7, "Affine", [], {"alpha": 0.5, "beta": 2.0}),
        (7, "Pad", [], {"pads": [0, 0, 1, -1, 0, 0, 2, 0], "value": 3.0}),
        (7, "Pad", [], {"pads": [0, 0, 1, 1, 0, 0, 2, 0], "mode": "reflect"}),
        (7, "Upsample", [], {"scales": SCALES.tolist()}),
        (9, "Upsample", [SCALES], {"mode": "linear"}),
        (9, "Slice", [], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
        (9, "Slice", [], {"starts": [1], "ends": [2]}),
        (9, "TopK", [], {"k": 2, "outputs": ("y", "indices")}),
        (10, "Resize", [SCALES], {}),
        (10, "Resize", [1 / SCALES], {}),
        (10, "RoiAlign", ROIS, {"output_height": 2, "output_width": 3}),
        (10, "Scatter", [np.ones((1, 1, 1, 1), np.int64), floats(1, 1, 1, 1)], {"axis": 2}),
        (11, "Resize", [floats(0), floats(0), np.array([2, 4, 7, 3])], {"mode": "linear"}),
        (11, "Softmax", [], {}),
        (11, "Softmax", [], {"axis": 3}),
        (11, "LogSoftmax", [], {"axis": 2}),
        (11, "Hardmax", [], {"axis": -2}),
        (11, "Split", [], {"axis": 1, "split": [1, 3], "outputs": ("y", "z")}),
        (11, "Split", [], {"axis": 3, "outputs": ("y", "z", "w")}),
        (11, "Unsqueeze", [], {"axes": [-1, 1]}),
        (11, "ReduceSum", [], {"axes": [1], "keepdims": 0}),
        (17, "ReduceMean", [], {"axes": [2, 3]}),
        (16, "GridSample", [floats(2, 3, 3, 2)], {"mode": "bilinear", "padding_mode": "border"}),
        (18, "GroupNormalization", [floats(2), floats(2, seed=1)], {"num_groups": 2}),
        (17, "LayerNormalization", [floats(6)], {"outputs": ("y", "", "inverse")}),
    ],
)
def test_older_opsets(opset, op, constants, attrs):
    assert_like_onnxruntime(*one_node(op, X, *constants, opset=opset, **attrs))


def test_old_softmax_on_the_last_axis_stays_one_node():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "zero"], ["batch"]),
        make_node("Unsqueeze", ["batch"], ["head"], axes=[0]),
        make_node("Concat", ["head", "tail"], ["target"], axis=0),
        make_node("Reshape", ["x", "target"], ["rows"]),
        make_node("Softmax", ["rows"], ["y"], axis=2),
    ]
    model = make_model(nodes, {"x": X}, {"zero": 0, "tail": [-1, 2]}, opset=9)
    assert_like_onnxruntime(model, {"x": X})
    assert len(graph_from_onnx(model).nodes) == len(nodes)


# All are uint8, for which ONNX Runtime's kernels are exact on every CPU.
QX, OTHER = bytes_(2, 4, 5, 6), bytes_(4, 1, 6, seed=1)
IN, OUT = (np.float32(0.02), np.uint8(120)), (np.float32(0.05), np.uint8(100))
PER_CHANNEL = np.float32([0.001, 0.002, 0.003, 0.004]), np.full(4, 128, np.uint8)
BIAS = np.int32([5000, -7000, 0, 900])
WINDOW = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}


@pytest.mark.parametrize(
    ("domain", "op", "constants", "attrs"),
    [
        ("", "QLinearConv", [*IN, bytes_(4, 2, 2, 3), *PER_CHANNEL, *OUT, BIAS], {"group": 2}),
        ("", "QLinearMatMul", [*IN, bytes_(6, 4), *PER_CHANNEL, *OUT], {}),
        (MS, "QLinearConv", [*IN, bytes_(4, 6, 2, 3), *PER_CHANNEL, *OUT], {"channels_last": 1}),
        (MS, "QLinearAdd", [*IN, OTHER, *OUT, *OUT], {}),
        (MS, "QLinearAdd", [*IN, OTHER, *IN, OUT[0]], {}),
        (MS, "QLinearMul", [*IN, OTHER, *IN, *OUT], {}),
        (MS, "QLinearSigmoid", [*IN, np.float32(1 / 256), np.uint8(0)], {}),
        (MS, "QLinearLeakyRelu", [*IN, *OUT], {"alpha": 0.2}),
        (MS, "QLinearAveragePool", [*IN, *OUT], WINDOW),
        (MS, "QLinearAveragePool", [*IN, *OUT], {**WINDOW, "channels_last": 1}),
        (MS, "QLinearGlobalAveragePool", [*IN, *OUT], {"channels_last": 1}),
        (MS, "NhwcMaxPool", [], WINDOW),
    ],
)
def test_quantized_operators(domain, op, constants, attrs):
    assert_like_onnxruntime(*one_node(op, QX, *constants, domain=domain, **attrs), tolerance=1)


def test_quantized_mean():
    attrs = {"axes": [2, 3], "keepdims": 1}  # ONNX Runtime defines this one but has no kernel.
    mean, feeds = one_node("QLinearReduceMean", QX, *IN, *OUT, domain=MS, **attrs)
    pool, _ = one_node("QLinearGlobalAveragePool", QX, *IN, *OUT, domain=MS)
    actual = run_graph(graph_from_onnx(mean), feeds)["y"].astype(int)
    np.testing.assert_allclose(actual, run_onnxruntime(pool, feeds)["y"], atol=1)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax(opset):
    model, feeds = one_node("QLinearSoftmax", QX, *IN, np.float32(1 / 256), np.uint8(0), domain=MS)
    attrs = helper.make_attribute("opset", opset), helper.make_attribute("axis", 2)
    model.graph.node[0].attribute.extend(attrs)
    assert_like_onnxruntime(model, feeds, tolerance=1)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("QLinearConcat", "s2 z2 x s1 z1 x s2 z2", {"axis": 1}),
        ("QLinearWhere", "mask x s1 z1 x s2 z2 s2 z2", {}),
    ],
)
def test_quantized_operators_of_several_tensors(op, inputs, attrs):
    constants = dict(zip(["s1", "z1", "s2", "z2", "mask"], [*IN, *OUT, X > 0], strict=True))
    nodes = [make_node(op, inputs.split(), ["y"], domain=MS, **attrs)]
    assert_like_onnxruntime(make_model(nodes, {"x": QX}, constants), {"x": QX}, tolerance=1)


@pytest.mark.parametrize("output", [OUT, ()])
@pytest.mark.parametrize("attrs", [{"transB": 0}, {"transB": 1}, {"alpha": 0.5}])
def test_qgemm(attrs, output):
    inputs = bytes_(3, 4), *IN, bytes_(4, 4), *PER_CHANNEL, BIAS, *output
    assert_like_onnxruntime(*one_node("QGemm", *inputs, domain=MS, **attrs), 1 if output else 1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("DynamicQuantizeMatMul", [X, bytes_(6, 4), *PER_CHANNEL, floats(4)], {}),
        ("MatMulIntegerToFloat", [QX, bytes_(6, 4), IN[0], OUT[0], IN[1], OUT[1]], {}),
        ("FusedConv", [X, floats(3, 4, 1, 1)], {"activation": "Relu"}),
        (
            "FusedConv",
            [X, floats(3, 4, 1, 1), floats(3)],
            {"activation": "Clip", "activation_params": [0.0, 1.0]},
        ),
        (
            "FusedGemm",
            [floats(2, 3), floats(3, 4), floats(4)],
            {"activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        ("FusedMatMul", [X, floats(3, 6)], {"transB": 1, "alpha": 0.5}),
        ("Gelu", [X], {}),
        ("BiasGelu", [X, floats(6)], {}),
        ("FastGelu", [X], {}),
        ("QuickGelu", [X], {}),
        ("QuantizeLinear", [X, *IN], {}),
        ("DequantizeLinear", [QX, *IN], {}),
    ],
)
def test_onnxruntime_operators(op, inputs, attrs):
    assert_like_onnxruntime(*one_node(op, *inputs, domain=MS, **attrs))


def dynamically_quantized(model, folder, expected_op, weight_type=QuantType.QUInt8):
    path = folder / "dynamic.onnx"
    quantize_dynamic(onnx.shape_inference.infer_shapes(model), path, weight_type=weight_type)
    quantized = onnx.load(path)
    assert expected_op in [node.op_type for node in quantized.graph.node]
    return quantized


@pytest.mark.parametrize(("op", "shape"), [("Conv", (3, 4, 2, 2)), ("MatMul", (6, 3))])
def test_dynamic_quantization(op, shape, tmp_path):
    model, feeds = one_node(op, X, floats(*shape))
    assert_like_onnxruntime(dynamically_quantized(model, tmp_path, f"{op}Integer"), feeds)


def test_dynamically_quantized_lstm_is_the_float_lstm_of_its_weights(tmp_path):
    weights = [(bytes_(2, 16, size) % 255 - np.float32(127)) / 256 for size in (5, 4)]
    for weight in weights:  # With both extremes present, quantizing changes no weight.
        weight[:, 0, :2] = -127 / 256, 127 / 256
    attrs = {"hidden_size": 4, "direction": "bidirectional"}
    model, feeds = one_node("LSTM", floats(3, 2, 5), *weights, **attrs)
    graph = graph_from_onnx(
        dynamically_quantized(model, tmp_path, "DynamicQuantizeLSTM", QuantType.QInt8)
    )
    expected = run_onnxruntime(model, feeds)["y"]
    np.testing.assert_allclose(run_graph(graph, feeds)["y"], expected, atol=1e-5)


def test_constants_as_nodes_and_as_inputs_in_any_order():
    nodes = [
        make_node("Add", ["scaled", "listed"], ["y"]),
        make_node("Mul", ["x", "weight"], ["scaled"]),
        make_node("Constant", [], ["weight"], value_floats=floats(6).tolist()),
    ]
    model = make_model(nodes, {"x": X, "listed": floats(1)}, {"listed": floats(1)})
    assert [info.name for info in graph_from_onnx(model).inputs] == ["x"]
    assert_like_onnxruntime(model, {"x": X})


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"]
)
def test_tensors_stored_as_lists(dtype):
    value = np.array([-3, 0, 100]).astype(dtype)
    model = make_model([], {})
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    model.graph.initializer.append(helper.make_tensor("y", code, [3], value))
    np.testing.assert_array_equal(run_graph(graph_from_onnx(model), {})["y"], value, strict=True)


def test_inputs_and_outputs_describe_their_quantization():
    nodes = [
        make_node("Transpose", ["x"], ["moved"]),
        make_node("DequantizeLinear", ["moved", "s1", "z1"], ["real"]),
        make_node("QuantizeLinear", ["real", "s2", "z2"], ["y"]),
    ]
    constants = dict(zip(["s1", "z1", "s2", "z2"], [*IN, *OUT], strict=True))
    model = onnx.shape_inference.infer_shapes(make_model(nodes, {"x": QX}, constants))
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[2].dim_value = "batch", -1
    graph = graph_from_onnx(model)
    assert graph.inputs[0].shape == ("batch", 4, None, 6)
    assert [(info.scale, info.zero_point) for info in graph.inputs + graph.outputs] == [IN, OUT]


def test_local_functions():
    leaky = make_node("LeakyRelu", ["a"], ["x"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    body, opsets = [leaky, make_node("Add", ["x", "a"], ["b"])], [helper.make_opsetid("", 21)]
    function = helper.make_function("local", "Block", ["a"], ["b"], body, opsets, ["slope"])
    nodes = [
        make_node("Block", ["x"], ["a"], domain="local", slope=0.5),
        make_node("Block", ["a"], ["y"], domain="local"),
    ]
    assert_like_onnxruntime(make_model(nodes, {"x": X}, functions=[function]), {"x": X})


def make_if(condition, output, then, otherwise, initializers=()):
    def branch(node):
        result = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph([node], "branch", [], [result], initializers)

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    return make_node("If", [condition], [output], **branches)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("constant", [False, True])
def test_only_the_taken_branch_runs(outer, inner, constant):
    reshape = make_node("Reshape", ["x", "shape"], ["t"])  # This fails unless x has 6 elements.
    shape = numpy_helper.from_array(np.array([3, 2]), "shape")
    nested = make_if("inner", "u", reshape, make_node("Neg", ["x"], ["t"]), [shape])
    nodes = [make_if("outer", "y", nested, make_node("Abs", ["x"], ["u"]))]
    conditions = {"outer": np.array(outer), "inner": np.array(inner)}
    x = floats(6 if outer and inner else 5)
    feeds = {"x": x} if constant else {"x": x, **conditions}
    graph = graph_from_onnx(make_model(nodes, feeds, conditions if constant else {}))
    expected = np.abs(x) if not outer else x.reshape(3, 2) if inner else -x
    for version in (graph, simplify(graph)):
        np.testing.assert_array_equal(run_graph(version, feeds)["y"], expected, strict=True)
    assert (len(simplify(graph).nodes) == 1) == constant


@pytest.mark.parametrize("scales", [(0.6, 1), (0.6, 2), (2.5, 0.4), (1.5, 3)])
@pytest.mark.parametrize("constant", [False, True])
def test_the_oldest_resize_rounds_each_axis_by_its_own_scale(scales, constant):
    feeds, scales = {"x": floats(1, 1, 5, 7)}, {"scales": np.float32([1, 1, *scales])}
    feeds, constants = (feeds, scales) if constant else (feeds | scales, {})
    node = make_node("Resize", ["x", "scales"], ["y"], mode="nearest")
    assert_like_onnxruntime(make_model([node], feeds, constants, opset=10), feeds)


@pytest.mark.parametrize("zero_point", [(), (np.int8(1),)])
def test_dequantizing_gives_the_type_asked_for(zero_point):
    operands = np.int8([1, 2]), np.float32(0.1), *zero_point
    model, feeds = one_node("DequantizeLinear", *operands, opset=23, output_dtype=10)
    actual = qnn.Model(graph_from_onnx(model))(feeds["x"])
    np.testing.assert_array_equal(actual, run_onnxruntime(model, feeds)["y"], strict=True)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("ReduceL2", np.int32([60_000, 80_000]), 100_000),
        ("ReduceL2", np.float32([3, 4]) * 2**70, 5 * 2.0**70),
        ("ReduceMean", np.int64([2**62, 2**62]), 2**62),
        ("ReduceLogSum", np.int64([2**62, 2**62]), 43),
        ("ReduceLogSumExp", np.uint32([1, 20]), 20),
    ],
)
def test_a_reduction_whose_result_fits_does_not_overflow_on_the_way(op, x, expected):
    y = qnn.Model(graph_from_onnx(one_node(op, x, opset=13)[0]))(x)
    assert (y.dtype, y.item()) == (x.dtype, expected)
