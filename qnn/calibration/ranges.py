"""The range, and from it the scale and zero point, of each rounded tensor."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.calibration.placement import Placement
from qnn.calibration.structure import Parts
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph

Range = tuple[float, float]

STEPS = 255
_BINS = 4096
_PERCENTILE = 99.999
# Least squares tries ends from twice to 1/64 of the extreme.
_RANGE_SHARES = 2 ** (np.arange(20, -121, -1) / 20)
# How many values shape the tail, and how many are imagined beyond it after few examples. Such
# headroom gains decibels with four photos and only costs with dozens, so it fades.
_TAIL_VALUES, _UNSEEN_VALUES, _FEW_EXAMPLES = 64, 8, 8
# Rounding harms every input, and clipping a few outliers. Of the published models, a text detector
# did best at 4 and the classifiers at 1.
_ROUNDING_WEIGHT = 2
# Keeps the product of two scales a normal float32.
SMALLEST_SCALE = 1e-18


class Grid(NamedTuple):
    """The 256 real numbers that a uint8 tensor can hold."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        low, high = min(low, 0), max(high, 0)
        if low == high:
            high = 1  # Any scale holds zeros; this one also serves inputs of an ordinary size.
        zero = round(STEPS * low / (low - high))
        # Rounding the zero point moved the grid: stretch it to reach both ends again.
        scale = max(-low / zero if zero else 0, high / (STEPS - zero) if zero < STEPS else 0)
        return cls(np.float32(max(scale, SMALLEST_SCALE)), np.uint8(zero))


def _percentile(counts: Array, edges: Array, examples: int) -> Range:
    below = np.cumsum(counts)
    tail = below[-1] * (1 - _PERCENTILE / 100)
    first, last = np.searchsorted(below, tail, "right"), np.searchsorted(below, below[-1] - tail)
    return float(edges[first]), float(edges[last + 1])


def _tail_width(counts: Array, distances: Array) -> float:
    """Return the mean excess of the outermost values, given each bin's distance from the end."""
    taken = np.diff(np.cumsum(counts).clip(max=_TAIL_VALUES), prepend=0)
    return float(distances[np.flatnonzero(taken)[-1]] - taken @ distances / taken.sum())


def _clipping_errors(counts: Array, edges: Array, examples: int) -> tuple[Array, Array]:
    """Return candidates for the upper end of a range, and the squared error of clipping at each.

    New samples will exceed the largest value seen, the more so the fewer there were. So a few
    values are imagined beyond it, falling off exponentially as the outermost values do.
    """
    top, centres = edges[-1], (edges[:-1] + edges[1:]) / 2
    ends = top * _RANGE_SHARES
    errors = np.array([np.maximum(centres - end, 0) ** 2 @ counts for end in ends])
    if top > 0 and (width := _tail_width(counts[::-1], top - centres[::-1])) > 0:
        inside, outside = np.maximum(top - ends, 0), np.maximum(ends - top, 0)
        excess = inside * (inside + 2 * width) + 2 * width**2 * np.exp(-outside / width)
        errors += _UNSEEN_VALUES * min(1, _FEW_EXAMPLES / examples) ** 2 * excess
    return ends, errors


def _least_squares(counts: Array, edges: Array, examples: int) -> Range:
    highs, above = _clipping_errors(counts, edges, examples)
    depths, below = _clipping_errors(counts[::-1], -edges[::-1], examples)
    rounding = counts.sum() * ((depths[:, None] + highs) / STEPS) ** 2 / 12
    errors = below[:, None] + above + _ROUNDING_WEIGHT * rounding
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(depths[low]), float(highs[high])


METHODS: dict[str, Callable[[Array, Array, int], Range] | None] = {
    "minmax": None,
    "percentile": _percentile,
    "mse": _least_squares,
}
"""How each method picks a range, from a histogram's counts and edges and the number of examples."""


class Histogram:
    """Starts from a tensor's extremes, and adjusts them by what `add` shows it."""

    def __init__(self, extremes: Range, method: str) -> None:
        self._extremes, self._counts = extremes, np.zeros(_BINS)
        self._choose = METHODS[method] if extremes[1] - extremes[0] > SMALLEST_SCALE else None

    def add(self, x: Array) -> None:
        """Count the values other than zero, which every grid holds exactly."""
        if self._choose:
            low, high = self._extremes
            values = np.append(x.ravel("K"), np.float32(0))  # One more shows where zeros land.
            zeros = values.size - np.count_nonzero(values != 0)
            values -= low
            values *= _BINS / (high - low)
            bins = values.clip(0, _BINS - 1, out=values).astype(np.intp)
            self._counts += np.bincount(bins, minlength=_BINS)
            self._counts[bins[-1]] -= zeros

    def range(self, examples: int) -> Range:
        if not self._choose or not self._counts.any():
            return self._extremes
        return self._choose(self._counts, np.linspace(*self._extremes, _BINS + 1), examples)


def grids_between_layers(placement: Placement, ranges: Mapping[str, Range]) -> dict[str, Grid]:
    """Return the grid of each tensor that may be rounded, given the ranges of the owners."""
    ranges, parts = dict(ranges), Parts(placement.graph)
    results = defaultdict(list)
    for node, origin in placement.tables.items():
        if node.output in placement.rounded:
            results[origin].append(node.output)
    for name in results:
        if placement.owner(name) == name and placement.feeds_only_tables(name):
            steps = {y: Grid.covering(*ranges[placement.owner(y)]).scale for y in results[name]}
            ranges[name] = _without_flat_ends(parts.making(steps, {name}), ranges[name], steps)
    return {name: Grid.covering(*ranges[placement.owner(name)]) for name in placement.rounded}


def _without_flat_ends(tables: Graph, ends: Range, steps: Mapping[str, np.float32]) -> Range:
    """Spend no steps where the tables that read a tensor are flat, as hard-swish is below -3."""
    x = np.linspace(*ends, _BINS + 1, dtype=np.float32)
    first, last = _BINS, 0
    for result, y in run_graph(tables, {tables.inputs[0].name: x}).items():
        slack = 0.4 * steps[result]  # Under half, so that what tends to zero still rounds to it.
        y = np.nan_to_num(y.ravel().astype(np.float64))
        first = min(first, int(np.argmax(np.abs(y - y[0]) > slack)) - 1)
        last = max(last, _BINS + 1 - int(np.argmax(np.abs(y[::-1] - y[-1]) > slack)))
    return float(x[max(first, 0)]), float(x[min(last, _BINS)])
