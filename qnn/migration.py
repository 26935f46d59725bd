"""Opening what earlier releases stored: version 1 graphs, and pickles that name internals."""

import math
import sys
from collections import namedtuple
from types import ModuleType, SimpleNamespace
from typing import Any

from qnn.errors import ModelError
from qnn.graph.ir import Graph, Node


class _Fields(SimpleNamespace):
    """Receives the fields of a pickled dataclass."""


_MODULES: dict[str, dict[str, type]] = {
    "qnn.ops.filters": {},
    "qnn.ops.filters.geometry": {
        "Geometry": namedtuple("Geometry", "kernel stride dilation groups")
    },
    "qnn.ops.requantization": {"Output": _Fields},
}
for _name, _classes in _MODULES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_classes)


def _unguarded(node: Node) -> Node:
    attrs = dict(node.attrs)
    if not node.input(0) or not isinstance(attrs.get("operation"), str):
        raise ModelError(f"{node} needs a condition and an operation")
    return Node(attrs.pop("operation"), node.inputs[1:], node.outputs, attrs, node.name)


def upgrade_graph(graph: Graph) -> Graph:
    """Version 1 wrapped each node of a branch in a When, whose first input was the condition."""
    nodes = [_unguarded(node) if node.op == "When" else node for node in graph.nodes]
    fields: dict[str, Any] = vars(graph) | {"nodes": nodes}
    return Graph(**fields)  # A pickled one lacks the later fields.


def upgrade_operator(state: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments, from a pickle that held an operator's own attributes."""
    if "stats" not in state:
        return state
    state = {name: value for name, value in state.items() if name != "stats"}
    if isinstance(output := state.get("output"), _Fields):
        del state["output"]
        bounded = output.bounds != (-math.inf, math.inf)
        state.update(output_scale=output.scale, output_zero_point=output.zero_point)
        state.update(output_dtype=output.dtype, activation=output.bounds if bounded else None)
    if geometry := state.pop("geometry", None):
        state.update(stride=geometry.stride, dilation=geometry.dilation, groups=geometry.groups)
    if state.keys() == {"scale", "zero_point", "dtype"}:  # Quantize
        return {f"output_{name}": value for name, value in state.items()}
    return state
