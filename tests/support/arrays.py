"""Seeded arrays, for tests that must run with NumPy alone."""

import numpy as np


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def bytes_(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)
