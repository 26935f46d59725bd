"""A float graph and a quantized one, cut into matching layers that can be exchanged."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.calibration.equalize import Stream, find_streams
from qnn.calibration.placement import Placement
from qnn.calibration.rewrite import EQUALIZED, SMOOTHED
from qnn.calibration.structure import (
    Parts,
    Probe,
    channel_axes,
    is_layer,
    role,
    to_filters,
    untyped,
)
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node
from qnn.operations import CONVERSIONS, ELEMENTWISE
from qnn.operations.record import Role

# A bias tells a channel's factor less exactly than weights do, so it counts only where they vanish.
_BIAS_SHARE = 1e-3


class Layer(NamedTuple):
    """The nodes that make one tensor from those of earlier layers, in both graphs."""

    exact: Graph
    quantized: Graph

    @property
    def is_rounded(self) -> bool:
        return any(node.op in CONVERSIONS for node in self.quantized.nodes)


class Pair:
    """Matches tensors by name. It gives `reference`, a prepared graph, the other's equalization."""

    def __init__(self, reference: Graph, tensors: Probe, quantized: Graph) -> None:
        self.reference, self._quantized = reference, quantized
        self.placement = Placement(reference, tensors)
        self._producers, self._parts = quantized.producers(), Parts(quantized)
        self._equalize(find_streams(self.placement, tensors, channel_axes(reference, tensors)))
        inputs = [info.name for info in reference.inputs]
        forms = dict(self._match())
        self.twins = {name: names[-1] for name, names in forms.items()}
        """The quantized graph's name for the result of each layer."""
        self._originals = {twin: name for name, names in forms.items() for twin in names}
        self._originals |= {name: name for name in inputs}
        exact = Parts(reference)
        layers = {
            name: Layer(exact.making([name], forms), self._parts.making(names, self._originals))
            for name, names in forms.items()
        }
        self.layers = {
            name: layer
            for name, layer in layers.items()
            if layer.is_rounded or not self.placement.layers.keys().isdisjoint(layer.exact.nodes)
        }

    def _match(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each tensor that ends a layer, with its twin before and perhaps after rounding.

        A rounding that only layers read counts as theirs, since excluding them removes it.
        """
        rounded, reference, inner = {}, self.reference, self._inner_tensors()
        for node in self._quantized.nodes:
            source = self._producers.get(node.input(0))
            if node.op == "DequantizeLinear" and source and source.op == "QuantizeLinear":
                rounded[source.inputs[0]] = node.output
        for name, writer in reference.producers().items():
            twin = next((n for n in (name + EQUALIZED, name) if n in self._producers), None)
            if twin is None or name in inner or name not in self.placement.activations:
                continue
            for_layers = all(is_layer(reference, node) for node in self.placement.readers(name))
            # Other tools drop a ReLU where the rounding clamps as it does.
            if twin not in rounded or (for_layers and self._producers[twin].op == writer.op):
                yield name, [twin]
            else:
                yield name, [twin, rounded[twin]]

    def _inner_tensors(self) -> set[str]:
        """Name the tensors whose error shows better after the activation or the move next."""
        placement, origins, functions = self.placement, dict[str, str](), set()
        for node in self.reference.nodes:
            sources = {origins.get(n, n) for n in node.inputs if n in placement.activations}
            if (
                len(sources) == 1
                and node.op in ELEMENTWISE
                and node.output in placement.activations
            ):
                origins[node.output] = sources.pop()
                functions.add(node)
            elif role(node) is Role.MOVEMENT and len(sources) == len(node.outputs) == 1:
                functions.update([node] if placement.only_reader(node.inputs[0]) else [])
        inner = {n for n in placement.activations if functions.issuperset(placement.readers(n))}
        return inner - {info.name for info in self.reference.outputs}

    def _equalize(self, streams: list[Stream]) -> None:
        """Recover the channel factors, which only the weights record."""
        written = {node: stream for stream in streams for node in stream.writers}
        for node in filter(written.__contains__, self.reference.nodes):
            if twin := self._producers.get(node.output + EQUALIZED):
                parameters = run_graph(self._parts.making(twin.inputs[1:]), {})
                exact = _rows(node, self.reference.constants, None)
                scaled = _rows(twin, parameters, self._smoothing(twin))
                overlap, size = (exact * scaled).sum(1), (scaled * scaled).sum(1)
                factors = np.divide(overlap, size, out=np.ones_like(size), where=overlap > 0)
                written[node].divide(self.reference, factors)

    def _smoothing(self, layer: Node) -> Array | None:
        source = self._producers.get(layer.inputs[0])
        while source and source.op in CONVERSIONS:
            source = self._producers.get(source.inputs[0])
        is_smoothed = source and source.output.endswith(SMOOTHED)
        return self._quantized.constants[source.inputs[1]] if source and is_smoothed else None

    def with_quantized(self, names: Collection[str]) -> Graph:
        """Return the float graph with the quantized form of some layers in place of its own."""
        graph = replace(self.reference, nodes=[], constants=dict(self.reference.constants))
        copied, names = set[Node](), set(names)
        for node in self.reference.nodes:
            outputs = tuple(f"unused:{n}" if n in names else n for n in node.outputs)
            graph.nodes.append(node if outputs == node.outputs else replace(node, outputs=outputs))
            for name in filter(names.__contains__, node.outputs):
                _splice(graph, self.layers[name].quantized, self._originals, copied)
                graph.nodes.append(Node("Identity", (spliced(self.twins[name]),), (name,)))
        return graph

    def side_by_side(self, names: Iterable[str]) -> Graph:
        """Return some float layers, each reading the graph's inputs and not the others' results."""
        graph, copied = Graph(), set[Node]()
        for name in names:
            part = self.layers[name].exact
            _splice(graph, part, {info.name: info.name for info in part.inputs}, copied)
            graph.outputs += untyped([spliced(name)])
        return graph


def spliced(name: str) -> str:
    """Return the name that a tensor of a layer has inside another graph."""
    return name and f"spliced:{name}"


def _splice(graph: Graph, part: Graph, sources: Mapping[str, str], copied: set[Node]) -> None:
    """Append a part whose inputs are `sources`, but for the nodes that another part brought."""
    given = {info.name: sources[info.name] for info in part.inputs}
    graph.constants.update((spliced(name), value) for name, value in part.constants.items())
    for node in part.nodes:
        if node not in copied:
            copied.add(node)
            inputs = tuple(given.get(name) or spliced(name) for name in node.inputs)
            graph.nodes.append(
                replace(node, inputs=inputs, outputs=tuple(map(spliced, node.outputs)))
            )


def _rows(layer: Node, constants: Mapping[str, Array], input_factors: Array | None) -> Array:
    """Return a row of weights and the bias for each output channel."""
    weight, bias = (constants[name].astype(np.float64) for name in layer.inputs[1:])
    filters = to_filters(layer, weight)
    if input_factors is not None:
        filters = filters * input_factors.reshape(len(filters), 1, -1, 1)
    return np.column_stack([filters.reshape(len(bias), -1), _BIAS_SHARE * bias])
