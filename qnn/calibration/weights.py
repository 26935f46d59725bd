"""A layer's int8 weights and int32 bias.

BLAS sums in another order on each CPU. In float64 that is far too little to move a rounding.
"""

import math
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.calibration.ranges import SMALLEST_SCALE
from qnn.calibration.structure import by_channel, from_filters, layer_axis, to_filters
from qnn.graph.ir import Node
from qnn.operations.convolution import window_of
from qnn.operations.windows import patches

WEIGHT_LIMIT = 127
# Leaves int32 room for the products and for the correction of the bias.
_BIAS_LIMIT = 2.0**28
# Inputs are decorrelated in blocks of this many (64 channels of a 3x3 kernel), and fewer in a
# narrow layer, so that time and memory are linear in a layer's size.
_BLOCK = 576
_BLOCK_PER_OUTPUT = 64
# Errors are passed on one by one among this many inputs, and in one product beyond.
_RUN = 32
# The mean of fewer inputs than this is mostly chance.
_FEWEST_FOR_CORRECTION = 8


class IntegerLayer(NamedTuple):
    weight: Array
    scales: Array
    """One for each output channel."""
    bias: Array
    """In real numbers."""


def scale_axis(node: Node, weight: Array) -> int:
    """Return the weight's axis of output channels: 1 if it is transposed, unless depthwise."""
    return int(node.op == "ConvTranspose" and weight.shape[:2] != (node.attrs.get("group", 1), 1))


def _weight_scales(node: Node, filters: Array, least: Array) -> Array:
    """Return a scale for each output channel that clips no weight."""
    peaks = np.maximum(filters.max((2, 3)), -filters.min((2, 3)))
    scales = np.maximum(peaks / WEIGHT_LIMIT, least.reshape(peaks.shape))
    scales[scales == 0] = scales.max() or 1
    if node.op == "ConvTranspose" and filters.shape[1:3] != (1, 1):
        scales[:] = scales.max(0)  # No axis of its weight tells the groups' outputs apart.
    return np.asarray(np.maximum(scales, SMALLEST_SCALE), np.float32).ravel()


def nearest_integers(node: Node, weight: Array) -> tuple[Array, Array]:
    """Return a weight or a table with each value rounded by itself, and the scales."""
    filters = to_filters(node, weight)
    scales = _weight_scales(node, filters, np.zeros(filters.shape[:2]))
    steps = filters / scales.reshape(len(filters), -1, 1, 1)
    return from_filters(node, np.rint(steps, out=steps).astype(np.int8), weight), scales


class LayerFit:
    """Learns how the inputs under a layer's kernel vary together, and rounds weights to suit."""

    def __init__(self, node: Node, weight: Array, bias: Array) -> None:
        self._node, self._weight, self._bias = node, weight, bias
        self._is_transposed = node.op == "ConvTranspose"
        groups, outputs, inputs, taps = to_filters(node, weight).shape
        depth = inputs if self._is_transposed else inputs * taps
        size = min(_BLOCK, _BLOCK_PER_OUTPUT * outputs)
        self._blocks = [slice(start, min(start + size, depth)) for start in range(0, depth, size)]
        self._products = [
            np.zeros((groups, *[block.stop - block.start] * 2), np.float32)
            for block in self._blocks
        ]
        self._sums = np.zeros((groups, depth))
        self._origin: Array | None = None
        """Taken off the inputs, so that float32 keeps a small variance beside a large mean."""
        self._count = 0
        self._results: dict[tuple[bytes, bool], IntegerLayer] = {}
        self._random = np.random.default_rng(0)

    def add(self, x: Array, quota: int) -> None:
        """Take up to `quota` of the kernel's positions on `x` into account."""
        if self._node.op == "Conv":
            view = patches(x, window_of(self._node, x.shape[2:], self._weight.shape[2:]))
            positions = view.shape[: x.ndim - 1]
        else:
            view = by_channel(x, layer_axis(self._node, x.ndim))
            positions = view.shape[:1]
        total = math.prod(positions)
        chosen = self._random.choice(total, min(quota, total), replace=False)
        rows = np.moveaxis(view[np.unravel_index(chosen, positions)], -1, 1)
        rows = rows.reshape(len(chosen), *self._sums.shape).swapaxes(0, 1).astype(float)
        if not len(chosen):
            return
        if self._origin is None:
            self._origin = rows.mean(1, keepdims=True)
        rows = rows - self._origin
        self._count += len(chosen)
        self._sums += rows.sum(1)
        for block, product in zip(self._blocks, self._products, strict=True):
            product += (rows[..., block].mT @ rows[..., block]).astype(np.float32)

    def integers(self, input_scale: float | None, factors: Array | None) -> IntegerLayer:
        """Round the weights, and let the bias take up the mean error that this leaves.

        The layer's input is divided by `factors`, and has `input_scale` unless each row has one.
        The bias mends only this layer's error. Matching the float network's means instead undoes
        the feedback by which a network keeps its level, and cost ResNet-50 17 dB.
        """
        node, filters = self._node, to_filters(self._node, self._weight)
        divisors = np.ones(self._sums.shape, np.float32)
        if factors is not None:
            filters = filters * factors.reshape(len(filters), 1, -1, 1)
            divisors = factors.repeat(divisors.size // factors.size).reshape(divisors.shape)
        least = np.abs(self._bias) / ((input_scale or np.inf) * _BIAS_LIMIT)
        scales = _weight_scales(node, filters, least)
        if (key := (scales.tobytes(), factors is None)) in self._results:
            return self._results[key]
        exact = filters / scales.reshape(len(filters), -1, 1, 1)
        if self._is_transposed:  # Each tap makes an output of its own from one input pixel.
            exact = exact.swapaxes(2, 3)
        rows = exact.reshape(len(exact), -1, self._sums.shape[1])
        rounded = self._round(rows, divisors)
        bias = self._bias.astype(np.float64)
        if self._origin is not None and self._count >= _FEWEST_FOR_CORRECTION:
            mean = (self._origin[:, 0] + self._sums / self._count) / divisors
            errors = np.einsum("god,gd->go", rows - rounded, mean).reshape(len(scales), -1).sum(1)
            if self._is_transposed:  # Its taps are spread over this many outputs.
                errors /= math.prod(node.attrs.get("strides", ()))
            bias += errors * scales
        rounded = rounded.reshape(exact.shape)
        filters = rounded.swapaxes(2, 3) if self._is_transposed else rounded
        self._results[key] = IntegerLayer(from_filters(node, filters, self._weight), scales, bias)
        return self._results[key]

    def _round(self, weights: Array, divisors: Array) -> Array:
        """Round (groups, outputs, depth) weights, given in steps, so that their errors cancel.

        With covariance L D L' the output's error is the sum over j of D[j] (e[j] + e[j+1:] @
        L[j+1:, j])², so going backwards each weight can absorb the errors made before it. This is
        Babai's nearest plane method, known for networks as GPTQ.
        """
        result = np.empty(weights.shape, np.int8)
        for block, product in zip(self._blocks, self._products, strict=True):
            part = divisors[:, block]
            product = product / (part[:, :, None] * part[:, None])
            feedback = self._feedback(product, self._sums[:, block] / part)
            exact = np.ascontiguousarray(weights[..., block].mT, float)
            errors = np.zeros_like(exact)
            for stop in range(exact.shape[1], 0, -_RUN):
                start = max(stop - _RUN, 0)
                aims = exact[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
                for j in reversed(range(start, stop)):
                    carried = feedback[:, j, None, j + 1 : stop] @ errors[:, j + 1 : stop]
                    rounded = np.rint(aims[:, j - start] + carried[:, 0])
                    errors[:, j] = exact[:, j] - rounded.clip(-WEIGHT_LIMIT, WEIGHT_LIMIT)
            result[..., block] = np.rint(exact - errors).mT
        return result

    def _feedback(self, product: Array, sums: Array) -> Array:
        """Return the transpose of L. The mean is left out because the bias absorbs it."""
        count, size = max(self._count, 1), sums.shape[1]
        covariance = product - sums[:, :, None] * sums[:, None] / count
        variances = covariance.diagonal(axis1=1, axis2=2).clip(0)
        energy = product.diagonal(axis1=1, axis2=2).mean(1, float, keepdims=True)
        # Few rows show correlations that are not there: shrink towards plain rounding. The
        # energy's share outweighs what float32 lost, so that the matrix is positive definite.
        shrinkage = (variances + variances.mean(1, keepdims=True)) * (0.005 + size / count / 2)
        floor = np.maximum(1e-6 * size * energy, 1e-30)
        covariance[:, range(size), range(size)] = variances + shrinkage + floor
        lower = np.linalg.cholesky(covariance)
        unit = lower / lower.diagonal(axis1=1, axis2=2)[:, None]
        return np.ascontiguousarray(unit.mT)
