"""What the stages of calibration ask about a graph: its layers, its tensors, and parts of it."""

import contextlib
from collections import Counter
from collections.abc import Container, Hashable, Iterable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import MISFITS, OPERATIONS, SHAPE_READERS
from qnn.operations.evaluation import keywords
from qnn.operations.record import Role
from qnn.shapes.types import TensorType

# A smaller table saves little, and a narrower one spends the saving on the scales of its rows.
_SMALLEST_TABLE, _NARROWEST_TABLE = 4096, 8


Probe = dict[str, TensorType]
"""Each tensor's type for one sample. It lacks those of branches never taken."""


def role(node: Node) -> Role:
    stated = OPERATIONS[node.op].role
    return stated if isinstance(stated, Role) else stated(**node.attrs)


def is_supported(node: Node, tensors: Probe) -> bool:
    """Say whether a node has an integer operator, given that its inputs are rounded."""
    operation = OPERATIONS[node.op]
    try:
        if operation.supports:
            operation.supports(*map(tensors.get, node.inputs), **keywords(node))
    except MISFITS:
        return False
    return operation.integer is not None


def axis_after(node: Node, index: int, axis: int, tensors: Probe) -> int | None:
    """Return the axis of a node's result that is this axis of an input, position by position."""
    inputs, result = [tensors.get(name) for name in node.inputs], tensors[node.output]
    if axes := OPERATIONS[node.op].axes:
        with contextlib.suppress(*MISFITS):
            after = axes(axis, index, result, *inputs, **keywords(node))
            if after is not None and result.shape[after] == tensors[node.inputs[index]].shape[axis]:
                return after
    return None


def shape_of(tensors: Probe, name: str) -> tuple[Any, ...]:
    return (tensors[name].dims or ()) if name in tensors else ()


def is_float(tensors: Probe, name: str) -> bool:
    return name in tensors and tensors[name].dtype == np.float32


def dependents(graph: Graph, sources: Iterable[str]) -> set[str]:
    """Return `sources` and the tensors that depend on their values, not merely on their shapes."""
    found = set(sources)
    for node in graph.nodes:
        if node.op not in SHAPE_READERS and not found.isdisjoint(node.inputs):
            found.update(filter(None, node.outputs))
    return found


def identity(value: Array) -> Hashable:
    """Return what the views of one constant have in common, whatever their names."""
    return value.ctypes.data, value.shape, value.strides, value.dtype


def shared_weights(graph: Graph) -> set[str]:
    """Name the weights that several nodes read. No stage may fit these to one of their readers."""
    names = [name for node in graph.nodes for name in node.inputs if name in graph.constants]
    keys = {name: identity(graph.constants[name]) for name in names}
    counts = Counter(keys[name] for name in names)
    return {name for name in names if counts[keys[name]] > 1}


def is_embedding(graph: Graph, node: Node) -> bool:
    """Say whether a node takes rows from a float32 table that is large enough to matter."""
    table = graph.constants.get(node.input(0))
    return (
        node.op == "Gather"
        and table is not None
        and (table.ndim, table.dtype.name, node.attrs.get("axis", 0) % 2) == (2, "float32", 0)
        and table.size >= _SMALLEST_TABLE
        and table.shape[1] >= _NARROWEST_TABLE
        and bool(np.isfinite(table).all())
    )


def weight_name(node: Node) -> str:
    """Return the weight of a layer, or the table of an embedding."""
    return node.inputs[role(node) is Role.PRODUCT]


def is_layer(graph: Graph, node: Node) -> bool:
    """Say whether a node applies constant float32 weights, and a constant bias if any."""
    return (
        role(node) is Role.PRODUCT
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
    for node in filter(lambda node: node.output in tensors, graph.nodes):
        if is_layer(graph, node):
            axes[node.output] = layer_axis(node, len(shape_of(tensors, node.output)))
            axes.setdefault(node.inputs[0], axes[node.output])
        elif role(node) is not Role.PRECISE:
            for index, name in enumerate(node.inputs):
                after = axis_after(node, index, axes[name], tensors) if name in axes else None
                if after is not None:
                    axes.setdefault(node.output, after)
    return axes


def by_channel(x: Array, axis: int | None) -> Array:
    """View a tensor as (positions, channels); without an axis it is all one channel."""
    if axis is None:
        return x.ravel("K")[:, None]
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


class Parts:
    """Cuts parts out of a graph, each in time that is proportional to the part's size."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._producers = graph, graph.producers()
        self._places = {node: place for place, node in enumerate(graph.nodes)}

    def making(self, outputs: Iterable[str], known: Container[str] = ()) -> Graph:
        """Return the nodes that compute `outputs` from the graph's inputs and `known` tensors.

        The part's inputs and outputs carry only their names.
        """
        outputs, nodes = list(outputs), set[Node]()
        pending = [self._producers[name] for name in outputs if name in self._producers]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                sources = (name for name in node.inputs if name not in known)
                pending += filter(None, map(self._producers.get, sources))
        ordered = sorted(nodes, key=self._places.__getitem__)
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(
            [*(name for node in ordered for name in node.inputs if name), *outputs]
        )
        constants = {n: self._graph.constants[n] for n in read if n in self._graph.constants}
        inputs = [name for name in read if name not in made and name not in constants]
        return Graph(untyped(inputs), untyped(outputs), ordered, constants)


def untyped(names: Iterable[str]) -> list[TensorInfo]:
    return [TensorInfo(name, None, np.dtype(np.float32)) for name in names]
