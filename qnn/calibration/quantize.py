"""`quantize_model`: the stages of calibration in order."""

import difflib
import math
import numbers
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.calibration.costs import Costs
from qnn.calibration.equalize import smoothing_without_samples
from qnn.calibration.fitting import Calibration, calibrate
from qnn.calibration.noise import Judge
from qnn.calibration.placement import Placement, Precision
from qnn.calibration.precision import DEFAULT_FLOOR, choose
from qnn.calibration.prepare import prepare
from qnn.calibration.ranges import METHODS
from qnn.calibration.rewrite import rewrite
from qnn.calibration.running import guess, has_branches, probe
from qnn.calibration.samples import Sample, hold_out, spooled
from qnn.calibration.sources import Source, graph_of, with_module_imported
from qnn.calibration.structure import is_embedding, weight_name
from qnn.graph.ir import Graph, Node
from qnn.graph.simplify import simplify
from qnn.model import Model
from qnn.operations import CONVERSIONS
from qnn.runtime.settings import check_threads


def quantize_model(
    source: Source,
    samples: Iterable[Any] | None = None,
    *,
    method: str = "mse",
    exclude: Iterable[str] = (),
    min_db: float | None = None,
    threads: int | None = None,
) -> Model:
    """Return an 8-bit version of a float model, with the same float inputs and outputs.

    source: an .onnx, .tflite or .qnn file, a Model, a program of torch.export, or a PyTorch
        module, whose example is the first sample.
    samples: typical input batches, read once; tuples or dicts where there are several inputs.
        A fifth of them is held out to measure `model.accuracy`. Transformers can do without.
    method: how a tensor's range is chosen: "mse" (least squared error), "percentile" or "minmax".
    exclude: names of nodes, or of their outputs, to keep in float.
    min_db: the signal-to-noise ratio that every output must keep; 15 by default.
    threads: as in `load`, for the returned model.
    """
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; use one of {', '.join(map(repr, METHODS))}")
    if min_db is not None:
        if not isinstance(min_db, numbers.Real) or not math.isfinite(min_db):
            raise ValueError(f"min_db is {min_db!r}; pass a number of decibels, such as 25")
        if samples is None:
            raise ValueError("min_db needs samples to measure the accuracy on")
    source, samples = with_module_imported(source, samples)
    original = graph_of(source, "source")
    if any(node.op in (*CONVERSIONS, "DynamicQuantizeLinear") for node in original.nodes):
        raise ValueError("source is already quantized: run it as it is, or pass its float original")
    graph = simplify(original)
    excluded = _excluded_tensors(exclude, original, graph)
    check_threads(threads)  # Refuses a bad thread count now, not after the work.
    del original
    if samples is None:
        return Model(_without_samples(prepare(graph, guess(graph), excluded), excluded), threads)
    with spooled(samples, graph) as stored:
        fitting, judging = hold_out(stored)
        graph = prepare(graph, probe(graph, map(Sample.read, fitting)), excluded)
        tensors = probe(graph, map(Sample.read, fitting))
        if has_branches(graph):  # A layer stays in float unless its noise can be measured.
            judged = probe(graph, map(Sample.read, judging))
            excluded |= {node.output for node in graph.nodes if node.output not in judged}
        _require_layers(Placement(graph, tensors, excluded).layers)
        calibration = calibrate(graph, tensors, excluded, fitting, method)
        choice, accuracy = choose(
            calibration,
            Costs(calibration.placement, tensors),
            Judge(graph, tensors, judging),
            DEFAULT_FLOOR if min_db is None else min_db,
        )
    return Model(replace(rewrite(calibration, choice), accuracy=accuracy), threads)


def _without_samples(graph: Graph, excluded: set[str]) -> Graph:
    """Quantize what needs no range: embeddings, and linear layers with a range for each row."""
    placement = Placement(graph, tensors := guess(graph), excluded)
    _require_layers(placement.layers)
    costs = Costs(placement, tensors)
    chosen = [node for node in placement.layers if node.op == "Linear" or is_embedding(graph, node)]
    work = {node: costs.layer(node, None) for node in placement.layers}
    if 2 * sum(map(work.__getitem__, chosen)) < sum(work.values()):
        raise ValueError(
            "most of this model's work is in convolutions, whose ranges come from samples; "
            "pass some dozens of typical inputs"
        )
    for node in chosen:
        if not np.isfinite(graph.constants[weight_name(node)]).all():
            raise ValueError(f"the weight of {node} holds NaN or infinity")
    paying = [
        node for tie in placement.tied(chosen) if max(map(costs.gain, tie)) > 0 for node in tie
    ]
    calibration = Calibration(placement, smoothing=smoothing_without_samples(placement))
    return rewrite(calibration, dict.fromkeys(paying or chosen, Precision.FLOATS))


def _require_layers(layers: Collection[Node]) -> None:
    if not layers:
        raise ValueError(
            "source has nothing to quantize: no convolution, linear layer or embedding with "
            "constant float32 weights, other than those in exclude"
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
