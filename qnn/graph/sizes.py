"""The types and shapes of tensors, with free sizes as symbols, without running the graph.

Exporters compute a Reshape's target from other tensors' shapes. Following that arithmetic tells
that, say, (batch, length, 384) becomes (batch, length, 12, 32), whatever the batch and the length.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.graph.ir import Graph, Node
from qnn.operations import ELEMENTWISE, MISFITS, RANDOM, evaluate, normalization, pooling
from qnn.operations.dtypes import DTYPES
from qnn.shapes import geometry
from qnn.shapes.geometry import normal_axes, normal_axis

_LONGEST_VALUE = 16  # Longer tensors are data, not shapes.
_MOST_SYMBOLS = 16
_ENDLESS = 2**31 - 1  # Exporters end a Slice here or later to take all that there is.


@dataclass(frozen=True)
class Free:
    """A size that is a number times a product of unknown sizes."""

    factor: int
    symbols: tuple[int, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, symbols = _parts(other)
        return _size(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__


Size = int | Free
Dims = tuple[Size, ...]


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Free) else (int(size), ())


def _size(factor: int, symbols: Iterable[int]) -> Size:
    symbols = tuple(sorted(symbols))
    if len(symbols) > _MOST_SYMBOLS or abs(factor) >> 63:
        raise OverflowError("no tensor has such a size")
    return Free(factor, symbols) if symbols and factor else factor


def product(sizes: Iterable[Any]) -> Size:
    result: Size = math.prod(sizes)
    return result


def quotient(whole: Size, part: Size) -> Size | None:
    """Return whole / part, if that is a whole number at all sizes."""
    (a, above), (b, below) = _parts(whole), _parts(part)
    if not b or a % b or (below and Counter(below) - Counter(above)):
        return None
    return _size(a // b, (Counter(above) - Counter(below)).elements() if below else above)


_KEEP_SHAPE = {
    *normalization.OPERATIONS,
    *("Cast", "CastLike", "CumSum", "Identity", "RotaryEmbedding", "Trilu"),
    *RANDOM,
    *("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"),
    *("ScatterElements", "ScatterND"),
}
_KEEP_RANK = {"ConvTranspose", "DepthToSpace", "Pad", "Resize", "SpaceToDepth", "Tile"}
_MOVE_VALUES = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
_TESTS = {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
_RESULT_TYPES = {
    **dict.fromkeys(_TESTS, np.bool_),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), np.int64),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), np.int32),
    "DynamicQuantizeLinear": np.uint8,
}
_TYPED_BY_SECOND = {"CastLike", "ConstantOfShape", "DequantizeLinear", "If", "Where"}
_TYPED_BY_FIRST = {
    *ELEMENTWISE,
    *_KEEP_SHAPE,
    *_KEEP_RANK,
    *_MOVE_VALUES,
    *pooling.OPERATIONS,
    *("Attention", "Conv", "DynamicLinear", "Einsum", "Gemm", "GRU", "Linear", "LSTM", "MatMul"),
    *("Expand", "Flatten", "GatherElements", "GatherND", "Range", "Transpose"),
} - {"QuantizeLinear"}


class Sizes:
    """Answers for a graph that may still be growing, visiting each node once. None is unknown.

    Two free sizes that are broadcast against each other count as equal.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._visited, self._symbols = graph, 0, itertools.count()
        self._solved: dict[int, Size] = {}
        self._values: dict[str, Array] = {}
        self._dtypes: dict[str, DType | None] = {info.name: info.dtype for info in graph.inputs}
        self._named = defaultdict[object, Size](self._new)
        self._shapes = {
            info.name: tuple(self._declared(size, info.shape) for size in info.shape)
            for info in graph.inputs
            if info.shape is not None
        }
        # What a branch that is not taken would need of its sizes need not hold.
        self._learns = all(node.op != "If" for node in graph.nodes)

    def dtype(self, name: str) -> DType | None:
        self._visit()
        return self._dtype(name)

    def shape(self, name: str) -> Dims | None:
        self._visit()
        try:
            return self._shape(name)
        except MISFITS:
            return None

    def rank(self, name: str) -> int | None:
        return None if (shape := self.shape(name)) is None else len(shape)

    def fixed(self, name: str) -> Array | None:
        """Return a constant, or the result of arithmetic on sizes that are not free."""
        self._visit()
        if name not in self._values:
            return self._graph.constants.get(name)
        value = self._value(name)
        is_free = any(isinstance(size, Free) for size in value.flat)
        return None if is_free else value.astype(self._dtypes[name])

    # The methods below raise one of MISFITS where they do not know.

    def _visit(self) -> None:
        for node in self._graph.nodes[self._visited :]:
            for infer in (self._infer_dtype, self._infer_shapes, self._infer_values):
                try:
                    infer(node)
                except MISFITS:
                    continue
        self._visited = len(self._graph.nodes)

    def _new(self) -> Size:
        return Free(1, (next(self._symbols),))

    def _declared(self, size: int | str | None, shape: tuple[object, ...]) -> Size:
        """Sizes of one name are equal, unless the name is a placeholder for any size."""
        if isinstance(size, int):
            return size
        is_name = size and size[0].isalpha() and shape.count(size) == 1
        return self._named[size] if is_name else self._new()

    def _resolved(self, size: Size) -> Size:
        while isinstance(size, Free) and not self._solved.keys().isdisjoint(size.symbols):
            size = size.factor * product(self._solved.get(s, Free(1, (s,))) for s in size.symbols)
        return size

    def _equate(self, a: Size, b: Size) -> None:
        (p, first), (q, second) = _parts(self._resolved(a)), _parts(self._resolved(b))
        if first == second or not self._learns:
            return
        left, right = Counter(first) - Counter(second), Counter(second) - Counter(first)
        for lone, factor, other in ((right, q, (p, left)), (left, p, (q, right))):
            value = quotient(_size(other[0], other[1].elements()), factor)
            if lone.total() == 1 and value is not None:
                self._solved[next(iter(lone))] = value
                return

    def _dtype(self, name: str) -> DType | None:
        constant = self._graph.constants.get(name)
        return self._dtypes.get(name) if constant is None else constant.dtype

    def _has_shape(self, name: str) -> bool:
        return name in self._shapes or name in self._graph.constants

    def _shape(self, name: str) -> Dims:
        constant = self._graph.constants.get(name)
        return (
            tuple(map(self._resolved, self._shapes[name])) if constant is None else constant.shape
        )

    def _value(self, name: str) -> Array:
        """Return a short tensor of sizes, as objects."""
        if (constant := self._graph.constants.get(name)) is None:
            value = self._values[name]
            return np.array([*map(self._resolved, value.flat)], object).reshape(value.shape)
        if constant.size > _LONGEST_VALUE or constant.dtype.kind == "f":
            raise LookupError(name)
        return constant.astype(object)

    def _integers(self, name: str) -> Array | None:
        return self._value(name).astype(np.int64) if name else None

    def _infer_dtype(self, node: Node) -> None:
        if node.op == "DynamicQuantizeLinear":
            self._dtypes.update(dict.fromkeys(node.outputs[1:2], np.dtype(np.float32)))
        if (
            code := node.attrs.get("to")
            or node.attrs.get("output_dtype")
            or node.attrs.get("dtype")
        ):
            self._dtypes[node.output] = DTYPES[code]
        elif node.op in _RESULT_TYPES:
            self._dtypes[node.output] = np.dtype(_RESULT_TYPES[node.op])
        elif node.op in _TYPED_BY_SECOND:
            self._dtypes[node.output] = self._dtype(node.input(1))
        elif node.op in _TYPED_BY_FIRST or node.op.startswith("Reduce"):
            typed = node.outputs if node.op == "Split" else node.outputs[:1]
            self._dtypes.update(dict.fromkeys(typed, self._dtype(node.inputs[0])))

    def _infer_values(self, node: Node) -> None:
        op, results = node.op, tuple[Any, ...]()
        if op == "Shape":
            shape = self._shape(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")]
            results = (np.array(shape, object),)
        elif (dtype := self._dtypes[node.output]) is None or dtype.kind not in "ib":
            return
        elif op == "Cast" and dtype.itemsize >= 4:
            results = (self._value(node.inputs[0]) * 1,)
        elif op in ("Concat", "Mul"):
            results = evaluate(node, [*map(self._value, node.inputs)])
        elif op in _MOVE_VALUES or op == "ReduceProd":
            results = evaluate(
                node, [self._value(node.inputs[0]), *map(self._integers, node.inputs[1:])]
            )
        elif op == "Div":
            results = (np.frompyfunc(quotient, 2, 1)(*map(self._value, node.inputs)),)
        elif op in ("ConstantOfShape", "Equal", "Where"):  # PyTorch's way to resolve -1 in expand
            operands = [*map(self._value, node.inputs)]
            if op == "ConstantOfShape" and product(operands[0]) not in range(_LONGEST_VALUE):
                return
            if op != "Equal" or (operands[1] == -1).all():
                results = evaluate(node, operands)
        for name, result in zip(node.outputs, results, strict=False):
            value = np.asarray(result, object)
            if value.size <= _LONGEST_VALUE and None not in value.flat:
                self._values[name] = value

    def _infer_shapes(self, node: Node) -> None:
        if node.op == "DynamicQuantizeLinear":
            self._shapes.update(dict.fromkeys(node.outputs[1:], ()))
        if node.op != "Split":
            self._shapes[node.output] = self._result_shape(node)
            return
        x = self._shape(node.inputs[0])
        axis = normal_axis(node.attrs.get("axis", 0), len(x))
        parts: Any = self._value(node.inputs[1]) if node.input(1) else None
        if parts is None:
            parts = [quotient(x[axis], len(node.outputs)) or self._new() for _ in node.outputs]
        for name, part in zip(node.outputs, parts, strict=True):
            self._shapes[name] = (*x[:axis], part, *x[axis + 1 :])

    def _broadcast(self, *shapes: Dims) -> Dims:
        result = []
        for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
            sizes = [size for size in column if size != 1] or [1]
            known = [size for size in sizes if isinstance(size, int)]
            for size in [] if known else sizes[1:]:
                self._equate(sizes[0], size)
            result.append((known or sizes)[0])
        return tuple(result[::-1])

    def _target(self, name: str) -> list[Size]:
        """Return the sizes that a tensor lists. At least their count must be known."""
        if name in self._values or name in self._graph.constants:
            return list(self._value(name))
        (count,) = self._shape(name)
        if count not in range(_LONGEST_VALUE):
            raise LookupError(name)
        return [self._new() for _ in range(_parts(count)[0])]

    def _reshaped(self, node: Node) -> Dims:
        target, name = self._target(node.inputs[1]), node.inputs[0]
        if not self._has_shape(name):
            return tuple(self._new() if size in (0, -1) else size for size in target)
        x, copies = self._shape(name), not node.attrs.get("allowzero")
        target = [x[axis] if size == 0 and copies else size for axis, size in enumerate(target)]
        if -1 in target:
            rest = quotient(product(x), -1 * product(target))
            target[target.index(-1)] = self._new() if rest is None else rest
        self._equate(product(x), product(target))
        return tuple(target)

    def _sliced(self, node: Node, x: Dims) -> Dims:
        result, axes = list(x), self._integers(node.input(3))
        count = _parts(product(self._shape(node.inputs[1])))[0]
        for index, axis in enumerate(normal_axes(range(count) if axes is None else axes, len(x))):
            size, result[axis] = x[axis], self._new()
            try:
                names = node.input(1), node.input(2), node.input(4)
                start, end, step = (self._value(name)[index] if name else 1 for name in names)
                if (start, step) == (0, 1) and (end == size or end >= _ENDLESS):
                    result[axis] = size
                elif isinstance(size, int):
                    result[axis] = len(range(size)[max(start, -size) : end : step])
                elif (start, end, step) == (0, 1, 1):
                    result[axis] = 1
            except MISFITS:
                continue
        return tuple(result)

    def _windowed(self, node: Node, x: Dims) -> Dims:
        attrs, channels = node.attrs, x[1]
        if node.op in ("Conv", "ConvInteger"):
            channels, _, *kernel = self._shape(node.inputs[1])
            attrs = {**attrs, "kernel_shape": kernel}
        if node.op.startswith("Global"):
            return (*x[:2], *(1 for _ in x[2:]))
        try:
            keys = "kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode"
            sizes: Any = x[2:]
            window = geometry.sliding_window(sizes, **{k: attrs[k] for k in keys if k in attrs})
        except MISFITS:
            return (x[0], channels, *(self._new() for _ in x[2:]))
        return (x[0], channels, *window.output)

    def _result_shape(self, node: Node) -> Dims:
        op, attrs, second = node.op, node.attrs, node.input(1)
        if op in ELEMENTWISE:
            return self._broadcast(*map(self._shape, filter(None, node.inputs)))
        if op == "Reshape":
            return self._reshaped(node)
        if op == "ConstantOfShape":
            return tuple(self._target(node.inputs[0]))
        if op == "Range":
            return (self._new(),)
        if op == "Transpose" and not self._has_shape(node.inputs[0]):
            return tuple(self._new() for _ in attrs["perm"])
        x = self._shape(node.inputs[0])
        if op in _KEEP_SHAPE:
            return x
        if op in _KEEP_RANK or op == "MaxUnpool":
            return tuple(self._new() for _ in x)
        if op in pooling.OPERATIONS or op in ("Conv", "ConvInteger"):
            return self._windowed(node, x)
        if op.startswith("Reduce") or op == "Squeeze":
            axes = normal_axes(self._integers(second), len(x))
            if not axes or (op == "Squeeze" and not second and set(x) - {1}):
                raise LookupError(op)
            kept = attrs.get("keepdims", op != "Squeeze")
            return tuple(
                1 if i in axes else size for i, size in enumerate(x) if kept or i not in axes
            )
        match op:
            case "Shape":
                return (len(x[attrs.get("start") : attrs.get("end")]),)
            case "Transpose":
                return tuple(x[axis] for axis in attrs.get("perm", range(len(x))[::-1]))
            case "Flatten":
                return product(x[: attrs.get("axis", 1)]), product(x[attrs.get("axis", 1) :])
            case "Unsqueeze":
                added, rest = self._value(second), iter(x)
                axes = normal_axes(added, rank := len(x) + added.size)
                return tuple([1 if axis in axes else next(rest) for axis in range(rank)])
            case "Slice":
                return self._sliced(node, x)
            case "Expand":
                return self._broadcast(tuple(self._target(second)), x)
            case "Concat":
                axis, shapes = normal_axis(attrs["axis"], len(x)), [*map(self._shape, node.inputs)]
                parts: Any = [shape[axis] for shape in shapes]
                total = self._new() if Free in map(type, parts) else sum(parts)
                return self._broadcast(*((*s[:axis], total, *s[axis + 1 :]) for s in shapes))
            case "Gather":
                axis = normal_axis(attrs.get("axis", 0), len(x))
                return (*x[:axis], *self._shape(second), *x[axis + 1 :])
            case "GatherElements":
                return self._shape(second)
            case "GatherND":
                *outer, depth = self._shape(second)
                return (*outer, *x[attrs.get("batch_dims", 0) + depth :])
            case "Linear" | "DynamicLinear":
                return (*x[:-1], self._shape(second)[0])
            case "Gemm":
                return x[attrs.get("transA", 0)], self._shape(second)[1 - attrs.get("transB", 0)]
            case "MatMul" | "MatMulInteger":
                y = self._shape(second)
                return (*self._broadcast(x[:-2], y[:-2]), *x[-2:-1], *y[1:][-1:])
            case "Attention":
                width = self._shape(node.inputs[2])[-1] * attrs.get("q_num_heads", 1)
                return (*x[:-1], quotient(width, attrs.get("kv_num_heads", 1)) or self._new())
        raise LookupError(op)
