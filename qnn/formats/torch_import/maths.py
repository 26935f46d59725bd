"""Element-wise operators and reductions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.torch_import.calls import numpy_dtype
from qnn.formats.torch_import.masks import is_all_true, ramp_of
from qnn.formats.torch_import.shape_nodes import floored_remainder
from qnn.formats.torch_import.sizes import is_constant, pinned, torch, unchecked
from qnn.formats.torch_import.translation import TorchBuilder, dtype_of, translates

ALIKE = "abs atan ceil cos erf exp expm1 floor log log1p mish neg reciprocal relu round sigmoid"
ALIKE += " acos acosh asin asinh atanh cosh sign sin sinh sqrt tan tanh"
UNARY = {name: name.capitalize() for name in ALIKE.split()}
UNARY |= {"hardswish": "HardSwish", "silu": "Swish"}
BINARY = {"maximum": "Max", "minimum": "Min", "pow": "Pow"}
PREDICATES = {"isnan": "IsNaN", "isinf": "IsInf"}
COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "gt": "Greater"}
COMPARISONS |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}
REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "amax": "ReduceMax", "amin": "ReduceMin"}
REDUCTIONS |= {"prod": "ReduceProd", "logsumexp": "ReduceLogSumExp"}


@translates(" ".join(UNARY) + " quantized.hardswish quantized.sigmoid")
def unary(b: TorchBuilder, x: Any, *options: Any) -> str:
    if b.op == "round" and any(options):
        raise ValueError(f"it rounds to {options[0]} decimals; qnn supports 0")
    if b.op in ("ceil", "floor", "round") and b.real_dtype.kind != "f":
        return b.raw(x)
    return b.add(UNARY[b.op], b.real(x, b.real_dtype))


@translates("log2 log10")
def logarithm(b: TorchBuilder, x: Any) -> str:
    return b.scaled(b.add("Log", b.real(x, b.real_dtype)), 1 / math.log(int(b.op[3:])))


@translates("glu")
def gated(b: TorchBuilder, x: Any, axis: int) -> str:
    values, gates = b.add_many("Split", 2, b.real(x), axis=axis, num_outputs=2)
    return b.add("Mul", values, b.add("Sigmoid", gates))


@translates("rsqrt")
def rsqrt(b: TorchBuilder, x: Any) -> str:
    return b.add("Reciprocal", b.add("Sqrt", b.real(x, b.real_dtype)))


@translates("hardsigmoid")
def hardsigmoid(b: TorchBuilder, x: Any) -> str:
    return b.add("HardSigmoid", b.real(x), alpha=1 / 6, beta=0.5)


@translates("gelu")
def gelu(b: TorchBuilder, x: Any, approximate: str) -> str:
    return b.add("Gelu", b.real(x), approximate=approximate)


@translates("leaky_relu quantized.leaky_relu")
def leaky_relu(b: TorchBuilder, x: Any, slope: float, *_: Any) -> str:
    return b.add("LeakyRelu", b.real(x), alpha=float(slope))


@translates("elu quantized.elu")
def elu(b: TorchBuilder, x: Any, *args: Any) -> str:
    alpha, scale, input_scale = args[-3:]
    if input_scale != 1:
        raise ValueError(f"its input_scale is {input_scale}; qnn supports 1")
    return b.scaled(b.add("Elu", b.real(x), alpha=float(alpha)), scale)


@translates("celu quantized.celu")
def celu(b: TorchBuilder, x: Any, *args: Any) -> str:
    return b.add("Celu", b.real(x), alpha=float(args[-1]))


@translates("softplus")
def softplus(b: TorchBuilder, x: Any, beta: float, threshold: float) -> str:
    source = b.real(x)
    scaled = b.scaled(source, beta)
    linear = b.add("Greater", scaled, b.real(threshold, b.real_dtype))
    return b.add("Where", linear, source, b.scaled(b.add("Softplus", scaled), 1 / beta))


@translates("clamp hardtanh clamp_min quantized.clamp")
def clamp(b: TorchBuilder, *operands: Any) -> str:
    return b.add("Clip", *(b.real(x, b.real_dtype) for x in operands))


@translates("clamp_max")
def clamp_max(b: TorchBuilder, x: Any, high: Any) -> Any:
    return clamp(b, x, None, high)


@translates("relu6 quantized.relu6")
def relu6(b: TorchBuilder, x: Any, *_: Any) -> Any:
    return clamp(b, x, 0, 6)


@translates("threshold quantized.threshold")
def threshold(b: TorchBuilder, *operands: Any) -> str:
    x, limit, value = (b.real(x, b.real_dtype) for x in operands)
    return b.add("Where", b.add("Greater", x, limit), x, value)


@translates("add sub rsub")
def add(b: TorchBuilder, x: Any, y: Any, alpha: float) -> str:
    first, second = (b.real(v, b.real_dtype) for v in ((y, x) if b.op == "rsub" else (x, y)))
    if b.real_dtype.kind == "b":
        return b.add("Or", first, second) if alpha else first
    return b.add("Add" if b.op == "add" else "Sub", first, b.scaled(second, alpha))


def _factor(b: TorchBuilder, x: Any) -> str:
    """A scalar that multiplies or divides float16 is not rounded to it."""
    return b.real(x, b.real_dtype if getattr(x, "ndim", 0) else b.working_dtype)


@translates("mul quantized.add quantized.mul quantized.add_scalar quantized.mul_scalar")
def add_or_multiply(b: TorchBuilder, x: Any, y: Any, *_: Any) -> str:
    op = "And" if b.real_dtype.kind == "b" else b.op[:3].title()
    return b.add(op, b.real(x, b.real_dtype), _factor(b, y))


@translates("div floor_divide")
def divide(b: TorchBuilder, x: Any, y: Any, rounding: str | None = None) -> str:
    rounding = "floor" if b.op == "floor_divide" else rounding
    dividend, divisor = b.real(x, b.real_dtype), _factor(b, y)
    is_float = b.real_dtype.kind == "f"
    if rounding == "floor":  # from the exact remainder, so that 1 // 0.1 is 9
        multiple = b.add("Sub", dividend, floored_remainder(b, dividend, divisor, b.working_dtype))
        quotient = b.add("Div", multiple, divisor)
        return b.add("Round", quotient) if is_float else quotient
    quotient = b.add("Div", dividend, divisor)
    if rounding and is_float:
        return b.add("Mul", b.add("Sign", quotient), b.add("Floor", b.add("Abs", quotient)))
    return quotient


@translates("remainder fmod")
def remainder(b: TorchBuilder, x: Any, y: Any) -> str:
    operands = b.real(x, b.real_dtype), b.real(y, b.real_dtype)
    if b.op == "fmod":
        return b.add("Mod", *operands, fmod=1)
    return floored_remainder(b, *operands, b.working_dtype)


@translates(" ".join(BINARY))
def binary(b: TorchBuilder, x: Any, y: Any) -> str:
    return b.add(BINARY[b.op], b.real(x, b.real_dtype), b.real(y, b.real_dtype))


def _common_dtype(*operands: Any) -> Any:
    """Return the type in which PyTorch compares; a scalar counts for less than a tensor."""
    stand_ins = []
    for x in operands:
        if not isinstance(x, int | float):
            x = torch.from_numpy(np.zeros([1][: x.ndim], dtype_of(x)))
        stand_ins.append(unchecked(x))
    is_quantized = any(getattr(x, "scale", None) or getattr(x, "is_quantized", 0) for x in operands)
    return np.dtype(np.float32) if is_quantized else numpy_dtype(torch.result_type(*stand_ins))


def _truth(b: TorchBuilder, name: str) -> str:
    """In place, a predicate keeps the type of its operand."""
    return name if b.result.dtype == bool else b.cast(name, b.result.dtype)


@translates(" ".join(COMPARISONS), stored=True)
def compare(b: TorchBuilder, x: Any, y: Any) -> str:
    if b.op == "ge" and is_constant(y, 0) and ramp_of(b, x):
        return _truth(b, b.add("Expand", np.True_, b.shape(x)))
    dtype = _common_dtype(x, y)
    result = b.add(COMPARISONS[b.op], b.real(x, dtype), b.real(y, dtype))
    return _truth(b, b.add("Not", result) if b.op == "ne" else result)


@translates("logical_not logical_and logical_or logical_xor", stored=True)
def logical(b: TorchBuilder, *operands: Any) -> str:
    op = b.op.removeprefix("logical_").title()
    return _truth(b, b.add(op, *(b.real(x, np.dtype(bool)) for x in operands)))


@translates(" ".join(PREDICATES))
def predicate(b: TorchBuilder, x: Any) -> str:
    return b.add(PREDICATES[b.op], b.real(x, np.result_type(dtype_of(x), np.float32)))


@translates("all any", stored=True)
def all_or_any(b: TorchBuilder, x: Any, axes: Any = None, keep: bool = False) -> str:
    op, listed = "ReduceMin" if b.op == "all" else "ReduceMax", _listed(axes)
    return _truth(b, b.add(op, b.real(x, np.dtype(bool)), listed, keepdims=int(keep)))


@translates("bitwise_not bitwise_and bitwise_or bitwise_xor")
def bitwise(b: TorchBuilder, *operands: Any) -> str:
    op = ("" if b.real_dtype.kind == "b" else "Bitwise") + b.op.removeprefix("bitwise_").title()
    names = [b.real(x, b.real_dtype) for x in operands]
    for name, other in zip(names, names[::-1], strict=True):
        if op == "And" and is_all_true(b, name):
            return b.add("Expand", other, b.add("Shape", name))
    return b.add(op, *names)


@translates("where")
def where(b: TorchBuilder, condition: Any, x: Any, y: Any) -> str:
    return b.add(
        "Where", b.real(condition, np.dtype(bool)), b.real(x, b.real_dtype), b.real(y, b.real_dtype)
    )


@translates("masked_fill")
def masked_fill(b: TorchBuilder, x: Any, mask: Any, value: Any) -> Any:
    return where(b, mask, value, x)


@translates("softmax _softmax log_softmax _log_softmax quantized.softmax")
def softmax(b: TorchBuilder, x: Any, axis: int, *_: Any) -> str:
    return b.add("LogSoftmax" if "log" in b.op else "Softmax", b.real(x, b.real_dtype), axis=axis)


def _listed(axes: Any) -> Any:
    return int64(pinned(axes)).reshape(-1) if axes not in (None, []) else ""


def _reduce(b: TorchBuilder, op: str, x: Any, axes: Any, keep: bool) -> str:
    return b.add(op, b.real(x, b.real_dtype), _listed(axes), keepdims=int(keep))


@translates(" ".join(REDUCTIONS))
def reduction(b: TorchBuilder, x: Any, *args: Any) -> str:
    axes, keep = args[:2] if len(args) > 1 else (None, False)
    return _reduce(b, REDUCTIONS[b.op], x, axes, keep)


@translates("var std")
def spread(b: TorchBuilder, x: Any, *args: Any) -> str:
    axes, correction, keep = args if len(args) == 3 else (None, *args, False)
    source, listed = b.real(x), _listed(axes)
    centred = b.add("Sub", source, b.add("ReduceMean", source, listed))
    squares = b.add("ReduceSumSquare", centred, listed, keepdims=1 if keep else 0)
    count = b.cast(b.add("Div", b.add("Size", source), b.add("Size", squares)), b.working_dtype)
    degrees = b.add("Sub", count, b.real(1 if correction is None else correction, b.real_dtype))
    variance = b.add("Div", squares, degrees)
    return variance if b.op == "var" else b.add("Sqrt", variance)


@translates("linalg_vector_norm norm")
def norm(b: TorchBuilder, x: Any, order: float | None, *rest: Any) -> str:
    order, (axes, keep) = 2 if order is None else order, rest[:2] if rest[1:] else (None, False)
    if order in (1, 2):
        return _reduce(b, f"ReduceL{order:.0f}", x, axes, keep)
    if order <= 0:
        raise ValueError(f"its order is {order}; qnn supports those above 0")
    sizes, listed = b.add("Abs", b.real(x, b.real_dtype)), _listed(axes)
    if order == math.inf:
        return b.add("ReduceMax", sizes, listed, keepdims=int(keep))
    powers = b.add("Pow", sizes, b.real(order, b.working_dtype))
    total = b.add("ReduceSum", powers, listed, keepdims=int(keep))
    return b.add("Pow", total, b.real(1 / order, b.working_dtype))


@translates("argmax argmin")
def arg_extreme(b: TorchBuilder, x: Any, axis: int | None, keep: bool) -> str:
    op = "ArgMax" if b.op.endswith("max") else "ArgMin"
    if axis is not None:
        return b.add(op, b.real(x), axis=axis, keepdims=int(keep))
    index = b.add(op, b.real_after(x, "Reshape", int64([-1])))
    return b.add("Reshape", index, int64(b.result.example_shape))


@translates("max min")
def extreme(b: TorchBuilder, x: Any, *args: Any) -> str | list[str]:
    op = b.op.title()
    if len(args) == 1:
        return b.add(op, b.real(x, b.real_dtype), b.real(args[0], b.real_dtype))
    axis, keep = args or (None, False)
    value = _reduce(b, f"Reduce{op}", x, axis, keep)
    return [value, arg_extreme(b, x, axis, keep)] if args else value


@translates("topk")
def top_k(b: TorchBuilder, x: Any, count: int, axis: int, largest: bool, *_: Any) -> Sequence[str]:
    return b.add_many("TopK", 2, b.real(x), b.sizes([count]), axis=axis, largest=int(largest))


@translates("sort")
def sort(b: TorchBuilder, x: Any, *options: Any) -> Any:
    axis, descending = options[-2:]
    return top_k(b, x, x.shape[axis], axis, descending)


@translates("cumsum")
def cumulative_sum(b: TorchBuilder, x: Any, axis: int, *_: Any) -> str:
    return b.add("CumSum", b.real(x, b.real_dtype), int64(pinned(axis)))
