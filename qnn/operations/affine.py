"""Recognizing nodes that scale and shift each channel, which a layer before them can take over."""

from collections.abc import Callable

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import Node

AFFINE = ("BatchNormalization", "Add", "Sub", "Mul", "Div")


def as_affine(
    node: Node, x: str, constant_of: Callable[[str], Array | None], axis: int, rank: int
) -> tuple[Array, Array] | None:
    """Return the factor and the offset of a node that is `x * factor + offset` along `axis`."""
    others = [constant_of(name) for name in node.inputs if name != x]
    constants = [value.astype(np.float64) for value in others if value is not None]
    if node.op not in AFFINE or len(constants) != len(node.inputs) - 1:
        return None
    if not all(np.isfinite(c).all() and c.ndim <= rank for c in constants):
        return None
    first = node.inputs[0] == x
    if node.op == "BatchNormalization":
        if axis != 1 or not first or any(c.shape != (constants[0].size,) for c in constants):
            return None
        scale, bias, mean, variance = constants
        factor = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return factor, bias - mean * factor
    (constant,) = constants
    if constant.size != ((1,) * (rank - constant.ndim) + constant.shape)[axis]:
        return None
    values, one, zero = constant.ravel(), np.ones(1), np.zeros(1)
    if node.op == "Div":
        return (1 / values, zero) if first and values.all() else None
    if node.op == "Sub":
        return (one, -values) if first else (-one, values)
    return (one, values) if node.op == "Add" else (values, zero)
