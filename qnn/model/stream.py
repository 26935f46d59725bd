"""Stream: a model together with the state that one call leaves for the next."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import TensorInfo
from qnn.model.inputs import as_input
from qnn.model.names import Names, position

if TYPE_CHECKING:
    from qnn.model import Model


class Stream:
    """`stream(*inputs)` runs a model on the next piece of a signal; `Model.stream` makes one.

    It takes and returns what the model does, less the state. Streams share their model's weights,
    and each serves one signal, so one thread at a time. A copy or a pickle keeps its place.
    """

    def __init__(
        self,
        model: "Model",
        pairs: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> None:
        inputs, outputs = model.inputs, model.outputs
        self.model = model
        self._feeds = _feeds(inputs, outputs, pairs or {})
        """From the position of each input that is state to that of the output that feeds it."""
        self._given = [index for index in range(len(inputs)) if index not in self._feeds]
        self._shown = [index for index in range(len(outputs)) if index not in self._feeds.values()]
        self._names, self._initial = Names(self.inputs, self.outputs), {}
        for name, value in (initial or {}).items():
            if (index := position(name, inputs, "input")) not in self._feeds:
                raise ValueError(f"initial names {name!r}, an input that is not state")
            self._initial[index] = as_input(value, inputs[index]).copy()
        for index in self._feeds.keys() - self._initial.keys():
            self._initial[index] = _first_value(inputs[index])
        self.reset()

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(map(self.model.inputs.__getitem__, self._given))

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(map(self.model.outputs.__getitem__, self._shown))

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state by input name, from which `model.stream(initial=...)` goes on."""
        inputs = self.model.inputs
        return {
            inputs[index].name: as_input(self._arguments[index], inputs[index]).copy()
            for index in self._feeds
        }

    def reset(self) -> None:
        """Go back to the state before the first call."""
        count = len(self._given) + len(self._feeds)
        self._arguments: list[Any] = [self._initial.get(index) for index in range(count)]

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != len(self._given):
            names = [info.name for info in self.inputs]
            raise TypeError(f"the stream takes {len(names)} input(s), {names}, got {len(inputs)}")
        # The state changes in one step, so that a call that fails leaves it as it was.
        arguments = self._arguments.copy()
        for index, value in zip(self._given, inputs, strict=True):
            arguments[index] = value
        results = self.model(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        following = [None] * len(arguments)
        for index, source in self._feeds.items():
            following[index] = results[source]
        self._arguments = following
        if len(self._shown) == 1:
            return results[self._shown[0]]
        return tuple(results[index] for index in self._shown)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs by name, and return the outputs by name."""
        return self._names.run(self, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        inputs, outputs = self.model.inputs, self.model.outputs
        pairs = {inputs[index].name: outputs[source].name for index, source in self._feeds.items()}
        initial = {inputs[index].name: value for index, value in self._initial.items()}
        return Stream, (self.model, pairs, initial), self.state

    def __setstate__(self, state: Mapping[str, Array]) -> None:
        self._arguments = [state.get(info.name) for info in self.model.inputs]

    def __repr__(self) -> str:
        return f"<qnn.Stream with the state {list(self.state)} of {self.model!r}>"


def _feeds(
    inputs: list[TensorInfo], outputs: list[TensorInfo], pairs: Mapping[str, str]
) -> dict[int, int]:
    if not isinstance(pairs, Mapping):
        raise TypeError(f"pairs must be a dict from input to output names, got {pairs!r}")
    declared = {info.name: info.state.output for info in inputs if info.state}
    feeds = {
        position(name, inputs, "input"): position(source, outputs, "output")
        for name, source in (*declared.items(), *pairs.items())
    }
    if not feeds:
        raise ValueError(
            "the model declares no state: load a TFLite file with carry_state=True, or name each "
            "input with the output that feeds it, as in model.stream({'state': 'next_state'})"
        )
    for index, source in feeds.items():
        x, y = inputs[index], outputs[source]
        if x.dtype != y.dtype or _steps(x, y) != _steps(y, x):
            raise ValueError(f"output {y.name!r} cannot feed {x.name!r}: they are {y} and {x}")
    return feeds


def _steps(info: TensorInfo, other: TensorInfo) -> tuple[float | None, int | None] | None:
    """Return what an integer stands for, if both tensors say."""
    return None if None in (info.scale, other.scale) else (info.scale, info.zero_point)


def _first_value(info: TensorInfo) -> Array:
    """Return what the file says, or else zeros with each free size as 1."""
    if state := info.state:
        return np.resize(np.array(state.values, info.dtype), state.shape)
    if info.shape is None:
        raise ValueError(f"the shape of {info.name!r} is unknown: give its value in initial")
    shape = [size if isinstance(size, int) else 1 for size in info.shape]
    return np.full(shape, info.zero_point or 0, info.dtype)
