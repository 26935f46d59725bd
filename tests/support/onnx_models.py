"""Small ONNX models for tests, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from qnn.formats.onnx_import import graph_from_onnx
from qnn.graph.interpreter import run_graph
from qnn.graph.simplify import simplify

LEVELS = ort.GraphOptimizationLevel


def value_info(name, array):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def make_model(nodes, feeds, constants=None, outputs=("y",), opset=21, **model_fields):
    """Build a model whose inputs are like `feeds`. Its outputs have no declared type."""
    graph = helper.make_graph(
        nodes,
        "test",
        [value_info(name, array) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    domains = {"": opset, "com.microsoft": 1, "local": 1}
    opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **model_fields)


def one_node(op, x, *constants, opset=21, domain="", outputs=("y",), **attrs):
    """Return a model of one operator on `x` and constants (None if omitted), and its feeds."""
    names = ["" if value is None else f"c{index}" for index, value in enumerate(constants)]
    node = helper.make_node(op, ["x", *names], outputs, "node", domain=domain, **attrs)
    values = {name: value for name, value in zip(names, constants, strict=True) if name}
    return make_model([node], {"x": x}, values, filter(None, outputs), opset), {"x": x}


def run_onnxruntime(model, feeds, level=LEVELS.ORT_DISABLE_ALL, precise=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = level
    # Without VNNI, products of uint8 and int8 saturate unless this makes the weights uint8.
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_like_onnxruntime(model, feeds, tolerance=1e-5):
    """Check the imported graph, plain and simplified. Integers may differ by `tolerance` steps."""
    expected, graph = run_onnxruntime(model, feeds), graph_from_onnx(model)
    for actual in (run_graph(graph, feeds), run_graph(simplify(graph), feeds)):
        for name, value in expected.items():
            assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape)
            np.testing.assert_allclose(
                actual[name].astype(np.float64), value.astype(np.float64), 1e-5, tolerance
            )
