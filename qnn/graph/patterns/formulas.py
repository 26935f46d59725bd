"""Activations, norms and softmax: functions of one tensor, recognized by their formulas.

From each tensor that is read twice, the nodes that depend on it alone are turned into formulas.
Order, grouping and factoring then no longer matter, so each pattern is written once.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.graph.patterns.algebra import Formula, NoFormula
from qnn.graph.patterns.finder import Finder
from qnn.operations import ELEMENTWISE, MISFITS, MOVEMENT
from qnn.shapes.geometry import normal_axes
from qnn.shapes.types import may_differ

_MOST_NODES = 48


def _erf(x: Formula) -> Formula:
    return x.through("Erf")


def _softmax(x: Formula) -> Formula:
    powers = (x - x.through("max", reduces=True)).through("Exp")
    return powers / powers.mean()


def _variance(x: Formula) -> Formula:
    return ((x - x.mean()) ** 2).mean()


_ACTIVATIONS: list[tuple[str, dict[str, Any], Callable[[Formula], Formula]]] = [
    ("Swish", {}, lambda x: x * x.through("Sigmoid")),
    ("Swish", {}, lambda x: x / (1 + (-x).through("Exp"))),
    ("Mish", {}, lambda x: x * x.through("Softplus").through("Tanh")),
    ("HardSwish", {}, lambda x: x * (x + 3).clip(0, 6) / 6),
    ("Gelu", {}, lambda x: x / 2 * (1 + _erf(x / math.sqrt(2)))),
    ("Gelu", {}, lambda x: x / 2 * (1 - _erf(-x / math.sqrt(2)))),
    (
        "Gelu",
        {"approximate": "tanh"},
        lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).through("Tanh")),
    ),
]
_NORMS: list[tuple[str, Callable[[Formula, float], Formula]]] = [
    ("LayerNormalization", lambda x, eps: (x - x.mean()) / (_variance(x) + eps) ** 0.5),
    (
        "LayerNormalization",  # mean(x * x) - mean(x) ** 2 may round below zero, so Flax clamps it.
        lambda x, eps: (x - x.mean()) / (_variance(x).through("Relu") + eps) ** 0.5,
    ),
    ("RMSNormalization", lambda x, eps: x / ((x**2).mean() + eps) ** 0.5),
]

# What a model that was saved in float16 holds of the patterns' constants.
_FROM_FLOAT16 = {
    float(np.float16(value)): value
    for value in (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1 / 6)
}

_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "Add": Formula.__add__,
    "Div": Formula.__truediv__,
    "Mul": Formula.__mul__,
    "Neg": Formula.__neg__,
    "Reciprocal": lambda x: x**-1,
    "Sqrt": lambda x: x**0.5,
    "Sub": Formula.__sub__,
}
_FUNCTIONS = ("Erf", "Exp", "Relu", "Sigmoid", "Softplus", "Tanh")
_REDUCTIONS = ("GlobalAveragePool", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_RESHAPES = ("Expand", "Reshape", "Unsqueeze")
_KNOWN = {*_ARITHMETIC, *_FUNCTIONS, *_REDUCTIONS, *_RESHAPES, "Clip", "HardSigmoid", "Max", "Pow"}


class _Match(NamedTuple):
    op: str
    attrs: dict[str, Any]
    parameters: tuple[Array, ...] = ()
    along_rows: bool = False


def find(finder: Finder) -> None:
    order = {node: index for index, node in enumerate(finder.graph.nodes)}
    taken: set[Node] = set()
    for name, readers in list(finder.consumers.items()):
        if sum(node.op in _KNOWN for node in readers) < 2 or name in finder.graph.constants:
            continue
        if finder.producers.get(name) in taken or not finder.is_float32(name):
            continue
        functions = _FunctionsOf(finder, name, order)
        for node in reversed(
            functions.nodes
        ):  # The last goes first, to take in a scale and a bias.
            if node not in taken and (match := functions.match(node)):
                inner = set(functions.before(node))
                if finder.are_private(inner, node):
                    taken |= inner
                    functions.replace(node, match)


def _is_quantized(finder: Finder, name: str) -> bool:
    """An element-wise function of quantized values is one table already, however it is spelled."""
    for _ in range(_MOST_NODES):
        node = finder.producer(name, *ELEMENTWISE, *MOVEMENT, "Concat", "MaxPool")
        sources = [x for x in node.inputs if x and x not in finder.graph.constants] if node else []
        if not sources or (node and node.op in ELEMENTWISE and len(set(sources)) > 1):
            break
        name = sources[0]
    return finder.producer(name, "DequantizeLinear") is not None


class _FunctionsOf:
    """The nodes that depend on one tensor and constants only, each with its formula."""

    def __init__(self, finder: Finder, name: str, order: dict[Node, int]) -> None:
        self._finder, self._name, self._x = finder, name, Formula.variable()
        self._shape, self._axis = finder.sizes.shape(name), -1
        """The axis along which rows run is -1 until a reduction tells it."""
        self._formulas = {name: self._x}
        self.nodes: list[Node] = []
        pending = sorted({order[node] for node in finder.consumers[name]})
        while pending and len(self.nodes) < _MOST_NODES:
            node = finder.graph.nodes[heapq.heappop(pending)]
            if node.op not in _KNOWN or node.output in self._formulas:
                continue
            try:
                self._formulas[node.output] = self._formula(node)
            except (NoFormula, *MISFITS):
                continue
            self.nodes.append(node)
            for reader in finder.consumers[node.output]:
                heapq.heappush(pending, order[reader])

    def before(self, node: Node) -> Iterator[Node]:
        needed = set(node.inputs)
        for earlier in reversed(self.nodes):
            if earlier.output in needed:
                needed.update(earlier.inputs)
                yield earlier

    def match(self, node: Node) -> _Match | None:
        formula, x = self._formulas[node.output], self._x
        if node.op not in _ARITHMETIC or self._finder.sizes.shape(node.output) != self._shape:
            return None
        if self._axis >= 0 and formula.is_like(_softmax(x) / self._count()):
            return _Match("Softmax", {"axis": self._axis})
        if self._axis >= 0 and (norm := self._match_norm(formula)):
            return norm
        for op, attrs, spelling in _ACTIVATIONS if len(formula.terms) <= 2 else ():
            if formula.is_like(spelling(x)):
                return None if _is_quantized(self._finder, self._name) else _Match(op, attrs)
        return None

    def _match_norm(self, formula: Formula) -> _Match | None:
        """Read the scale and epsilon off the term x / sqrt(...), then compare the whole."""
        for powers, scale in formula.terms.items():
            if len(powers) != 2 or powers[0] != (0, 1) or powers[1][1] != -0.5:
                continue
            under_root, bias = formula.atoms[powers[1][0]].argument, formula.terms.get((), 0.0)
            epsilon = under_root.terms.get((), 0.0) if under_root else 0.0
            count = max(np.size(scale), np.size(bias))
            count = size if isinstance(size := self._count(), int) else count if count > 1 else 0
            for op, spelling in _NORMS if count else ():
                parameters = (scale, bias) if op == "LayerNormalization" else (scale,)
                if formula.is_like(spelling(self._x, epsilon) * scale + sum(parameters[1:])):
                    vectors = tuple(np.full(count, each, np.float32) for each in parameters)
                    return _Match(op, {"epsilon": float(epsilon)}, vectors, along_rows=True)
        return None

    def replace(self, node: Node, match: _Match) -> None:
        steps, x, rank = self._finder.instead_of(node), self._name, len(self._shape or ())
        if not match.along_rows or self._axis == rank - 1:
            steps.add(
                match.op, x, *match.parameters, name=node.name, output=node.output, **match.attrs
            )
            return
        order = (*(axis for axis in range(rank) if axis != self._axis), self._axis)
        x = steps.add("Transpose", x, perm=order)
        y = steps.add(match.op, x, *match.parameters, name=node.name, **match.attrs)
        steps.add("Transpose", y, output=node.output, perm=tuple(map(order.index, range(rank))))

    def _count(self) -> Any:
        """Return the length of a row, as an atom if it is free."""
        size = (self._shape or ())[self._axis]
        return size if isinstance(size, int) else self._x.through("count", reduces=True)

    def _number(self, name: str) -> float:
        return float(self._finder.graph.constants[name].item())

    def _is_aligned(self, shape: Shape | None) -> bool:
        """Say whether a tensor has a value for each element or each row, in its right place."""
        if shape is None or self._shape is None:
            return False
        padded = (*(1 for _ in self._shape[len(shape) :]), *shape)
        return padded in (self._shape, self._of_rows())

    def _of_rows(self) -> Shape:
        return tuple(1 if axis == self._axis else n for axis, n in enumerate(self._shape or ()))

    def _operand(self, name: str, result: Shape | None) -> Formula:
        """Return an input of an element-wise node whose result has the given shape."""
        if name in self._formulas:
            shape = self._finder.sizes.shape(name)
            if shape != result and not (self._is_aligned(shape) and self._is_aligned(result)):
                raise NoFormula
            return self._formulas[name]
        value, rank = self._finder.graph.constants[name], len(result or ())
        if value.ndim > rank or not np.isfinite(value).all():
            raise NoFormula
        sizes = (*(1,) * (rank - value.ndim), *value.shape)
        if self._axis >= 0 and result == self._shape and sizes[self._axis] == value.size > 1:
            return self._x.lifted(value.astype(np.float64).ravel())
        if value.min() != value.max():
            raise NoFormula
        number = value.flat[0].item()
        return self._x.lifted(_FROM_FLOAT16.get(number, number))

    def _formula(self, node: Node) -> Formula:
        op, shape = node.op, self._finder.sizes.shape(node.output)
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*(self._operand(name, shape) for name in node.inputs))
        if op == "Max":
            bound, name = sorted(node.inputs, key=self._formulas.__contains__)
            x, floor = self._operand(name, shape), self._number(bound)
            return x if floor == -np.inf else (x - floor).through("Relu") + floor
        x = self._formulas[node.inputs[0]]
        if op in _FUNCTIONS:
            return x.through(op)
        if op in _REDUCTIONS:
            return self._reduced(node, x)
        if op in _RESHAPES:
            return self._restored(node, x)
        if op == "HardSigmoid":
            slope, offset = float(node.attrs.get("alpha", 0.2)), float(node.attrs.get("beta", 0.5))
            return (x * slope + offset).clip(0, 1)
        self._operand(node.inputs[0], shape)
        numbers = map(self._number, node.inputs[1:])
        return x.clip(*numbers) if op == "Clip" else x.__pow__(*numbers)

    def _reduced(self, node: Node, x: Formula) -> Formula:
        if self._shape is None or self._finder.sizes.shape(node.inputs[0]) != self._shape:
            raise NoFormula
        rank, constants = len(self._shape), self._finder.graph.constants
        axes = range(2, rank) if node.op == "GlobalAveragePool" else constants[node.inputs[1]]
        (axis,) = (axis for axis in normal_axes(axes, rank) if may_differ(self._shape[axis], 1))
        if self._axis not in (-1, axis):
            raise NoFormula
        self._axis = axis
        if node.op == "ReduceMax":
            return x.through("max", reduces=True)
        mean = (x * x if node.op == "ReduceSumSquare" else x).mean()
        return mean * self._count() if "Sum" in node.op else mean

    def _restored(self, node: Node, x: Formula) -> Formula:
        """A value for each row may get its axis back, and be repeated along it."""
        before, after = map(self._finder.sizes.shape, (node.inputs[0], node.output))
        if node.op == "Expand":
            fits = self._is_aligned(before) and self._is_aligned(after)
        else:
            fits = after == self._of_rows() and math.prod(before or ()) == math.prod(after or ())
        if self._axis < 0 or not fits:
            raise NoFormula
        return x
