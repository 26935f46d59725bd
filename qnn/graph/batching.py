"""When a large batch may run a few images at a time, which keeps each layer's input in cache."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.graph.lowering.context import Instruction
from qnn.runtime.view import View

SMALL_ARENA = 512 << 10  # fits L2
WEIGHTS_PER_ARENA_BYTE = 5  # each chunk reads all the weights, so large ones ask for larger chunks


class Walk(NamedTuple):
    """What planning found for one batch size."""

    batch: int
    views: Mapping[str, View]
    known: Mapping[str, Array]


def chunk_size(batch: int, arena_bytes: int, weight_bytes: int) -> int:
    """Return the largest divisor of the batch whose share of the arena is within the budget."""
    budget = max(SMALL_ARENA, weight_bytes // WEIGHTS_PER_ARENA_BYTE)
    most = min(max(budget * batch // max(arena_bytes, 1), 1), batch)
    return next(size for size in range(most, 0, -1) if batch % size == 0)


def keeps_images_apart(
    instructions: Iterable[Instruction],
    inputs: Iterable[str],
    outputs: Iterable[str],
    whole: Walk,
    chunk: Walk,
) -> bool:
    """Whether running the chunks one by one is sure to give the result of the whole batch."""

    def holds_images(name: str) -> bool:
        large, small = whole.views[name], chunk.views[name]
        sizes = (*large.shape[:1], *small.shape[:1]) == (whole.batch, chunk.batch)
        return sizes and large.shape[1:] == small.shape[1:] and large.strides[0] > 0

    batched = set(inputs)
    for instruction in instructions:
        if instruction.emit is None:
            continue
        # A new shape may mention the batch size; nothing else may depend on it.
        reshapes = instruction.nodes[0].op in ("Reshape", "Expand")
        for name in set(instruction.inputs if reshapes else instruction.reads) & set(whole.known):
            if not np.array_equal(whole.known[name], chunk.known[name]):
                return False
        results = [name for name in instruction.outputs if name]
        ranks = {whole.views[name].ndim for name in instruction.inputs if name in batched}
        if not ranks:
            if any(whole.views[name].shape != chunk.views[name].shape for name in results):
                return False
            continue
        axes = (node.attrs.get("axis", -1) % max(*ranks, 1) for node in instruction.nodes)
        if len(ranks) > 1 or 0 in axes or not all(map(holds_images, results)):
            return False
        batched.update(results)
    return batched.issuperset(outputs)
