"""Every operation of the Graph in NumPy, a file for each family.

An operation is a function whose positional parameters are the node's inputs, None where omitted,
and whose keywords are its attributes. It never writes to an input, and may return a view of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.graph.ir import Node
from qnn.operations import (
    attention,
    creation,
    detection,
    elementwise,
    indexing,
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


def is_true(condition: Array) -> bool:
    """Read a branch's condition, which is empty inside another branch that is not taken."""
    return bool(condition.size and condition.item())


def unguarded(node: Node) -> Node:
    """Return the node that a When node runs if its condition holds."""
    attrs = dict(node.attrs)
    return Node(attrs.pop("operation"), node.inputs[1:], node.outputs, attrs, node.name)


def when(
    condition: Array, *inputs: Array | None, operation: str, num_outputs: int = 1, **attrs: Any
) -> Any:
    if not is_true(condition):
        return (np.empty(0, np.float32),) * num_outputs
    return _apply(operation, inputs, attrs, num_outputs)


def _apply(op: str, inputs: Sequence[Array | None], attrs: dict[str, Any], outputs: int) -> Any:
    if op in ("Split", "MaxPool", "When"):
        attrs = {**attrs, "num_outputs": outputs}
    if op in _NOT_IN_FLOAT16 and inputs[0] is not None and inputs[0].dtype == np.float16:
        result = OPERATIONS[op](*(_retyped(x, np.float16, np.float32) for x in inputs), **attrs)
        return tuple(_retyped(y, np.float32, np.float16) for y in _as_tuple(result))
    return _as_tuple(OPERATIONS[op](*inputs, **attrs))


def _retyped(x: Array | None, old: type, new: type) -> Array | None:
    return x.astype(new) if x is not None and x.dtype == old else x


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "If": lambda condition, then, otherwise: then if is_true(condition) else otherwise,
    "When": when,
    **attention.OPERATIONS,
    **creation.OPERATIONS,
    **detection.OPERATIONS,
    **elementwise.OPERATIONS,
    **indexing.OPERATIONS,
    **linear.OPERATIONS,
    **movement.OPERATIONS,
    **normalization.OPERATIONS,
    **pooling.OPERATIONS,
    **quantization.OPERATIONS,
    **random.OPERATIONS,
    **recurrent.OPERATIONS,
    **reduction.OPERATIONS,
    **resize.OPERATIONS,
    **signal.OPERATIONS,
    **tflite.OPERATIONS,
}

ELEMENTWISE = frozenset(elementwise.OPERATIONS)
"""Operations that broadcast their inputs and treat all positions alike. They keep float64."""

MOVEMENT = frozenset(movement.OPERATIONS)
"""Operations that only rearrange their first input, which need not be an array: see `movement`."""

RANDOM = frozenset(random.OPERATIONS)
"""Operations that must run on every call, even where their inputs are constants or sizes."""

SHAPE_READERS = frozenset({"Shape", "Size"})
"""Operations that read their input's shape and none of its values."""

# NumPy's float16 has no BLAS and rounds every step, so these compute in float32 and round once.
_NOT_IN_FLOAT16 = {
    op
    for family in (attention, elementwise, linear, normalization, pooling, recurrent, reduction)
    for op in family.OPERATIONS
    if op != "LayerNormalization"  # It widens by itself, and its statistics stay float32.
}

MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What NumPy and Python raise when shapes, types or attributes do not fit an operation."""


def evaluate(node: Node, inputs: Sequence[Array | None]) -> tuple[Array, ...]:
    """Return one array for each of the node's outputs."""
    try:
        with np.errstate(all="ignore"):
            results = _apply(node.op, inputs, node.attrs, len(node.outputs))
    except MISFITS as error:
        shapes = ", ".join(str(value.shape) for value in inputs if value is not None)
        cause = f"unknown value {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"{node} cannot run on inputs of shape {shapes}: {cause}") from error
    if len(results) < len(node.outputs):
        raise ModelError(f"{node} names {len(node.outputs)} outputs but has {len(results)}")
    return tuple(
        np.asarray(value) if isinstance(value, np.generic) else value
        for value in results[: len(node.outputs)]
    )
