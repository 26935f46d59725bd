"""`compare`: where a quantized model departs from its float original."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.calibration.noise import Judge, decibels, effects
from qnn.calibration.pair import Pair, spliced
from qnn.calibration.prepare import prepare
from qnn.calibration.running import Runner, probe
from qnn.calibration.samples import Sample, progress, spooled, spread
from qnn.calibration.sources import Source, graph_of, with_module_imported
from qnn.calibration.statistics import relevant
from qnn.calibration.structure import is_layer
from qnn.errors import import_extra
from qnn.graph.ir import Graph
from qnn.graph.simplify import simplify
from qnn.operations import CONVERSIONS, MOVEMENT
from qnn.tables import format_table, printable

# Each layer's effect takes a run of the whole model on this many samples at most.
_TRIED_SAMPLES = 8
_FIGURES = ("effect", "local", "accumulated")
# The width of the figures' columns, and the most that the operations get.
_FIGURES_WIDTH, _OPERATIONS_WIDTH = 29, 16


@dataclass(frozen=True)
class LayerError:
    """Signal-to-noise ratios in decibels: higher is better, and 8 bits give about 40 at best."""

    name: str
    """The layer's main node, as `exclude=` takes it."""
    ops: tuple[str, ...]
    tensor: str
    local: float
    """Against the float layer run on the quantized model's own input to it."""
    accumulated: float
    """Against the float model."""
    effect: float
    """Of the model's outputs, with only this layer quantized."""


class Comparison(Sequence[LayerError]):
    """The layers, worst effect first. It prints as a table."""

    def __init__(self, layers: Iterable[LayerError]) -> None:
        self.in_order = tuple(layers)
        self._worst_first = sorted(self.in_order, key=lambda layer: layer.effect)

    def __len__(self) -> int:
        return len(self.in_order)

    def __getitem__(self, index: Any) -> Any:
        return self._worst_first[index]

    def __repr__(self) -> str:
        room = shutil.get_terminal_size().columns - _FIGURES_WIDTH - _OPERATIONS_WIDTH - 2
        rows = [
            (
                *(f"{getattr(layer, kind):{max(len(kind), 6)}.1f}" for kind in _FIGURES),
                _shortened(" ".join(layer.ops), _OPERATIONS_WIDTH),
                _shortened(printable(layer.name), max(room, _OPERATIONS_WIDTH)),
            )
            for layer in self
        ]
        return format_table((*_FIGURES, "operations", "layer"), rows, 5)

    def plot(self) -> Any:
        """Return a matplotlib Figure of the errors, with the layers in the order that they run."""
        figure = import_extra("matplotlib.pyplot", "plot").figure(
            figsize=(9, 1.5 + 0.2 * len(self)), layout="constrained"
        )
        axes, places = figure.subplots(), range(len(self))
        axes.plot([layer.local for layer in self.in_order], places, "o", label="local")
        axes.plot([layer.accumulated for layer in self.in_order], places, ".-", label="accumulated")
        axes.plot([layer.effect for layer in self.in_order], places, "x", label="effect")
        axes.set_yticks(places, [layer.name for layer in self.in_order], parse_math=False)
        axes.set(xlabel="signal to noise, dB (higher is better)", ylim=(len(self), -1))
        axes.grid(alpha=0.3)
        axes.legend()
        return figure


def _shortened(text: str, width: int) -> str:
    """Keep both ends, since exporters' names differ at either."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - kept]}...{text[-kept:]}"


def compare(float_model: Source, quantized_model: Source, samples: Iterable[Any]) -> Comparison:
    """Measure each layer's error on `samples`. The models are paths or Models.

    Tensors are matched by name, so the quantized model must have been made from this float one.
    """
    float_model, samples = with_module_imported(float_model, samples)
    reference = simplify(graph_of(float_model, "float_model"))
    quantized = simplify(graph_of(quantized_model, "quantized_model"))
    if any(node.op in CONVERSIONS for node in reference.nodes):
        raise ValueError("float_model is quantized; the order is float_model, quantized_model")
    ends = [[info.name for info in g.inputs + g.outputs] for g in (reference, quantized)]
    if set(ends[0]) != set(ends[1]):
        raise ValueError(
            f"float_model has the inputs and outputs {ends[0]} and quantized_model {ends[1]}; "
            "pass a model that was quantized from this one"
        )
    if not any(node.op in CONVERSIONS for node in quantized.nodes):
        raise ValueError(
            "quantized_model has no QuantizeLinear or DequantizeLinear; pass what quantize_model "
            "returned, or a QDQ file"
        )
    with spooled(samples, reference) as stored:
        reference = prepare(reference, probe(reference, map(Sample.read, stored)), set())
        tensors = probe(reference, map(Sample.read, stored))
        pair = Pair(reference, tensors, quantized)
        errors = _errors(pair, quantized, stored)
        judge = Judge(reference, tensors, spread(stored, _TRIED_SAMPLES), heads=False)
        found = effects(
            {
                name: local + 1e-30
                for name, (local, _) in errors.items()
                if pair.layers[name].is_rounded
            },
            lambda names: judge.overall(judge.noise(pair.with_quantized(names))),
            len(reference.nodes),
        )
    return Comparison(
        LayerError(
            *_title(pair.layers[name].exact), name, *map(decibels, (*noise, found.get(name, 0)))
        )
        for name, noise in errors.items()
    )


def _errors(pair: Pair, quantized: Graph, samples: list[Sample]) -> dict[str, list[float]]:
    """Return the local and the accumulated noise of each layer that the samples run."""
    run_exact, run_quantized = (
        Runner(pair.reference, pair.twins),
        Runner(quantized, pair.twins.values()),
    )
    run_layers: dict[tuple[str, ...], Runner] = {}
    powers = {name: np.zeros((2, 2)) for name in pair.layers}
    for sample in progress(samples, "Comparing"):
        exact, results = run_exact(feeds := sample.read()), run_quantized(feeds)
        rounded = feeds | {
            name: results[twin] for name, twin in pair.twins.items() if twin in results
        }
        names = tuple(
            name
            for name, layer in pair.layers.items()
            if name in exact
            and all(info.name in rounded for info in layer.exact.inputs + layer.exact.outputs)
        )
        if names not in run_layers:
            run_layers[names] = Runner(pair.side_by_side(names), map(spliced, names))
        local = run_layers[names](rounded)
        for name in names:
            y = relevant(pair.placement, name, rounded[name], rounded)
            powers[name] += (
                _powers(relevant(pair.placement, name, local[spliced(name)], rounded), y),
                _powers(relevant(pair.placement, name, exact[name], exact), y),
            )
    return {
        name: [noise / max(signal, 1e-30) for signal, noise in rows.tolist()]
        for name, rows in powers.items()
        if any(name in names for names in run_layers)
    }


def _powers(exact: Array, found: Array) -> list[float]:
    """Return the power of the signal and of the noise, leaving out what masks make infinite."""
    if exact.shape != found.shape:  # A choice of boxes, say, came out differently.
        return [0, 0]
    finite = np.isfinite(exact)
    x = exact[finite].astype(np.float64)
    return [float(x @ x), np.square(found[finite] - x).sum()]


def _title(layer: Graph) -> tuple[str, tuple[str, ...]]:
    nodes = [node for node in layer.nodes if node.op not in MOVEMENT] or layer.nodes
    main = next((node for node in nodes if is_layer(layer, node)), nodes[0])
    return main.name or main.output, tuple(node.op for node in nodes)
