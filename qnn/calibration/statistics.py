"""Running summaries of what the samples make of each tensor. None grows with their number."""

from collections.abc import Container, Mapping

import numpy as np

from qnn.arrays import Array
from qnn.calibration.placement import Placement
from qnn.calibration.running import Feeds, Runner
from qnn.calibration.samples import Sample, progress
from qnn.calibration.structure import by_channel

# Float32 must hold sums of squares.
_LARGEST = 1e15


class Statistics:
    """One tensor, channel by channel. Without a known channel axis it counts as one channel."""

    def __init__(self) -> None:
        self.low: Array = np.zeros(1)
        self.high: Array = np.zeros(1)
        self.early_span: Array = np.zeros(1)
        """The span after half of the samples; the other half shows how far to trust it."""
        self.count = 0
        """The number of values in each channel's mean and energy."""
        self.mean: Array = np.zeros(1)
        self.energy: Array = np.zeros(1)
        """The mean square."""

    @property
    def span(self) -> Array:
        return np.asarray(self.high - self.low)

    @property
    def bounds(self) -> tuple[float, float]:
        """The whole tensor's range, which includes zero."""
        return float(self.low.min()), float(self.high.max())

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.energy - self.mean**2, 0))

    @property
    def is_bounded(self) -> bool:
        """Whether a scale can cover the tensor, as none can where it is padded with -infinity."""
        return bool((np.abs([*self.bounds, self.energy.max() ** 0.5]) < _LARGEST).all())

    def add_range(self, rows: Array, early: bool) -> None:
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        if early:
            self.early_span = self.span

    def add_moments(self, rows: Array) -> None:
        if len(rows):
            self.count += len(rows)
            sums = rows.sum(0, np.float64)
            squares = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
            self.mean = self.mean + (sums - len(rows) * self.mean) / self.count
            self.energy = self.energy + (squares - len(rows) * self.energy) / self.count

    def divide(self, factors: Array) -> None:
        self.low, self.high = self.low / factors, self.high / factors
        self.mean, self.energy = self.mean / factors, self.energy / factors**2


def before_residual(x: Array, partner: Array) -> Array:
    """Return the least negative values that give the same `relu(x + partner)`.

    A residual branch often has a long negative tail that the ReLU hides; it needs no range.
    """
    return np.asarray(np.maximum(x, -np.maximum(partner, 0)))


def relevant(placement: Placement, name: str, x: Array, values: Feeds) -> Array:
    """Return a tensor's values as far as they matter to its readers."""
    partner = placement.residual_partner(name)
    return before_residual(x, values[partner]) if partner in values else x


def gather(
    placement: Placement, axes: Mapping[str, int], samples: list[Sample], fitted: Container[Sample]
) -> dict[str, Statistics]:
    """Take ranges from all the samples, and moments from those that weights are `fitted` on."""
    layers = [node for nodes in placement.layers_by_input.values() for node in nodes]
    with_moments = dict.fromkeys(name for node in layers for name in (node.inputs[0], node.output))
    statistics = {name: Statistics() for name in with_moments | placement.measured}
    run = Runner(placement.graph, statistics)
    for index, sample in enumerate(progress(samples, "Measuring ranges")):
        values = run(sample.read())
        for name, x in values.items():
            axis, tensor = axes.get(name), statistics[name]
            if name in with_moments and sample in fitted:
                tensor.add_moments(by_channel(x, axis))
            if name in placement.measured:
                rows = by_channel(relevant(placement, name, x, values), axis)
                # The middle of the samples may lie inside a batch.
                batch = len(x) if axis else 1
                middle = (
                    max(0, int((len(samples) / 2 - index) * batch)) * len(rows) // max(batch, 1)
                )
                for part, early in (rows[:middle], True), (rows[middle:], False):
                    if len(part):
                        tensor.add_range(part, early)
            if name in with_moments and not tensor.is_bounded:
                raise ValueError(
                    f"sample {sample.number} makes the tensor {name!r} NaN or larger than "
                    f"{_LARGEST:g}; check the model and the samples' scaling, or keep the layers "
                    "around it in float with exclude="
                )
        values.clear()  # or two samples' tensors would be alive at once
    return statistics
