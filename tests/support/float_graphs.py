"""Small float graphs for the tests of calibration, and the measure of their error."""

import numpy as np

import qnn
from qnn.graph.ir import Graph, TensorInfo
from tests.support.arrays import floats

FLOAT32 = np.dtype(np.float32)


def float_model(build, **shapes):
    """Return the Model of what `build(graph.add, *inputs)` returns: a name, or a tuple of them."""
    graph = Graph([TensorInfo(name, shape, FLOAT32) for name, shape in shapes.items()])
    results = build(graph.add, *shapes)
    names = [results] if isinstance(results, str) else results
    graph.outputs = [TensorInfo(name, None, FLOAT32) for name in names]
    return qnn.Model(graph)


def weights(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def conv(add, x, name, inputs=8, outputs=8, gains=1):
    """A padded 3x3 convolution whose output channels are multiplied by `gains`."""
    gains, seed = np.float32(gains).reshape(-1), sum(name.encode())
    weight = weights(outputs, inputs, 3, 3, seed=seed) * gains[:, None, None, None]
    return add("Conv", x, weight, floats(outputs, seed=seed) * gains / 4, name=name, pads=(1,) * 4)


def residual_classifier(add, x):
    stem = add("Relu", conv(add, x, "stem", 3), name="stem_relu")
    branch = conv(add, add("Relu", conv(add, stem, "first")), "second")
    block = add("Relu", add("Add", stem, branch, name="sum"))
    features = add("Flatten", add("GlobalAveragePool", block, name="pool"))
    return add("Linear", features, weights(5, 8), floats(5), name="head")


def batches(*shape, count=8, seed=0):
    return [floats(*shape, seed=1000 * seed + index) for index in range(count)]


def decibels(exact, rounded):
    noise = np.square(rounded - exact, dtype=np.float64).sum()
    return 10 * np.log10(np.square(exact, dtype=np.float64).sum() / noise) if noise else np.inf


def accuracy(source, model, samples):
    return decibels(*(np.concatenate([run(x) for x in samples]) for run in (source, model)))


def operations(model):
    return [node.op for node in model.graph.nodes if not node.op.endswith("uantizeLinear")]


def rounded_tensors(model):
    nodes = [node for node in model.graph.nodes if node.op == "QuantizeLinear"]
    return [node.inputs[0].removesuffix(".equalized").removesuffix(".float") for node in nodes]


def quantized_layers(model):
    """Map the name of each node that has 8-bit weights to its operation."""
    graph = model.graph
    stored = {
        node.output
        for node in graph.nodes
        if node.op == "DequantizeLinear" and node.inputs[0] in graph.constants
    }
    return {node.name: node.op for node in graph.nodes if stored.intersection(node.inputs)}


def fastest(calibration, costs, judge, floor):
    """Stands in for `precision.choose` where a test is about what the choice would hide."""
    return calibration.placement.layers, {}
