"""What inputs and outputs record beyond their type, as JSON for a .qnn header or ONNX metadata."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from qnn.arrays import check_shape
from qnn.errors import ModelError
from qnn.graph.ir import Graph, Preprocessing, State, TensorInfo

ALIASES, STATE, ACCURACY = "qnn.aliases", "qnn.state", "qnn.accuracy"
PREPROCESSING = "qnn.preprocessing"
KEYS = PREPROCESSING, ALIASES, STATE, ACCURACY


def describe_annotations(graph: Graph) -> dict[str, Any]:
    """Return a file's entries; there is none for what a graph does not use."""
    sides = graph.inputs, graph.outputs
    has_aliases = any(info.alias for side in sides for info in side)
    entries = {
        PREPROCESSING: {x.name: asdict(x.preprocessing) for x in graph.inputs if x.preprocessing},
        ALIASES: has_aliases and [[(info.name, info.alias) for info in side] for side in sides],
        STATE: {x.name: asdict(x.state) for x in graph.inputs if x.state},
        ACCURACY: graph.accuracy,
    }
    return {key: entry for key, entry in entries.items() if entry}


def annotate(graph: Graph, entries: Mapping[str, Any]) -> None:
    """Give a graph's inputs and outputs what a file's entries record."""
    for key in filter(entries.__contains__, KEYS):
        try:
            _apply(graph, key, entries[key])
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"the file's {key} is damaged: {error}") from error


def _apply(graph: Graph, key: str, entry: Any) -> None:
    if key == ACCURACY:
        graph.accuracy = {name: float(db) for name, db in entry.items()}
    elif key == ALIASES:
        inputs, outputs = entry
        graph.inputs = _with_aliases(graph.inputs, inputs)
        graph.outputs = _with_aliases(graph.outputs, outputs)
    else:
        attach: Any = _with_state if key == STATE else _with_preprocessing
        records = dict(entry.items())
        graph.inputs = [
            attach(x, **records[x.name]) if x.name in records else x for x in graph.inputs
        ]


def _with_preprocessing(
    info: TensorInfo, mean: Any, std: Any, divisor: Any, size: Any, **others: Any
) -> TensorInfo:
    """`with_pixel_input` checks the values that it uses."""
    mean, std = (tuple(map(float, values)) for values in (mean, std))
    found = Preprocessing(mean, std, float(divisor), size=size and tuple(size), **others)
    return replace(info, preprocessing=found)


def _with_aliases(infos: list[TensorInfo], pairs: Any) -> list[TensorInfo]:
    if [name for name, _ in pairs] != [info.name for info in infos]:
        return infos  # another tool has edited the graph, and left the metadata
    return [replace(info, alias=str(pair[1])) for info, pair in zip(infos, pairs, strict=True)]


def _with_state(info: TensorInfo, output: Any, shape: Any, values: Any) -> TensorInfo:
    shape, array = check_shape(shape, "a state"), np.array(values, info.dtype)
    if array.shape not in [(1,), (math.prod(shape),)]:
        raise ValueError(f"{info.name!r} has shape {shape} and {array.size} first values")
    return replace(info, state=State(str(output), shape, tuple(array.tolist())))
