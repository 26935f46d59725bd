"""RNN, GRU and LSTM: one loop over time, and a cell for each."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.operations import elementwise
from qnn.operations.record import family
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
        projected = x @ weight[side].T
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
    product = h @ weight[side, rows].T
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


OPERATIONS = family({"GRU": gru, "LSTM": lstm, "RNN": rnn}, shapes=_recurrent_shapes)
