"""What a pattern may ask about a graph, and how it replaces a node."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from qnn.graph.ir import Graph, Node
from qnn.graph.sizes import Sizes
from qnn.operations import SHAPE_READERS


class Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.sizes = graph, Sizes(graph)
        self.producers, self.consumers = graph.producers(), graph.consumers()
        self.replacements: dict[Node, Graph] = {}
        self._results = {info.name for info in graph.outputs}
        self._names, self._constants = set(graph.names), dict(graph.constants)

    def producer(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.op in ops else None

    def is_float32(self, name: str) -> bool:
        dtype = self.sizes.dtype(name)
        return dtype is not None and dtype == np.float32

    def are_private(self, inner: Collection[Node], last: Node) -> bool:
        """Say whether the values of `inner` serve only to compute `last`."""
        return all(
            node.output not in self._results
            and all(
                reader is last or reader in inner or reader.op in SHAPE_READERS
                for reader in self.consumers[node.output]
            )
            for node in inner
        )

    def instead_of(self, node: Node) -> Graph:
        """Return an empty graph for the steps that replace a node. The last writes its output."""
        steps = self.replacements[node] = Graph()
        steps.names, steps.constants = self._names, self._constants
        return steps

    def rewritten(self) -> Graph:
        """Return the graph with all replacements. What only they needed is still in it."""
        nodes = []
        for node in self.graph.nodes:
            nodes += self.replacements[node].nodes if node in self.replacements else [node]
        return replace(self.graph, nodes=nodes, constants=self._constants, names=self._names)

    def skip_casts(self) -> None:
        """Exporters write a Cast to float32 wherever the module would widen a float16."""
        for node in self.graph.nodes:
            if node.op in ("Cast", "CastLike") and all(
                map(self.is_float32, (node.output, node.inputs[0]))
            ):
                steps = self.instead_of(node)
                steps.add("Identity", node.inputs[0], name=node.name, output=node.output)
