"""How calibration runs a graph: on the kernels that the finished model will use."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.calibration.structure import Parts, Probe
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.graph.sizes import Sizes
from qnn.model import Model

Feeds = dict[str, Array]

_FREE_SIZE = 16


def has_branches(graph: Graph) -> bool:
    return any(node.op == "If" for node in graph.nodes)


class Runner:
    """Computes some tensors of a graph. A result lacks those of branches not taken."""

    def __init__(self, graph: Graph, names: Iterable[str]) -> None:
        self._graph, self._names = graph, dict.fromkeys(names)
        self._model: Model | None = None
        # As an output of a Model, a tensor inside a branch would be computed for every sample.
        outputs = {info.name for info in graph.outputs}
        self._is_interpreted = has_branches(graph) and not outputs.issuperset(self._names)

    def __call__(self, feeds: Mapping[str, Array]) -> Feeds:
        values = {name: feeds[name] for name in self._names if name in feeds}
        if self._is_interpreted:
            run_graph(
                self._graph,
                feeds,
                lambda node, _, results: values.update(
                    pair
                    for pair in zip(node.outputs, results, strict=True)
                    if pair[0] in self._names
                ),
            )
        elif len(values) < len(self._names):
            model = self._model = self._model or self._compile(feeds)
            values |= model.run({info.name: feeds[info.name] for info in model.inputs})
        return values

    def _compile(self, feeds: Mapping[str, Array]) -> Model:
        part = Parts(self._graph).making(name for name in self._names if name not in feeds)
        shapes = {info.name: info.shape for info in self._graph.inputs}
        inputs = [
            replace(info, shape=shapes.get(info.name), dtype=feeds[info.name].dtype)
            for info in part.inputs
        ]
        declared = {
            info.name: TensorInfo(info.name, None, info.dtype) for info in self._graph.outputs
        }
        outputs = [declared.get(info.name, info) for info in part.outputs]
        return Model(replace(part, inputs=inputs, outputs=outputs))


def probe(graph: Graph, samples: Iterable[Feeds]) -> Probe:
    """Describe each tensor as the first sample that computes it does."""
    tensors: Probe = {}

    def note(names: Iterable[str], values: Iterable[Array]) -> None:
        for name, value in zip(names, values, strict=True):
            tensors.setdefault(name, TensorInfo(name, np.shape(value), value.dtype))

    note(graph.constants, graph.constants.values())
    for feeds in samples:
        note(feeds, feeds.values())
        run_graph(graph, feeds, lambda node, _, outputs: note(node.outputs, outputs))
        if all(node.output in tensors for node in graph.nodes):
            break
    return tensors


def guess(graph: Graph) -> Probe:
    """Describe the tensors without a sample, well enough to weigh the layers against each other."""
    sizes, tensors = Sizes(graph), {}
    for name in [*(i.name for i in graph.inputs), *graph.constants, *graph.producers()]:
        if (shape := sizes.shape(name)) is not None:
            shape = tuple(size if isinstance(size, int) else _FREE_SIZE for size in shape)
        dtype = sizes.dtype(name)
        tensors[name] = TensorInfo(name, shape, np.dtype(np.float32) if dtype is None else dtype)
    return tensors
