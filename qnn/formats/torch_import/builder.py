"""What every translator shares: operands as real numbers, and sizes that follow the input's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, int64
from qnn.formats.torch_import.probing import Freedom
from qnn.formats.torch_import.tracing import Call, Value, numpy_dtype, torch
from qnn.graph.ir import Graph, Operand
from qnn.operations.dtypes import DTYPE_CODES

Translator = Callable[..., Any]
"""From a Builder and an operator's arguments, the name of its result, or a list of names."""


@dataclass(frozen=True)
class Rule:
    translate: Translator
    stored: bool = False
    """Whether the results are as PyTorch stores them; otherwise they are real numbers."""
    then: str = ""
    """A fused activation."""


RULES: dict[str, Rule] = {}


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


def array_of(tensor: Any) -> Array:
    """Copy a constant, so that the Graph does not change when the module does."""
    return np.array((tensor.int_repr() if tensor.is_quantized else tensor).detach().numpy())


class Builder:
    """Appends to a Graph. A quantized tensor is its integers there, and shapes stay PyTorch's."""

    call: Call

    def __init__(self, graph: Graph, first_input: Value, freedom: Freedom) -> None:
        self.graph, self.freedom = graph, freedom
        self.names: dict[int, str] = {}
        self._first_input = first_input
        self._constants: dict[int, tuple[Any, str]] = {}
        self._varying: dict[tuple[int, ...], set[int]] = {}

    def translate(self, index: int, call: Call) -> None:
        rule, self.call = RULES[call.op], call
        places = self.freedom.arguments.items()
        self._varying = {place[1:]: axes for place, axes in places if place[0] == index}
        results = rule.translate(self, *call.args)
        for axes in self._varying.values():  # what `sizes` did not take has become a constant
            self.freedom.axes -= axes
        results = [results] if isinstance(results, str) else results
        for value, name in zip(call.results, results, strict=False):
            name = self.add(rule.then, name) if rule.then else name
            self.names[value.number] = name if rule.stored else self.quantize(name, value)

    @property
    def op(self) -> str:
        """The operator's name, without its namespace."""
        return self.call.op.partition(".")[2]

    @property
    def result(self) -> Value:
        return self.call.results[0]

    @property
    def real_dtype(self) -> DType:
        """The type in which the operator computes."""
        return self.result.dtype if self.result.scale is None else np.dtype(np.float32)

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        return self.graph.add(op, *inputs, name=self.call.name, **attrs)

    def add_many(self, op: str, count: int, *inputs: Operand, **attrs: Any) -> list[str]:
        return list(self.graph.add_many(op, count, *inputs, name=self.call.name, **attrs))

    def cast(self, name: str, dtype: DType) -> str:
        return self.add("Cast", name, to=DTYPE_CODES[dtype])

    def raw(self, x: Any) -> str:
        """Return a tensor as PyTorch stores it."""
        if isinstance(x, Value):
            if x.number not in self.names:
                raise ValueError("it uses a side result, such as pooling indices, that qnn lacks")
            return self.names[x.number]
        if id(x) not in self._constants:
            self._constants[id(x)] = x, self.graph.constant(array_of(x))
        return self._constants[id(x)][1]

    def real(self, x: Any, dtype: DType | None = None) -> str:
        """Return the numbers that a tensor or a Python scalar stands for; None is omitted."""
        if x is None:
            return ""
        if isinstance(x, int | float):
            return self.graph.constant(np.array(x, np.float32 if dtype is None else dtype))
        if isinstance(x, Value) and x.scale is not None:
            return self.add("DequantizeLinear", self.raw(x), *_parameters(x))
        if not isinstance(x, Value) and x.is_quantized:
            return self._dequantize_constant(x)
        if dtype is not None and dtype != dtype_of(x):
            return self.cast(self.raw(x), dtype)
        return self.raw(x)

    def real_after(self, x: Any, op: str, argument: Array) -> str:
        """Reshape a tensor while it is still integers, and return its real numbers."""
        if isinstance(x, Value) and x.scale is not None:
            return self.add(
                "DequantizeLinear", self.add(op, self.raw(x), argument), *_parameters(x)
            )
        return self.add(op, self.real(x), argument)

    def scaled(self, name: str, factor: float) -> str:
        return name if factor == 1 else self.add("Mul", name, self.real(factor, self.real_dtype))

    def _dequantize_constant(self, x: Any) -> str:
        dtype = numpy_dtype(x.dtype)
        if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scale, zero_point, attrs = x.q_scale(), x.q_zero_point(), {}
        else:
            scale, zero_point = x.q_per_channel_scales(), x.q_per_channel_zero_points()
            scale, zero_point = scale.numpy(), zero_point.numpy()
            attrs = {"axis": x.q_per_channel_axis()}
        parameters = np.array(scale, np.float32), np.array(zero_point, dtype)
        return self.add("DequantizeLinear", self.raw(x), *parameters, **attrs)

    def quantize(self, name: str, like: Value) -> str:
        return name if like.scale is None else self.add("QuantizeLinear", name, *_parameters(like))

    def size(self, x: Any, axis: int) -> int:
        """Return the example's size along an axis, and fix the input axes that it follows."""
        if isinstance(x, Value):
            self.freedom.axes -= self.freedom.dimensions[x.number, axis % x.ndim]
        return int(x.shape[axis])

    def sizes(self, values: Sequence[int]) -> str:
        """Return an argument that lists sizes; those that follow the input are computed from it."""
        argument = next(i for i, other in enumerate(self.call.args) if other is values)
        followed = [self._varying.pop((argument, i), set()) for i in range(len(values))]
        sizes, x = self.graph.constant(int64(values)), self._first_input
        for axis in sorted(set().union(*followed)):
            follows = np.array([axis in axes for axes in followed])
            now = self.add("Shape", self.raw(x), start=axis, end=axis + 1)
            grown = self.add("Div", self.add("Mul", sizes, now), int64(x.shape[axis]))
            sizes = self.add("Where", follows, grown, sizes)
        return sizes


def _parameters(value: Value) -> tuple[Array, Array]:
    return np.array(value.scale, np.float32), np.array(value.zero_point, value.dtype)
