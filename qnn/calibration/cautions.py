"""What a user must be told about a quantized model: nodes in float, and tensors that lose parts."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from qnn.calibration.placement import Placement
from qnn.calibration.ranges import Grid
from qnn.calibration.statistics import Statistics
from qnn.calibration.structure import MAXIMA, is_layer
from qnn.graph.ir import Node
from qnn.model import Model
from qnn.operations import MOVEMENT

# A part of a tensor that gets fewer steps than this has three bits or less.
_FEWEST_STEPS = 8
# A channel seen fewer times than this may be narrow by chance.
_FEWEST_VALUES = 16
_NAMES_SHOWN = 8


def float_nodes(model: Model, expected: Iterable[Node]) -> Iterator[str]:
    """Name what runs in NumPy, apart from the nodes of which the user has asked that."""
    asked = set(map(str, expected))
    if names := [name for name in model.fallbacks if name not in asked]:
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield (
            "for want of an integer operator (see model.fallbacks), these run in NumPy float: "
            f"{', '.join(names[:_NAMES_SHOWN])}{rest}"
        )


def starved_tensors(
    placement: Placement, statistics: Mapping[str, Statistics], grids: Mapping[str, Grid]
) -> Iterator[str]:
    reported = set()
    # Tensors that share a scale get one warning, and a Concat explains it best.
    for node in sorted(placement.graph.nodes, key=lambda node: node.op != "Concat"):
        if node.output not in grids or placement.owner(node.output) in reported:
            continue
        step = float(grids[node.output].scale)
        if part := _starved_part(placement, node, statistics, _FEWEST_STEPS * step):
            reported.add(placement.owner(node.output))
            yield (
                f"one scale cannot serve {node.output!r}, the output of {node}: {part} gets fewer "
                f"than {_FEWEST_STEPS} of its 255 steps of {step:.3g}. "
                f"exclude={_neighbours(placement, node)} keeps it in float"
            )


def _starved_part(
    placement: Placement, node: Node, statistics: Mapping[str, Statistics], least: float
) -> str | None:
    """Name what a node's output all but loses to its largest values, if anything."""
    if node.op in ("Add", "Concat", "Sub"):
        # A faint term of a sum is common; one that vanishes, as beside a mask, is not.
        limit = least if node.op == "Concat" else least / _FEWEST_STEPS / 2
        for name in filter(statistics.__contains__, node.inputs):
            if 0 < np.ptp(statistics[name].bounds) < limit:
                return f"its part {name!r}"
    span = statistics[node.output].span
    live = span[span > 0]
    if live.size and np.median(live) < least / 2:
        return "the median channel"
    # Inside a network some channels are always faint; in an output each one is an answer.
    unbounded = is_layer(placement.graph, node) or node.op == "Relu"
    is_answer = unbounded and node.output in placement.answers
    if is_answer and statistics[node.output].range_count >= _FEWEST_VALUES and (live < least).any():
        return f"channel {np.flatnonzero(span == live.min())[0]}"
    return None


def _neighbours(placement: Placement, writer: Node) -> list[str]:
    """Name the nodes that must all run in float if the writer's output is to stay unrounded."""
    nodes = [writer]
    for node in nodes:
        if node is writer or node.op in {*MOVEMENT, *MAXIMA, "Concat"}:
            readers = (reader for name in node.outputs for reader in placement.readers(name))
            nodes += [reader for reader in dict.fromkeys(readers) if reader not in nodes]
    return list(dict.fromkeys(node.name or node.output for node in nodes))
