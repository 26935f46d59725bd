"""Measuring a quantized graph against the float one, and finding the parts that cause the noise."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from qnn.arrays import Array
from qnn.calibration.running import Feeds, Segments, has_branches
from qnn.calibration.samples import Sample, progress
from qnn.calibration.structure import Probe, dependents, is_embedding, is_layer
from qnn.graph.ir import Graph

Part = TypeVar("Part")

# As shares of the signal's power: the noise of float32 itself, and more than that of any guess.
_LEAST_NOISE, _MOST_NOISE = 1e-15, 1e3
# Larger values are masks.
_LARGEST = 1e15
# Fewer values than this say nothing of their variance.
_FEWEST_VALUES = 8
# Each trial runs the whole graph, so their number must be bounded for time to be linear.
_MOST_TRIALS, _FEWEST_TRIALS, _TRIED_NODES = 128, 4, 32_000


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


class Judge:
    """Gives the noise in a graph's results as a share of their variance in the float graph.

    It also watches the heads, the layers that no other layer follows. An output may hide their
    noise: a Softmax while the samples are easy, a Concat of scores with larger boxes always.
    """

    def __init__(
        self, graph: Graph, tensors: Probe, samples: list[Sample], heads: bool = True
    ) -> None:
        layers = [n for n in graph.nodes if is_layer(graph, n) or is_embedding(graph, n)]
        computed = dependents(graph, (node.output for node in layers))
        followed = set[str]()
        for node in reversed(graph.nodes):
            if is_layer(graph, node) or not followed.isdisjoint(node.outputs):
                followed.update(node.inputs)
        self._heads = [node.output for node in layers if node.output not in followed]
        # Labels, and what is picked by them, change in jumps. The heads stand in for these.
        jumpy = dependents(graph, (n for n in computed if n in tensors and _is_index(tensors, n)))
        self._outputs = [info.name for info in graph.outputs if info.name in computed]
        self._smooth = [n for n in self._outputs if n not in jumpy and _is_real(tensors, n)]
        if self._smooth == self._outputs and (has_branches(graph) or not heads):
            self._heads = []
        self._names = self._smooth + self._heads
        self._segments = Segments(graph, self._names)
        self._exact = [
            Sample.store(
                _checked(self._segments(s.read()), self._names, s.number), s.number, s.file
            )
            for s in samples
        ]

    def noise(self, variant: Graph, count: int | None = None) -> dict[str, float]:
        """Measure each watched tensor, on the first `count` samples or on all."""
        run = self._segments.variant(variant)
        sums = {name: np.zeros(4) for name in self._names}
        for stored in self._exact[:count]:
            results = run(exact := stored.read())
            for name in filter(exact.__contains__, self._names):
                sums[name] += _sums(exact[name], results.get(name))
        return {name: _share(*each) for name, each in sums.items()}

    def overall(self, noise: Mapping[str, float]) -> float:
        kinds = filter(None, (self._smooth, self._heads))
        return float(np.mean([np.mean([noise[name] for name in kind]) for kind in kinds] or 0))

    def accuracy(self, noise: Mapping[str, float]) -> dict[str, float]:
        """Return the decibels of each output that depends on a layer."""
        stand_in = max((noise[name] for name in self._heads), default=_LEAST_NOISE)
        return {name: decibels(noise.get(name, stand_in)) for name in self._outputs}


def _is_real(tensors: Probe, name: str) -> bool:
    return tensors[name].dtype.kind == "f"


def _is_index(tensors: Probe, name: str) -> bool:
    return tensors[name].dtype.kind in "iu" and tensors[name].dtype.itemsize > 1


def _checked(results: Feeds, names: list[str], number: int) -> Feeds:
    for name in names:
        if name in results and np.isnan(results[name]).any():
            raise ValueError(
                f"sample {number} makes the tensor {name!r} NaN; check the model and the samples"
            )
    return results


def _sums(exact: Array, found: Array | None) -> Array:
    """Return the count, sum and squares of the exact values, and the squares of the errors."""
    usable = np.abs(exact) < np.float32(_LARGEST)
    x = exact[usable].astype(np.float64)
    if found is None or found.shape != exact.shape:
        return np.array([x.size, x.sum(), x @ x, x @ x])
    error = np.nan_to_num(found[usable] - x, nan=_LARGEST).clip(-_LARGEST, _LARGEST)
    return np.array([x.size, x.sum(), x @ x, error @ error])


def _share(count: float, total: float, squares: float, errors: float) -> float:
    signal = squares - total**2 / count if count >= _FEWEST_VALUES else squares
    if signal <= 1e-12 * squares:  # A constant.
        signal = squares
    return float(np.clip(errors / signal if signal else errors, _LEAST_NOISE, _MOST_NOISE))


def effects(
    suspects: Mapping[Part, float], trial: Callable[[Sequence[Part]], float], nodes: int
) -> dict[Part, float]:
    """Return the noise that each part causes, given that of a `trial` with only some quantized.

    Where there are too many to try each, neighbours are tried together and the noisiest groups are
    halved. A group's noise is divided among its parts in proportion to their values in `suspects`.
    """
    parts = list(suspects)
    # Halves come in pairs.
    budget = min(max(_TRIED_NODES // nodes, _FEWEST_TRIALS), _MOST_TRIALS) // 4 * 4
    first = len(parts) if len(parts) <= budget else budget // 2
    pending = [(len(parts) * i // first, len(parts) * (i + 1) // first) for i in range(first)]
    groups: list[tuple[bool, float, int, int]] = []
    for _ in progress(range(min(budget, len(parts))), "Finding the noise"):
        if not pending:
            _, _, start, stop = heapq.heappop(groups)
            pending = [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        start, stop = pending.pop()
        heapq.heappush(groups, (stop - start == 1, -trial(parts[start:stop]), start, stop))
    found: dict[Part, float] = {}
    for _, negated, start, stop in groups:
        total = sum(suspects[part] for part in parts[start:stop])
        found |= {part: -negated * suspects[part] / total for part in parts[start:stop]}
    return found
