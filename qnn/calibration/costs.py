"""An estimate of a graph's run time under a choice of precisions.

It counts work and never reads a clock, so that the same samples give the same model. The unit is
one float multiply-add in a large product.
"""

import math
from collections.abc import Iterable

from qnn.calibration.placement import Block, Choice, Placement, Precision
from qnn.calibration.structure import Probe, role, shape_of, weight_name
from qnn.graph.ir import Node
from qnn.operations.record import Role

_INTEGER_PRODUCT = 0.3
# Finishing an output, which is most of the work of a depthwise layer.
_OUTPUT = 16
_WEIGHT_BYTE = 1
# Added to every call: about a tenth of a millisecond, of which few programs would notice a part.
# So precision is nearly free in a tiny model, such as a streaming one, whose errors feed back.
_CALL = 10_000_000
_ON_FLOATS, _ON_BYTES, _CONVERSION = 8, 2, 8


class Costs:
    def __init__(self, placement: Placement, tensors: Probe) -> None:
        self._placement, self._tensors = placement, tensors
        variable = {node for block in placement.blocks for node in block.layers + block.nodes}
        self._from_integers = {name for node in variable for name in node.outputs}
        self.fixed = _CALL + sum(
            self._in_float(node)
            for node in placement.graph.nodes
            if node not in variable and node.output in placement.activations
        )
        """What runs in float under every choice."""
        paying = {
            node: placement.layers[node]
            for unit in placement.units
            if self.blocks(unit, placement.layers) < self.blocks(unit, {})
            for block in unit
            for node in block.layers
        }
        self.fastest: Choice = paying or placement.layers
        """Layers stay in float where converting their inputs would take more than 8 bits save."""

    def _size(self, name: str) -> int:
        return math.prod(shape_of(self._tensors, name))

    def _terms(self, node: Node) -> float:
        """Return the multiply-adds of a layer."""
        weight = shape_of(self._tensors, node.inputs[1])
        side = node.inputs[0] if node.op == "ConvTranspose" else node.output
        return max(self._size(side), math.prod(weight[:1])) * math.prod(weight[1:])

    def _in_float(self, node: Node) -> float:
        if role(node) is Role.PRODUCT:
            return self._terms(node) + _OUTPUT * self._size(node.output)
        return _ON_FLOATS * max(map(self._size, node.inputs + node.outputs))

    def layer(self, node: Node, precision: Precision | None) -> float:
        """An embedding pays for its whole table, which stands for the memory that it takes."""
        weights = _WEIGHT_BYTE * self._size(weight_name(node)) * (1 if precision else 4)
        if role(node) is not Role.PRODUCT:
            return weights
        if precision is None:
            return weights + self._in_float(node)
        work = _INTEGER_PRODUCT * self._terms(node) + _OUTPUT * self._size(node.output)
        if precision is Precision.FLOATS:
            work += _CONVERSION * self._size(node.inputs[0])
        return weights + work

    def gain(self, node: Node) -> float:
        """Return what 8 bits save a layer that takes floats."""
        return self.layer(node, None) - self.layer(node, Precision.FLOATS)

    def blocks(self, blocks: Iterable[Block], choice: Choice) -> float:
        time = 0.0
        for block in blocks:
            time += sum(self.layer(node, choice.get(node)) for node in block.layers)
            if block.is_on_bytes(choice):
                for name in block.rounded:
                    each = _ON_BYTES if name in self._from_integers else _CONVERSION
                    time += each * self._size(name)
            else:
                time += sum(map(self._in_float, block.nodes))
        return time
