"""Rewrites of a float graph that leave fewer tensors to round, and more for integer operators."""

from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.calibration.structure import (
    Probe,
    identity,
    is_float,
    is_layer,
    layer_axis,
    rescale_layer,
    shape_of,
    shared_weights,
    to_filters,
)
from qnn.graph.ir import Graph, Node
from qnn.operations.affine import as_affine


def prepare(source: Graph, tensors: Probe, excluded: set[str]) -> Graph:
    """Fold batch norm and other per-channel arithmetic into the layer before it.

    Tensors keep their names. `excluded` holds the outputs of nodes to leave in float, and follows
    them through folding. In the result each layer has a weight and a bias of its own, so later
    stages may replace them under the same names.
    """
    graph = Graph(source.inputs, source.outputs, [], dict(source.constants), {*source.names})
    readers, outputs = source.consumers(), {info.name for info in source.outputs}
    shared = {identity(source.constants[name]) for name in shared_weights(source)}
    open_layers: dict[str, int] = {}  # the position of each layer that has only one reader
    for node in source.nodes:
        if node.output not in tensors:
            graph.nodes.append(node)
            continue
        rank = len(shape_of(tensors, node.output))
        position, count = None, len(graph.nodes)
        for name in filter(open_layers.__contains__, node.inputs):
            layer = graph.nodes[open_layers[name]]
            if (
                rank
                and tensors[name].shape == tensors[node.output].shape
                and (
                    affine := as_affine(
                        node, name, graph.constants.get, layer_axis(layer, rank), rank
                    )
                )
            ):
                if (affine[0] != 1).any():
                    if identity(graph.constants[layer.inputs[1]]) in shared:
                        continue
                    rescale_layer(graph, layer, outputs=_per_output(graph, layer, affine[0]))
                position = open_layers[name]
                bias = graph.constants[layer.inputs[2]] + affine[1]
                graph.constants[layer.inputs[2]] = bias.astype(np.float32)
                graph.nodes[position] = replace(layer, outputs=node.outputs)
                if name in excluded:
                    excluded.add(node.output)
        if position is None:
            _append(graph, node, tensors)
            if node.output in excluded:
                excluded.update(added.output for added in graph.nodes[count:])
            position = len(graph.nodes) - 1
        alone = len(readers[node.output]) == 1 and node.output not in outputs
        if alone and is_layer(graph, graph.nodes[position]):
            open_layers[node.output] = position
    used = graph.consumers().keys() | outputs
    graph.constants = {name: value for name, value in graph.constants.items() if name in used}
    return graph


def _per_output(graph: Graph, layer: Node, values: Array) -> Array:
    groups, width = to_filters(layer, graph.constants[layer.inputs[1]]).shape[:2]
    return np.broadcast_to(values, groups * width)


def _as_linear(graph: Graph, gemm: Node) -> tuple[Array, Array] | None:
    """Return a Gemm's weight and bias times alpha and beta, which `simplify` cannot do exactly."""
    weight, attrs = graph.constants.get(gemm.inputs[1]), gemm.attrs
    bias = graph.constants.get(gemm.inputs[2]) if gemm.input(2) else np.zeros(1, np.float32)
    if weight is None or weight.ndim != 2 or bias is None or attrs.get("transA"):
        return None
    if bias.ndim == 2 and len(bias) != 1:  # It differs from row to row.
        return None
    weight = np.float32(attrs.get("alpha", 1)) * (weight if attrs.get("transB") else weight.T)
    return weight, np.float32(attrs.get("beta", 1)) * np.broadcast_to(bias.ravel(), len(weight))


def _has_weight_on_the_left(graph: Graph, node: Node, tensors: Probe) -> bool:
    weight = graph.constants.get(node.inputs[0])
    return weight is not None and weight.ndim == 2 and bool(shape_of(tensors, node.inputs[1]))


def _append(graph: Graph, node: Node, tensors: Probe) -> None:
    """Append a node, in a form that has an integer operator if there is one."""
    x, rank = node.input(0), len(shape_of(tensors, node.output))
    floats = is_float(tensors, node.output)
    other = graph.constants.get(node.input(1))

    def add(op: str, *inputs: str | Array, **attrs: object) -> None:
        graph.add(op, *inputs, name=node.name, output=node.output, **attrs)

    if is_layer(graph, node):
        bias = graph.constants.get(node.input(2), np.zeros(1, np.float32))
        add(
            node.op,
            x,
            graph.constants[node.inputs[1]],
            _per_output(graph, node, bias),
            **node.attrs,
        )
    elif (
        node.op == "BatchNormalization"
        and floats
        and rank
        and (affine := as_affine(node, x, graph.constants.get, 1, rank))
    ):
        factor, offset = (values.astype(np.float32) for values in affine)
        if rank == 2:
            add("Add", graph.add("Mul", x, factor, name=node.name), offset)
        else:
            add("Conv", x, factor.reshape(-1, *(1,) * (rank - 1)), offset, group=len(factor))
    elif node.op == "Gemm" and floats and (parameters := _as_linear(graph, node)):
        add("Linear", x, *parameters)
    elif node.op == "MatMul" and floats and _has_weight_on_the_left(graph, node, tensors):
        weight, x = graph.constants[x], node.inputs[1]
        parameters = weight, np.zeros(len(weight), np.float32)
        if rank == 1:
            add("Linear", x, *parameters)
        else:
            swap = (*range(rank - 2), rank - 1, rank - 2)
            rows = graph.add("Transpose", x, perm=swap)
            product = graph.add("Linear", rows, *parameters, name=node.name or node.output)
            graph.add("Transpose", product, output=node.output, perm=swap)
    elif node.op in ("Cast", "CastLike") and floats and is_float(tensors, x):
        add("Identity", x)
    elif node.op == "Div" and floats and other is not None and other.size > 1 and other.all():
        add("Mul", x, 1 / other)
    elif node.op == "Sum" and len(node.inputs) > 1:
        for name in node.inputs[1:-1]:
            x = graph.add("Add", x, name, name=node.name)
        add("Add", x, node.inputs[-1])
    else:
        graph.nodes.append(node)
