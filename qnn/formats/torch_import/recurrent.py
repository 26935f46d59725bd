"""LSTM, GRU and RNN layers and cells. Dynamically quantized ones run on dequantized weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array, int64
from qnn.formats.torch_import.calls import Value, array_of
from qnn.formats.torch_import.translation import TorchBuilder, translates

# The operation, where PyTorch keeps each of its gates, and its attributes.
CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ("Relu",)}),
}


def _floats(parameter: Any) -> Array:
    if isinstance(parameter, Value):
        if parameter.follows_from != frozenset():
            raise ValueError("its weights depend on the input")
        parameter = parameter.data
    return array_of(parameter)


def _unpack(packed: Sequence[Any]) -> list[Any]:
    """Return the weights and then the biases of two packed linear layers."""
    weights, biases = zip(*(layer.unpack() for layer in packed), strict=True)
    return [*(weight.dequantize() for weight in weights), *biases]


def _layer(
    b: TorchBuilder, x: str, states: Sequence[str], sides: Sequence[Sequence[Any]]
) -> Sequence[str]:
    """Add one layer. Each direction has two weights, and then two biases or none."""
    op, order, attrs = next(cell for name, cell in CELLS.items() if name in b.op)

    def stacked(index: int) -> Array:
        gates = [np.split(_floats(side[index]), len(order)) for side in sides]
        return np.stack([np.concatenate([side[gate] for gate in order]) for side in gates])

    weight, recurrent_weight = stacked(0), stacked(1)
    has_bias = len(sides[0]) > 2 and sides[0][2] is not None
    return b.add_many(
        op,
        1 + len(states),
        x,
        weight,
        recurrent_weight,
        np.concatenate([stacked(2), stacked(3)], axis=1) if has_bias else "",
        "",
        *states,
        direction="forward" if len(sides) == 1 else "bidirectional",
        hidden_size=recurrent_weight.shape[2],
        **{
            key: value * len(sides) if key == "activations" else value
            for key, value in attrs.items()
        },
    )


@translates(" ".join(f"{name}_cell quantized.quantized_{name}_cell_dynamic" for name in CELLS))
def cell(b: TorchBuilder, x: Any, state: Any, *parameters: Any) -> Sequence[str]:
    tensors = [x, *(state if isinstance(state, list) else [state])]
    step, *states = (b.add("Unsqueeze", b.real(tensor), int64([0])) for tensor in tensors)
    _, *states = _layer(
        b, step, states, [_unpack(parameters[:2]) if "dynamic" in b.op else parameters]
    )
    return [b.add("Squeeze", state, int64([0])) for state in states]


@translates(" ".join([*CELLS, "quantized_lstm", "quantized_gru"]))
def sequence(b: TorchBuilder, x: Any, state: Any, parameters: Any, *options: Any) -> Sequence[str]:
    if not isinstance(options[0], bool):
        raise ValueError("its input is a PackedSequence; pass a padded tensor")
    has_bias, layers, dropout, training, bidirectional, batch_first = options[:6]
    width, count = 1 + bidirectional, 4 if has_bias else 2
    if b.op.startswith("quantized"):
        sides = [_unpack(packed.__getstate__()[0][-1]) for packed in parameters]
    else:
        sides = [parameters[start : start + count] for start in range(0, len(parameters), count)]
    if len(sides) != layers * width or (training and dropout):
        raise ValueError("it has a proj_size, or is in training mode")
    y = b.add("Transpose", b.real(x), perm=(1, 0, 2)) if batch_first else b.real(x)
    initial = [b.real(tensor) for tensor in (state if isinstance(state, list) else [state])]
    finals = []
    for first in range(0, len(sides), width):
        bounds = int64([first]), int64([first + width])
        states = [b.add("Slice", name, *bounds) for name in initial]
        y, *states = _layer(b, y, states, sides[first : first + width])
        y = b.add("Reshape", b.add("Transpose", y, perm=(0, 2, 1, 3)), int64([0, 0, -1]))
        finals.append(states)
    y = b.add("Transpose", y, perm=(1, 0, 2)) if batch_first else y
    return [y, *(b.add("Concat", *states, axis=0) for states in zip(*finals, strict=True))]
