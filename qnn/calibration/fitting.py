"""What the samples say about a graph: its ranges, channel factors and integer weights."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from qnn.arrays import Array, ceil_div
from qnn.calibration.equalize import equalize, smoothing_factors
from qnn.calibration.placement import Placement
from qnn.calibration.ranges import Grid, Histogram, grids_between_layers
from qnn.calibration.running import Runner
from qnn.calibration.samples import Sample, progress, spread
from qnn.calibration.statistics import gather, relevant
from qnn.calibration.structure import Probe, channel_axes, identity, shape_of, weight_name
from qnn.calibration.weights import IntegerLayer, LayerFit, nearest_integers
from qnn.graph.ir import Graph, Node

# Weights and biases gain little from more samples, or more positions of a kernel, than these.
_FITTED_SAMPLES, _FITTED_POSITIONS = 128, 8192


@dataclass
class Calibration:
    """All that is needed to write the graph in any choice of precisions."""

    placement: Placement
    grids: dict[str, Grid] = field(default_factory=dict)
    """For the tensors of blocks on bytes."""
    own_grids: dict[str, Grid] = field(default_factory=dict)
    """For the inputs of convolutions that take floats, after smoothing."""
    smoothing: dict[str, Array] = field(default_factory=dict)
    """Divisors for the inputs of layers that take floats, shaped to broadcast against them."""
    equalized: set[str] = field(default_factory=set)
    fits: dict[Node, LayerFit] = field(default_factory=dict)
    _nearest: dict[Hashable, tuple[Array, Array]] = field(default_factory=dict)

    def integers(self, node: Node, input_scale: float | None, smoothed: bool) -> IntegerLayer:
        """Return a layer's weights, which are rounded when first asked for."""
        factors = self.smoothing[node.inputs[0]].ravel() if smoothed else None
        if node in self.fits:
            return self.fits[node].integers(input_scale, factors)
        constants = self.placement.graph.constants
        weight = constants[weight_name(node)]
        if (kind := (identity(weight), node.op == "ConvTranspose")) not in self._nearest:
            scaled = weight if factors is None else weight * factors  # It is then not shared.
            self._nearest[kind] = nearest_integers(node, scaled)
        return IntegerLayer(*self._nearest[kind], constants.get(node.input(2), np.zeros(0)))


def calibrate(
    graph: Graph, tensors: Probe, excluded: set[str], samples: list[Sample], method: str
) -> Calibration:
    """Pass over the samples twice. Equalization changes the weights of `graph` in between."""
    placement, axes = Placement(graph, tensors, excluded), channel_axes(graph, tensors)
    fitted = set(spread(samples, _FITTED_SAMPLES))
    statistics = gather(placement, axes, samples, fitted)
    while unbounded := {name for name in placement.rounded if not statistics[name].is_bounded}:
        placement = Placement(graph, tensors, excluded := excluded | unbounded)
        statistics = gather(placement, axes, samples, fitted)
    result = Calibration(placement, equalized=equalize(placement, tensors, axes, statistics))
    factors = smoothing_factors(placement, tensors, axes, statistics)
    for name, divisors in factors.items():
        trailing = len(shape_of(tensors, name)) - 1 - axes[name]
        result.smoothing[name] = divisors.reshape(-1, *[1] * trailing)

    # The extremes of an output, such as the top score, are what its user is after.
    answers = {placement.owner(info.name) for info in graph.outputs}
    histograms = {
        name: Histogram(statistics[name].bounds, "minmax" if name in answers else method)
        for name in placement.rounded
        if placement.owner(name) == name
    }
    own = {}
    for name, layers in placement.layers_by_input.items():
        differs = name in factors or name not in histograms or name in answers
        if differs and any(node.op != "Linear" for node in layers):
            tensor, divisors = statistics[name], factors.get(name, np.ones(1))
            extremes = float((tensor.low / divisors).min()), float((tensor.high / divisors).max())
            own[name] = Histogram(extremes, method)
        for node in filter(lambda node: node.inputs[1] not in placement.shared, layers):
            result.fits[node] = LayerFit(node, *(graph.constants[n] for n in node.inputs[1:]))

    run = Runner(graph, placement.measured)
    for sample in progress(samples, "Fitting"):
        values = run(sample.read())
        for name, x in values.items():
            if name in histograms:
                histograms[name].add(relevant(placement, name, x, values))
            if name in own:
                own[name].add(x / result.smoothing[name] if name in factors else x)
            for node in placement.layers_by_input.get(name, ()) if sample in fitted else ():
                if node in result.fits:
                    result.fits[node].add(x, ceil_div(_FITTED_POSITIONS, len(fitted)))
        values.clear()  # or two samples' tensors would be alive at once

    examples = sum(sample.examples for sample in samples)
    ranges = {name: histogram.range(examples) for name, histogram in histograms.items()}
    result.grids = grids_between_layers(placement, ranges)
    result.own_grids = result.grids | {n: Grid.covering(*h.range(examples)) for n, h in own.items()}
    return result
