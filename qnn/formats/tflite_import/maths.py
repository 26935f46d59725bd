"""Element-wise operators, reductions, spectra and the selection of detections."""

from functools import reduce

import numpy as np

from qnn.arrays import Array, int64
from qnn.formats.tflite_import.builder import CLIP_RANGES, TFLiteBuilder, translates
from qnn.formats.tflite_import.schema import TFLiteOp

# Operators that ONNX has under another name, and those that it spells alike.
DIRECT = {
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "SELECT_V2": "Where",
}
ALIKE = "Abs Add Ceil Cos Div Elu Equal Exp Floor Greater Less Log Mul Neg Pow Relu Round Sign Sin"
DIRECT |= {name.upper(): name for name in [*ALIKE.split(), "Sqrt", "Sub", "Tanh"]}
COMPOSED = "ADD_N FLOOR_DIV FLOOR_MOD GELU LEAKY_RELU NOT_EQUAL RSQRT SQUARE SQUARED_DIFFERENCE"
ELEMENTWISE = [*DIRECT, *CLIP_RANGES, *COMPOSED.split()]
_HADAMARD_FACTOR = 64
REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}


def _remainder(b: TFLiteBuilder, x: str, z: str, zero: Array) -> tuple[str, str]:
    """Return what a division towards zero leaves, and where rounding down would go one further."""
    rest = b.add("Mod", x, z, fmod=1)
    signs = b.add("Xor", b.add("Less", rest, zero), b.add("Less", z, zero))
    return rest, b.add("And", signs, b.add("Not", b.add("Equal", rest, zero)))


@translates(*ELEMENTWISE)
def elementwise(b: TFLiteBuilder, op: TFLiteOp) -> None:
    integers = op[0].dtype.kind in "iu" and op[0].scale is None
    zero = np.zeros((), op[0].dtype if integers else np.float32)
    match op.kind, [b.real(tensor) for tensor in op.inputs]:
        case kind, operands if kind in DIRECT:
            y = b.add(DIRECT[kind], *operands)
        case kind, [x] if kind in CLIP_RANGES:
            y = b.activate(x, kind)
        case "ADD_N", operands:
            y = reduce(lambda total, x: b.add("Add", total, x), operands)
        case "FLOOR_DIV", [x, z] if not integers:  # LiteRT divides in double precision
            quotient = b.add("Div", b.cast(x, np.float64), b.cast(z, np.float64))
            y = b.cast(b.add("Floor", quotient), np.float32)
        case "FLOOR_DIV", [x, z]:
            y = b.add("Sub", b.add("Div", x, z), b.cast(_remainder(b, x, z, zero)[1], op[0].dtype))
        case "FLOOR_MOD", [x, z]:
            rest, overshot = _remainder(b, x, z, zero)
            y = b.add("Where", overshot, b.add("Add", rest, z), rest)
        case "GELU", [x]:
            y = b.add("Gelu", x, approximate="tanh" if op.option("Approximate") else "none")
        case "LEAKY_RELU", [x]:
            y = b.add("LeakyRelu", x, alpha=float(op.option("Alpha")))
        case "NOT_EQUAL", [x, z]:
            y = b.add("Not", b.add("Equal", x, z))
        case "RSQRT", [x]:
            y = b.add("Reciprocal", b.add("Sqrt", x))
        case "SQUARE", [x]:
            y = b.add("Mul", x, x)
        case "SQUARED_DIFFERENCE", [x, z]:
            difference = b.add("Sub", x, z)
            y = b.add("Mul", difference, difference)
        case _:
            raise ValueError(f"it has {len(op.inputs)} inputs")
    b.finish(op, y)


@translates("SELECT")
def select(b: TFLiteBuilder, op: TFLiteOp) -> None:
    condition = b.raw(op[0])
    if op[0].rank == 1 < op[1].rank:  # it selects whole rows
        condition = b.add("Unsqueeze", condition, int64(range(1, op[1].rank)))
    b.finish(op, b.add("Where", condition, b.real(op[1]), b.real(op[2])))


@translates("QUANTIZE", "DEQUANTIZE")
def convert(b: TFLiteBuilder, op: TFLiteOp) -> None:
    if op[0].data is not None and op[0].scale is not None and op.output.dtype == np.float32:
        b.dequantized[op.output] = op[0]  # lets a layer transpose the integers themselves
    y = op.output
    if y.dtype == np.int32 and y.scale is not None and y.zero_point is not None:
        # Everywhere else an int32 tensor is an index, whatever scale it has inherited.
        return b.store(y, b.quantize(b.real(op[0]), y.scale, y.zero_point))
    if op[0].dtype == np.int32 and op[0].scale is not None and op[0].zero_point is not None:
        real = b.dequantize(b.raw(op[0]), op[0].scale, op[0].zero_point)
        return b.finish(op, real)
    return b.finish(op, b.real(op[0]))


@translates("CAST")
def cast(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x, dtype = b.raw(op[0]), op.output.dtype
    if op[0].dtype.kind != "f" or dtype.kind not in "iu":
        return b.store(op.output, b.cast(x, dtype))
    # LiteRT saturates, and takes NaN for the largest value. Both bounds are exact as floats.
    x, limits = b.real(op[0]), np.iinfo(dtype)
    low, beyond = np.array([limits.min, limits.max + 1], np.result_type(op[0].dtype, np.float32))
    inside = b.cast(b.add("Max", x, low), dtype)
    y = b.add("Where", b.add("Less", x, beyond), inside, np.array(limits.max, dtype))
    return b.store(op.output, y)


@translates("SOFTMAX", "LOG_SOFTMAX")
def softmax(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x = b.real(op[0])
    if op.kind == "SOFTMAX" and op.option("Beta") != 1:
        x = b.add("Mul", x, np.float32(op.option("Beta")))
    b.finish(op, b.add("Softmax" if op.kind == "SOFTMAX" else "LogSoftmax", x, axis=-1))


@translates("L2_NORMALIZATION")
def l2_normalization(b: TFLiteBuilder, op: TFLiteOp) -> None:
    x = b.real(op[0])
    norm = b.add("Max", b.add("ReduceL2", x, int64([-1])), np.float32(1e-6))  # LiteRT's epsilon
    b.finish(op, b.add("Div", x, norm))


@translates(*REDUCTIONS)
def reduction(b: TFLiteBuilder, op: TFLiteOp) -> None:
    axes = b.constant(op[1]).ravel().tolist()
    axes = sorted({axis % op[0].rank if op[0].rank else axis for axis in axes})
    y = b.real(op[0])
    if axes:
        y = b.add(REDUCTIONS[op.kind], y, int64(axes), keepdims=int(op.option("KeepDims")))
    b.finish(op, y)


@translates("UNSORTED_SEGMENT_PROD")
def segment_product(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """The converter multiplies sizes with this, for an Einsum whose shapes are free."""
    x, segments = b.raw(op[0]), b.constant(op[1])
    if segments.ndim != 1:
        raise ValueError(f"its segment_ids have shape {segments.shape}; qnn reads a list")
    groups = (np.flatnonzero(segments == index) for index in range(b.constant(op[2]).item()))
    products = [b.add("ReduceProd", b.add("Gather", x, rows), int64([0])) for rows in groups]
    b.store(op.output, b.add("Concat", *products, axis=0))


def _store_indices(b: TFLiteBuilder, op: TFLiteOp, index: int, indices: str) -> None:
    tensor = op.outputs[index]
    b.store(tensor, indices if tensor.dtype == np.int64 else b.cast(indices, tensor.dtype))


@translates("ARG_MAX", "ARG_MIN")
def arg_extreme(b: TFLiteBuilder, op: TFLiteOp) -> None:
    name = "ArgMax" if op.kind == "ARG_MAX" else "ArgMin"
    _store_indices(b, op, 0, b.add(name, b.real(op[0]), axis=b.constant(op[1]).item(), keepdims=0))


@translates("TOPK_V2")
def top_k(b: TFLiteBuilder, op: TFLiteOp) -> None:
    count = b.add("Reshape", b.indices(op[1]), int64([1]))
    values, indices = b.add_many("TopK", 2, b.raw(op[0]), count)
    b.store(op.output, values)
    _store_indices(b, op, 1, indices)


@translates("WHERE")
def where(b: TFLiteBuilder, op: TFLiteOp) -> None:
    _store_indices(b, op, 0, b.transpose(b.add("NonZero", b.raw(op[0])), (1, 0)))


@translates("CUMSUM")
def cumulative_sum(b: TFLiteBuilder, op: TFLiteOp) -> None:
    flags = {name.lower(): int(op.option(name)) for name in ("Exclusive", "Reverse")}
    b.finish(op, b.add("CumSum", b.real(op[0]), b.indices(op[1]), **flags))


@translates("RFFT2D")
def rfft2d(b: TFLiteBuilder, op: TFLiteOp) -> None:
    height, width = b.constant(op[1]).tolist()
    x = b.add("Unsqueeze", b.real(op[0]), int64([-1]))
    y = b.add("DFT", x, int64(width), int64(-2), onesided=1)
    if (height, op[0].signature[-2]) != (1, 1):
        y = b.add("DFT", y, int64(height), int64(-3))
    b.store(op.output, y)


@translates("aeq.hadamard_rotation")
def hadamard_rotation(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """Transform each run of features, as Google's quantizer does in front of narrow weights."""
    size = int(op.custom("hadamard_size"))
    if size < 1 or size & (size - 1) or op[0].size(-1) % size:
        raise ValueError(f"its size, {size}, is no power of two that divides {op[0].size(-1)}")
    x = b.real(op[0])
    y, span = x, 1
    while span < size:  # the matrix is a Kronecker product of small ones
        order = min(size // span, _HADAMARD_FACTOR)
        signs = 1 - 2 * (np.bitwise_count(np.arange(order)[:, None] & np.arange(order)) & 1).astype(
            int
        )
        y = b.transpose(b.add("Reshape", y, int64([-1, order, span])), (0, 2, 1))
        y = b.transpose(b.add("Linear", y, (signs / np.sqrt(order)).astype(np.float32)), (0, 2, 1))
        span *= order
    b.finish(op, b.add("Reshape", y, b.add("Shape", x)))


@translates("COMPLEX_ABS")
def complex_abs(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.finish(op, b.add("ReduceL2", b.raw(op[0]), int64([-1]), keepdims=0))


@translates("REAL", "IMAG")
def complex_part(b: TFLiteBuilder, op: TFLiteOp) -> None:
    b.finish(op, b.add("Gather", b.raw(op[0]), int64(op.kind == "IMAG"), axis=-1))


@translates("TFLite_Detection_PostProcess")
def detection_postprocess(b: TFLiteBuilder, op: TFLiteOp) -> None:
    results = b.add_many(
        "DetectionPostProcess",
        4,
        *(b.real(op[index]) for index in range(3)),
        box_scales=tuple(op.custom(f"{part}_scale") for part in "yxhw"),
        classes=int(op.custom("num_classes")),
        max_detections=int(op.custom("max_detections")),
        classes_per_detection=int(op.custom("max_classes_per_detection")),
        detections_per_class=int(op.custom("detections_per_class", 100)),
        per_class=int(op.custom("use_regular_nms", False)),
        score_threshold=op.custom("nms_score_threshold"),
        iou_threshold=op.custom("nms_iou_threshold"),
    )
    for tensor, result in zip(op.outputs, results, strict=True):
        b.store(tensor, result)


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(b: TFLiteBuilder, op: TFLiteOp) -> None:
    if (sigma := op.optional(5)) and b.constant(sigma).any():
        raise ValueError("its soft_nms_sigma is not 0; soft suppression is unsupported")
    inputs = (b.raw(op[index]) for index in range(5))
    indices, scores, count = b.add_many("PaddedNonMaxSuppression", 3, *inputs)
    results = (indices, scores, count) if sigma else (indices, count)
    for tensor, result in zip(op.outputs, results, strict=True):
        b.store(tensor, result)
