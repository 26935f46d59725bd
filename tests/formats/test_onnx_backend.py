"""qnn.backend, and ONNX's own node tests through it."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.helper import make_node
from packaging.version import Version

import qnn
from qnn import backend
from qnn.formats.onnx_import import CONVERTERS
from qnn.graph.inference import Types
from qnn.graph.interpreter import run_graph
from qnn.operations.dtypes import DTYPES
from tests.support.arrays import bytes_, floats
from tests.support.onnx_models import assert_like_onnxruntime, make_model, one_node

DOCS = (Path(__file__).parents[2] / "docs" / "importing.md").read_text(encoding="utf-8")

# This case counts what ceil_mode adds beyond the pads into the average. ONNX Runtime does not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# ONNX 1.24 revised these cases, and qnn follows it. Python 3.10 gets only an older release.
REVISED = r"maxunpool_export_with_output_shape|downsample_scales_(linear|cubic)_align_corners"
IS_BEFORE_REVISION = Version(onnx.__version__) < Version("1.24")


def is_refused_attention(node):
    has_window = any(each.name.endswith("window_size") and each.i != -1 for each in node.attribute)
    return node.op_type == "Attention" and (has_window or any(node.input[6:]))


def is_claimed(case):
    """Decide from the case alone, so that a fault in qnn cannot take it off the list."""
    graph = case.model.graph
    values = [*graph.input, *graph.output]
    return (
        "_expanded" not in case.name  # The same case, with the operator's definition inlined.
        and not (IS_BEFORE_REVISION and re.search(REVISED, case.name))
        and not re.search("training|bernoulli", case.name)
        and not any(map(is_refused_attention, graph.node))
        and all(not node.domain and node.op_type in CONVERTERS for node in graph.node)
        and all(value.type.tensor_type.elem_type in DTYPES for value in values)
    )


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check_inferred_types(graph, feeds):
    """What is said of a tensor at load must be true of it, with fixed sizes and with free ones."""
    free = [replace(x, shape=x.shape and (None,) * len(x.shape)) for x in graph.inputs]
    claims = Types(graph), Types(replace(graph, inputs=free))

    def observe(node, inputs, outputs):
        for name, y in zip(node.outputs, outputs, strict=True):
            for claim in (types[name] for types in claims if name):
                assert claim.dtype == y.dtype, node
                assert claim.dims is None or claim.ndim == y.ndim, node
                assert not any(a != b for a, b in zip(claim.dims or (), y.shape, strict=False)), (
                    node
                )

    run_graph(graph, feeds, observe)


def check_case(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        inputs = [as_array(value) for value in inputs]
        graph = prepared.model.graph
        check_inferred_types(graph, {x.name: y for x, y in zip(graph.inputs, inputs, strict=True)})
        if case.name == DISPUTED:
            assert_like_onnxruntime(case.model, {"x": inputs[0]})
            continue
        for actual, expected in zip(prepared.run(inputs), outputs, strict=True):
            expected = as_array(expected)
            rtol, atol = (case.rtol, case.atol) if expected.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)


def test_onnx_node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX overflows on purpose while it makes the cases.
        cases = [case for case in load_model_tests(kind="node") if is_claimed(case)]
    failures = {}
    for case in cases:
        try:
            check_case(case)
        except Exception as error:
            failures[case.name] = repr(error)[:300]
    assert not failures
    version, count = re.search(r"ONNX ([\d.]+) has (\d+) node tests", DOCS).groups()
    assert onnx.__version__ != version or len(cases) == int(count)
    assert cases


def test_compatibility():
    supported, unsupported = (one_node(op, floats(2, 2))[0] for op in ("Unique", "Det"))
    assert backend.is_compatible(supported)
    assert not backend.is_compatible(supported, strict=True)
    assert not backend.is_compatible(supported, "CUDA:0")
    assert not backend.is_compatible(unsupported)
    with pytest.raises(qnn.ModelError, match="Det: 'node'"):
        backend.prepare(unsupported)
    with pytest.raises(ValueError, match="device is 'CUDA'"):
        backend.prepare(supported, "CUDA")


def test_inputs_by_position_or_name_and_outputs_by_both():
    model, feeds = one_node("Neg", x := floats(3))
    prepared = backend.prepare(model)
    for inputs in (x, [x], feeds):
        outputs = prepared.run(inputs)
        assert outputs[0] is outputs["y"]
        np.testing.assert_array_equal(outputs.y, -x)
    with pytest.raises(ValueError, match=r"2 arrays; the model takes \['x'\]"):
        prepared.run([x, x])


def test_run_node():
    node = make_node("TopK", ["x", "k"], ["values", "indices"])
    values, indices = backend.run_node(node, [np.float32([1, 3, 2]), np.array([2])])
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([3, 2], [1, 2], np.int64)
    old = make_node("Squeeze", ["x"], ["y"], axes=[0])
    assert backend.run_node(old, [floats(1, 1, 2)], opset_version=11).y.shape == (1, 2)


def weightless_conv():
    nodes = [
        make_node("DequantizeLinear", ["x", "scale", "zero"], ["real"]),
        make_node("Conv", ["real", "weight", "bias"], ["sum"]),
        make_node("QuantizeLinear", ["sum", "scale", "zero"], ["y"]),
    ]
    inputs = {"x": bytes_(1, 3, 5, 5), "weight": floats(2, 3, 2, 2), "bias": floats(2)}
    model = make_model(nodes, inputs, {"scale": np.float32(0.5), "zero": np.uint8(128)})
    return onnx.shape_inference.infer_shapes(model), inputs["x"]


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, 0), (np.uint8, 130)])
def test_quantized_weights_given_apart_run_on_integer_kernels(dtype, zero_point):
    model, x = weightless_conv()
    scales = np.float32([1 / 512, 1 / 1024])  # Powers of two make the float graph exact too.
    weights = {
        "weight": qnn.QTensor(bytes_(2, 3, 2, 2, dtype=dtype), scales, zero_point, axis=0),
        "bias": qnn.QTensor(np.int32([4000, -9000]), scales / 2, 0, axis=0),
    }
    prepared = backend.prepare(model, weights=weights, strict=True)
    reals = [weight.dequantize() for weight in weights.values()]
    weights["weight"].values[...] = 0
    np.testing.assert_array_equal(prepared.run(x).y, backend.run_model(model, [x, *reals]).y)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"wieght": floats(1)}, ValueError, "wieght"),
        ({"bias": floats(3)}, ValueError, r"'bias' has shape \(3,\), not \(2,\)"),
        ({"bias": np.int32([1, 2])}, TypeError, "'bias' has dtype int32, not float32"),
    ],
)
def test_wrong_weights(weights, error, message):
    with pytest.raises(error, match=message):
        backend.prepare(weightless_conv()[0], weights=weights)
