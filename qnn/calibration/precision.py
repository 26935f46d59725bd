"""The choice of each layer's precision: more where that buys most for its time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qnn.calibration.costs import Costs
from qnn.calibration.fitting import Calibration
from qnn.calibration.noise import Judge, decibels, effects
from qnn.calibration.placement import Block, Choice, Precision
from qnn.calibration.rewrite import rewrite
from qnn.graph.ir import Node

DEFAULT_FLOOR = 15.0
"""Decibels below which an output counts as noise."""

# The share of the run time that a decibel is worth, up to a level at which models keep most of
# their decisions and beyond it. From the last level on, what is left is not worth the trials.
_GOOD_DB, _AMPLE_DB = 21, 32
_WORTH_BELOW, _WORTH_ABOVE = 0.05, 0.01
# Noise adds up only roughly, so the favourite is measured and the estimates are corrected.
_CORRECTIONS = 3
# Other inputs than those held out should keep the floor too.
_MARGIN_DB = 1
# A trial takes fewer samples where they would cost more than this.
_TRIAL_COST, _FEWEST_TRIED = 1e10, 2
# What a share of the run time is worth in noise, from more than any noise down to float32's own.
_PRICES = [2 ** (exponent / 4) for exponent in range(80, -240, -1)]


class _Option(NamedTuple):
    choice: Choice
    noise: float
    time: float


def _penalty(time: float, noise: float) -> float:
    level = min(decibels(noise), _AMPLE_DB)
    good = min(level, _GOOD_DB)
    return math.log(time) - _WORTH_BELOW * good - _WORTH_ABOVE * (level - good)


def choose(
    calibration: Calibration, costs: Costs, judge: Judge, floor: float
) -> tuple[Choice, dict[str, float]]:
    """Return the best trade of time and noise that keeps the floor, and its outputs' decibels."""
    fastest = costs.fastest
    measured = {0: judge.noise(rewrite(calibration, fastest))}

    def noise(index: int) -> dict[str, float]:
        if index not in measured:
            measured[index] = judge.noise(rewrite(calibration, options[index].choice))
        return measured[index]

    def keeps(index: int, least: float) -> bool:
        return all(reached >= least for reached in judge.accuracy(noise(index)).values())

    if decibels(judge.overall(noise(0))) >= _AMPLE_DB and keeps(0, floor + _MARGIN_DB):
        return fastest, judge.accuracy(noise(0))
    options = list(_Trade(calibration, costs, judge).options())
    correction = 1.0
    for _ in range(_CORRECTIONS):
        penalties = [_penalty(option.time, correction * option.noise) for option in options]
        best = penalties.index(min(penalties))
        correction = judge.overall(noise(best)) / (options[best].noise or math.inf)
    best = min(measured, key=lambda i: _penalty(options[i].time, judge.overall(noise(i))))
    last = len(options) - 1
    for least in (floor + _MARGIN_DB, floor):
        if keeps(best, least) or keeps(last, least):
            low, high = best, best if keeps(best, least) else last
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if keeps(middle, least) else (middle, high)
            return options[high].choice, judge.accuracy(noise(high))
    name, reached = min(judge.accuracy(noise(last)).items(), key=lambda item: item[1])
    raise ValueError(
        f"the output {name!r} keeps only {reached:.1f} dB, less than min_db={floor:g}, even with "
        f"nothing but {next(iter(options[last].choice))} in 8 bits; use the float model, or lower "
        "min_db"
    )


class _Trade:
    """Knows the noise and the time of each block and layer, and assumes that both add up."""

    def __init__(self, calibration: Calibration, costs: Costs, judge: Judge) -> None:
        placement = self._placement = calibration.placement
        self._costs, self._time = costs, costs.fixed + costs.blocks(placement.blocks, costs.fastest)
        count = max(_FEWEST_TRIED, int(_TRIAL_COST / self._time))

        def trial(choice: Choice) -> float:
            return judge.overall(judge.noise(rewrite(calibration, choice), count))

        def on_bytes(blocks: Sequence[Block]) -> float:
            return trial({node: Precision.BYTES for block in blocks for node in block.layers})

        def on_floats(layers: Sequence[Node]) -> float:
            return trial(dict.fromkeys(layers, Precision.FLOATS))

        nodes = len(placement.graph.nodes)
        blocks = {block: len(block.layers) for block in placement.blocks if block.rounded}
        self._on_bytes = effects(blocks, on_bytes, nodes)
        # Taking floats changes nothing for a convolution whose input was the only rounded tensor.
        self._on_floats = {
            node: noise / len(block.layers)
            for block, noise in self._on_bytes.items()
            for node in block.layers
            if len(block.rounded) == 1
            and node.op != "Linear"
            and node.inputs[0] not in calibration.smoothing
        }
        others = {
            node: 1
            for node, precision in placement.layers.items()
            if node not in self._on_floats
            and (precision is Precision.FLOATS or costs.gain(node) > 0)
        }
        self._on_floats |= effects(others, on_floats, nodes)

    def options(self) -> Iterator[_Option]:
        """Yield the choices that no other beats in both noise and time, from the fastest on."""
        ladders = [list(self._ladder(blocks)) for blocks in self._placement.units]
        yield (last := self._option(self._placement.blocks, self._costs.fastest, self._costs.fixed))
        for price in _PRICES:
            picks = [
                min(ladder, key=lambda option: option.noise / price + option.time / self._time)
                for ladder in ladders
            ]
            choice = {node: kind for pick in picks for node, kind in pick.choice.items()}
            if choice and choice != last.choice:
                yield (last := self._option(self._placement.blocks, choice, self._costs.fixed))

    def _ladder(self, blocks: list[Block]) -> Iterator[_Option]:
        """Yield a unit at its fastest, on floats, and then with ever more layers in float."""
        layers = [node for block in blocks for node in block.layers]
        yield self._option(blocks, {node: self._placement.layers[node] for node in layers})
        ties = [tie for tie in self._placement.tied(layers) if self._on_floats.keys() >= set(tie)]
        ties.sort(
            key=lambda tie: sum(map(self._costs.gain, tie)) / sum(self._on_floats[n] for n in tie)
        )
        for count in range(len(ties) + 1):
            yield self._option(blocks, {n: Precision.FLOATS for tie in ties[count:] for n in tie})

    def _option(self, blocks: list[Block], choice: Choice, fixed: float = 0) -> _Option:
        noise = sum(self._on_bytes[block] for block in blocks if block.is_on_bytes(choice))
        noise += sum(self._on_floats[n] for n, kind in choice.items() if kind is Precision.FLOATS)
        return _Option(choice, noise, self._costs.blocks(blocks, choice) + fixed)
