"""Let a model that was converted for one sample take any number of them, where that is sound.

The converter writes the batch size into reshapes and slices. Those are written again without it,
which changes nothing for one sample, and the operations' axis maps then judge the result.

A file that declares any size free says itself what happens at other sizes, and is left as it is:
its first axis may be time, and a slice of one row there means one row.
"""

from dataclasses import replace

import numpy as np

from qnn.arrays import int64
from qnn.graph.batching import sample_axes
from qnn.graph.inference import Types
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.simplify import prune
from qnn.shapes.types import ENDLESS, TensorType, is_known, unknown


def with_free_batch(source: Graph) -> Graph:
    """Return the graph with a free first axis, or else as it is."""
    for info in source.inputs:
        if info.state or not info.shape or len(info.shape) < 2 or info.shape[0] != 1:
            return source
        if None in info.shape:
            return source
    graph, types = replace(source, constants=dict(source.constants)), Types(source)
    graph.nodes = [_for_any_batch(graph, node, types) for node in source.nodes]
    graph = prune(graph)
    types = Types(graph, batch := unknown())
    axes = sample_axes(graph, types, batch)
    if axes is None or not any(y.name in axes for y in graph.outputs):
        return source
    if any(axes.get(y.name) or _counts(types[y.name]) for y in graph.outputs):
        return source

    def freed(info: TensorInfo) -> TensorInfo:
        grows = info.shape and info.name in axes
        return replace(info, shape=(None, *(info.shape or ())[1:])) if grows else info

    return replace(graph, inputs=[*map(freed, graph.inputs)], outputs=[*map(freed, graph.outputs)])


def _counts(x: TensorType) -> bool:
    return x.value is not None and x.value.dtype == object and not is_known(x.value.flat)


def _for_any_batch(graph: Graph, node: Node, types: Types) -> Node:
    if node.op not in ("Reshape", "Slice"):
        return node
    x, shape = types[node.inputs[0]], types[node.output].dims
    if x.value is not None or not (x.dims and shape and is_known(shape) and all(shape)):
        return node
    if node.op == "Reshape":
        return replace(node, inputs=(node.inputs[0], graph.constant(int64([-1, *shape[1:]]))))
    bounds = [types[name].value for name in node.inputs[1:]]
    if shape[0] != x.shape[0] or any(bound is None for bound in bounds):
        return node
    starts, ends, *rest = map(int64, bounds)
    first = (rest[0] if rest else np.arange(starts.size)) % x.ndim == 0
    first &= rest[1] == 1 if rest[1:] else True
    whole = (graph.constant(np.where(first, *pair)) for pair in ((0, starts), (ENDLESS, ends)))
    return replace(node, inputs=(node.inputs[0], *whole, *node.inputs[3:]))
