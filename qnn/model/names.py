"""Inputs and outputs by name: their own, or the alias that a file's signature gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from qnn.graph.ir import TensorInfo
from qnn.runtime import native


class Results(dict[str, Any]):
    """Outputs by name, in which each one's other name finds it too."""

    __slots__ = ("other_names",)
    other_names: Mapping[str, str]

    def __missing__(self, name: str) -> Any:
        return self[self.other_names[name]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.other_names

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is get)


class Names(native.NamedCall):
    """The keys of a Model or a Stream. Its outputs get aliases as keys if the inputs had them."""

    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._inputs, (names, aliases) = _keys(inputs), _keys(outputs)
        self._results_type = Results
        self._spellings = [
            (given, keys, dict(zip(others, keys, strict=True)) if keys != others else {})
            for given, keys, others in zip(
                self._inputs, (names, aliases), (aliases, names), strict=True
            )
        ]

    def _as_dict(self, inputs: object) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"run takes a dict with the keys {self._inputs[0]}; call the model on arrays"
            )
        return dict(inputs)

    def _refuse(self, inputs: dict[str, Any]) -> NoReturn:
        names, aliases = self._inputs
        signature = f", or {aliases} by its signature" * (aliases != names)
        raise ValueError(f"the model's inputs are {names}{signature}, got {list(inputs)}")


def _keys(infos: Sequence[TensorInfo]) -> tuple[list[str], list[str]]:
    return [info.name for info in infos], [info.alias or info.name for info in infos]


def position(name: str, infos: Sequence[TensorInfo], what: str) -> int:
    """Return the index of an input or output, given either of its names."""
    for keys in _keys(infos):
        if name in keys:
            return keys.index(name)
    raise ValueError(f"the model has no {what} {name!r}; it has {_keys(infos)[0]}")
