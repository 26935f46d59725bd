"""How calibration runs a graph: on the kernels that the finished model will use."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, ceil_div
from qnn.calibration.structure import Parts, Probe, dependents
from qnn.graph.branches import find_guards
from qnn.graph.inference import Types
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.model import Model
from qnn.shapes.types import MOST_SIZES, TensorType

Feeds = dict[str, Array]

_FREE_SIZE = 16
_MOST_SEGMENTS, _SHORTEST_SEGMENT = 16, 16


def has_branches(graph: Graph) -> bool:
    return any(node.op == "If" for node in graph.nodes)


class Runner:
    """Computes some tensors of a graph. A result lacks those of branches not taken."""

    def __init__(self, graph: Graph, names: Iterable[str]) -> None:
        self._graph, self._names = graph, list(dict.fromkeys(names))
        self._model: Model | None = None
        self._outputs: dict[str, str] = {}

    def __call__(self, feeds: Mapping[str, Array]) -> Feeds:
        values = {name: feeds[name] for name in self._names if name in feeds}
        if len(values) < len(self._names):
            model = self._model = self._model or self._compile(feeds)
            results = model.run({info.name: feeds[info.name] for info in model.inputs})
            for name, output in self._outputs.items():
                if output == name or results[output].size:
                    values[name] = results[output]
        return values

    def _compile(self, feeds: Mapping[str, Array]) -> Model:
        source = self._graph
        graph = Graph(source.inputs, [], [*source.nodes], {**source.constants}, {*source.names})
        guards, producers = find_guards(source), source.producers()
        for name in filter(lambda name: name not in feeds, self._names):
            output = (
                name  # As a plain output, a branch's tensor would be computed for every sample.
            )
            for condition, taken in guards.get(producers[name], ())[::-1] if guards else ():
                sides = output, np.empty(0, np.float32)
                output = graph.add("If", condition, *(sides if taken else sides[::-1]))
            self._outputs[name] = output
        part = Parts(graph).making(self._outputs.values())
        shapes = {info.name: info.shape for info in source.inputs}
        part.inputs = [
            TensorInfo(info.name, shapes.get(info.name), feeds[info.name].dtype)
            for info in part.inputs
        ]
        types = Types(part)
        part.outputs = [replace(info, dtype=types[info.name].dtype) for info in part.outputs]
        return Model(part)


class Segments:
    """A graph compiled in pieces, so that a variant compiles only what it changes."""

    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self._graph, self._types = graph, Types(graph)
        length = max(_SHORTEST_SEGMENT, ceil_div(len(graph.nodes), _MOST_SEGMENTS))
        self._length = len(graph.nodes) if has_branches(graph) else length
        # What follows from sizes is computed again in each segment, whose plan needs it.
        variables = dependents(graph, (info.name for info in graph.inputs)).union(names)
        self._places = {
            name: index // self._length
            for index, node in enumerate(graph.nodes)
            for name in variables.intersection(node.outputs)
        }
        self._needs = [dict.fromkeys(names)]
        """What is needed before each segment, and after the last."""
        self._runners: list[Runner] = []
        for place in reversed(range(ceil_div(len(graph.nodes), self._length))):
            runner, inputs = self._runner(graph, place, place, self._needs[0])
            self._runners.insert(0, runner)
            self._needs.insert(0, self._needs[0] | dict.fromkeys(inputs))

    def _runner(
        self, graph: Graph, first: int, last: int, needed: Iterable[str]
    ) -> tuple[Runner, list[str]]:
        outputs = [name for name in needed if first <= self._places.get(name, -1) <= last]
        if known := {name for name, place in self._places.items() if place < first}:
            graph = Parts(graph).making(outputs, known)
            graph.inputs = [
                replace(x, shape=_sizes(self._types[x.name], None)) for x in graph.inputs
            ]
        return Runner(graph, outputs), [info.name for info in graph.inputs]

    def __call__(self, feeds: Feeds) -> Feeds:
        """Return the inputs, the named tensors, and all that pass from one segment to another."""
        for run in self._runners:
            feeds = feeds | run(feeds)
        return feeds

    def variant(self, graph: Graph) -> Callable[[Feeds], Feeds]:
        """Return what runs a graph in which some nodes were replaced, given this one's results."""
        kept = {(node.op, node.inputs, node.outputs) for node in graph.nodes}
        changed = [
            index // self._length
            for index, node in enumerate(self._graph.nodes)
            if (node.op, node.inputs, node.outputs) not in kept
        ]
        first, last = min(changed, default=0), max(changed, default=0)
        middle, _ = self._runner(graph, first, last, self._needs[last + 1])

        def run(exact: Feeds) -> Feeds:
            values = {name: x for name, x in exact.items() if self._places.get(name, -1) < first}
            for runner in (middle, *self._runners[last + 1 :]):
                values |= runner(values)
            return values

        return run


def _sizes(x: TensorType, free: int | None) -> tuple[Any, ...] | None:
    return x.dims and tuple(size if isinstance(size, int) else free for size in x.dims)


def probe(graph: Graph, samples: Iterable[Feeds]) -> Probe:
    """Describe each tensor as the first sample that computes it does."""
    tensors: Probe = {}

    def note(names: Iterable[str], values: Iterable[Array]) -> None:
        for name, x in zip(names, values, strict=True):
            tensors.setdefault(
                name, TensorType(x.dtype, x.shape, x.copy() if x.size <= MOST_SIZES else None)
            )

    note(graph.constants, graph.constants.values())
    for feeds in samples:
        note(feeds, feeds.values())
        run_graph(graph, feeds, lambda node, _, outputs: note(node.outputs, outputs))
        if all(node.output in tensors for node in graph.nodes):
            break
    tensors.pop("", None)  # An output that was omitted.
    return tensors


def guess(graph: Graph) -> Probe:
    """Describe the tensors without a sample, well enough to weigh the layers against each other."""
    types, tensors = Types(graph), {}
    for name in [*(info.name for info in graph.inputs), *graph.constants, *graph.producers()]:
        x = types[name]
        tensors[name] = replace(x, dims=_sizes(x, _FREE_SIZE))
    return tensors
