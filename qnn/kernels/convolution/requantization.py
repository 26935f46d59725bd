"""The biases and multipliers that turn a layer's integer sums into its result."""

from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.kernels.output import OutputRange
from qnn.runtime import native
from qnn.tensor import QTensor

FLOAT32_MAX = float(np.finfo(np.float32).max)
LARGEST_BIAS = 2.0**62
UNCLAMPED = OutputRange(0, 0, 255)


class Requantization(NamedTuple):
    """What becomes of each channel's sum; `qnn_result` in kernels/isa/tiles.h has the formulas."""

    bias: Array
    multiplier: Array
    range: OutputRange
    result: int = native.TO_BYTES


def requantization(
    input_scale: float | None,
    weight: QTensor,
    bias: QTensor | Array | None,
    output_scale: float,
    limits: OutputRange | None,
) -> Requantization:
    """Return a layer's int64 biases and float32 multipliers for one input scale.

    Without `limits` the result is floats.
    """
    ending = (UNCLAMPED, native.TO_FLOATS) if limits is None else (limits, native.TO_BYTES)
    channels = weight.shape[0]
    with np.errstate(all="ignore"):
        product = np.float32(input_scale) * np.full(channels, weight.scale, np.float32)
        multiplier = np.minimum(product / np.float32(output_scale), FLOAT32_MAX)
        if bias is None:
            return Requantization(np.zeros(channels, np.int64), multiplier, *ending)
        if isinstance(bias, QTensor):
            given = bias.values.astype(np.float64) - bias.zero_point
            real = given * bias.scale
            as_it_is = np.abs(bias.scale - product) <= 2 * np.spacing(product)
            steps = np.where(as_it_is, given, real / product)
        else:
            real, steps = bias, bias / product
        steps = np.rint(np.where(real == 0, 0, steps))
        # Beside a bias beyond int64 no sum shows in float32, so the multiplier takes the excess.
        huge = np.abs(steps) > LARGEST_BIAS
        excess = np.minimum(np.abs(real) / output_scale / LARGEST_BIAS, FLOAT32_MAX)
        multiplier = np.where(huge, excess, multiplier).astype(np.float32)
    return Requantization(
        steps.clip(-LARGEST_BIAS, LARGEST_BIAS).astype(np.int64), multiplier, *ending
    )
