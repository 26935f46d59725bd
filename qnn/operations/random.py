"""Noise of an input's shape. With a seed every call draws the same, and without one afresh."""

import numpy as np

from qnn.arrays import Array, DType
from qnn.operations.dtypes import DTYPES
from qnn.operations.record import family, same_shape


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))


def _result_type(x: Array, code: int) -> DType:
    if (dtype := DTYPES[code] if code else x.dtype).kind != "f":
        raise TypeError(f"it draws floats, not {dtype}")
    return dtype


def normal(
    x: Array, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return np.asarray(_generator(seed).normal(mean, scale, x.shape), _result_type(x, dtype))


def uniform(
    x: Array, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    shares = _generator(seed).random(x.shape, np.float32)  # A float64 could round up to 1.
    return np.asarray(np.asarray(shares, _result_type(x, dtype)) * (high - low) + low)


OPERATIONS = family(
    {"RandomNormalLike": normal, "RandomUniformLike": uniform},
    shapes=same_shape,
    dtypes=lambda x, dtype=0, **attrs: _result_type(x, dtype),
    widens=False,
)
