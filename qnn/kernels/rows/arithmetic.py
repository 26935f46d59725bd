"""Arithmetic, comparisons and activations as row steps, on float32, int32 and int64.

A function without a kernel of its own is a few steps, which fusion joins into one pass.
"""

import functools
import math
from collections.abc import Callable

from qnn.kernels.rows.maps import (
    emit_cast,
    emit_floats,
    emit_map,
    emit_where,
    joint_shape,
    known_number,
    number,
)
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import BOOL, FLOAT32, View

_COMPARISONS = ("equal", "less", "at_most")
# For a constant second or first operand: the kernel that gives the same bytes, and its numbers.
_WithNumber = dict[str, Callable[[float], tuple[str, float, float]]]
_NUMBER_SECOND: _WithNumber = {
    "add": lambda n: ("add_number", n, 0),
    "subtract": lambda n: ("add_number", -n, 0),
    "multiply": lambda n: ("multiply_by_number", n, 0),
    "divide": lambda n: ("divide_by_number", n, 0),
    "prelu": lambda n: ("leaky_relu", n, 0),
    "maximum": lambda n: ("clip", n, math.inf),
    "minimum": lambda n: ("clip", -math.inf, n),
}
_NUMBER_FIRST: _WithNumber = {
    **{name: _NUMBER_SECOND[name] for name in ("add", "multiply", "maximum", "minimum")},
    "subtract": lambda n: ("subtract_from_number", n, 0),
    "divide": lambda n: ("divide_number", n, 0),
}


def emit_binary(schedule: Schedule, name: str, a: View, b: View | float) -> View:
    """Run the kernel `name` of rows/names.h for the type of `a`."""
    b = b if isinstance(b, View) else number(schedule, b, a.dtype)
    for kernels, x, other in ((_NUMBER_SECOND, a, b), (_NUMBER_FIRST, b, a)):
        value = known_number(other) if a.dtype == FLOAT32 and name in kernels else None
        if value is not None and not math.isnan(value):
            kernel, p, q = kernels[name](value)
            return emit_floats(schedule, kernel, x.broadcast_to(joint_shape(a, b)), p, q)
    return emit_map(schedule, f"{name}_{a.dtype}", BOOL if name in _COMPARISONS else a.dtype, a, b)


def emit_all(schedule: Schedule, name: str, *inputs: View) -> View:
    return functools.reduce(functools.partial(emit_binary, schedule, name), inputs)


def emit_logic(schedule: Schedule, name: str, *inputs: View) -> View:
    return emit_map(schedule, f"{name}_bool", BOOL, *inputs)


def emit_clip(
    schedule: Schedule, x: View, low: View | None = None, high: View | None = None
) -> View:
    p = -math.inf if low is None else known_number(low)
    q = math.inf if high is None else known_number(high)
    if x.dtype == FLOAT32 and p is not None and q is not None and p <= q:
        return emit_floats(schedule, "clip", x, p, q)
    x = x if low is None else emit_binary(schedule, "maximum", x, low)
    return x if high is None else emit_binary(schedule, "minimum", x, high)


def emit_power(schedule: Schedule, x: View, exponent: View) -> View:
    """The exponents that models use most are products and roots, which cost a tenth."""
    value = known_number(exponent)
    if value is None or abs(value) not in (0.5, 1, 2, 3, 4):
        return emit_binary(schedule, "power", x, emit_cast(schedule, exponent, FLOAT32))
    result = x = x.broadcast_to(joint_shape(x, exponent))
    if abs(value) == 0.5:
        result = emit_floats(schedule, "sqrt", x)
    for _ in range(int(abs(value)) - 1):
        result = emit_binary(schedule, "multiply", result, x)
    return result if value > 0 else emit_floats(schedule, "divide_number", result, 1)


def emit_magnitude(schedule: Schedule, x: View) -> View:
    if x.dtype == FLOAT32:
        return emit_floats(schedule, "magnitude", x)
    return emit_binary(schedule, "maximum", x, emit_binary(schedule, "multiply", x, -1))


def emit_sign(schedule: Schedule, x: View) -> View:
    if x.dtype == FLOAT32:
        return emit_floats(schedule, "sign", x)
    return emit_clip(schedule, x, number(schedule, -1, x.dtype), number(schedule, 1, x.dtype))


def emit_is_nan(schedule: Schedule, x: View) -> View:
    return emit_logic(schedule, "not", emit_binary(schedule, "equal", x, x))


def emit_is_infinite(
    schedule: Schedule, x: View, detect_negative: int, detect_positive: int
) -> View:
    below = emit_binary(schedule, "equal", x, -math.inf if detect_negative else math.nan)
    above = emit_binary(schedule, "equal", x, math.inf if detect_positive else math.nan)
    return emit_logic(schedule, "or", below, above)


def emit_threshold(schedule: Schedule, x: View, alpha: float) -> View:
    above = emit_binary(schedule, "less", number(schedule, alpha), x)
    return emit_where(schedule, above, x, number(schedule, 0))


def emit_celu(schedule: Schedule, x: View, alpha: float) -> View:
    curve = emit_floats(schedule, "expm1", emit_binary(schedule, "divide", x, alpha))
    curve = emit_binary(schedule, "multiply", curve, alpha)
    return emit_where(schedule, emit_binary(schedule, "at_most", number(schedule, 0), x), x, curve)


def emit_softsign(schedule: Schedule, x: View) -> View:
    return emit_binary(
        schedule, "divide", x, emit_binary(schedule, "add", emit_magnitude(schedule, x), 1)
    )


def emit_tangent(schedule: Schedule, x: View) -> View:
    return emit_all(
        schedule, "divide", *(emit_floats(schedule, part, x) for part in ("sin", "cos"))
    )
