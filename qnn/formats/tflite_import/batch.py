"""Whether a model that was converted for one sample can take any number of them.

It can if each computed tensor holds its samples one after another along its first axis, and no
operator reaches across that axis. Only reshapes and slices then need another translation.

A file that declares any size free says itself what happens at other sizes, and is left as it is:
its first axis may be time, and a slice of one row there means one row.
"""

import math
from collections.abc import Iterable

from qnn.formats.tflite_import.layers import POOLS
from qnn.formats.tflite_import.maths import ELEMENTWISE, REDUCTIONS
from qnn.formats.tflite_import.movement import squeezed_axes
from qnn.formats.tflite_import.schema import Subgraph, Tensor, TFLiteOp

PER_SAMPLE = {
    *POOLS,
    *("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "Convolution2DTransposeBias"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    *("QUANTIZE", "DEQUANTIZE", "CAST", "COMPLEX_ABS", "REAL", "IMAG", "EMBEDDING_LOOKUP"),
    "LOCAL_RESPONSE_NORMALIZATION",
    # These would change the length of the first axis if they touched it.
    *("PAD", "PADV2", "MIRROR_PAD", "SLICE"),
}
AXES_INPUT = dict.fromkeys([*REDUCTIONS, "ARG_MAX", "ARG_MIN", "CUMSUM", "REVERSE_V2"], 1)
AXES_INPUT |= {"SPLIT": 0, "SPLIT_V": 2}
DATA_INPUT = {"TRANSPOSE_CONV": 2, "SPLIT": 1}


def batched_tensors(subgraph: Subgraph) -> set[Tensor]:
    """Return the tensors that grow with the batch, or none if the batch must stay as it is."""
    for tensor in subgraph.inputs:
        if tensor.rank < 2 or tensor.shape[0] != 1 or None in tensor.signature:
            return set()
    batched = set(subgraph.inputs)
    for op in subgraph.operators:
        if sources := [tensor for tensor in op.inputs if tensor in batched]:
            if not (op.outputs and _keeps_samples_apart(op, sources)):
                return set()
            batched.update(op.outputs)
    return batched


def _keeps_samples_apart(op: TFLiteOp, sources: list[Tensor]) -> bool:
    x, y = sources[0], op.output
    alone = sources == [op.optional(DATA_INPUT.get(op.kind, 0))]
    if op.kind == "RESHAPE":
        return alone and y.rank > 0 and 0 < math.prod(x.shape) == math.prod(y.shape)
    if op.kind == "FULLY_CONNECTED":
        return alone and y.rank > 1
    if any(tensor.shape[:1] != x.shape[:1] for tensor in (*sources, *op.outputs)):
        return False
    if op.kind in ELEMENTWISE or (op.kind == "BATCH_MATMUL" and y.rank > 2):
        return all(
            tensor.rank == y.rank
            if tensor in sources
            else tensor.rank < y.rank or tensor.shape[0] == 1
            for tensor in op.inputs
        )
    if op.kind in ("CONCATENATION", "PACK"):
        return sources == op.inputs and _spares_first([op.option("Axis")], y)
    return alone and _spares_first(_axes_touched(op, x), y if op.kind == "EXPAND_DIMS" else x)


def _axes_touched(op: TFLiteOp, x: Tensor) -> list[int]:
    """Return the axes of `x` that an operator acts on, and the first one if in doubt."""

    def listed(index: int) -> list[int]:
        data = op[index].data
        return [0] if data is None else list(data.ravel().tolist())

    match op.kind:
        case kind if kind in PER_SAMPLE:
            return []
        case kind if kind in AXES_INPUT:
            return listed(AXES_INPUT[kind])
        case "EXPAND_DIMS":
            return listed(1)
        case "SQUEEZE":
            return squeezed_axes(op)
        case "UNPACK" | "GATHER" if not op.option("BatchDims"):
            return [op.option("Axis")]
        case "SOFTMAX" | "LOG_SOFTMAX" | "L2_NORMALIZATION" | "TOPK_V2":
            return [-1]
        case "RFFT2D":
            return [-2, -1]
        case "TRANSPOSE":
            return [axis for axis, source in enumerate(listed(1)) if axis != source]
        case "STRIDED_SLICE":
            moved = (op.option("NewAxisMask") | op.option("ShrinkAxisMask")) & 1
            empty_ellipsis = op.option("EllipsisMask") & 1 and len(listed(3)) > x.rank
            return [0] if moved or empty_ellipsis or listed(3)[0] != 1 else []
    return [0]


def _spares_first(axes: Iterable[int], tensor: Tensor) -> bool:
    return all(axis not in (0, -tensor.rank) for axis in axes)
