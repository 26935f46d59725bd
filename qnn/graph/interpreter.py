"""Run a Graph node by node in NumPy: the reference for Model."""

from collections.abc import Callable, Mapping, Sequence

from qnn.arrays import Array
from qnn.graph.branches import are_met, find_guards
from qnn.graph.ir import Graph, Node
from qnn.operations import evaluate

Observer = Callable[[Node, Sequence[Array | None], tuple[Array, ...]], object]


def run_graph(
    graph: Graph, feeds: Mapping[str, Array], observe: Observer | None = None
) -> dict[str, Array]:
    """Return the outputs by name, calling `observe(node, inputs, outputs)` after each that runs."""
    values = {**graph.constants, **feeds}
    kept = {info.name for info in graph.outputs}
    last_use = {name: node for node in graph.nodes for name in node.inputs + node.outputs}
    guards = find_guards(graph)
    kept.update(name for each in guards.values() for name, _ in each)
    for node in graph.nodes:
        if are_met(guards.get(node, ()), values.__getitem__):
            inputs = [values.get(name) if name else None for name in node.inputs]
            outputs = evaluate(node, inputs)
            values.update(zip(node.outputs, outputs, strict=True))
            if observe is not None:
                observe(node, inputs, outputs)
        for name in node.inputs + node.outputs:
            if last_use[name] is node and name not in kept:
                values.pop(name, None)
    return {info.name: values[info.name] for info in graph.outputs}
