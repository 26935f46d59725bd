"""Inputs and outputs by name: their own, or the alias that a file's signature gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from qnn.graph.ir import TensorInfo


class Results(dict[str, Any]):
    """Outputs by name, in which each one's other name finds it too."""

    other_names: Mapping[str, str] = {}

    def __missing__(self, name: str) -> Any:
        return self[self.other_names[name]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.other_names

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is get)


def run_by_name(runner: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Call a Model or a Stream. Its outputs get aliases as keys if the inputs had them."""
    names, aliases = _keys(runner.inputs)
    if not isinstance(inputs, Mapping):
        raise TypeError(f"run takes a dict with the keys {names}; call the model on arrays")
    by_alias = set(inputs) != set(names)
    if by_alias and set(inputs) != set(aliases):
        signature = f", or {aliases} by its signature" * (aliases != names)
        raise ValueError(f"the model's inputs are {names}{signature}, got {list(inputs)}")
    values = runner(*(inputs[key] for key in (aliases if by_alias else names)))
    keys, others = _keys(runner.outputs)[:: -1 if by_alias else 1]
    results = Results(zip(keys, values if isinstance(values, tuple) else (values,), strict=True))
    if keys == others:
        return dict(results)
    results.other_names = dict(zip(others, keys, strict=True))
    return results


def _keys(infos: Sequence[TensorInfo]) -> tuple[list[str], list[str]]:
    return [info.name for info in infos], [info.alias or info.name for info in infos]


def position(name: str, infos: Sequence[TensorInfo], what: str) -> int:
    """Return the index of an input or output, given either of its names."""
    for keys in _keys(infos):
        if name in keys:
            return keys.index(name)
    raise ValueError(f"the model has no {what} {name!r}; it has {_keys(infos)[0]}")
