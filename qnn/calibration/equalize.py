"""Channel equalization: per-channel activation scales that cost nothing at inference.

ReLU, pools and residual additions commute with a positive factor on each channel. So the layers
that write a set of tensors joined by such nodes can divide a narrow channel by a small factor,
which gives it more of the 256 steps, and the layers that read them can multiply it back.

Smoothing does the same for any tensor that is computed in float, at the cost of a multiplication.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.calibration.placement import Placement, Roots
from qnn.calibration.ranges import STEPS
from qnn.calibration.statistics import Statistics
from qnn.calibration.structure import (
    Probe,
    axis_after,
    is_float,
    is_layer,
    layer_axis,
    rescale_layer,
    role,
    shape_of,
    to_filters,
)
from qnn.calibration.weights import WEIGHT_LIMIT
from qnn.graph.ir import Graph, Node
from qnn.operations import OPERATIONS, SHAPE_READERS
from qnn.operations.record import Role

_EXPONENTS = (0.25, 0.5, 0.75, 1.0)
_FLOORS = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64)
# Roughly the share of the weights' error that outlasts fitted rounding and bias correction.
_WEIGHT_ERROR_LEFT = 0.5
# Smoothing must promise to remove this share of a layer's noise to be worth its multiplication.
_SMOOTHING_GAIN = 0.2
# As shares of the median: a smaller gain or weight says that a channel is unused, and no more.
_LEAST_GAIN, _LEAST_WEIGHT = 0.5, 0.1


class Stream(NamedTuple):
    """Tensors that must share their factors, and the layers on both sides of them."""

    tensors: list[str]
    writers: list[Node]
    readers: list[Node]

    def divide(self, graph: Graph, factors: Array) -> None:
        """Divide each channel of the tensors, leaving what the graph computes as it is."""
        for node in self.writers:
            rescale_layer(graph, node, outputs=1 / factors)
        for node in self.readers:
            rescale_layer(graph, node, inputs=factors)


def equalize(
    placement: Placement,
    tensors: Probe,
    axes: Mapping[str, int],
    statistics: Mapping[str, Statistics],
) -> set[str]:
    """Rescale the graph's weights and the statistics alike. Return the tensors that changed."""
    graph = placement.graph
    changed: set[str] = set()
    for stream in find_streams(placement, tensors, axes):
        if not set(stream.writers + stream.readers) <= placement.layers.keys():
            continue
        rounded = [name for name in stream.tensors if name in placement.measured]
        owners = [statistics[name] for name in rounded if placement.owner(name) == name]
        readers = [_Reader(graph, node, statistics) for node in stream.readers]
        if (factors := _best_factors(owners, readers)) is not None:
            stream.divide(graph, factors)
            for name in filter(statistics.__contains__, stream.tensors):
                statistics[name].divide(factors)
            changed.update(stream.tensors)
    return changed


def smoothing_factors(
    placement: Placement,
    tensors: Probe,
    axes: Mapping[str, int],
    statistics: Mapping[str, Statistics],
) -> dict[str, Array]:
    """Return a divisor for each channel of those inputs of layers that would gain from one."""
    graph, found = placement.graph, {}
    for name, layers in placement.layers_by_input.items():
        rank = len(shape_of(tensors, name))
        if all(
            axes[name] == layer_axis(node, rank) and node.inputs[1] not in placement.shared
            for node in layers
        ):
            readers = [_Reader(graph, node, statistics) for node in layers]
            if (factors := _best_factors([statistics[name]], readers, _SMOOTHING_GAIN)) is not None:
                found[name] = factors.astype(np.float32)
    return found


def smoothing_without_samples(placement: Placement) -> dict[str, Array]:
    """Return divisors that share the unevenness of channels between inputs and linear weights.

    As in SmoothQuant, each is the root of a channel's size over that of the weights that read it.
    Only a norm's gain and bias tell the former; other channels count as equal.
    """
    graph, producers, found = placement.graph, placement.graph.producers(), {}

    def relative(squares: Array, least: float) -> Array:
        return np.asarray(np.maximum(np.sqrt(squares / (np.median(squares) or np.inf)), least))

    for name, layers in placement.layers_by_input.items():
        if all(node.op == "Linear" and node.inputs[1] not in placement.shared for node in layers):
            weights = [graph.constants[node.inputs[1]] for node in layers]
            columns = np.mean([np.square(w).mean(0, float) for w in weights], 0)
            sizes, norm = np.zeros_like(columns), producers.get(name)
            if norm and norm.op in ("LayerNormalization", "RMSNormalization"):
                # A gain scales values of a few standard deviations, and a bias comes once.
                for parameter, share in zip(norm.inputs[1:], (1, 0.5), strict=False):
                    values = graph.constants.get(parameter)
                    if values is not None and values.shape == sizes.shape:
                        sizes += np.square(share * values)
            ratios = relative(sizes, _LEAST_GAIN) / relative(columns, _LEAST_WEIGHT)
            found[name] = np.sqrt(ratios / np.median(ratios)).astype(np.float32)
    return found


def _carried(node: Node, graph: Graph, tensors: Probe, axes: Mapping[str, int]) -> tuple[str, ...]:
    """Return the inputs whose per-channel factors come out of a node unchanged."""
    operation, axis = OPERATIONS[node.op], axes.get(node.output)
    # A stream follows first results only, and the other parts of a Split would get the factors too.
    if axis is None or any(is_float(tensors, name) for name in node.outputs[1:]):
        return ()
    aligned = tuple(
        name
        for index, name in enumerate(node.inputs)
        if name in axes and axis_after(node, index, axes[name], tensors) == axis
    )
    if node.op in ("Add", "Sub"):
        return aligned if aligned == node.inputs else ()
    if node.op == "Mul" and len(set(node.inputs)) == 2:  # The other side is a gate.
        return tuple(n for n in aligned if tensors[n].shape == tensors[node.output].shape)[:1]
    if role(node) in (Role.MOVEMENT, Role.AVERAGE):
        others = [n for i, n in enumerate(node.inputs) if n and i not in (0, *operation.arguments)]
        commutes = all(n in graph.constants and not graph.constants[n].any() for n in others)
    else:
        commutes = operation.commutes_with_scaling
    return aligned if commutes and aligned == node.inputs[:1] else ()


def find_streams(placement: Placement, tensors: Probe, axes: Mapping[str, int]) -> list[Stream]:
    """Group the tensors that must share factors, leaving out groups that cannot take any."""
    graph = placement.graph
    pinned = {info.name for info in graph.inputs + graph.outputs}
    links = []
    for node in filter(lambda node: node.op not in SHAPE_READERS, graph.nodes):
        if is_layer(graph, node):
            x = node.inputs[0]
            if axes.get(x) != layer_axis(node, len(shape_of(tensors, x))):
                pinned.add(x)
            if node.inputs[1] in placement.shared or node.output not in tensors:
                pinned.update((x, node.output))
            continue
        carried = _carried(node, graph, tensors, axes)
        pinned.update(name for name in node.inputs if name not in carried)
        pinned.update(node.outputs[1:] if carried else node.outputs)
        links.append((node.output, *carried))
    streams, roots = defaultdict(list), Roots(links)
    for name in axes:
        streams[roots[name]].append(name)
    blocked, producers = {roots[name] for name in pinned}, graph.producers()
    return [
        Stream(
            stream,
            [producers[name] for name in stream if is_layer(graph, producers[name])],
            [node for name in stream for node in placement.readers(name) if is_layer(graph, node)],
        )
        for name, stream in streams.items()
        if name not in blocked and placement.activations.issuperset(stream)
    ]


class _Reader:
    """Predicts the noise that a layer's output gets, as a share of its variance."""

    def __init__(self, graph: Graph, node: Node, statistics: Mapping[str, Statistics]) -> None:
        filters = to_filters(node, graph.constants[node.inputs[1]])
        signal = float(statistics[node.output].variance.sum()) or np.inf
        self._peaks = np.abs(filters).max(3)
        self._gains = np.einsum("goit,goit->gi", filters, filters, dtype=float).ravel() / signal
        self._input_power = statistics[node.inputs[0]].variance * filters.shape[3] / signal

    def noise(self, factors: Array, squared_steps: float) -> float:
        groups = len(self._peaks)
        scaled = self._peaks * factors.astype(np.float32).reshape(groups, 1, -1)
        weight_steps = scaled.max(2) / WEIGHT_LIMIT
        power = (self._input_power / factors**2).reshape(groups, -1).sum(1)
        from_weights = (weight_steps**2).sum(1) @ power
        return float(squared_steps * (self._gains @ factors**2) + _WEIGHT_ERROR_LEFT * from_weights)


def _candidates(tensors: list[Statistics]) -> Iterator[Array]:
    """Propose factors from half of the samples alone.

    The ranges come from all of them, so a proposal that trusts a rarely active channel is caught
    by the other half and scores badly. Fitted on all, it would clip that channel in use.
    """
    spans = [t.early_span / t.early_span.max() for t in tensors if t.early_span.any()]
    if spans:
        widest = np.max(spans, 0)
        for exponent in _EXPONENTS:
            for floor in _FLOORS:
                yield np.maximum(widest, floor) ** exponent


def _best_factors(
    tensors: list[Statistics], readers: list[_Reader], gain: float = 0
) -> Array | None:
    def noise(factors: Array) -> float:
        spans = ((t.high / factors).max() - (t.low / factors).min() for t in tensors)
        squared_steps = sum((span / STEPS) ** 2 for span in spans)
        return sum(reader.noise(factors, squared_steps) for reader in readers)

    best = min(_candidates(tensors), key=noise, default=None)
    return (
        best if best is not None and noise(best) < (1 - gain) * noise(np.ones_like(best)) else None
    )
