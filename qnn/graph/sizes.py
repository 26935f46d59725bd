"""Types that also know which free sizes are equal, for patterns and importers.

Exporters compute a Reshape's target from other tensors' shapes. Only a reader who takes the mask's
length for the tokens' can tell that (batch, length, 384) becomes (batch, length, 12, 32).
"""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.graph.inference import NO_DTYPE, Types
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import ELEMENTWISE, MISFITS
from qnn.operations.record import sizes_in
from qnn.shapes.types import Equations, TensorType, is_known, unknown


class Sizes(Types):
    """Two free sizes that have one name, or are broadcast against each other, count as equal.

    Its methods return None for what they do not know. Compare sizes with `==` or `may_differ`.
    """

    def __init__(self, graph: Graph) -> None:
        self._equations, self._named = Equations(), defaultdict[object, int](unknown)
        # What a branch that is not taken would need of its sizes need not hold.
        self._learns = all(node.op != "If" for node in graph.nodes)
        super().__init__(graph)

    def dtype(self, name: str) -> DType | None:
        return None if (dtype := self[name].dtype) == NO_DTYPE else dtype

    def shape(self, name: str) -> Shape | None:
        return self[name].dims

    def rank(self, name: str) -> int | None:
        return self[name].rank

    def fixed(self, name: str) -> Array | None:
        """Return a constant, or the result of arithmetic on sizes that are not free."""
        x = self[name]
        if x.value is None or x.value.dtype != object:
            return x.value
        return x.value.astype(x.dtype) if is_known(x.value.flat) else None

    def _free_size(self, info: TensorInfo, size: str | None) -> int:
        is_name = size and size[0].isalpha() and (info.shape or ()).count(size) == 1
        return self._named[size] if is_name else unknown()

    def _lookup(self, name: str) -> TensorType:
        x, solve = super()._lookup(name), self._equations.solve
        if x.value is not None and x.value.dtype == object:
            return replace(x, value=np.array([*map(solve, x.value.flat)], object).reshape(x.shape))
        return x if is_known(x.dims or ()) else replace(x, dims=tuple(map(solve, x.shape)))

    def _visit(self, node: Node) -> None:
        with contextlib.suppress(*MISFITS):
            self._equate_broadcast(node)
        super()._visit(node)
        with contextlib.suppress(*MISFITS):
            x, y = self._lookup(node.inputs[0]), self._lookup(node.output)
            if node.op == "Reshape" and self._learns:
                self._equations.add(x.size, y.size)
            elif node.op == "Equal" and x.value is not None and y.value is None:
                # PyTorch resolves the -1 in `expand` by comparing each size with it.
                other: Any = self._lookup(node.inputs[1]).value
                if x.value.dtype == object and (other == -1).all():
                    self._known[node.output] = replace(y, value=(x.value == other).astype(object))

    def _equate_broadcast(self, node: Node) -> None:
        inputs = [self._lookup(name) for name in node.inputs if name]
        if node.op == "Expand":
            shapes = [tuple(sizes_in(inputs[1])), inputs[0].shape]
        elif node.op in ELEMENTWISE or node.op == "MatMul":
            shapes = [x.shape[: -2 if node.op == "MatMul" else None] for x in inputs]
        else:
            return
        for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
            free = [size for size in column if not is_known([size])]
            if self._learns and len(free) + column.count(1) == len(column):
                for size in free[1:]:
                    self._equations.add(free[0], size)
