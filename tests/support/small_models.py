"""Small classifiers of 32x32 images, for the tests of the command, the docs and the examples."""

import numpy as np
import onnx
from onnx import helper

import qnn
from tests.support.arrays import bytes_, floats
from tests.support.onnx_models import make_model
from tests.support.tflite_files import RELU, SAME, TFLiteFile, random_values

CLASSES = 10


def write_float_onnx(path, shape=("n", 3, 32, 32)):
    """Input `x` is NCHW and output `y` is (n, 10)."""
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["a"], "conv1", strides=[2, 2], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"], "relu1"),
        helper.make_node("Conv", ["b", "w2"], ["c"], "conv2", pads=[1] * 4),
        helper.make_node("Add", ["b", "c"], ["d"], "add"),
        helper.make_node("GlobalAveragePool", ["d"], ["e"], "pool"),
        helper.make_node("Flatten", ["e"], ["f"], "flatten"),
        helper.make_node("Gemm", ["f", "w3"], ["y"], "fc", transB=1),
    ]
    weights = {
        "w1": floats(16, shape[1], 3, 3) / 4,
        "b1": floats(16) / 4,
        "w2": floats(16, 16, 3, 3) / 12,
        "w3": floats(CLASSES, 16) / 4,
    }
    model = make_model(nodes, {}, weights, outputs=())
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    model.graph.output.append(
        helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (shape[0], CLASSES))
    )
    onnx.save(model, path)
    return path


def quantized(folder, shape=("n", 3, 32, 32)) -> qnn.Model:
    source = write_float_onnx(folder / "float.onnx", shape)
    sizes = (1, *(size if isinstance(size, int) else 8 for size in shape[1:]))
    offsets = floats(8, shape[1], 1, 1)
    return qnn.quantize_model(source, [floats(*sizes, seed=i) + offsets[i] for i in range(8)])


def write_tflite(path):
    """The input is int8 NHWC, standing for 0 to 1; the output is int8 too."""
    file = TFLiteFile()
    x = file.input((1, 32, 32, 3), "int8", 1 / 255, -128)
    weight = file.constant(random_values((CLASSES, 3, 3, 3), "int8"), 0.01)
    bias = file.constant(np.zeros(CLASSES, np.int32), 0.01 / 255)
    features = file.tensor((1, 16, 16, CLASSES), "int8", 0.03, -128)
    options = {"strideH": 2, "strideW": 2, "padding": SAME, "fusedActivationFunction": RELU}
    file.op("CONV_2D", [x, weight, bias], features, "Conv2D", **options)
    y = file.output((1, CLASSES), "int8", 0.02, -128)
    file.op("MEAN", [features, np.array([1, 2], np.int32)], y, "Reducer")
    return file.save(path)


def photo(height=32, width=32, seed=0):
    """Return noise around a colour of its own, so that photos get different scores."""
    return bytes_(height, width, 3, seed=seed) // 4 + bytes_(3, seed=seed) // 4 * 3


def write_streaming_tflite(path):
    """One step of a recurrent cell, from (1, 3) to (1, 5)."""
    file = TFLiteFile()
    inputs = [file.input((1, 3)), *map(random_values, [(5, 3), (5, 5), (5,)])]
    inputs.append(file.tensor((1, 5), isVariable=True))
    file.op("RNN", inputs, file.output((1, 5)), "RNN", fusedActivationFunction=RELU)
    return file.save(path)
