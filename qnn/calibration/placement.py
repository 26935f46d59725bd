"""Which nodes will run on integers, which tensors are rounded, and which of those share a scale."""

from collections.abc import Collection

import numpy as np

from qnn.calibration.structure import MAXIMA, POOLS, REDUCTIONS, Probe, is_layer
from qnn.graph.ir import Graph, Node
from qnn.operations import ELEMENTWISE, MOVEMENT, SHAPE_READERS

ARITHMETIC = frozenset({"Add", "Sub", "Mul"})
_OTHER_OPERATORS = POOLS | REDUCTIONS | {"ArgMax", "Pad", "PRelu", "Resize", "Softmax"}


class Placement:
    """The places of the QuantizeLinear nodes in a prepared graph.

    A table is a set of element-wise nodes that depend on one tensor. Only its input and its result
    are rounded, which is what makes one step of hard-swish, SiLU or GELU however it is spelled.
    """

    def __init__(self, graph: Graph, tensors: Probe, excluded: Collection[str] = ()) -> None:
        self.graph = graph
        self._tensors = tensors
        self._producers = graph.producers()
        self._outputs = {info.name for info in graph.outputs}
        self._readers = graph.consumers()
        variables = {info.name for info in graph.inputs}
        nodes = []
        for node in graph.nodes:
            if node.op not in SHAPE_READERS and variables.intersection(node.inputs):
                variables.update(filter(None, node.outputs))
                nodes.append(node)
        self.activations = {name for name in variables if tensors[name].dtype == np.float32}
        """The float tensors that depend on the values of an input, not merely on its shape."""
        self.tables: dict[Node, str] = {}
        """The tensor that each node of a table is a function of."""
        self._fused: set[Node] = set()
        self._table_results: set[str] = set()
        self._floats = {node for node in nodes if any(name in excluded for name in node.outputs)}
        while self._settle(nodes):
            pass
        self.integer = {node for node in nodes if node not in self._floats}
        inner = {node.inputs[0] for node in self._fused}
        inner |= {node.output for node in self.tables} - self._table_results
        for node in self.integer:
            if is_layer(graph, node) or node.op in ("Concat", "Softmax"):
                inner.update(self._real_results(node))
        touched = (name for node in nodes if node in self.integer for name in _ends(node))
        self.rounded = dict.fromkeys(n for n in touched if n in self.activations and n not in inner)
        """The tensors that get a QuantizeLinear, in order."""
        self._shares = self._find_shares(nodes)
        self.answers = set(self._outputs)
        """The outputs, and the tensors whose values reach them one by one, extremes included."""
        for node in reversed(nodes):
            passes = node.op in MOVEMENT or node.op in ("Clip", "Concat", "Relu", "Softmax")
            if passes and self.answers.intersection(node.outputs):
                self.answers.update(node.inputs)

    def readers(self, name: str) -> list[Node]:
        """Return the nodes that read a tensor's values."""
        return [node for node in self._readers[name] if node.op not in SHAPE_READERS]

    def only_reader(self, name: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self._outputs else None

    def owner(self, name: str) -> str:
        """Return the tensor whose range sets this one's scale and zero point."""
        while name in self._shares:
            name = self._shares[name]
        return name

    def feeds_only_tables(self, name: str) -> bool:
        return name not in self._outputs and all(node in self.tables for node in self.readers(name))

    def residual_partner(self, name: str) -> str | None:
        """Return `other` where a tensor's only use is `relu(tensor + other)`."""
        add = self.only_reader(name)
        if add is None or add.op != "Add" or not self.activations.issuperset(add.inputs):
            return None
        after = self.only_reader(add.output)
        if after is None or after.op != "Relu":
            return None
        if self._tensors[name].shape != self._tensors[add.output].shape:
            return None
        return add.inputs[1 - add.inputs.index(name)]

    def _real_results(self, writer: Node) -> list[str]:
        """Return a node's result and its moved forms, unless an integer operator needs one of them.

        Where a step can write floats, rounding these would only lose bits and clip top scores.
        A convolution is faster writing bytes, though, which counts when it makes a whole image.
        """
        names = [writer.output]
        for moved in names:
            for node in filter(self.integer.__contains__, self.readers(moved)):
                if node.op not in MOVEMENT:
                    return []
                names += node.outputs
        sizes = (self._tensors[writer.output].shape or ())[2:]
        makes_image = writer.op in ("Conv", "ConvTranspose") and set(sizes) != {1}
        return [] if makes_image and self._outputs.intersection(names) else names

    def _settle(self, nodes: list[Node]) -> bool:
        """Classify the nodes once, and say whether that changed what the next round assumes."""
        before = len(self._floats), len(self._table_results)
        self.tables, self._fused = {}, set()
        for node in nodes:
            if node in self._floats:
                continue
            if self._is_fused_clamp(node):
                self._fused.add(node)
            elif origin := self._table_origin(node):
                self.tables[node] = origin
            elif not self._has_operator(node):
                self._floats.add(node)
            # Rounding a float result only to move it or look it up would lose accuracy in vain.
            sources = (
                self._producers.get(name) for name in node.inputs if name in self.activations
            )
            if self._is_light(node) and all(source in self._floats for source in sources):
                self._floats.add(node)
                self.tables.pop(node, None)
        for node in reversed(nodes):
            readers = [reader for name in node.outputs for reader in self.readers(name)]
            is_output = bool(self._outputs.intersection(node.outputs))
            # Nor is arithmetic worth it if NumPy gets the result, as in attention with its mask.
            cheap = self._is_light(node) or node.op in ARITHMETIC or node.op == "Softmax"
            if cheap and not is_output and self._floats.issuperset(readers):
                self._floats.add(node)
            elif node in self.tables and not self.feeds_only_tables(node.output):
                if node.output in self.activations:
                    self._table_results.add(node.output)
                else:
                    self._floats.add(node)
        return before != (len(self._floats), len(self._table_results))

    def _is_light(self, node: Node) -> bool:
        """Say whether a node gains too little from integers to be worth a rounding of its own."""
        return node in self.tables or node.op in {*MOVEMENT, "Concat", "GlobalMaxPool", "ReduceMax"}

    def _is_scalar(self, name: str) -> bool:
        return not name or (name in self.graph.constants and self.graph.constants[name].size == 1)

    def _is_fused_clamp(self, node: Node) -> bool:
        producer = self._producers.get(node.inputs[0])
        return (
            node.op in ("Relu", "Clip")
            and all(map(self._is_scalar, node.inputs[1:]))
            and producer is not None
            and (producer.op in ARITHMETIC or is_layer(self.graph, producer))
            and producer not in self._floats
            and producer not in self.tables
            and self.only_reader(producer.output) is node
        )

    def _table_origin(self, node: Node) -> str | None:
        if node.op not in ELEMENTWISE:
            return None
        origins = set()
        for name in node.inputs:
            producer = self._producers.get(name)
            if producer in self.tables and name not in self._table_results:
                origins.add(self.tables[producer])
            elif not self._is_scalar(name):
                origins.add(name)
        return origins.pop() if len(origins) == 1 and origins <= self.activations else None

    def _has_operator(self, node: Node) -> bool:
        constants = self.graph.constants
        if node.op in ARITHMETIC or node.op == "Concat":
            return node.output in self.activations and all(
                name in self.activations
                or (name in constants and np.isfinite(constants[name]).all())
                for name in node.inputs
            )
        if node.inputs[0] not in self.activations or self.activations.intersection(node.inputs[1:]):
            return False
        if node.op == "MaxPool":
            return not any(node.outputs[1:])
        if node.op == "Resize":
            return bool(node.attrs.get("mode") != "cubic" and not node.attrs.get("antialias"))
        return is_layer(self.graph, node) or node.op in MOVEMENT or node.op in _OTHER_OPERATORS

    def _find_shares(self, nodes: list[Node]) -> dict[str, str]:
        """Give one scale to both sides of a node that selects values, so none is rounded twice.

        Where nothing else reads the input, the output's range is the one that matters.
        """
        shares: dict[str, str] = {}
        for node in nodes:
            if node not in self.integer or node.output not in self.rounded:
                continue
            joins = node.op in ("Concat", "Pad")
            nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
            if joins or nearest or node.op in MOVEMENT or node.op in MAXIMA:
                for name in filter(self.rounded.__contains__, node.inputs):
                    if self.only_reader(name) and name not in shares and len(node.outputs) == 1:
                        shares[name] = node.output
                    elif not joins:
                        shares.update(dict.fromkeys(node.outputs, name))
        return shares


def _ends(node: Node) -> tuple[str, ...]:
    return node.inputs + node.outputs
