"""Applying the record of its operation to a node: computing it, or preparing its steps."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.errors import ModelError
from qnn.graph.ir import Node
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.operations.record import Operation
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT16, FLOAT32

OPERATIONS: dict[str, Operation] = {}
"""The package fills it from the families, some of which evaluate nodes themselves."""

MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What NumPy and Python raise when shapes, types or attributes do not fit an operation."""

_NARROW = (FLOAT16, FLOAT32)


@functools.cache
def _counts_outputs(op: str) -> bool:
    return "num_outputs" in inspect.signature(OPERATIONS[op].reference).parameters


def keywords(node: Node) -> dict[str, Any]:
    """Return what the functions of a node's record get by keyword."""
    counted = _counts_outputs(node.op)
    return {**node.attrs, "num_outputs": len(node.outputs)} if counted else node.attrs


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _retyped(x: Array | None, old: tuple[DType, ...], new: DType) -> Array | None:
    return x.astype(new, copy=False) if x is not None and x.dtype in old else x


def _apply(node: Node, inputs: Sequence[Array | None], wide: DType) -> tuple[Any, ...]:
    operation, first = OPERATIONS[node.op], inputs[0] if inputs else None
    if operation.widens and first is not None and first.dtype in _NARROW and first.dtype != wide:
        results = _apply(node, [_retyped(x, _NARROW, wide) for x in inputs], wide)
        return tuple(_retyped(y, (wide,), first.dtype) for y in results)
    return as_tuple(operation.reference(*inputs, **keywords(node)))


def fold(node: Node, inputs: Sequence[Array | None]) -> tuple[Array, ...]:
    """Evaluate a node whose results become constants: in float64, rounded once.

    NumPy's float32 functions and products differ from one CPU to the next.
    """
    return evaluate(node, inputs, np.dtype(np.float64))


def evaluate(
    node: Node, inputs: Sequence[Array | None], wide: DType = FLOAT32
) -> tuple[Array, ...]:
    """Return one array for each of the node's outputs. Narrower floats compute as `wide`."""
    try:
        with np.errstate(all="ignore"):
            results = _apply(node, inputs, wide)
    except MISFITS as error:
        if node.op == "Require":
            raise ModelError(str(error)) from error
        shapes = ", ".join(str(value.shape) for value in inputs if value is not None)
        cause = f"unknown value {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"{node} cannot run on inputs of shape {shapes}: {cause}") from error
    if len(results) < len(node.outputs):
        raise ModelError(f"{node} names {len(node.outputs)} outputs but has {len(results)}")
    return tuple(
        np.asarray(value) if isinstance(value, np.generic) else value
        for value in results[: len(node.outputs)]
    )


def prepare(site: Site, inputs: Sequence[Input | None]) -> Native:
    """Return a node's steps: on bytes if they can be, else on floats. It may raise Unsupported."""
    operation, attrs = OPERATIONS[site.node.op], keywords(site.node)
    for index in operation.arguments if site.node.op != "If" else ():
        if index < len(inputs) and (x := inputs[index]) and not x.is_static:
            raise Unsupported(f"its input {x.name!r} depends on the data")
    try:
        if operation.integer is None:
            raise Unsupported("qnn has no kernel for it")
        if operation.supports:
            operation.supports(*inputs, **attrs)
        return operation.integer(site, *inputs, **attrs)
    except Unsupported:
        if operation.floating is None:
            raise
    native = operation.floating(
        site, *(x and (replace(x, held=None) if x.held else x) for x in inputs), **attrs
    )

    def emit(schedule: Schedule, *operands: Any) -> Any:
        count = len(native.inputs)
        views = (x and emit_dequantize(schedule, x) for x in operands[:count])
        return native.emit(schedule, *views, *operands[count:])

    return native._replace(emit=emit)
