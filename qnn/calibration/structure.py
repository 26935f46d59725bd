"""What the stages of calibration ask about a graph: its layers, its tensors, and parts of it."""

from collections.abc import Collection, Container, Iterable, Mapping

import numpy as np

from qnn.arrays import Array
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import ELEMENTWISE

POOLS = frozenset(
    {"MaxPool", "GlobalMaxPool", "AveragePool", "GlobalAveragePool", "AdaptiveAveragePool"}
)
REDUCTIONS = frozenset({"ReduceMax", "ReduceMean"})
MAXIMA = frozenset({"MaxPool", "GlobalMaxPool", "ReduceMax"})
"""These select among their input's values, so their result can keep its scale."""

Probe = dict[str, TensorInfo]
"""Every tensor's dtype, and its shape for one sample."""


def probe(graph: Graph, feeds: Mapping[str, Array]) -> Probe:
    tensors: Probe = {}

    def note(names: Iterable[str], values: Iterable[Array]) -> None:
        for name, value in zip(names, values, strict=True):
            tensors[name] = TensorInfo(name, value.shape, value.dtype)

    note(feeds, feeds.values())
    note(graph.constants, graph.constants.values())
    run_graph(graph, feeds, lambda node, _, outputs: note(node.outputs, outputs))
    return tensors


def is_layer(graph: Graph, node: Node) -> bool:
    """Say whether a node applies constant float32 weights, and a constant bias if any."""
    return (
        node.op in ("Conv", "ConvTranspose", "Linear")
        and all(name in graph.constants for name in node.inputs[1:] if name)
        and graph.constants[node.inputs[1]].dtype == np.float32
    )


def layer_axis(node: Node, rank: int) -> int:
    """Return the channel axis of a layer's input and output."""
    return rank - 1 if node.op == "Linear" else 1


def to_filters(node: Node, weight: Array) -> Array:
    """View any layer's weight as (groups, outputs of a group, inputs of a group, taps)."""
    groups = node.attrs.get("group", 1)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return filters.swapaxes(1, 2) if node.op == "ConvTranspose" else filters


def from_filters(node: Node, filters: Array, like: Array) -> Array:
    return (filters.swapaxes(1, 2) if node.op == "ConvTranspose" else filters).reshape(like.shape)


def rescale_layer(
    graph: Graph, node: Node, *, inputs: Array | None = None, outputs: Array | None = None
) -> None:
    """Multiply the weights that read, or that make, each channel. See `prepare` on ownership."""
    weight, bias = node.inputs[1:]
    filters = to_filters(node, graph.constants[weight])
    if inputs is not None:
        filters = filters * inputs.astype(np.float32).reshape(len(filters), 1, -1, 1)
    if outputs is not None:
        filters = filters * outputs.astype(np.float32).reshape(len(filters), -1, 1, 1)
        graph.constants[bias] = (graph.constants[bias] * outputs).astype(np.float32)
    graph.constants[weight] = from_filters(node, filters, graph.constants[weight])


def channel_axes(graph: Graph, tensors: Probe) -> dict[str, int]:
    """Follow each layer's output channels through the operations that keep them in place."""
    axes: dict[str, int] = {}
    for node in graph.nodes:
        shape = tensors[node.output].shape or ()
        if is_layer(graph, node):
            axes[node.output] = layer_axis(node, len(shape))
        elif node.op == "Transpose" and node.inputs[0] in axes:
            order = [axis % len(shape) for axis in node.attrs.get("perm", range(len(shape))[::-1])]
            axes[node.output] = order.index(axes[node.inputs[0]])
        elif node.op in _CHANNEL_KEEPERS:
            for name in filter(axes.__contains__, node.inputs):
                before = tensors[name].shape or ()
                if len(before) == len(shape) and before[axes[name]] == shape[axes[name]]:
                    axes.setdefault(node.output, axes[name])
    return axes


_CHANNEL_KEEPERS = ELEMENTWISE | POOLS | REDUCTIONS | {"Identity", "Pad", "Resize"}


def by_channel(x: Array, axis: int | None) -> Array:
    """View a tensor as (positions, channels); without an axis it is all one channel."""
    if axis is None:
        return x.ravel("K")[:, None]
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def subgraph(graph: Graph, outputs: Collection[str], known: Container[str]) -> Graph:
    """Return the nodes that compute `outputs` from the graph's inputs and `known` tensors.

    It shares the graph's constants, and its inputs and outputs carry only their names.
    """
    wanted, nodes = dict.fromkeys(outputs), []
    for node in reversed(graph.nodes):
        if any(name in wanted and name not in known for name in node.outputs):
            nodes.append(node)
            wanted.update(dict.fromkeys(filter(None, node.inputs)))
    made = {name for node in nodes for name in node.outputs}
    inputs = [name for name in wanted if name not in made and name not in graph.constants]
    sources, results = (
        [TensorInfo(name, None, np.dtype(object)) for name in end] for end in (inputs, outputs)
    )
    return Graph(sources, results, nodes[::-1], graph.constants)
