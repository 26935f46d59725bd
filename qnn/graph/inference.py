"""The type of every tensor, by the rules of the operations and without running anything."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array, DType
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import MISFITS, OPERATIONS, SHAPE_READERS
from qnn.operations.evaluation import as_tuple, keywords
from qnn.shapes.types import MOST_SIZES, TensorType, is_known, unknown

NO_DTYPE = np.dtype(object)
"""That of the results of a malformed node, whose reference then says what is wrong."""


def may_hold_sizes(x: TensorType) -> bool:
    short = x.dims is not None and is_known(x.dims) and x.size <= MOST_SIZES
    return short and x.dtype.kind in "iub"


def compute_on_sizes(node: Node, operands: Sequence[Any]) -> list[Array]:
    """Return a node's results as arrays of objects. It raises one of MISFITS where it cannot."""
    function = OPERATIONS[node.op].on_sizes
    if function is None:
        raise LookupError(node.op)
    if node.op not in SHAPE_READERS:
        operands = [x if x is None else x.astype(object) for x in operands]
    return [np.asarray(y, object) for y in as_tuple(function(*operands, **keywords(node)))]


def _dtypes(node: Node, inputs: Sequence[Any]) -> list[DType]:
    rule = OPERATIONS[node.op].dtypes
    if callable(rule):
        return [rule(*inputs, **node.attrs)] * len(node.outputs)
    sources = (rule[min(index, len(rule) - 1)] for index in range(len(node.outputs)))
    return [inputs[each].dtype if isinstance(each, int) else each for each in sources]


def infer(node: Node, inputs: Sequence[TensorType | None]) -> list[TensorType]:
    """Return the types of a node's results. What does not fit is left for a call to report."""
    count, rule = len(node.outputs), OPERATIONS[node.op].shapes
    dtypes, shapes = [NO_DTYPE] * count, list[Any]([None] * count)
    with contextlib.suppress(*MISFITS):
        dtypes = _dtypes(node, inputs)
        found = rule(*inputs, **keywords(node)) if rule else None
        shapes = [*found, *shapes] if isinstance(found, list) else [found] * count
    results = list(map(TensorType, dtypes, shapes))
    if not may_hold_sizes(results[0]):
        return results
    reads_shape = node.op in SHAPE_READERS
    if reads_shape or all(may_hold_sizes(x) and x.value is not None for x in inputs if x):
        with contextlib.suppress(*MISFITS):
            values = compute_on_sizes(node, [x if reads_shape else x and x.value for x in inputs])
            return list(map(TensorType, dtypes, shapes, values))
    return results


class Types:
    """Answers for a graph that may still be growing, visiting each node once."""

    def __init__(self, graph: Graph, batch: int | None = None) -> None:
        """A `batch` takes the place of the first size of every input."""
        self._graph, self._visited = graph, 0
        self._known = {info.name: self._declared(info, batch) for info in graph.inputs}

    def __getitem__(self, name: str) -> TensorType:
        for node in self._graph.nodes[self._visited :]:
            if node.op in OPERATIONS:
                self._visit(node)
        self._visited = len(self._graph.nodes)
        return self._lookup(name)

    def of_next(self, node: Node) -> TensorType:
        """Return the type of the first result of a node that is not in the graph yet."""
        return infer(node, [self[name] if name else None for name in node.inputs])[0]

    def _declared(self, info: TensorInfo, batch: int | None) -> TensorType:
        if info.shape is None:
            return TensorType(info.dtype)
        dims = [n if isinstance(n, int) else self._free_size(info, n) for n in info.shape]
        return TensorType(info.dtype, tuple(dims if batch is None else [batch, *dims[1:]]))

    def _free_size(self, info: TensorInfo, size: str | None) -> int:
        return unknown()

    def _visit(self, node: Node) -> None:
        inputs = [self._lookup(name) if name else None for name in node.inputs]
        self._known.update(zip(node.outputs, infer(node, inputs), strict=True))

    def _lookup(self, name: str) -> TensorType:
        if (constant := self._graph.constants.get(name)) is not None:
            return TensorType(constant.dtype, constant.shape, constant)
        return self._known.get(name) or TensorType(NO_DTYPE)
