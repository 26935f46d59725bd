"""Preparing nodes whose steps work on tensors without a scale, above all element-wise ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qnn.arrays import DType
from qnn.kernels.rows import arithmetic
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.maps import WORKING_TYPES, emit_cast, emit_floats, emit_where
from qnn.operations.evaluation import OPERATIONS
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import BOOL, FLOAT32, View

Prepare = Callable[..., Native]
FLOATS, NUMBERS, INTEGERS = "f", "fiub", "iub"  # as NumPy's kinds


def common_type(kinds: str, *inputs: Input | None) -> DType:
    """Return the type that inputs promote to, if there are kernels for it and it is of `kinds`."""
    for x in filter(None, inputs):
        if x.dtype not in WORKING_TYPES or x.dtype.kind not in kinds:
            raise Unsupported(f"its input {x.name!r} is {x.dtype}")
    dtype = np.result_type(*(x.dtype for x in inputs if x))
    if dtype not in WORKING_TYPES:
        raise Unsupported("its inputs differ in type")
    return dtype


def computing(
    emit: Callable[..., View], kinds: str = FLOATS, result: DType | None = None
) -> Prepare:
    """Return the `floating` of `emit(schedule, *views, *arguments, **attrs)`.

    Its views are float32, int32 or int64. Its result becomes `result`, or else the inputs' type.
    Attributes that the node omits have the defaults of the reference.
    """

    def prepare(site: Site, *inputs: Input | None, **attrs: Any) -> Native:
        if any(site.node.outputs[1:]):
            raise Unsupported("more than its first result is used")
        operation = OPERATIONS[site.node.op]
        count = min(operation.arguments, default=len(inputs))
        attrs = (operation.reference.__kwdefaults__ or {}) | attrs
        dtype = common_type(kinds, *inputs[:count])

        def typed(schedule: Schedule, *operands: Any) -> View:
            views = [x and emit_cast(schedule, x, WORKING_TYPES[dtype]) for x in operands[:count]]
            found = emit(schedule, *views, *operands[count:], **attrs)
            return emit_cast(schedule, found, dtype if result is None else result)

        return Native(typed, inputs[:count], inputs[count:])

    return prepare


def _function(kernel: str, *numbers: float) -> Prepare:
    return computing(lambda schedule, x: emit_floats(schedule, kernel, x, *numbers))


def _operator(name: str) -> Prepare:
    return computing(lambda schedule, *views: emit_all(schedule, name, *views), NUMBERS)


def _comparison(name: str, swapped: bool = False) -> Prepare:
    def emit(schedule: Schedule, a: View, b: View) -> View:
        return emit_binary(schedule, name, *((b, a) if swapped else (a, b)))

    return computing(emit, NUMBERS, BOOL)


def _logic(name: str) -> Prepare:
    def prepare(site: Site, *inputs: Input) -> Native:
        common_type("b", *inputs)
        return Native(
            lambda schedule, *views: arithmetic.emit_logic(schedule, name, *views), inputs
        )

    return prepare


def _prepare_where(site: Site, condition: Input, a: Input, b: Input) -> Native:
    common_type("b", condition)
    if a.dtype != b.dtype or a.dtype.kind not in NUMBERS:
        raise Unsupported(f"it chooses between {a.dtype} and {b.dtype}")
    return Native(emit_where, (condition, a, b))


def _prepare_power(site: Site, x: Input, exponent: Input) -> Native:
    dtype = common_type(FLOATS, x)
    common_type(NUMBERS, exponent)

    def emit(schedule: Schedule, x: View, exponent: View) -> View:
        power = arithmetic.emit_power(schedule, emit_cast(schedule, x, FLOAT32), exponent)
        return emit_cast(schedule, power, dtype)

    return Native(emit, (x, exponent))


def _emit_gelu(schedule: Schedule, x: View, approximate: str) -> View:
    return emit_floats(schedule, "gelu_tanh" if approximate == "tanh" else "gelu", x)


def _emit_selu(schedule: Schedule, x: View, alpha: float, gamma: float) -> View:
    return emit_binary(schedule, "multiply", emit_floats(schedule, "elu", x, alpha), gamma)


def _emit_mean(schedule: Schedule, *views: View) -> View:
    return emit_binary(schedule, "divide", emit_all(schedule, "add", *views), len(views))


_KERNELS = {
    **{op: op.lower() for op in ("Atan", "Ceil", "Cos", "Erf", "Exp", "Expm1", "Floor", "Log")},
    "Log1p": "log1p",
    **{op: op.lower() for op in ("Mish", "Round", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")},
    "HardSwish": "hard_swish",
    "Swish": "silu",
}
_OPERATORS = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
ELEMENTWISE: dict[str, Prepare] = {
    **{op: _function(kernel) for op, kernel in _KERNELS.items()},
    **{op: _operator(name) for op, name in _OPERATORS.items()},
    **{op: _logic(op.lower()) for op in ("And", "Not", "Or", "Xor")},
    "Abs": computing(arithmetic.emit_magnitude, NUMBERS),
    "Celu": computing(arithmetic.emit_celu),
    "Clip": computing(arithmetic.emit_clip, NUMBERS),
    "Elu": computing(lambda s, x, alpha: emit_floats(s, "elu", x, alpha)),
    "Equal": _comparison("equal"),
    "Gelu": computing(_emit_gelu),
    "Greater": _comparison("less", swapped=True),
    "GreaterOrEqual": _comparison("at_most", swapped=True),
    "HardSigmoid": computing(
        lambda s, x, alpha, beta: emit_floats(s, "hard_sigmoid", x, alpha, beta)
    ),
    "IsInf": computing(arithmetic.emit_is_infinite, result=BOOL),
    "IsNaN": computing(arithmetic.emit_is_nan, result=BOOL),
    "LeakyRelu": computing(lambda s, x, alpha: emit_floats(s, "leaky_relu", x, alpha)),
    "Less": _comparison("less"),
    "LessOrEqual": _comparison("at_most"),
    "Max": _operator("maximum"),
    "Mean": computing(_emit_mean),
    "Min": _operator("minimum"),
    "Mod": computing(
        lambda s, a, b, fmod: emit_binary(s, "remainder" if fmod else "modulo", a, b), INTEGERS
    ),
    "Neg": computing(lambda s, x: emit_binary(s, "multiply", x, -1), NUMBERS),
    "Pow": _prepare_power,
    "PRelu": computing(lambda s, x, slope: emit_binary(s, "prelu", x, slope)),
    "Reciprocal": _function("divide_number", 1),
    "Relu": computing(lambda s, x: emit_binary(s, "maximum", x, 0), NUMBERS),
    "Selu": computing(_emit_selu),
    "Sign": computing(arithmetic.emit_sign, NUMBERS),
    "Softsign": computing(arithmetic.emit_softsign),
    "Tan": computing(arithmetic.emit_tangent),
    "ThresholdedRelu": computing(arithmetic.emit_threshold),
    "Where": _prepare_where,
}


def prepare_cast(x: Input, dtype: DType) -> Native:
    if x.dtype != dtype and not {x.dtype, dtype} <= WORKING_TYPES.keys():
        raise Unsupported(f"it converts {x.dtype} to {dtype}")
    return Native(lambda schedule, x: emit_cast(schedule, x, dtype), (x,))
