"""Comparing each layer with another runtime's, free of the errors of the layers before it."""

from dataclasses import replace

import numpy as np
import onnx

import qnn
from qnn.formats.reading import read_graph
from qnn.graph.ir import Graph, TensorInfo
from tests.support.onnx_models import LEVELS, run_onnxruntime
from tests.support.tflite_files import invoke, litert


def onnxruntime_outputs(path, feeds, others=()):
    """Return the file's outputs and other tensors, computed without saturation on any CPU."""
    proto = onnx.load(path)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, others))
    # QDQ is exact unoptimized; QLinearConv is only once an optimizer has made its weights uint8.
    is_qdq = not any(node.op_type.startswith("QLinear") for node in proto.graph.node)
    level = LEVELS.ORT_DISABLE_ALL if is_qdq else LEVELS.ORT_ENABLE_EXTENDED
    return run_onnxruntime(proto, feeds, level)


def onnxruntime_tensors(path, graph, feeds):
    """Return every quantized tensor that the file computes from its inputs."""
    written = {name for node in onnx.load(path).graph.node for name in node.output}
    nodes = [n for n in graph.nodes if n.op == "QuantizeLinear" and n.output in written]
    names = [n.output for n in nodes if n.inputs[0] not in graph.constants]
    values = onnxruntime_outputs(path, feeds, names)
    return {name: values[name] for name in names}


def litert_tensors(path, graph, feeds):
    """Return every tensor that the file computes."""
    interpreter, written = litert(path, keep_tensors=True), graph.producers()
    invoke(interpreter, *feeds.values())
    details = [d for d in interpreter.get_tensor_details() if d["name"] in written]
    return {d["name"]: interpreter.get_tensor(d["index"]) for d in details}


def steps_apart(path, feeds):
    """Return each layer's largest difference from the file's own runtime, given the same input."""
    graph = read_graph(path)
    tensors = onnxruntime_tensors if path.suffix == ".onnx" else litert_tensors
    expected = tensors(path, graph, feeds)
    # Cut the graph at each tensor: its readers get the runtime's values, its writer is compared.
    feeds = feeds | {f"given {name}": value for name, value in expected.items()}
    nodes = [
        replace(node, inputs=tuple(f"given {x}" if x in expected else x for x in node.inputs))
        for node in graph.nodes
    ]
    inputs, outputs = (
        [TensorInfo(name, value.shape, value.dtype) for name, value in values.items()]
        for values in (feeds, expected)
    )
    actual = qnn.Model(Graph(inputs, outputs, nodes, graph.constants)).run(feeds)
    return {name: np.abs(y.astype(float) - expected[name]).max() for name, y in actual.items()}


def decibels(actual, expected):
    with np.errstate(divide="ignore"):
        return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))
