"""Each TFLite operator without weights, alone in a file, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.support.tflite_files import (
    IMAGE,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    TFLiteFile,
    check,
    ints,
    random_values,
)


def single(kind, operands, options=None, outputs=("float32",), dtype="float32", **fields):
    """A file of one operator, in which a tuple among the operands is the shape of an input."""
    file = TFLiteFile()
    quantization = {"scale": 0.05, "zero": 3} if "8" in dtype else {}
    inputs = [file.input(x, dtype, **quantization) if isinstance(x, tuple) else x for x in operands]
    results = [
        file.output((), dtype, **quantization) if y == "float32" else file.output((), y)
        for y in outputs
    ]
    file.op(kind, inputs, results, options, **fields)
    return file


TWO, THREE = ["float32"] * 2, ["float32"] * 3


def case(kind, *operands, options=None, **fields):
    return pytest.param(kind, operands, options, fields, id=kind)


def strided(begin, end, steps, **masks):
    return case(
        "STRIDED_SLICE", IMAGE, *map(np.int32, (begin, end, steps)), **masks, options="StridedSlice"
    )


MOVEMENT = [
    case("RESHAPE", IMAGE, ints(1, -1, 4)),
    case("RESHAPE", IMAGE, options="Reshape", newShape=[48, 4]),
    case("SQUEEZE", (1, 1, 1, 5), options="Squeeze"),
    case("SQUEEZE", (1, 1, 1, 5), options="Squeeze", squeezeDims=[1, -2]),
    case("EXPAND_DIMS", IMAGE, np.int32(-2)),
    case("EXPAND_DIMS", IMAGE, np.int32(0)),
    case("TRANSPOSE", IMAGE, ints(0, 3, 1, 2)),
    case("TRANSPOSE", (1, 1, 3), ints(1, 0, 2)),
    case("CONCATENATION", IMAGE, IMAGE, options="Concatenation", axis=-1),
    case("CONCATENATION", IMAGE, IMAGE, options="Concatenation", axis=0),
    case("PACK", (1, 3), (1, 3), options="Pack", valuesCount=2, axis=-1),
    case("UNPACK", (1, 3, 4), options="Unpack", num=3, axis=1, outputs=THREE),
    case("SPLIT", np.int32(-1), IMAGE, options="Split", numSplits=2, outputs=TWO),
    case(
        "SPLIT_V", IMAGE, ints(1, -1, 2), np.int32(2), options="SplitV", numSplits=3, outputs=THREE
    ),
    case("SLICE", IMAGE, ints(0, 1, 2, 0), ints(1, -1, 3, 2)),
    strided([0, 1, -2, 0], [1, 5, 1, 9], [1, 2, -2, 1]),
    strided([0, 3, 3], [1, 3, 3], [1, -1, 1], beginMask=2, endMask=6),
    strided([0, -1, 2], [0, 0, 3], [1, 1, 1], beginMask=1, endMask=1, shrinkAxisMask=6),
    strided([0, 1], [0, 3], [1, 1], ellipsisMask=1),
    strided([0, 0, 0, 2], [1, 0, 0, 3], [1] * 4, newAxisMask=2, ellipsisMask=4, shrinkAxisMask=8),
    strided([0], [1], [1], shrinkAxisMask=1),
    strided([0, 1, 2, 1], [1, 2, 2, 2], [1] * 4, offset=True),
    case("REVERSE_V2", IMAGE, ints(2)),
    case("PAD", IMAGE, ints((0, 0), (1, 2), (0, 3), (1, 0))),
    case("PAD", (2, 3), ints((1, 0), (1, 2))),
    case("MIRROR_PAD", IMAGE, ints((0, 0), (1, 2), (0, 3), (0, 0)), options="MirrorPad", mode=0),
    case("MIRROR_PAD", IMAGE, ints((0, 0), (6, 2), (0, 8), (0, 0)), options="MirrorPad", mode=1),
    case("DEPTH_TO_SPACE", (1, 2, 3, 8), options="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", IMAGE, options="SpaceToDepth", blockSize=2),
    case("SPACE_TO_BATCH_ND", (2, 6, 8, 4), ints(2, 3), ints((1, 1), (0, 1))),
    case("SPACE_TO_BATCH_ND", (1, 7, 2), ints(2), ints((1, 0))),
    case("BATCH_TO_SPACE_ND", (12, 3, 2, 4), ints(2, 3), ints((1, 0), (1, 2))),
    case("GATHER", IMAGE, ints((2, 0), (1, 1)), options="Gather", axis=2),
    case("GATHER", (2, 4, 3), ints((2, 0), (1, 3)), options="Gather", axis=1, batchDims=1),
    case("GATHER_ND", IMAGE, ints((0, 1), (0, 5))),
    case("TILE", (1, 2, 3), ints(2, 1, 2)),
    case("BROADCAST_TO", (1, 3), ints(2, 4, 3)),
    case("TOPK_V2", (1, 9), np.int32(3), outputs=["float32", "int32"]),
    case("ARG_MAX", IMAGE, np.int32(3), options="ArgMax", outputType=2, outputs=["int32"]),
    case("ARG_MIN", IMAGE, ints(1), options="ArgMin", outputType=4, outputs=["int64"]),
    case("SHAPE", IMAGE, options="Shape", outType=2, outputs=["int32"]),
    case("RANK", IMAGE, outputs=["int32"]),
    case("REDUCE_MAX", IMAGE, ints(1, -3), options="Reducer"),
    case("REDUCE_MIN", IMAGE, ints(0), options="Reducer", keepDims=True),
    case("MAXIMUM", IMAGE, IMAGE),
    case("MINIMUM", IMAGE, (1, 1, 4)),
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("kind", "operands", "options", "fields"), MOVEMENT)
def test_moving_values_is_exact(kind, operands, options, fields, dtype):
    check(single(kind, operands, options, dtype=dtype, **fields), atol=0)


def pool(kind, padding, stride):
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": stride, "strideW": stride + 1}
    return case(kind, IMAGE, options="Pool2D", padding=padding, **window)


def resize(kind, options, size):
    modes = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]
    return [case(kind, IMAGE, size, options=options, **mode) for mode in modes]


ARITHMETIC = [
    *(case(kind, IMAGE) for kind in ["ABS", "RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH"]),
    case("ADD", IMAGE, IMAGE, options="Add", fusedActivationFunction=RELU),
    case("SUB", IMAGE, (1, 1, 1, 4), options="Sub", fusedActivationFunction=RELU_N1_TO_1),
    case("MUL", IMAGE, (4,), options="Mul", fusedActivationFunction=RELU6),
    case("SQUARED_DIFFERENCE", IMAGE, IMAGE),
    case("LEAKY_RELU", IMAGE, options="LeakyRelu", alpha=0.3),
    case("GELU", IMAGE, options="Gelu", approximate=True),
    case("MEAN", IMAGE, ints(1, 2), options="Reducer", keepDims=True),
    case("SUM", IMAGE, np.int32(-1), options="Reducer"),
    *(pool(kind, padding, 2) for kind in ["MAX_POOL_2D", "AVERAGE_POOL_2D"] for padding in (0, 1)),
    pool("AVERAGE_POOL_2D", SAME, 1),
    *resize("RESIZE_BILINEAR", "ResizeBilinear", ints(12, 4)),
    *resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", ints(11, 20)),
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("kind", "operands", "options", "fields"), ARITHMETIC)
def test_arithmetic(kind, operands, options, fields, dtype):
    check(single(kind, operands, options, dtype=dtype, **fields), steps=1)


UNARY = "CEIL COS ELU EXP FLOOR LOG LOGISTIC LOG_SOFTMAX NEG RELU_0_TO_1 ROUND RSQRT SIGN SIN SQRT"
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
MASK = random_values((3, 4), bool)
LRN = {"radius": 1, "bias": 2.0, "alpha": 0.3, "beta": 0.6}
UNQUANTIZED = [
    *(case(kind, (1, 9)) for kind in [*UNARY.split(), "SQUARE", "TANH", "ZEROS_LIKE"]),
    *(case(kind, IMAGE, (4,), dtype="int32", outputs=["bool"]) for kind in COMPARISONS),
    *(case(kind, IMAGE, IMAGE, dtype="bool") for kind in ["LOGICAL_AND", "LOGICAL_OR"]),
    *(
        case(kind, (3, 2), ints(1), options="Reducer", dtype="bool")
        for kind in ["REDUCE_ANY", "REDUCE_ALL"]
    ),
    *(
        case(kind, IMAGE, np.array([3, -2, 5, -4], dtype), dtype=dtype)
        for kind in ["FLOOR_DIV", "FLOOR_MOD"]
        for dtype in ["float32", "int32"]
    ),
    case("DIV", IMAGE, ints(3, -2, 5, -4), options="Div", dtype="int32"),
    case("ADD", IMAGE, IMAGE, options="Add", fusedActivationFunction=RELU6, dtype="int32"),
    case("LOGICAL_NOT", IMAGE, dtype="bool"),
    case("POW", IMAGE, np.float32(2)),
    case("ADD_N", IMAGE, IMAGE, IMAGE),
    case("PRELU", IMAGE, random_values((1, 1, 4))),
    case("SELECT", MASK[:, 0], (3, 4), (3, 4)),
    case("SELECT_V2", MASK, (3, 4), (1, 4)),
    case("CAST", IMAGE, outputs=["int32"]),
    case(
        "REVERSE_SEQUENCE", IMAGE, ints(6, 1, 3, 4), options="ReverseSequence", seqDim=1, batchDim=3
    ),
    case("SOFTMAX", (1, 3, 9), options="Softmax", beta=0.5),
    case("L2_NORMALIZATION", IMAGE, options="L2Norm"),
    case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, options="LocalResponseNormalization", **LRN),
    pool("L2_POOL_2D", SAME, 1),
    case("REDUCE_PROD", IMAGE, ints(3), options="Reducer"),
    case("UNSORTED_SEGMENT_PROD", (4, 3), ints(2, -1, 0, 2), np.int32(3)),
    case("CUMSUM", IMAGE, np.int32(2), options="Cumsum", exclusive=True, reverse=True),
    case("WHERE", (3, 4), dtype="bool", outputs=["int64"]),
    case("PADV2", IMAGE, ints((0, 0), (1, 2), (0, 3), (0, 0)), np.float32([-2.5])),
    case(
        "ONE_HOT",
        (2, 9),
        np.int32(4),
        np.int32(7),
        np.int32(1),
        options="OneHot",
        axis=1,
        dtype="int32",
    ),
    case("FILL", ints(2, 3), ()),
    case("RANGE", (), np.float32(9), np.float32(2)),
    case("SCATTER_ND", ints([1], [3], [1]), (3, 2), ints(5, 2)),
    case("DYNAMIC_UPDATE_SLICE", (4, 5), (2, 2), ints(1, 9)),
    case("BATCH_MATMUL", (1, 4, 3), (1, 5, 4), options="BatchMatMul", adjX=True, adjY=True),
    case("BATCH_MATMUL", (1, 3, 4), random_values((4, 5)), options="BatchMatMul"),
    case(
        "CONV_3D",
        *((1, 4, 5, 6, 2), random_values((2, 3, 2, 2, 3)), random_values((3,))),
        options="Conv3D",
        strideD=1,
        strideH=2,
        strideW=3,
    ),
]


@pytest.mark.parametrize(("kind", "operands", "options", "fields"), UNQUANTIZED)
def test_unquantized_operators(kind, operands, options, fields):
    check(single(kind, operands, options, **fields))


@pytest.mark.parametrize(("shape", "lengths"), [((5, 1, 12), (1, 16)), ((1, 6, 8), (8, 8))])
@pytest.mark.parametrize("part", ["COMPLEX_ABS", "REAL", "IMAG"])
def test_spectrum(shape, lengths, part):
    file, bins = TFLiteFile(), (shape[0], lengths[0], lengths[1] // 2 + 1)
    spectrum = file.op(
        "RFFT2D", [file.input(shape), ints(*lengths)], file.tensor(bins, "complex64")
    )
    flat = (shape[0] * lengths[0], bins[2])
    file.op(
        part,
        [file.op("RESHAPE", [spectrum, ints(*flat)], file.tensor(flat, "complex64"))],
        file.output(),
    )
    check(file)


@pytest.mark.parametrize(("regular", "per_box"), [(False, 1), (False, 2), (True, 1)])
def test_detection_postprocess(regular, per_box):
    file = TFLiteFile()
    options = {"max_detections": 6, "max_classes_per_detection": per_box, "num_classes": 3}
    options |= {"use_regular_nms": regular, "detections_per_class": 2}
    options |= {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = np.abs(random_values((40, 4))) + np.float32(0.5)
    inputs = [file.input((1, 40, 4)), file.input((1, 40, 4)), anchors]
    outputs = [file.output() for _ in range(4)]
    file.op("TFLite_Detection_PostProcess", inputs, outputs, custom=flexbuffers.Dumps(options))
    check(file)


@pytest.mark.parametrize("version", [4, 5])
def test_non_max_suppression(version):
    limits = [np.int32(12), np.float32(0.1), np.float32(0), np.float32(0)][: version - 1]
    outputs = ["int32", *["float32"] * (version - 4), "int32"]
    check(single(f"NON_MAX_SUPPRESSION_V{version}", [(20, 4), (20,), *limits], outputs=outputs))


@pytest.mark.parametrize(("source", "target"), [("int16", "int32"), ("int32", "int8")])
def test_requantizing_with_32_bits(source, target):
    file = TFLiteFile()
    file.op("QUANTIZE", [file.input((1, 9), source, 0.3)], file.output((), target, 0.1))
    check(file, steps=1)


@pytest.mark.parametrize(("window", "squared"), [(480, True), (256, False)])
def test_spectrogram_and_cepstrum(window, squared):
    file, bins = TFLiteFile(), 257 if window > 256 else 129
    options = {"window_size": window, "stride": 160, "magnitude_squared": squared}
    power = file.output((1, 4, bins))
    file.op("AudioSpectrogram", [file.input((1000, 1))], power, custom=flexbuffers.Dumps(options))
    options = {"upper_frequency_limit": 4000, "lower_frequency_limit": 20}
    options |= {"filterbank_channel_count": 40, "dct_coefficient_count": 13}
    file.op("Mfcc", [power, ints(16000)], file.output(), custom=flexbuffers.Dumps(options))
    check(file)
