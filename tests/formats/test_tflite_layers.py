"""TFLite's layers with weights, in each scheme of quantization, against LiteRT."""

import struct

import numpy as np
import pytest

import qnn
from tests.support.tflite_files import (
    IMAGE,
    RELU,
    RELU6,
    SAME,
    VALID,
    TFLiteFile,
    assert_agree,
    check,
    ints,
    invoke,
    litert,
    random_values,
    run,
    schema,
)


def layer(scheme, x_shape, weight_shape, axis=0):
    """Return a file with an input, weights, a bias and an output, and those four."""
    file, count = TFLiteFile(), weight_shape[axis]
    if scheme == "float32":
        weights, bias = (file.constant(random_values(shape)) for shape in (weight_shape, (count,)))
        return file, file.input(x_shape), weights, bias, file.output()
    x_scale, zero = {"uint8": (0.02, 120), "int8": (0.02, -7), "int16": (1e-4, 0)}[scheme]
    if scheme == "uint8":
        scale, weights = 0.004, file.constant(random_values(weight_shape, scheme), 0.004, 101)
    else:
        scale = np.linspace(0.002, 0.006, count)
        weights = file.constant(random_values(weight_shape, "int8"), scale, 0, axis)
    bias = 999 * random_values((count,), "int64" if scheme == "int16" else "int32")
    x, y = file.input(x_shape, scheme, x_scale, zero), file.output((), scheme, 3 * x_scale, zero)
    return file, x, weights, file.constant(bias, x_scale * scale), y


SCHEMES = pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16"])
WINDOWS = pytest.mark.parametrize(
    "window",
    [
        {"padding": SAME, "strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3},
        {"padding": SAME, "strideH": 2, "strideW": 3, "fusedActivationFunction": RELU6},
        {"padding": VALID, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU},
    ],
)


@SCHEMES
@WINDOWS
def test_convolution(scheme, window):
    file, *inputs, y = layer(scheme, IMAGE, (5, 3, 2, 4))
    file.op("CONV_2D", inputs, y, "Conv2D", **window)
    assert check(file, steps=1).inputs[0].shape == (None, 6, 8, 4)


@SCHEMES
@WINDOWS
def test_depthwise_convolution_with_a_multiplier(scheme, window):
    file, *inputs, y = layer(scheme, IMAGE, (1, 3, 2, 8), axis=3)
    file.op("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", depthMultiplier=2, **window)
    check(file, steps=1)


def test_grouped_convolution():
    file, *inputs, y = layer("int8", IMAGE, (6, 3, 3, 2))
    file.op("CONV_2D", inputs, y, "Conv2D", strideH=1, strideW=1)
    check(file, steps=1)


@SCHEMES
@pytest.mark.parametrize(
    ("padding", "kernel", "size"),
    [(SAME, 3, (12, 16)), (SAME, 4, (11, 15)), (SAME, 1, (12, 16)), (VALID, 3, (13, 18))],
)
def test_transposed_convolution(scheme, padding, kernel, size):
    file, x, weights, bias, y = layer(scheme, IMAGE, (3, kernel, kernel, 4))
    inputs = [ints(1, *size, 3), weights, x, bias]
    file.op("TRANSPOSE_CONV", inputs, y, "TransposeConv", padding=padding, strideH=2, strideW=2)
    check(file, steps=1)


def test_transposed_convolution_of_mediapipe(tmp_path):
    custom, *inputs, y = layer("float32", IMAGE, (3, 2, 2, 4))
    custom.graph.tensors[y].shape = [1, 12, 16, 3]
    custom.op("Convolution2DTransposeBias", inputs, y, custom=struct.pack("<3i", 1, 2, 2))
    builtin, x, weights, bias, y = layer("float32", IMAGE, (3, 2, 2, 4))
    inputs = [ints(1, 12, 16, 3), weights, x, bias]
    builtin.op("TRANSPOSE_CONV", inputs, y, "TransposeConv", strideH=2, strideW=2)
    x = random_values(IMAGE)
    expected = invoke(litert(builtin.save(tmp_path / "builtin.tflite")), x)
    assert_agree(run(qnn.load(custom.save(tmp_path / "custom.tflite")), x), expected)


@SCHEMES
@pytest.mark.parametrize(("shape", "keep"), [((1, 12), 0), ((1, 2, 3, 4), 0), ((1, 5, 12), 1)])
def test_fully_connected(scheme, shape, keep):
    file, *inputs, y = layer(scheme, shape, (7, 12))
    file.op("FULLY_CONNECTED", inputs, y, "FullyConnected", keepNumDims=keep)
    check(file, steps=1)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_dequantized_weights_stay_constants(dtype):
    file = TFLiteFile()
    stored = file.constant(random_values((5, 3, 3, 4), dtype), 0.01 if dtype == "int8" else None)
    weights = file.op("DEQUANTIZE", [stored], file.tensor((5, 3, 3, 4)))
    inputs = [file.input(IMAGE), weights, random_values((5,))]
    file.op("CONV_2D", inputs, file.output(), "Conv2D", strideH=1, strideW=1)
    assert [node.op for node in check(file).graph.nodes].count("Transpose") == 2


def test_four_bit_weights():
    file, x, _, bias, y = layer("int8", (1, 6), (4, 6))
    scale = np.linspace(0.002, 0.006, 4)
    weights = file.constant(random_values((12,), "uint8"), scale, shape=(4, 6), dtype="int4")
    file.op("FULLY_CONNECTED", [x, weights, bias], y, "FullyConnected")
    check(file, steps=1)


def test_sparse_weights():
    def level(size=0, segments=None, indices=None):
        level = schema.DimensionMetadataT()
        level.denseSize, level.format = size, int(size == 0)
        if segments:
            level.arraySegments, level.arrayIndices = schema.Int32VectorT(), schema.Uint8VectorT()
            level.arraySegmentsType, level.arraySegments.values = 1, segments
            level.arrayIndicesType, level.arrayIndices.values = 3, indices
        return level

    file, sparsity = TFLiteFile(), schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    sparsity.dimMetadata = [level(2), level(0, [0, 2, 3], [0, 2, 1]), level(2), level(3)]
    sparse = file.constant(random_values((18,)), shape=(4, 9), sparsity=sparsity)
    dense = file.op("DENSIFY", [sparse], file.tensor((4, 9)))
    file.op("FULLY_CONNECTED", [file.input((1, 9)), dense, -1], file.output(), "FullyConnected")
    check(file)


@pytest.mark.parametrize(("inputs", "op"), [(4, "Conv"), (16, "DynamicConv")])
def test_hybrid_convolution_with_a_long_sum_runs_on_integers(inputs, op):
    file, weights = TFLiteFile(), random_values((7, 3, 3, inputs), "int8")
    constants = file.constant(weights, np.full(7, 0.01)), random_values((7,))
    options = {"strideH": 1, "strideW": 2}
    file.op(
        "CONV_2D", [file.input((2, 5, 6, inputs)), *constants], file.output(), "Conv2D", **options
    )
    x = random_values((2, 5, 6, inputs))
    step = np.abs(x).max() / 127  # each side errs by half of it at most, and at random
    model = check(file, x, atol=3 * step * 0.01 * np.linalg.norm(np.float32(weights[0])))
    assert op in {node.op for node in model.graph.nodes}
    assert model.exact


def test_hybrid_layer_quantizes_its_input_as_it_runs():
    file, weights = TFLiteFile(), random_values((7, 16), "int8")
    inputs = [file.input((1, 16)), file.constant(weights, 0.01), random_values((7,))]
    file.op("FULLY_CONNECTED", inputs, file.output(), "FullyConnected")
    x = random_values((1, 16))
    half_step = np.abs(x).max() / 254  # the most that either side may err on each input
    model = check(file, x, atol=2 * half_step * 0.01 * np.abs(weights).sum(1).max())
    assert model.graph.nodes[-1].op == "DynamicLinear"


@pytest.mark.parametrize("scale", [0.1, np.linspace(0.1, 1, 6)])
def test_embedding_with_quantized_table(scale):
    file = TFLiteFile()
    table = file.constant(random_values((6, 4), "int8"), scale)
    file.op("EMBEDDING_LOOKUP", [file.input((3,), "int32"), table], file.output())
    check(file, ints(5, 0, 2))
