"""RNN, GRU and LSTM: one loop over time, and a cell for each."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.recurrent.recurrent import GATES, CellFunctions, Recurrent
from qnn.kernels.rows.maps import emit_cast
from qnn.operations import blas, elementwise
from qnn.operations.float_layers import float_constant, float_type, in_float32
from qnn.operations.record import family
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT32, INT64, View
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType

Activation = Callable[[Array], Array]
Cell = Callable[[int, Sequence[Activation], Array, Sequence[Array]], Sequence[Array]]
"""From the direction, its activations, the projected input and the states, the next states."""

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **{name.lower(): each.reference for name, each in elementwise.OPERATIONS.items()},
    "affine": lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x),
}


def _activation(name: str, unused: dict[str, list[float]]) -> Activation:
    """Bind an activation to the next alpha and beta, if it takes them."""
    function = _ACTIVATIONS[name.lower()]
    taken = inspect.signature(function).parameters
    bound = {key: values.pop(0) for key, values in unused.items() if values and key in taken}
    return functools.partial(function, **bound)


def recur(
    cell: Cell,
    default_activations: tuple[str, ...],
    x: Array,
    weight: Array,
    bias: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    hidden: int,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    """Return the hidden state at every step, then each of the last states."""
    if hidden_size not in (None, hidden):
        raise ValueError(f"hidden_size is {hidden_size}, but the weights have {hidden} units")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    unused = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
    names = activations or default_activations * len(backwards)
    functions, per_side = [_activation(name, unused) for name in names], len(default_activations)
    x = x.swapaxes(0, layout)
    steps, batch, _ = x.shape
    shape = check_result_shape((steps, len(backwards), batch, hidden))
    history = np.zeros(shape, x.dtype)
    states = [
        np.zeros(shape[1:], x.dtype) if state is None else state.swapaxes(0, layout).copy()
        for state in initial
    ]
    for side, backward in enumerate(backwards):
        projected = blas.product(x, weight[side].T)
        if bias is not None:
            projected += bias[side, : weight.shape[1]]
        own = functions[side * per_side : (side + 1) * per_side]
        for step in range(steps)[:: -1 if backward else 1]:
            live = slice(None) if lengths is None else step < lengths
            updated = cell(side, own, projected[step], [state[side] for state in states])
            for state, value in zip(states, updated, strict=True):
                state[side, live] = value[live]
            history[step, side, live] = updated[0][live]
    history = history.transpose(2, 0, 1, 3) if layout else history
    return history, *(state.swapaxes(0, layout) for state in states)


def _project(h: Array, side: int, weight: Array, bias: Array | None, rows: slice) -> Any:
    """Apply some rows of the recurrent weight, whose bias is the second half of `bias`."""
    product = blas.product(h, weight[side, rows].T)
    return product if bias is None else product + bias[side, weight.shape[1] :][rows]


def _clipped(x: Array, limit: float | None) -> Array:
    return x if limit is None else x.clip(-limit, limit)


def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    clip: float | None = None,
    **loop_attrs: Annotated[Any, recur],
) -> tuple[Array, ...]:
    def cell(side: int, fs: Sequence[Activation], x: Array, states: Sequence[Array]) -> list[Array]:
        return [fs[0](_clipped(x + _project(states[0], side, r, bias, slice(None)), clip))]

    return recur(cell, ("Tanh",), x, w, bias, lengths, [initial_h], r.shape[2], **loop_attrs)


def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **loop_attrs: Annotated[Any, recur],
) -> tuple[Array, ...]:
    hidden = r.shape[2]
    gates, candidate = slice(2 * hidden), slice(2 * hidden, None)

    def cell(side: int, fs: Sequence[Activation], x: Array, states: Sequence[Array]) -> list[Array]:
        (f, g), (h,) = fs, states
        both = f(_clipped(x[:, gates] + _project(h, side, r, bias, gates), clip))
        update, reset = both[:, :hidden], both[:, hidden:]
        if linear_before_reset:
            memory = reset * _project(h, side, r, bias, candidate)
        else:
            memory = _project(reset * h, side, r, bias, candidate)
        return [(1 - update) * g(_clipped(x[:, candidate] + memory, clip)) + update * h]

    return recur(cell, ("Sigmoid", "Tanh"), x, w, bias, lengths, [initial_h], hidden, **loop_attrs)


def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    clip: float | None = None,
    cell_clip: float | None = None,  # not in ONNX; TFLite's cell saturates
    input_forget: int = 0,
    **loop_attrs: Annotated[Any, recur],
) -> tuple[Array, ...]:
    hidden = r.shape[2]

    def cell(side: int, fs: Sequence[Activation], x: Array, states: Sequence[Array]) -> list[Array]:
        (f, g, squash), (h, c) = fs, states
        sums = (x + _project(h, side, r, bias, slice(None))).reshape(len(x), 4, hidden)

        def gate(index: int, c: Array) -> Array:  # The order is input, output, forget.
            peek = 0 if peepholes is None else peepholes[side].reshape(3, hidden)[index] * c
            return f(_clipped(sums[:, index] + peek, clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(sums[:, 3], clip))
        c = _clipped(c, cell_clip)
        return [gate(1, c) * squash(c), c]

    defaults, initial = ("Sigmoid", "Tanh", "Tanh"), [initial_h, initial_c]
    return recur(cell, defaults, x, w, bias, lengths, initial, hidden, **loop_attrs)


def _recurrent_shapes(
    x: TensorType, w: TensorType, r: TensorType, *others: Any, layout: int = 0, **attrs: Any
) -> list[Shape]:
    (sides, _, hidden), steps, batch = r.shape, x.shape[layout], x.shape[1 - layout]
    if layout:
        return [(batch, steps, sides, hidden), *[(batch, sides, hidden)] * 2]
    return [(steps, sides, batch, hidden), *[(sides, batch, hidden)] * 2]


def _cell_functions(op: str, sides: int, attrs: dict[str, Any]) -> CellFunctions:
    usual = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}[op]
    names = [name.lower() for name in attrs.get("activations") or usual * sides]
    is_hard, rectifies = "hardsigmoid" in names, "relu" in names
    changes = {"sigmoid": "hardsigmoid"} if is_hard else {}
    changes |= {"tanh": "relu"} if rectifies else {}
    slopes, middles = (
        [*attrs.get(f"activation_{key}", ()), default, default][:sides] if is_hard else [0.0]
        for key, default in (("alpha", 0.2), ("beta", 0.5))
    )
    alike = len(set(slopes)) == len(set(middles)) == 1 and bool(slopes[0]) == is_hard
    if not alike or names[: len(usual) * sides] != [changes.get(n, n) for n in usual] * sides:
        raise Unsupported("it has activations of its own")
    clip, cell_clip = (
        math.inf if attrs.get(key) is None else attrs[key] for key in ("clip", "cell_clip")
    )
    return CellFunctions(clip, cell_clip, slopes[0], middles[0], rectifies)


def _prepare(
    site: Site,
    x: Input,
    w: Input,
    r: Input,
    bias: Input | None = None,
    lengths: Input | None = None,
    initial_h: Input | None = None,
    initial_c: Input | None = None,
    peepholes: Input | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    **attrs: Any,
) -> Native:
    dtype = float_type(x, w, r, bias, initial_h, initial_c)
    sides, gates = 1 + (direction == "bidirectional"), GATES[site.node.op]
    functions = _cell_functions(site.node.op, sides, attrs)
    if attrs.get("input_forget") or (peepholes and float_constant(site, peepholes, "P").any()):
        raise Unsupported("it has peepholes or coupled gates")
    if lengths and lengths.dtype not in (INT32, INT64):
        raise Unsupported(f"its lengths are {lengths.dtype}")
    weight, recurrence = float_constant(site, w, "weight"), float_constant(site, r, "weight")
    addend, units = float_constant(site, bias, "bias") if bias else None, recurrence.shape[-1]
    rows = (sides, gates * units)
    if weight.shape[:-1] != rows or recurrence.shape[:-1] != rows:
        raise ValueError(f"its weights have shapes {weight.shape} and {recurrence.shape}")
    if addend is not None and addend.shape != (sides, 2 * gates * units):
        raise ValueError(f"its bias has shape {addend.shape}")
    if attrs.get("hidden_size") not in (None, units):
        raise ValueError(
            f"hidden_size is {attrs['hidden_size']}, but the weights have {units} units"
        )
    resets_last = bool(attrs.get("linear_before_reset"))
    layer = Recurrent(weight, recurrence, addend, direction, functions, resets_last)

    def laid_out(x: Any) -> Any:
        return x.transpose((1, 0, 2)) if x and layout else x

    def emit(schedule: Schedule, x: View, lengths: View | None, *states: Any) -> tuple[View, ...]:
        lengths = lengths and emit_cast(schedule, lengths, INT32)
        history, *last = layer.emit(schedule, laid_out(x), lengths, *map(laid_out, states))
        return history.transpose((2, 0, 1, 3)) if layout else history, *map(laid_out, last)

    return Native(in_float32(emit, dtype), (x, lengths, initial_h, initial_c))


OPERATIONS = family(
    {"GRU": gru, "LSTM": lstm, "RNN": rnn}, shapes=_recurrent_shapes, floating=_prepare
)
