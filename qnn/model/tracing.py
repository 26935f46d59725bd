"""qnn.trace: a function of operator calls becomes a Model."""

from collections.abc import Callable
from typing import Any

from qnn.errors import ModelError
from qnn.model import Model
from qnn.ops.recording import record
from qnn.tensor import QTensor


def trace(function: Callable[..., Any], *examples: Any, threads: int | None = None) -> Model:
    """Call `function` once, and return a Model that repeats its operator calls on new inputs.

    Each example is a QTensor or an array of floats. The model takes inputs of that rank and
    quantization. Their sizes are free, unless the function reads a `shape`: then only the first is.
    """
    graph, expected = record(function, examples)
    model = Model(graph, threads)
    # A subclass of an operator is recorded as its parent, whatever it overrides.
    results = model.run({info.name: x for info, x in zip(model.inputs, examples, strict=True)})
    for (name, found), wanted in zip(results.items(), expected, strict=True):
        if _contents(found) != _contents(wanted):
            raise ModelError(
                f"the traced model's {name!r} differs from the function's result on the example; "
                "a subclass that changes what an operator computes cannot be traced"
            )
    return model


def _contents(y: Any) -> tuple[object, bytes]:
    return y.shape, (y.values if isinstance(y, QTensor) else y).tobytes()
