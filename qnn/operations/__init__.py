"""Every operation of the Graph: one record each, in the file of its family. See record.py."""

from qnn.operations import (
    attention,
    control,
    convolution,
    creation,
    detection,
    dynamic,
    elementwise,
    frames,
    indexing,
    joining,
    linear,
    movement,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    signal,
    tflite,
)
from qnn.operations.evaluation import MISFITS, OPERATIONS, evaluate, fold

__all__ = [
    "CONVERSIONS",
    "ELEMENTWISE",
    "MISFITS",
    "MOVEMENT",
    "OPERATIONS",
    "RANDOM",
    "RESHAPES",
    "SHAPE_READERS",
    "evaluate",
    "fold",
]

for _family in (
    attention,
    control,
    convolution,
    creation,
    detection,
    dynamic,
    elementwise,
    frames,
    indexing,
    joining,
    linear,
    movement,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    signal,
    tflite,
):
    OPERATIONS.update(_family.OPERATIONS)

ELEMENTWISE = frozenset(elementwise.OPERATIONS)
"""Operations that broadcast their inputs and treat all positions alike. They keep float64."""

MOVEMENT = frozenset(movement.OPERATIONS)
"""Operations that only rearrange their first input, which need not be an array: see `movement`."""

RANDOM = frozenset(random.OPERATIONS)
"""Operations that must run on every call, even where their inputs are constants or sizes."""

SHAPE_READERS = frozenset({"Shape", "Size"})
"""Operations that read their input's shape and none of its values."""

CONVERSIONS = frozenset(quantization.OPERATIONS)
"""QuantizeLinear and DequantizeLinear."""

RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
"""The movements that keep the order of the elements."""
