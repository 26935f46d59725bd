"""Weights: a layer's integers less their zero points, read a piece at a time."""

import math

import numpy as np

from qnn.arrays import Array
from qnn.runtime import native
from qnn.tensor import QTensor

PIECE = 1 << 19  # weights; packing holds a few arrays of this many beside its result


class Weights:
    def __init__(self, isa: native.InstructionSet, weight: QTensor, part: slice | None = None):
        """Measure an immutable weight of shape (out, *kernel, in / groups).

        With `part`, an output's weights outside that range count as 0.
        """
        self._isa, self._values, self._part = isa, weight.values, part
        self._zero_points = np.full(weight.shape[0], weight.zero_point, np.int16)
        self.shape = (weight.shape[0], math.prod(weight.shape[1:-1]), weight.shape[-1])
        count = max(PIECE // (self.shape[1] * self.shape[2]), native.CENTRED_TOGETHER)
        starts = range(0, len(self), count)
        pieces = [native.measure_weights(self.read(first, first + count)) for first in starts]
        self.sums, self.magnitudes, lows, highs = np.concatenate(pieces, axis=1)
        self.low, self.high = int(lows.min()), int(highs.max())

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def fit_bytes(self) -> bool:
        return self.low >= -128 and self.high <= 127

    def read(self, first: int, last: int) -> Array:
        """Return some outputs as contiguous (out, taps, in / groups), in int8 or int16."""
        values = self._values[first:last].reshape(-1, *self.shape[1:])
        piece = native.centre_weights(self._isa, values, self._zero_points[first:last])
        if self._part is None:
            return piece
        kept = np.zeros_like(piece)
        kept.reshape(len(piece), -1)[:, self._part] = piece.reshape(len(piece), -1)[:, self._part]
        return kept
