"""Attention masks, kept as small as their source.

Exporters expand a mask of the keys to all pairs of queries and keys. Attention broadcasts its mask
by itself, so it needs no memory that grows with the square of the length.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn.graph.ir import Graph, Node
from qnn.graph.patterns.finder import Finder
from qnn.operations import ELEMENTWISE

_DEEPEST = 16


class Selection(NamedTuple):
    """Scores stay where the condition equals `keeps`, and become `fill` elsewhere."""

    condition: str
    keeps: bool
    fill: float


class Masks:
    """Adds each step once, before the first Attention that needs it; later layers share it."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._smallest: dict[str, str] = {}

    def combined(self, steps: Graph, changes: Iterable[str | Selection]) -> str:
        """Return one additive mask for these additions and selections, or the empty string."""
        mask = ""
        for change in changes:
            if isinstance(change, str):
                term = self.smallest(steps, change)
                mask = steps.add("Add", mask, term) if mask else term
            else:
                choices = mask or np.float32(0), np.float32(change.fill)
                condition = self.smallest(steps, change.condition)
                mask = steps.add("Where", condition, *choices[:: 1 if change.keeps else -1])
        return mask

    def smallest(self, steps: Graph, name: str, depth: int = 0) -> str:
        """Return a tensor that broadcasts to this one."""
        if name not in self._smallest:
            self._smallest[name] = (
                name if depth > _DEEPEST else self._shrunk(steps, name, depth + 1)
            )
        return self._smallest[name]

    def _shrunk(self, steps: Graph, name: str, depth: int) -> str:
        node = self._finder.producer(name, *ELEMENTWISE, "Cast", "Expand")
        if node is None:
            return name
        if node.op == "Expand":
            return self.smallest(steps, node.inputs[0], depth)
        if node.op == "GreaterOrEqual" and self._is_always_true(node):
            return steps.constant(np.True_)
        inputs = tuple(source and self.smallest(steps, source, depth) for source in node.inputs)
        if inputs == node.inputs:
            return name
        steps.nodes.append(replace(node, inputs=inputs, outputs=(steps.fresh_name(name),)))
        return steps.nodes[-1].output

    def _is_always_true(self, test: Node) -> bool:
        """Hugging Face's masks say "every query" as `arange(queries) >= 0`."""
        name, fixed = test.inputs[0], self._finder.sizes.fixed
        while view := self._finder.producer(name, "Reshape", "Unsqueeze"):
            name = view.inputs[0]
        if not (positions := self._finder.producer(name, "Range")):
            return False
        start, step, bound = map(fixed, (*positions.inputs[::2], test.inputs[1]))
        if start is None or step is None or bound is None:
            return False
        return bool(np.all((start >= bound) & (step > 0)))
