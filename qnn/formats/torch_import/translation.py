"""What every translator shares: operands as real numbers, and sizes as shape arithmetic.

A translator may treat a Size as any integer: what it decides by one becomes a guard. `sizes` and
`real` take one without fixing it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, int64
from qnn.errors import ModelError
from qnn.formats.builder import GraphBuilder, Translators
from qnn.formats.torch_import.calls import Call, Trace, Value, array_of, numpy_dtype
from qnn.formats.torch_import.shape_nodes import ShapeNodes
from qnn.formats.torch_import.sizes import Expression, is_symbolic, pinned, torch
from qnn.graph.ir import Graph, Node, Operand

Translator = Callable[..., Any]
"""From a TorchBuilder and an operator's arguments, the name of its result, or a list of names."""

_FLOAT32 = np.dtype(np.float32)
_PRODUCTS = {"Conv", "ConvTranspose", "Linear", "DynamicLinear", "MatMul", "LSTM", "GRU", "RNN"}
_HELPERS = {"QuantizeLinear", "DequantizeLinear", "Cast", "Squeeze"}


@dataclass(frozen=True)
class Rule:
    translate: Translator
    stored: bool = False
    """Whether the results are as PyTorch stores them; otherwise they are real numbers."""
    then: str = ""
    """A fused activation."""


RULES = Translators[Rule]()


def translates(names: str, stored: bool = False) -> Callable[[Translator], Translator]:
    """Register for the listed operators of "aten", or of another namespace if they name it."""

    def register(translate: Translator) -> Translator:
        for name in names.split():
            RULES[name if "." in name else f"aten.{name}"] = Rule(translate, stored)
            if name.startswith("quantized."):
                head, dynamic, tail = name.partition("_dynamic")
                RULES[f"{head}_relu{dynamic}{tail}"] = Rule(translate, stored, "Relu")
        return translate

    return register


def dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, Value) else numpy_dtype(x.dtype)


def _widened(dtype: DType) -> DType:
    """PyTorch computes float16 in float32, and rounds the result."""
    return _FLOAT32 if dtype == np.float16 else dtype


def follows_from_sizes(call: Call) -> bool:
    return bool(call.results) and call.results[0].follows_from is not None


class TorchBuilder(GraphBuilder):
    """A quantized tensor is its integers in the Graph, and shapes stay PyTorch's."""

    call: Call

    def __init__(self, trace: Trace, inputs: Sequence[str]) -> None:
        super().__init__(Graph(names=set(inputs)))
        self.trace = trace
        self.outputs = {self.graph.fresh_name(name): y for name, y in trace.outputs.items()}
        self.names = {x.number: name for x, name in zip(trace.inputs, inputs, strict=True)}
        self.sources = {y.number: call for call in trace.calls for y in call.results}
        self.shapes = ShapeNodes(self, self._name)
        self._constants: dict[int, tuple[Any, str]] = {}
        self._node_names: set[str] = set()
        for call in trace.calls:
            trace.guards.place = f"{call.op} in {call.name!r}"
            self._translate(call)

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        return self.add_many(op, 1, *inputs, **attrs)[0]

    def add_many(self, op: str, count: int, *inputs: Operand, **attrs: Any) -> tuple[str, ...]:
        hint = f"{self.label}/{op}"
        outputs = [self.graph.fresh_name(hint) for _ in range(count)]
        attrs = {key: pinned(value) for key, value in attrs.items()}
        return self.write(op, inputs, outputs, outputs[0], **attrs)

    def _translate(self, call: Call) -> None:
        start = len(self.graph.nodes)
        try:
            with self.translating(call.op, call.name):
                results = self.apply(call)
        except ModelError:
            if not follows_from_sizes(call):
                raise
            call.results[0].pin()
            with self.translating(call.op, call.name):
                results = [self.raw(y.data) for y in call.results if _is_storable(y)]
        self.names.update((y.number, name) for y, name in zip(call.results, results, strict=False))
        self._name_principal(start, call.name)

    def apply(self, call: Call) -> list[str]:
        """Add the nodes of a call, and return its results as PyTorch stores them."""
        rule, self.call = RULES[call.op], call
        results = rule.translate(self, *call.args)
        results = [results] if isinstance(results, str) else results
        if rule.then:
            results = [self.add(rule.then, name) for name in results]
        pairs = zip(results, call.results, strict=False)
        return list(results) if rule.stored else [self._stored(*pair) for pair in pairs]

    def _name_principal(self, start: int, name: str) -> None:
        """Give a call's name to the node that does its work; the others have longer ones."""
        nodes = self.graph.nodes

        def rank(index: int) -> tuple[bool, bool, int]:
            return nodes[index].op in _PRODUCTS, nodes[index].op not in _HELPERS, index

        if len(nodes) > start:
            index, unique, count = max(range(start, len(nodes)), key=rank), name, 0
            while unique in self._node_names:
                unique = f"{name}_{(count := count + 1)}"
            self._node_names.add(unique)
            nodes[index] = replace(nodes[index], name=unique)

    @property
    def op(self) -> str:
        """The operator's name, without its namespace."""
        return self.call.op.partition(".")[2]

    @property
    def result(self) -> Value:
        return self.call.results[0]

    @property
    def real_dtype(self) -> DType:
        """The type of the numbers that the result stands for."""
        return self.result.dtype if self.result.scale is None else _FLOAT32

    @property
    def working_dtype(self) -> DType:
        return _widened(self.real_dtype)

    def producer(self, name: str) -> Node | None:
        return self._producers.get(name)

    def _name(self, number: int) -> str:
        if number not in self.names:
            raise ValueError("it uses a side result, such as pooling indices, that qnn lacks")
        return self.names[number]

    def raw(self, x: Any) -> str:
        """Return a tensor as PyTorch stores it."""
        if isinstance(x, Value):
            x.dtype  # noqa: B018 (it refuses a type that qnn lacks)
            return self._name(x.number)
        if id(x) not in self._constants:
            self._constants[id(x)] = x, self.graph.constant(array_of(x))
        return self._constants[id(x)][1]

    def real(self, x: Any, dtype: DType | None = None) -> str:
        """Return the numbers that a tensor or a scalar stands for, converted as PyTorch would."""
        if x is None:
            return ""
        if isinstance(x, int | float):
            dtype = _FLOAT32 if dtype is None else dtype
            if not is_symbolic(x):
                with np.errstate(over="ignore"):
                    return self.graph.constant(np.array(x).astype(dtype).astype(_widened(dtype)))
            name = self.add("Squeeze", self.shapes.of(size := Expression.of(x)), int64([0]))
            found: DType = np.dtype(size.kind)
        elif isinstance(x, Value) and x.scale is not None:
            name, found = self.dequantize(self.raw(x), *_grid(x)), _FLOAT32
        elif not isinstance(x, Value) and x.is_quantized:
            name, found = self._dequantize_constant(x), _FLOAT32
        else:
            name, found = self.raw(x), dtype_of(x)
        if dtype is not None and dtype != found:
            name, found = self.cast(name, dtype), dtype
        return name if found == _widened(found) else self.cast(name, _FLOAT32)

    def real_after(self, x: Any, op: str, argument: Array, dtype: DType | None = None) -> str:
        """Reshape a tensor while it is still integers, and return its real numbers."""
        if isinstance(x, Value) and x.scale is not None:
            return self.dequantize(self.add(op, self.raw(x), argument), *_grid(x))
        return self.add(op, self.real(x, dtype), argument)

    def scaled(self, name: str, factor: float) -> str:
        if not is_symbolic(factor) and factor == 1:
            return name
        return self.add("Mul", name, self.real(factor, self.working_dtype))

    def _dequantize_constant(self, x: Any) -> str:
        if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return self.dequantized(x, np.array(x.q_scale()), np.array(x.q_zero_point()))
        scales, zero_points = x.q_per_channel_scales(), x.q_per_channel_zero_points()
        return self.dequantized(x, array_of(scales), array_of(zero_points), x.q_per_channel_axis())

    def dequantized(self, x: Any, scale: Array, zero_point: Array, axis: int = 0) -> str:
        """PyTorch's zero points may be fractions, or lie outside the range of the integers."""
        dtype, zero_point = dtype_of(x), np.broadcast_to(zero_point, scale.shape)
        limits = np.iinfo(dtype)
        if np.array_equal(zero_point, np.rint(zero_point).clip(limits.min, limits.max)):
            return self.dequantize(self.raw(x), scale, zero_point.astype(dtype), axis)
        along = (-1, *[1] * (x.ndim - axis % x.ndim - 1)) if scale.ndim else ()
        scale, zero_point = (v.astype(np.float32).reshape(along) for v in (scale, zero_point))
        return self.add("Mul", self.add("Sub", self.cast(self.raw(x), _FLOAT32), zero_point), scale)

    def _stored(self, name: str, like: Value) -> str:
        if like.scale is not None:
            return self.quantize(name, *_grid(like))
        return self.cast(name, like.dtype) if like.dtype == np.float16 else name

    def shape(self, x: Any) -> str:
        return self.add("Shape", self.raw(x)) if isinstance(x, Value) else self.sizes(x.shape)

    def sizes(self, values: Iterable[Any]) -> str:
        """Return a list of integers as a tensor that follows the input's sizes."""
        return self.shapes.vector([Expression.of(value) for value in values])


def _is_storable(value: Value) -> bool:
    return not value.data.is_complex()


def _grid(value: Value) -> tuple[float | None, Array]:
    return value.scale, np.array(value.zero_point, value.dtype)
