"""Sizes that remember how they were computed, and note each decision that is made on them.

A module that reads `x.shape` gets a Size. Arithmetic gives another. A comparison, or anything
that needs a plain number, gets the example's answer and leaves a guard: a condition that the
model checks on each call. So the recording is right for all sizes that pass its guards.
"""

import math
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from qnn.errors import import_extra

torch = import_extra("torch", "torch")

ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"}
ARITHMETIC |= {"pow": "**"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in (*ARITHMETIC, *COMPARISONS, "neg", "abs")},
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sqrt": math.sqrt,
    "max": max,
    "min": min,
    "float": float,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
}
_NEUTRAL = {("add", "0"), ("mul", "1"), ("and", "True"), ("or", "False")}
_FORMATS = os.path.dirname(os.path.dirname(__file__))


class Guard(NamedTuple):
    outcome: bool
    place: str


class Guards(dict["Expression", Guard]):
    """The conditions that one run met, in order."""

    place = ""
    """Whom to blame, while it is not the module's own code that decides."""

    def __init__(self) -> None:
        self.deciders: dict[CodeType, dict[str, Any]] = {}
        """The code that met them, with its globals."""

    def note(self, condition: "Expression") -> bool:
        if not self.place and (frame := _caller(_FORMATS)):
            self.deciders[frame.f_code] = frame.f_globals
        if condition not in self:
            self[condition] = Guard(bool(condition.example), self.place or _calling_line())
        return bool(condition.example)


def _caller(*outside: str) -> Any:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(outside):
        frame = frame.f_back
    return frame


def _calling_line() -> str:
    frame = _caller(_FORMATS, torch.__path__[0] + os.sep)
    name = os.path.basename(frame.f_code.co_filename) if frame else "<"
    return "its code" if name.startswith("<") else f"{name}:{frame.f_lineno}"


@dataclass(frozen=True)
class Expression:
    """A function of sizes. The leaves are "size" (value's number, axis), "item" and "constant".

    It is also the node that PyTorch's C++ expects inside a SymInt, whence most method names.
    """

    op: str
    args: tuple[Any, ...]
    kind: type
    example: Any = field(compare=False, repr=False)
    guards: Guards | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(number: Any) -> "Expression":
        if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            number = number.node
        if isinstance(number, Expression):
            return number
        number = number.item() if isinstance(number, np.generic) else number
        return Expression("constant", (number,), type(number), number)

    @staticmethod
    def apply(op: str, *operands: Any) -> "Expression":
        args = tuple(map(Expression.of, operands))
        result = _FUNCTIONS[op](*(arg.example for arg in args))
        if op in ("max", "min", "where") and any(arg.kind is float for arg in args):
            result = float(result)  # at other sizes it may be the other operand
        if op == "where" and args[0].guards is None:
            return args[1 if args[0].example else 2]
        for neutral, other in zip(args, args[::-1], strict=True):
            if neutral.guards is None and (op, repr(neutral.example)) in _NEUTRAL:
                return other
        guards = next((arg.guards for arg in args if arg.guards is not None), None)
        if guards is None or (op in (*COMPARISONS, "sub") and args[0] == args[1]):
            return Expression.of(result)
        return Expression(op, args, type(result), result, guards)

    def leaves(self) -> Iterator["Expression"]:
        if self.op in ("size", "item"):
            yield self
        elif self.op != "constant":
            for arg in self.args:
                yield from arg.leaves()

    def decide(self, *_: Any) -> bool:
        return bool(self.example) if self.guards is None else self.guards.note(self)

    def pin(self, *_: Any) -> Any:
        """Return the example's number, and require it from now on."""
        Expression.apply("eq", self, self.example).decide()
        return self.example

    def number(self) -> Any:
        """Return what stands for this in the module's code."""
        if self.guards is None or self.kind is bool:
            return self.decide() if self.kind is bool else self.example
        return Size(self) if self.kind is int else RealSize(self)

    guard_int = guard_float = int_ = pin
    guard_bool = guard_size_oblivious = guard_or_false = guard_or_true = decide
    bool_ = expect_true = decide

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Answer the rest of what C++ asks of a node."""
        op = name.removeprefix("sym_")
        op = _CPP_NAMES.get(op, op)
        if op in _FUNCTIONS:
            return lambda *others: Expression.apply(op, self, *others)
        if name.startswith("wrap_"):
            return Expression.of
        if name not in _CPP_ANSWERS:
            raise AttributeError(name)
        return lambda *_: _CPP_ANSWERS[name](self)


_CPP_NAMES = {"int_truediv": "truediv", "float_truediv": "truediv", "int_floordiv": "floordiv"}
_CPP_NAMES |= {"float_pow": "pow", "pow_by_natural": "pow", "ite": "where"}
_CPP_ANSWERS: dict[str, Callable[[Expression], Any]] = {
    **{f"is_{k.__name__}": lambda e, k=k: e.kind is k for k in (int, float, bool)},
    **dict.fromkeys(("is_nested_int", "is_constant", "statically_known_true"), lambda e: False),
    **dict.fromkeys(("has_hint", "is_symbolic"), lambda e: True),
    **dict.fromkeys(("maybe_as_int", "constant_int", "constant_bool"), lambda e: None),
    **dict.fromkeys(("str", "_graph_repr"), lambda e: str(e.example)),
    "clone": lambda e: e,
}


_NUMPY_NAMES = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
_NUMPY_NAMES |= {"floor_divide": "floordiv", "remainder": "mod", "sqrt": "sqrt"}


def _is_array(x: Any) -> bool:
    return not isinstance(x, int | float | np.integer | np.floating)


class _Number:
    """Python's numbers in terms of an Expression; the operators are added below."""

    node: Expression

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        op = _NUMPY_NAMES.get(ufunc.__name__)
        if op and method == "__call__" and not options and not any(map(_is_array, operands)):
            return symbolic(op, *operands)
        if ufunc in (np.ceil, np.floor) and self.node.kind is float and not options:
            return symbolic("float", symbolic(ufunc.__name__, self))
        return getattr(ufunc, method)(*pinned(operands), **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass `isinstance(size, int)`, so that the module takes its usual path."""
        return self.node.kind

    def __bool__(self) -> bool:
        return Expression.apply("ne", self, 0).decide()

    def __int__(self) -> int:
        whole = self.node if self.node.kind is int else Expression.apply("trunc", self)
        return int(whole.pin())

    def __float__(self) -> float:
        return float(self.node.pin())

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return Expression.apply("round", self).number()
        return round(self.node.pin(), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __hash__(self) -> int:
        return hash(self.node.pin())

    def __repr__(self) -> str:
        return repr(self.node.pin())

    def __format__(self, style: str) -> str:
        return format(self.node.pin(), style)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.node.pin(), dtype)

    def __deepcopy__(self, _: Any) -> Any:
        return self

    def __pos__(self) -> Any:
        return self


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        numbers = not any(map(_is_array, operands))
        if numbers and op in _FUNCTIONS and op not in ("and", "or"):
            return Expression.apply(op, *operands).number()
        if not numbers and not any(isinstance(x, np.ndarray) for x in operands):
            return NotImplemented
        plain = (x.node.pin() if isinstance(x, _Number) else x for x in operands)
        return getattr(operator, f"__{op}__")(*plain)

    return method


for _op in (*ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    setattr(_Number, f"__{_op}__", _operator(_op))
    setattr(_Number, f"__r{_op}__", _operator(_op, reflected=True))
for _op in (*COMPARISONS, "neg", "abs", "floor", "ceil", "trunc", "invert"):
    setattr(_Number, f"__{_op}__", _operator(_op))
for _op in ("max", "min", "float"):
    setattr(_Number, f"__sym_{_op}__", _operator(_op))


class Size(_Number, torch.SymInt):  # type: ignore[name-defined,misc]
    """An integer that follows from the inputs' sizes."""

    def __index__(self) -> int:
        return int(self.node.pin())


class RealSize(_Number, torch.SymFloat):  # type: ignore[name-defined,misc]
    """A float that follows from the inputs' sizes."""


def is_symbolic(x: Any) -> bool:
    return isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)


def is_constant(x: Any, number: int) -> bool:
    """Compare without leaving a guard: a Size is no constant."""
    return isinstance(x, int) and not is_symbolic(x) and x == number


def symbolic(op: str, *operands: Any) -> Any:
    """Apply a function without deciding anything. A condition is returned as an Expression."""
    result = Expression.apply(op, *operands)
    return result if result.kind is bool else result.number()


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> list[int]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            result[axis] = symbolic("where", symbolic("eq", size, 1), result[axis], size)
    return result


def pinned(x: Any) -> Any:
    """Return a number, or a list or tuple of them, as the example has it."""
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(pinned, x))
    return x.node.pin() if is_symbolic(x) else x


def unchecked(x: Any) -> Any:
    """Return the example's numbers without a guard, for a caller that keeps their Expressions."""
    if isinstance(x, list | tuple):
        return [unchecked(item) for item in x]
    return x.node.example if is_symbolic(x) else x
