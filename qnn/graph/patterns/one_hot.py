"""An embedding that JAX and Keras write as a product with one-hot rows is a lookup."""

import numpy as np

from qnn.graph.ir import Node
from qnn.graph.patterns.finder import Finder


def find(finder: Finder) -> None:
    for node in finder.graph.nodes:
        cast = node.op == "Linear" and finder.producer(node.inputs[0], "Cast")
        test = cast and finder.producer(cast.inputs[0], "Equal")
        if test and finder.is_float32(node.output):
            _replace(finder, node, *sorted(test.inputs, key=finder.graph.constants.__contains__))


def _replace(finder: Finder, node: Node, ids: str, classes: str) -> None:
    constants, spread = finder.graph.constants, finder.producer(ids, "Expand")
    if not all(name in constants for name in (classes, *filter(None, node.inputs[1:]))):
        return
    weight, numbers = constants[node.inputs[1]], constants[classes]
    outputs, count = weight.shape
    source = finder.sizes.shape(spread.inputs[0] if spread else ids) or ()
    counts_up = numbers.shape[-1:] == (count,) and np.array_equal(numbers.flat, range(count))
    if not (counts_up and source[-1:] == (1,) and numbers.ndim <= len(source)):
        return
    if numbers.dtype not in (np.int32, np.int64) or not np.isfinite(weight).all():
        return
    # The last row is for the ids that equal no class. Clipping takes them to -1 or to `count`.
    table = np.concatenate([weight.T, np.zeros((1, outputs), weight.dtype)])
    table = np.ascontiguousarray(table + constants.get(node.input(2), np.float32(0)))
    steps, last = finder.instead_of(node), np.array([-1])
    rows = steps.add("Squeeze", steps.add("Slice", ids, np.array([0]), np.array([1]), last), last)
    rows = steps.add("Clip", rows, *(np.array(each, numbers.dtype) for each in (-1, count)))
    steps.add("Gather", table, rows, name=node.name, output=node.output)
