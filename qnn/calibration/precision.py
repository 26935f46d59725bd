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
    fastest = calibration.placement.layers
    measured = {0: judge.noise(rewrite(calibration, fastest))}

    def noise(index: int) -> dict[str, float]:
        if index not in measured:
            measured[index] = judge.noise(rewrite(calibration, options[index].choice))
        return measured[index]

    def keeps(index: int, least: float) -> bool:
        return all(reached >= least for reached in judge.accuracy(noise(index)).values())

    if decibels(judge.overall(noise(0))) >= _AMPLE_DB and keeps(0, floor + _MARGIN_DB):
        return fastest, judge.accuracy(noise(0))
    options = [option for option in _Trade(calibration, costs, judge).options() if option.choice]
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
        placement = calibration.placement
        self._blocks, self._fastest, self._costs = placement.blocks, placement.layers, costs
        self._time = costs.fixed + sum(map(self._fastest_time, self._blocks))
        count = max(_FEWEST_TRIED, int(_TRIAL_COST / self._time))

        def trial(choice: Choice) -> float:
            return judge.overall(judge.noise(rewrite(calibration, choice), count))

        def on_bytes(blocks: Sequence[Block]) -> float:
            return trial({node: Precision.BYTES for block in blocks for node in block.layers})

        def on_floats(layers: Sequence[Node]) -> float:
            return trial(dict.fromkeys(layers, Precision.FLOATS))

        nodes = len(placement.graph.nodes)
        self._on_bytes = effects(
            {b: len(b.layers) for b in self._blocks if b.rounded}, on_bytes, nodes
        )
        # Taking floats changes nothing for a convolution whose input was the only rounded tensor.
        self._on_floats = {
            node: noise / len(block.layers)
            for block, noise in self._on_bytes.items()
            for node in block.layers
            if len(block.rounded) == 1
            and node.op != "Linear"
            and node.inputs[0] not in calibration.smoothing
        }
        others = {node: 1 for node in self._fastest if node not in self._on_floats}
        self._on_floats |= effects(others, on_floats, nodes)

    def _fastest_time(self, block: Block) -> float:
        layers = sum(self._costs.layer(node, self._fastest[node]) for node in block.layers)
        return layers + self._costs.cheap_nodes(block, on_bytes=True)

    def options(self) -> Iterator[_Option]:
        """Yield the choices that no other beats in both noise and time, from the fastest on."""
        ladders = [list(self._ladder(block)) for block in self._blocks]
        last = None
        for price in (math.inf, *_PRICES):
            picks = [
                min(ladder, key=lambda option: option.noise / price + option.time / self._time)
                if price < math.inf
                else ladder[0]
                for ladder in ladders
            ]
            if picks != last:
                last = picks
                yield _Option(
                    {node: precision for pick in picks for node, precision in pick.choice.items()},
                    sum(pick.noise for pick in picks),
                    sum(pick.time for pick in picks) + self._costs.fixed,
                )

    def _ladder(self, block: Block) -> Iterator[_Option]:
        """Yield a block on bytes, on floats, and then with ever more of its layers in float."""
        costs = self._costs
        if block in self._on_bytes:
            choice = dict.fromkeys(block.layers, Precision.BYTES)
            yield _Option(choice, self._on_bytes[block], self._fastest_time(block))
        extra = {n: costs.layer(n, None) - costs.layer(n, Precision.FLOATS) for n in block.layers}
        layers = sorted(block.layers, key=lambda node: extra[node] / self._on_floats[node])
        time = costs.cheap_nodes(block, on_bytes=False)
        time += sum(costs.layer(node, Precision.FLOATS) for node in layers)
        for count in range(len(layers) + 1):
            yield _Option(
                dict.fromkeys(layers[count:], Precision.FLOATS),
                sum(self._on_floats[node] for node in layers[count:]),
                time + sum(extra[node] for node in layers[:count]),
            )
