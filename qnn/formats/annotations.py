"""What inputs and outputs record beyond their type, as JSON for a .qnn header or ONNX metadata."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from qnn.arrays import check_shape
from qnn.errors import ModelError
from qnn.formats.preprocessing import KEY, describe_preprocessing, with_preprocessing
from qnn.graph.ir import Graph, State, TensorInfo

ALIASES, STATE, ACCURACY = "qnn.aliases", "qnn.state", "qnn.accuracy"
KEYS = KEY, ALIASES, STATE, ACCURACY


def describe_annotations(graph: Graph) -> dict[str, Any]:
    """Return a file's entries; there is none for what a graph does not use."""
    entries = describe_preprocessing(graph.inputs)
    sides = graph.inputs, graph.outputs
    if any(info.alias for side in sides for info in side):
        entries[ALIASES] = [[(info.name, info.alias) for info in side] for side in sides]
    if states := {info.name: asdict(info.state) for info in graph.inputs if info.state}:
        entries[STATE] = states
    if graph.accuracy:
        entries[ACCURACY] = graph.accuracy
    return entries


def annotate(graph: Graph, entries: Mapping[str, Any]) -> None:
    """Give a graph's inputs and outputs what a file's entries record."""
    graph.inputs = with_preprocessing(graph.inputs, entries)
    try:
        if ALIASES in entries:
            inputs, outputs = entries[ALIASES]
            graph.inputs = _with_aliases(graph.inputs, inputs)
            graph.outputs = _with_aliases(graph.outputs, outputs)
        states = entries.get(STATE, {})
        graph.inputs = [
            replace(info, state=_state(info, **states[info.name])) if info.name in states else info
            for info in graph.inputs
        ]
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the file's {ALIASES} or {STATE} is damaged: {error}") from error
    try:
        graph.accuracy = {name: float(db) for name, db in entries.get(ACCURACY, {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the file's {ACCURACY} is damaged: {error}") from error


def _with_aliases(infos: list[TensorInfo], pairs: Any) -> list[TensorInfo]:
    if [name for name, _ in pairs] != [info.name for info in infos]:
        return infos  # another tool has edited the graph, and left the metadata
    return [replace(info, alias=str(pair[1])) for info, pair in zip(infos, pairs, strict=True)]


def _state(info: TensorInfo, output: Any, shape: Any, values: Any) -> State:
    shape, array = check_shape(shape, "a state"), np.array(values, info.dtype)
    if array.shape not in [(1,), (math.prod(shape),)]:
        raise ValueError(f"{info.name!r} has shape {shape} and {array.size} first values")
    return State(str(output), shape, tuple(array.tolist()))
