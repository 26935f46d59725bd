"""The small, valid models that the fuzzer damages."""

import warnings

import numpy as np
import onnx
from onnx import helper

import qnn
from qnn.formats.onnx_import import graph_from_onnx
from tests.support.arrays import bytes_, floats
from tests.support.caffe2_nets import Caffe2Nets, classifier
from tests.support.onnx_models import make_model
from tests.support.random_graphs import RandomNetwork
from tests.support.small_models import write_float_onnx
from tests.support.tflite_files import RELU6, SAME, TFLiteFile, ints, random_values


def _integer_operators():
    image, scale, zero = bytes_(1, 4, 6, 5), np.float32(0.1), np.uint8(120)
    x, w = ["s", "z"], ["s", "wz"]
    nodes = [
        helper.make_node("QLinearConv", ["x", *x, "w", *w, *x, "b"], ["a"], pads=[1] * 4),
        helper.make_node("MaxPool", ["a"], ["p"], kernel_shape=[2, 2], strides=[1, 1]),
        helper.make_node("QLinearAdd", ["p", *x, "p", *x, *x], ["r"], domain="com.microsoft"),
        helper.make_node("QLinearMatMul", ["r", *x, "m", *w, *x], ["y"]),
        helper.make_node("ConvInteger", ["x", "w", "z", "wz"], ["sums"], group=1),
        helper.make_node("MatMulInteger", ["p", "m", "z", "wz"], ["products"]),
        helper.make_node("ArgMax", ["y"], ["best"], axis=1),
    ]
    weights = {"w": bytes_(3, 4, 3, 3, dtype=np.int8), "m": bytes_(4, 7, dtype=np.int8)}
    constants = {"s": scale, "z": zero, "wz": np.int8(0), "b": ints(1, -2, 3), **weights}
    return make_model(nodes, {"x": image}, constants, ("best", "sums", "products"))


def _branches():
    def branch(op):
        result = helper.make_empty_tensor_value_info(op)
        return helper.make_graph([helper.make_node(op, ["flat"], [op])], op, [], [result])

    nodes = [
        helper.make_node("Shape", ["x"], ["shape"], end=1),
        helper.make_node("Concat", ["shape", "rest"], ["target"], axis=0),
        helper.make_node("Reshape", ["x", "target"], ["flat"]),
        helper.make_node("Less", ["rest", "shape"], ["test"]),
        helper.make_node(
            "If", ["test"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")
        ),
    ]
    return make_model(nodes, {"x": floats(2, 3, 4)}, {"rest": np.array([-1])})


def onnx_models(folder, networks):
    models = [onnx.load(write_float_onnx(folder / "seed.onnx", (1, 3, 8, 8)))]
    for seed in range(networks):
        network = RandomNetwork(seed, layers=4, shape=(2, 6, 5, 4))
        qnn.Model(network.graph).save(folder / "seed.onnx")
        models.append(onnx.load(folder / "seed.onnx"))
    return [*models, _integer_operators(), _branches()]


def onnx_node_models():
    """Return ONNX's own examples of the operators that qnn has, with their arguments constant."""
    from onnx.backend.test.case.node import collect_testcases

    models = []
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if "expanded" not in case.name]
    for case in cases:
        graph, values = case.model.graph, case.data_sets[0][0]
        if not all(isinstance(x, np.ndarray | np.generic) and x.size < 999 for x in values):
            continue
        for info, x in zip(graph.input[1:], values[1:], strict=False):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), info.name))
        try:
            graph_from_onnx(case.model)
        except qnn.ModelError:
            continue
        models.append(case.model)
    return models


def tflite_models():
    window = {"strideH": 1, "strideW": 2, "padding": SAME}

    def weight(file, *shape, axis=0):
        return file.constant(random_values(shape, "int8"), np.full(shape[axis], 0.01), axis=axis)

    def bias(file):
        return file.constant(ints(1, 2, 3, 4), 0.001)

    # Each is the kind, the other operands, the output's shape, the options' table and its fields.
    layers = [
        ("CONV_2D", lambda f: [weight(f, 4, 3, 3, 4), bias(f)], (1, 6, 4, 4), "Conv2D", window),
        (
            "DEPTHWISE_CONV_2D",
            lambda f: [weight(f, 1, 3, 3, 4, axis=3), bias(f)],
            (1, 6, 4, 4),
            "DepthwiseConv2D",
            {"depthMultiplier": 1, "fusedActivationFunction": RELU6, **window},
        ),
        (
            "AVERAGE_POOL_2D",
            lambda f: [],
            (1, 6, 4, 4),
            "Pool2D",
            {"filterHeight": 2, "filterWidth": 3, **window},
        ),
        ("FULLY_CONNECTED", lambda f: [weight(f, 4, 192), bias(f)], (1, 4), "FullyConnected", {}),
        ("PAD", lambda f: [ints(0, 0, 1, 1, 1, 0, 0, 0).reshape(4, 2)], (1, 8, 9, 4), "Pad", {}),
        ("RESIZE_BILINEAR", lambda f: [ints(7, 9)], (1, 7, 9, 4), "ResizeBilinear", {}),
        ("CONCATENATION", lambda f: [0], (1, 6, 8, 8), "Concatenation", {"axis": 3}),
        ("MUL", lambda f: [0], (1, 6, 8, 4), "Mul", {}),
        ("MEAN", lambda f: [ints(1, 2)], (1, 4), "Reducer", {}),
        ("RESHAPE", lambda f: [ints(1, -1)], (1, 192), "Reshape", {}),
        ("TRANSPOSE", lambda f: [ints(0, 3, 1, 2)], (1, 4, 6, 8), "Transpose", {}),
        ("GATHER", lambda f: [ints(2, 0)], (1, 2, 8, 4), "Gather", {"axis": 1}),
        (
            "STRIDED_SLICE",
            lambda f: [ints(0, 1, 0, 0), ints(1, 5, 8, 4), ints(1, 1, 2, 1)],
            (1, 4, 4, 4),
            "StridedSlice",
            {},
        ),
    ]
    models = []
    for kind, operands, shape, options, fields in layers:
        file = TFLiteFile()
        x, y = file.input((1, 6, 8, 4), "int8", 0.1, -3), file.tensor(shape, "int8", 0.1, -3)
        file.op(kind, [x, *operands(file)], y, options, **fields)
        file.op("SOFTMAX", [y], file.output(shape, "int8", 1 / 256, -128), "Softmax", beta=1.0)
        models.append(file.model)
    return models


def caffe2_models():
    """Each is one net that holds its fills too."""
    plain = Caffe2Nets()
    for name, shape in {"w": (4, 3, 3, 3), "b": (4,), "m": (4, 4)}.items():
        plain.fill(name, np.abs(floats(*shape)))
    plain.op("Conv", "x w b", "a", kernels=[3, 3], pads=[1] * 4, dilation=1, group=1)
    plain.op("SpatialBN", "a b b b b", "a", is_test=1, epsilon=0.1)
    plain.op("Mul", "a b", "a", broadcast=1, axis=1)
    plain.op("LRN", "a", "a", size=3, alpha=0.1, beta=0.5)
    plain.op("Slice", "a", "a", starts=[0, 0, 1, 0], ends=[-1] * 4)
    plain.op("AveragePool", "a", "a", kernel=2, stride=2, pad=0)
    plain.op("Transpose", "a", "a", axes=[0, 2, 3, 1])
    plain.op("Reshape", "a", "a old", shape=[-1, 4])
    plain.op("FC", "a m b", "a", axis=1)
    plain.op("Softmax", "a", "y", axis=1)
    for nets in (pairs := [plain, classifier()]):
        nets.init.MergeFrom(nets.predict)
    return [nets.init for nets in pairs]
