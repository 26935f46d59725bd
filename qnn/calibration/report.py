"""`compare`: where a quantized model departs from its float original."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.calibration.equalize import Stream, find_streams
from qnn.calibration.placement import Placement
from qnn.calibration.prepare import prepare
from qnn.calibration.quantize import Source, graph_of
from qnn.calibration.rewrite import EQUALIZED
from qnn.calibration.samples import Spool, progress, spooled
from qnn.calibration.statistics import before_residual
from qnn.calibration.structure import MAXIMA, channel_axes, probe, subgraph, to_filters
from qnn.errors import import_extra
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node
from qnn.graph.simplify import simplify
from qnn.operations import MOVEMENT
from qnn.tables import format_table

# A bias tells a channel's factor less exactly than weights do, so it counts only where they vanish.
_BIAS_SHARE = 1e-3


@dataclass(frozen=True)
class LayerError:
    """Signal-to-noise ratios in decibels: higher is better, and 8 bits give about 40 at best."""

    name: str
    """The layer's first node, as `exclude=` takes it, or the name of an input."""
    ops: tuple[str, ...]
    tensor: str
    local: float
    """Against the float layer run on the quantized model's own input to it."""
    accumulated: float
    """Against the float model."""


class Comparison(Sequence[LayerError]):
    """The layers, worst local error first. It prints as a table."""

    def __init__(self, layers: Iterable[LayerError]) -> None:
        self.in_order = tuple(layers)
        self._worst_first = sorted(self.in_order, key=lambda layer: layer.local)

    def __len__(self) -> int:
        return len(self.in_order)

    def __getitem__(self, index: Any) -> Any:
        return self._worst_first[index]

    def __repr__(self) -> str:
        rows = [
            (f"{e.local:8.1f}", f"{e.accumulated:14.1f}", " ".join(e.ops), e.name) for e in self
        ]
        return format_table(("local dB", "accumulated dB", "operations", "layer"), rows, 4)

    def plot(self) -> Any:
        """Return a matplotlib Figure of both errors, with the layers in the order that they run."""
        figure = import_extra("matplotlib.pyplot", "plot").figure(
            figsize=(9, 1.5 + 0.2 * len(self)), layout="constrained"
        )
        axes, places = figure.subplots(), range(len(self))
        axes.plot([layer.local for layer in self.in_order], places, "o", label="local")
        axes.plot([layer.accumulated for layer in self.in_order], places, ".-", label="accumulated")
        axes.set_yticks(places, [layer.name for layer in self.in_order], parse_math=False)
        axes.set(xlabel="signal to noise, dB (higher is better)", ylim=(len(self), -1))
        axes.grid(alpha=0.3)
        axes.legend()
        return figure


def compare(float_model: Source, quantized_model: Source, samples: Iterable[Any]) -> Comparison:
    """Measure each layer's error on `samples`. The models are paths or Models.

    Tensors are matched by name, so the quantized model must have been made from this float one.
    """
    reference = simplify(graph_of(float_model, "float_model"))
    quantized = simplify(graph_of(quantized_model, "quantized_model"))
    if any(node.op == "QuantizeLinear" for node in reference.nodes):
        raise ValueError("float_model is quantized; the order is float_model, quantized_model")
    ends = [[info.name for info in g.inputs + g.outputs] for g in (reference, quantized)]
    if set(ends[0]) != set(ends[1]):
        raise ValueError(
            f"float_model has the inputs and outputs {ends[0]} and quantized_model {ends[1]}; "
            "pass a model that was quantized from this one"
        )
    with spooled(samples, reference.inputs) as spool:
        return _Pair(reference, quantized, spool).measure()


class _Pair:
    """A float graph and a quantized one, run side by side."""

    def __init__(self, reference: Graph, quantized: Graph, samples: Spool) -> None:
        self._samples = samples
        self._reference = prepare(reference, probe(reference, samples[0]), set())
        tensors = probe(self._reference, samples[0])
        self._placement = Placement(self._reference, tensors)
        axes = channel_axes(self._reference, tensors)
        self._equalize_like(quantized, find_streams(self._placement, tensors, axes))
        self._twins = self._match(quantized)
        self._runs = [
            subgraph(self._reference, self._twins, ()),
            subgraph(quantized, self._twins.values(), ()),
        ]

    def _match(self, quantized: Graph) -> dict[str, str]:
        """Map float tensors to the dequantized tensors that stand for them."""
        twins, producers = {}, quantized.producers()
        for node in quantized.nodes:
            source = producers.get(node.input(0))
            if node.op == "DequantizeLinear" and source and source.op == "QuantizeLinear":
                twins[source.inputs[0].removesuffix(EQUALIZED)] = node.output
        if not twins:
            raise ValueError(
                "quantized_model has no QuantizeLinear and DequantizeLinear pairs; pass what "
                "quantize_model returned, or a QDQ file"
            )
        twins |= {info.name: info.name for info in quantized.outputs}
        return {name: twins[name] for name in twins if name in self._placement.activations}

    def _equalize_like(self, quantized: Graph, streams: list[Stream]) -> None:
        """Give the float graph the other's channel factors, which only its weights record."""
        producers = quantized.producers()
        written = {node: stream for stream in streams for node in stream.writers}
        for node in filter(written.__contains__, self._reference.nodes):
            if twin := producers.get(node.output + EQUALIZED):
                parameters = run_graph(subgraph(quantized, twin.inputs[1:], ()), {})
                exact, scaled = _rows(node, self._reference.constants), _rows(twin, parameters)
                overlap, size = (exact * scaled).sum(1), (scaled * scaled).sum(1)
                factors = np.divide(overlap, size, out=np.ones_like(size), where=overlap > 0)
                written[node].divide(self._reference, factors)

    def _relevant(self, name: str, values: Mapping[str, Array]) -> Array:
        partner = self._placement.residual_partner(name)
        if partner is None or partner not in values:
            return values[name]
        return before_residual(values[name], values[partner])

    def _is_inner(self, name: str) -> bool:
        """Say whether a tensor's error shows better after the activation, max-pool or move next."""
        placement, reader = self._placement, self._placement.only_reader(name)
        is_input = any(info.name == name for info in self._reference.inputs)
        op = reader.op if reader else ""
        selected = op in MAXIMA or (op in MOVEMENT and not is_input)
        return selected or placement.feeds_only_tables(placement.owner(name))

    def measure(self) -> Comparison:
        names = [name for name in self._twins if not self._is_inner(name)]
        layers = {name: subgraph(self._reference, [name], set(names) - {name}) for name in names}
        powers = {name: np.zeros((2, 2)) for name in names}
        for feeds in progress(self._samples, "Comparing"):
            exact, results = (run_graph(graph, feeds) for graph in self._runs)
            rounded = {name: results[twin] for name, twin in self._twins.items()}
            inputs = feeds | {name: rounded[name] for name in names}
            for name, layer in layers.items():
                local = run_graph(layer, inputs) if layer.nodes else feeds
                y = self._relevant(name, rounded)
                for row, values in enumerate((rounded | {name: local[name]}, exact)):
                    x = self._relevant(name, values)
                    powers[name][row] += _power(x), _power(y - x)
        errors = (_layer_error(name, layer.nodes, powers[name]) for name, layer in layers.items())
        # A move that loses nothing, such as the Transpose around a TFLite layer, is no layer.
        return Comparison(e for e in errors if e.local < math.inf or not MOVEMENT.issuperset(e.ops))


def _rows(layer: Node, constants: Mapping[str, Array]) -> Array:
    """Return a row of weights and the bias for each output channel."""
    weight, bias = (constants[name].astype(np.float64) for name in layer.inputs[1:])
    return np.column_stack([to_filters(layer, weight).reshape(len(bias), -1), _BIAS_SHARE * bias])


def _layer_error(tensor: str, nodes: list[Node], powers: Array) -> LayerError:
    nodes = [node for node in nodes if node.op not in MOVEMENT] or nodes
    name = (nodes[0].name or nodes[0].output) if nodes else tensor
    ops = tuple(node.op for node in nodes) or ("input",)
    return LayerError(name, ops, tensor, _decibels(*powers[0]), _decibels(*powers[1]))


def _power(x: Array) -> float:
    return float(np.square(x).sum(dtype=np.float64))


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf
