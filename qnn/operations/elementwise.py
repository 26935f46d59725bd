"""Arithmetic, comparisons and activations: all broadcast, and none depends on position."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.graph.ir import Node
from qnn.kernels.output import UNBOUNDED
from qnn.operations import floating, functions, tables
from qnn.operations.record import (
    Operation,
    Role,
    broadcast,
    broadcast_axes,
)
from qnn.operations.site import Surroundings
from qnn.runtime.sizes import least, most
from qnn.runtime.view import BOOL
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, is_known


def _check_broadcast(*inputs: Array) -> None:
    check_result_shape(np.broadcast(*inputs).shape)


# A ufunc would take a surplus input for its `out`, so each gets a signature of its own.
def _unary(function: Callable[[Array], Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    def operation(a: Array, b: Array) -> Any:
        _check_broadcast(a, b)
        return function(a, b)

    return operation


def _variadic(function: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    return lambda first, *rest: functools.reduce(_binary(function), rest, first)


def divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b  # Integers round towards zero.


def mod(a: Array, b: Array, *, fmod: int = 0) -> Any:
    return _binary(np.fmod if fmod else np.mod)(a, b)


def power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "f" and (b < 0).any():
        b = b.astype(np.float64)
    return np.power(a, b).astype(a.dtype, copy=False)


def bit_shift(a: Array, b: Array, *, direction: str) -> Any:
    return _binary({"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction])(a, b)


def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    if low is not None:
        x = np.maximum(x, low.astype(x.dtype))
    return x if high is None else np.minimum(x, high.astype(x.dtype))


def where(condition: Array, a: Array, b: Array) -> Array:
    _check_broadcast(condition, a, b)
    return np.where(condition, a, b)


def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return gamma * functions.elu(x, alpha)


def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


def softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


_UNARY: dict[str, Callable[[Array], Any]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": functions.erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "HardSwish": functions.hardswish,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": functions.sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Swish": functions.silu,
    "Tan": np.tan,
    "Tanh": np.tanh,
}

_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": power,
    "PRelu": functions.leaky_relu,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}

_REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "BitShift": bit_shift,
    "Celu": lambda x, *, alpha=1.0: np.where(x < 0, alpha * np.expm1(x / alpha), x),
    "Clip": clip,
    "Elu": lambda x, *, alpha=1.0: functions.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": functions.gelu(x, approximate),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: functions.hardsigmoid(x, alpha, beta),
    "IsInf": is_inf,
    "LeakyRelu": lambda x, *, alpha=0.01: functions.leaky_relu(x, alpha),
    "Max": _variadic(np.maximum),
    "Mean": lambda first, *rest: _variadic(np.add)(first, *rest) / (1 + len(rest)),
    "Min": _variadic(np.minimum),
    "Mod": mod,
    "Selu": selu,
    "Shrink": shrink,
    "Sum": _variadic(np.add),
    "ThresholdedRelu": lambda x, *, alpha=1.0: np.where(x > alpha, x, 0),
    "Where": where,
}


def clamp_bounds(node: Node, graph: Surroundings) -> tuple[float, float] | None:
    """Return the bounds of a node that only clamps to constants."""
    if node.op != "Clip":
        return (0.0, math.inf) if node.op == "Relu" else None
    bounds = list(UNBOUNDED)
    for side, name in enumerate(node.inputs[1:]):
        value = graph.inputs[name].value if name else np.array(bounds[side])
        if value is None or value.size != 1 or value.dtype == object:
            return None
        bounds[side] = float(value.item())
    return (bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None


def _divide_sizes(a: int, b: int) -> int:
    if is_known((a, b)):
        return -(-a // b) if (a < 0) != (b < 0) else a // b
    return a // b


def _on_each(function: Callable[[Any, Any], Any], decides: bool = True) -> Callable[..., Any]:
    """Apply a function to sizes one by one. One that `decides` has no answer for unknown ones."""

    def checked(a: Any, b: Any) -> Any:
        if decides and not is_known((a, b)):
            raise LookupError("a size is unknown")
        return function(a, b)

    return lambda *inputs: functools.reduce(np.frompyfunc(checked, 2, 1), inputs)


def _promoted(*inputs: TensorType, **attrs: Any) -> DType:
    return np.result_type(*(x.dtype for x in inputs))


_TESTS = {
    "And": lambda a, b: bool(a and b),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Or": lambda a, b: bool(a or b),
    "Xor": lambda a, b: bool(a) != bool(b),
}
_PARTICULARS: dict[str, dict[str, Any]] = {
    **{op: {"dtypes": (BOOL,), "on_sizes": _on_each(test)} for op, test in _TESTS.items()},
    **{
        op: {
            "dtypes": _promoted,
            "role": Role.ARITHMETIC,
            "on_sizes": _BINARY[op],
            "integer": tables.prepare_arithmetic,
        }
        for op in ("Add", "Mul", "Sub")
    },
    # One step of their input, near zero, spans most of their result.
    **{op: {"role": Role.PRECISE} for op in ("Log", "Log1p", "Reciprocal", "Sqrt")},
    "Clip": {"commutes_with_rounding": True},
    "Div": {
        "dtypes": _promoted,
        "on_sizes": _on_each(_divide_sizes, decides=False),
        "integer": tables.prepare_with_real_constant,
    },
    "IsInf": {"dtypes": (BOOL,)},
    "IsNaN": {"dtypes": (BOOL,)},
    "LeakyRelu": {"commutes_with_scaling": True},
    "Max": {"dtypes": _promoted, "on_sizes": _on_each(most)},
    "Min": {"dtypes": _promoted, "on_sizes": _on_each(least)},
    "Neg": {"on_sizes": np.negative},
    "Not": {"dtypes": (BOOL,), "on_sizes": lambda x: 1 - x},
    "PRelu": {
        "role": Role.ARITHMETIC,
        "commutes_with_scaling": True,
        "integer": tables.prepare_prelu,
    },
    "Relu": {"commutes_with_rounding": True, "commutes_with_scaling": True},
    "Where": {
        "role": Role.PRECISE,
        "dtypes": lambda condition, a, b: _promoted(a, b),
        "on_sizes": lambda condition, a, b: np.where(condition.astype(bool), a, b),
    },
}
_SHARED: dict[str, Any] = {
    "shapes": broadcast,
    "axes": broadcast_axes,
    "role": Role.TABLE,
    "integer": tables.prepare_table,
}
_ROUNDED_ONCE = {*_TESTS, "Add", "Div", "Mul", "Neg", "Sqrt", "Sub", "Where"}
OPERATIONS = {
    op: Operation(
        reference,
        widens=op not in _ROUNDED_ONCE,
        floating=floating.ELEMENTWISE.get(op),
        **_SHARED | _PARTICULARS.get(op, {}),
    )
    for op, reference in _REFERENCES.items()
}
