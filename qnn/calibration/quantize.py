"""`quantize_model`: the stages of calibration in order."""

import difflib
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from qnn.arrays import Array
from qnn.calibration.cautions import float_nodes, starved_tensors
from qnn.calibration.equalize import equalize
from qnn.calibration.placement import Placement
from qnn.calibration.prepare import prepare
from qnn.calibration.ranges import METHODS, Ranges
from qnn.calibration.rewrite import Rewriter
from qnn.calibration.samples import Spool, progress, spooled
from qnn.calibration.statistics import gather, watch
from qnn.calibration.structure import channel_axes, is_layer, probe
from qnn.calibration.weights import LayerFit
from qnn.formats.loading import read_graph
from qnn.graph.ir import Graph, Node
from qnn.graph.simplify import simplify
from qnn.model import Model
from qnn.runtime.settings import check_threads

Source = str | os.PathLike[str] | Model

# Weights and biases gain little from more samples, or more positions of a kernel, than these.
_FITTED_SAMPLES, _FITTED_POSITIONS = 128, 8192


def quantize_model(
    source: Source,
    samples: Iterable[Any],
    *,
    method: str = "mse",
    exclude: Iterable[str] = (),
    threads: int | None = None,
) -> Model:
    """Return an 8-bit version of a float model, with the same float inputs and outputs.

    source: an .onnx, .tflite or .qnn file, or a Model such as `from_torch` returns.
    samples: typical input batches, read once; tuples or dicts where there are several inputs.
    method: how a tensor's range is chosen: "mse" (least squared error), "percentile" or "minmax".
    exclude: names of nodes, or of their outputs, to keep in float.
    threads: as in `load`, for the returned model.
    """
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; use one of {', '.join(map(repr, METHODS))}")
    original = graph_of(source, "source")
    if any(
        node.op in ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
        for node in original.nodes
    ):
        raise ValueError("source is already quantized: run it as it is, or pass its float original")
    graph = simplify(original)
    excluded = _excluded_tensors(exclude, original, graph)
    check_threads(threads)  # Refuses a bad thread count now, not after the work.
    with spooled(samples, graph.inputs) as spool:
        graph = prepare(graph, probe(graph, spool[0]), excluded)
        del original
        tensors = probe(graph, spool[0])
        placement, axes = Placement(graph, tensors, excluded), channel_axes(graph, tensors)
        if not placement.integer:
            raise ValueError(
                "source has nothing to quantize: no float32 operation that qnn has an integer "
                "operator for, other than those in exclude"
            )
        fitted = range(0, len(spool), math.ceil(len(spool) / _FITTED_SAMPLES))
        statistics = gather(placement, axes, spool, fitted)
        equalized = equalize(placement, tensors, axes, statistics)
        ranges = Ranges(placement, statistics, method)
        fits = _second_pass(placement, ranges, spool, fitted)
    grids = ranges.grids(spool.examples)
    model = Model(Rewriter(placement, grids, fits, equalized).run(), threads)
    asked = Placement(graph, tensors).integer - placement.integer
    for message in (*float_nodes(model, asked), *starved_tensors(placement, statistics, grids)):
        warnings.warn(message, stacklevel=2)
    return model


def _second_pass(
    placement: Placement, ranges: Ranges, samples: Spool, fitted: Collection[int]
) -> dict[Node, LayerFit]:
    """Run the equalized graph, showing `ranges` the tensors and each layer its `fitted` inputs."""
    graph, fits, by_input = placement.graph, {}, defaultdict(list)
    for node in graph.nodes:
        if node in placement.integer and is_layer(graph, node):
            fits[node] = LayerFit(node, *(graph.constants[name] for name in node.inputs[1:]))
            by_input[node.inputs[0]].append(fits[node])

    def see(name: str, x: Array, relevant: Array) -> None:
        ranges.add(name, relevant)
        if number in fitted:
            for fit in by_input[name]:
                fit.add(x, math.ceil(_FITTED_POSITIONS / len(fitted)))

    for number in progress(range(len(samples)) if ranges.histograms else fitted, "Fitting"):
        watch(placement, samples[number], see)
    return fits


def graph_of(source: Source, argument: str) -> Graph:
    if isinstance(source, Model):
        return source.graph
    if isinstance(source, str | os.PathLike):
        return read_graph(source)
    raise TypeError(
        f"{argument} is a {type(source).__name__}; pass a path or a qnn.Model, which "
        "qnn.from_torch(module, example) makes of a PyTorch module"
    )


def _excluded_tensors(exclude: Iterable[str], original: Graph, simplified: Graph) -> set[str]:
    """Return the outputs of the named nodes. A name from before simplification counts too.

    People list all the nodes of a part of their file, so one that was folded away is no error.
    """
    if not isinstance(exclude, Iterable):
        raise TypeError(f"exclude is {exclude!r}; pass a list of the names of nodes")
    remaining, by_name = simplified.producers(), defaultdict(set)
    for node in simplified.nodes:
        by_name[node.name or node.output].add(node.output)
    outputs: dict[str, set[str]] = {name: set() for name in original.source_nodes}
    for node in original.nodes + simplified.nodes:
        # A layer that took in the Add of its bias keeps its name, and writes the Add's output.
        results = {node.output} if node.output in remaining else by_name[node.name]
        for name in filter(None, (node.name, *node.outputs)):
            outputs.setdefault(name, set()).update(results)
    excluded: set[str] = set()
    for name in [exclude] if isinstance(exclude, str) else exclude:
        if name not in outputs:
            nearest = difflib.get_close_matches(str(name), outputs, cutoff=0)
            raise ValueError(
                f"exclude has {name!r}, which names no node; the nearest are {nearest}"
            )
        excluded |= outputs[name]
    return excluded
