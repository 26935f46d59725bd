"""Group norm, which PyTorch exports as an instance norm between two reshapes.

Those would copy a convolution's result twice, since its channels lie innermost.
"""

import numpy as np

from qnn.graph.ir import Node
from qnn.graph.patterns.finder import Finder
from qnn.shapes.types import is_known


def find(finder: Finder) -> None:
    for node in finder.graph.nodes:
        norm = node.op == "Reshape" and finder.producer(node.inputs[0], "InstanceNormalization")
        first = norm and finder.producer(norm.inputs[0], "Reshape")
        if norm and first and finder.are_private([first, norm], node):
            _replace(finder, first.inputs[0], norm, node)


def _replace(finder: Finder, x: str, norm: Node, last: Node) -> None:
    shape, grouped = finder.sizes.shape(x) or (), finder.sizes.shape(norm.output) or ()
    weights = [finder.graph.constants[x] for x in norm.inputs[1:] if x in finder.graph.constants]
    if min(len(shape), len(grouped)) < 3 or len(weights) < 2 or not is_known(shape[1:2]):
        return
    channels, groups = shape[1], weights[0].size
    is_restored = finder.sizes.shape(last.output) == shape and grouped[:2] == (shape[0], groups)
    if is_restored and groups and not channels % groups:
        spread = (np.repeat(each, channels // groups) for each in weights)
        attrs = {**norm.attrs, "num_groups": groups}
        steps = finder.instead_of(last)
        steps.add("GroupNormalization", x, *spread, name=norm.name, output=last.output, **attrs)
