"""Expressions of sizes as shape arithmetic in the Graph, each a tensor of one element."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from qnn.arrays import DType, int64
from qnn.formats.builder import GraphBuilder
from qnn.formats.torch_import.sizes import Expression

_ALIKE = ("add", "sub", "mul", "pow", "neg", "abs", "max", "min", "and", "or", "not", "where")
_OPERATIONS = {op: op.title() for op in (*_ALIKE, "floor", "ceil", "round", "sqrt")}
_OPERATIONS |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_OPERATIONS |= {"ge": "GreaterOrEqual", "truediv": "Div", "float": "Identity", "trunc": "Identity"}


def _never_negative(e: Expression) -> bool:
    if e.op in ("add", "mul", "floordiv", "mod", "max", "min"):
        return all(map(_never_negative, e.args))
    return e.op == "size" or (e.op == "constant" and e.example >= 0)


class ShapeNodes:
    def __init__(self, builder: GraphBuilder, name_of: Callable[[int], str]) -> None:
        """`name_of` returns the tensor for the number of a Value."""
        self._builder, self._name_of = builder, name_of
        self._made: dict[Expression, str] = {}

    def vector(self, expressions: Sequence[Expression], kind: type = int) -> str:
        parts = []
        for is_constant, group in itertools.groupby(expressions, lambda e: e.op == "constant"):
            if is_constant:
                parts.append(
                    self._builder.graph.constant(np.array([e.example for e in group], kind))
                )
            else:
                parts += [self.of(e, kind) for e in group]
        if len(parts) < 2:
            return parts[0] if parts else self._builder.graph.constant(np.zeros(0, kind))
        return self._builder.add("Concat", *parts, axis=0)

    def of(self, e: Expression, kind: type | None = None) -> str:
        kind = kind or e.kind
        if e.op == "constant":
            return self._builder.graph.constant(np.array([e.example], kind))
        if e not in self._made:
            self._made[e] = self._compute(e)
        return self._made[e] if kind is e.kind else self._builder.cast(self._made[e], kind)

    def _compute(self, e: Expression) -> str:
        add = self._builder.add
        if e.op == "size":
            return add("Shape", self._name_of(e.args[0]), start=e.args[1], end=e.args[1] + 1)
        if e.op == "item":
            return add("Reshape", self._name_of(e.args[0]), int64([1]))
        if e.op == "ne":
            return add("Not", self.of(Expression.apply("eq", *e.args)))
        if e.op == "where":
            return add("Where", self.of(e.args[0]), *(self.of(x, e.kind) for x in e.args[1:]))
        kinds = {e.kind, *(x.kind for x in e.args)}
        kind = next(kind for kind in (float, int, bool) if kind in kinds)
        operands = [self.of(x, kind) for x in e.args]
        if e.op in ("floor", "ceil", "round") and kind is int:
            return operands[0]
        if e.op in ("floordiv", "mod"):
            return self._divide(e, kind, *operands)
        result = add(_OPERATIONS[e.op], *operands)
        return self._builder.cast(result, int) if (kind, e.kind) == (float, int) else result

    def _divide(self, e: Expression, kind: type, a: str, b: str) -> str:
        """Python rounds a quotient down, and ONNX an integer one towards zero."""
        add = self._builder.add
        if e.op == "floordiv" and kind is int and _never_negative(e):
            return add("Div", a, b)
        rest = floored_remainder(self._builder, a, b, np.dtype(kind))
        if e.op == "mod":
            return rest
        quotient = add("Div", add("Sub", a, rest), b)
        return quotient if kind is int else add("Round", quotient)


def floored_remainder(builder: GraphBuilder, a: str, b: str, dtype: DType) -> str:
    """Return Python's `a % b`, which ONNX has only for integers."""
    if dtype.kind != "f":
        return builder.add("Mod", a, b)
    rest = builder.add("Mod", a, b, fmod=1)
    signs = builder.add("Mul", rest, builder.add("Sign", b))
    is_opposite = builder.add("Less", signs, np.zeros((), dtype))
    return builder.add("Where", is_opposite, builder.add("Add", rest, b), rest)
