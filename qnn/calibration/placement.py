"""Which nodes can run on integers, which tensors that rounds, and which of those share a scale."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from qnn.calibration.structure import (
    Probe,
    dependents,
    identity,
    is_embedding,
    is_float,
    is_layer,
    is_supported,
    role,
    shape_of,
    shared_weights,
    weight_name,
)
from qnn.graph.ir import Graph, Node
from qnn.operations import OPERATIONS, SHAPE_READERS
from qnn.operations.record import Role


class Precision(Enum):
    """How a layer with 8-bit weights gets its input."""

    BYTES = auto()
    """As bytes with a fixed scale, from cheap operations that work on bytes too."""
    FLOATS = auto()
    """As floats, which it smooths and rounds itself: a Linear does so row by row."""


Choice = Mapping[Node, Precision]
"""The layers that get 8-bit weights. The others stay in float."""


@dataclass(eq=False)
class Block:
    """Cheap operations that touch each other, and the layers that read their results.

    Either all of a block's layers take bytes, or its cheap operations run in float. So a block's
    noise and time hardly depend on what is chosen for another.
    """

    nodes: list[Node] = field(default_factory=list)
    layers: list[Node] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)

    def is_on_bytes(self, choice: Choice) -> bool:
        return choice.get(self.layers[0]) is Precision.BYTES


class Placement:
    """The most that can be done on integers in a prepared graph, divided into blocks.

    A table is a set of element-wise nodes that depend on one tensor. Only its input and its result
    are rounded, which is what makes one step of hard-swish, SiLU or GELU however it is spelled.
    """

    def __init__(self, graph: Graph, tensors: Probe, excluded: Collection[str] = ()) -> None:
        self.graph, self.shared = graph, shared_weights(graph)
        self._tensors, self._producers, self._readers = (
            tensors,
            graph.producers(),
            graph.consumers(),
        )
        self._outputs = {info.name for info in graph.outputs}
        variables = dependents(graph, (info.name for info in graph.inputs))
        self.activations = {name for name in variables if is_float(tensors, name)}
        """The float tensors that depend on the values of an input, not merely on its shape."""
        self.layers: dict[Node, Precision] = {}
        """The fastest precision of each layer and embedding."""
        self.tables: dict[Node, str] = {}
        """The tensor that each node of a table is a function of."""
        self._table_results: set[str] = set()
        nodes = [
            node
            for node in graph.nodes
            if node.output in self.activations and node.output not in excluded
        ]
        cheap = self._settle(nodes)
        self.layers_by_input: dict[str, list[Node]] = {}
        for node in filter(lambda node: is_layer(graph, node), self.layers):
            self.layers_by_input.setdefault(node.inputs[0], []).append(node)
        self.blocks = self._find_blocks(cheap)
        self.units = self._find_units()
        """Blocks that share weights, which are stored once and so have one precision."""
        self.rounded = dict.fromkeys(name for block in self.blocks for name in block.rounded)
        """The tensors that get a QuantizeLinear if every layer has its fastest precision."""
        self.measured = self.rounded | dict.fromkeys(self.layers_by_input)
        """The tensors that get one under some choice."""
        self._shares = self._find_shares(cheap)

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
        if shape_of(self._tensors, name) != shape_of(self._tensors, add.output):
            return None
        return add.inputs[1 - add.inputs.index(name)]

    def tied(self, layers: Iterable[Node]) -> list[list[Node]]:
        """Group layers by their weight."""
        groups = defaultdict(list)
        for node in layers:
            groups[identity(self.graph.constants[weight_name(node)])].append(node)
        return list(groups.values())

    def _sources(self, node: Node) -> list[str]:
        return [name for name in node.inputs if name in self.activations]

    def _settle(self, nodes: list[Node]) -> list[Node]:
        """Classify the layers, and return the cheap nodes between those that take bytes."""
        while True:
            cheap = self._leading_to_layers(self._following_layers(nodes))
            self.tables = {node: self.tables[node] for node in cheap if node in self.tables}
            integer = {*cheap, *self.layers}
            results = {
                node.output
                for node in self.tables
                if any(r in integer and r not in self.tables for r in self.readers(node.output))
            }
            # A result is rounded, so what was one table with it may be one no longer.
            if results <= self._table_results:
                return cheap
            self._table_results |= results

    def _following_layers(self, nodes: list[Node]) -> list[Node]:
        """Return the cheap nodes that can get all their inputs as bytes."""
        self.layers, self.tables = {}, {}
        given = {info.name for info in self.graph.inputs}
        on_bytes, cheap = set[str](), []
        for node in nodes:
            if is_embedding(self.graph, node):
                self.layers[node] = Precision.FLOATS
            elif is_layer(self.graph, node) and is_supported(node, self._tensors):
                # After a float operation, such as a norm, a range for each row costs no more.
                x = node.inputs[0]
                by_rows = node.op == "Linear" and x not in on_bytes and x not in given
                self.layers[node] = Precision.FLOATS if by_rows else Precision.BYTES
                on_bytes.update(() if by_rows else node.outputs)
            elif role(node) is Role.MOVEMENT and given.issuperset(self._sources(node)):
                given.update(node.outputs)
            elif on_bytes.issuperset(self._sources(node)):
                if not self._is_fused_clamp(node) and (origin := self._table_origin(node)):
                    self.tables[node] = origin
                if node in self.tables or self._is_fused_clamp(node) or self._has_operator(node):
                    on_bytes.update(node.outputs)
                    cheap.append(node)
        return cheap

    def _leading_to_layers(self, cheap: list[Node]) -> list[Node]:
        """Drop the nodes whose results no layer takes as bytes: rounding for them gains nothing."""
        kept = {node for node, precision in self.layers.items() if precision is Precision.BYTES}
        for node in reversed(cheap):
            if any(reader in kept for name in node.outputs for reader in self.readers(name)):
                kept.add(node)
        return [node for node in cheap if node in kept]

    def _is_scalar(self, name: str) -> bool:
        return not name or (name in self.graph.constants and self.graph.constants[name].size == 1)

    def _is_fused_clamp(self, node: Node) -> bool:
        producer = self._producers.get(node.input(0))
        return (
            role(node) is Role.TABLE
            and OPERATIONS[node.op].commutes_with_rounding
            and all(map(self._is_scalar, node.inputs[1:]))
            and producer is not None
            and (role(producer) is Role.ARITHMETIC or producer in self.layers)
            and producer not in self.tables
            and self.only_reader(producer.output) is node
        )

    def _table_origin(self, node: Node) -> str | None:
        if role(node) not in (Role.TABLE, Role.ARITHMETIC):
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
        return (
            role(node) in (Role.MOVEMENT, Role.AVERAGE, Role.ARITHMETIC)
            and self.activations.issuperset(filter(None, node.outputs))
            and all(n in self.activations or n in self.graph.constants for n in _operands(node))
            and set(self._sources(node)) <= set(_operands(node))
            and is_supported(node, self._tensors)
        )

    def _find_blocks(self, cheap: list[Node]) -> list[Block]:
        inner = {node.inputs[0] for node in cheap if self._is_fused_clamp(node)}
        inner |= {node.output for node in self.tables} - self._table_results
        roots = Roots([*self._sources(node), *filter(None, node.outputs)] for node in cheap)
        blocks = defaultdict[object, Block](Block)
        for node, precision in self.layers.items():
            if precision is Precision.BYTES:
                block = blocks[roots[node.inputs[0]]]
                block.rounded.append(node.inputs[0])
            else:
                block = blocks[node.inputs[0], precision]
            block.layers.append(node)
        for node in cheap:
            block = blocks[roots[node.output]]
            block.nodes.append(node)
            block.rounded += (n for n in (*self._sources(node), *node.outputs) if n)
        for block in blocks.values():
            block.rounded = [name for name in dict.fromkeys(block.rounded) if name not in inner]
        return list(blocks.values())

    def _find_units(self) -> list[list[Block]]:
        links = [block.layers for block in self.blocks] + self.tied(self.layers)
        roots, units = Roots([node.output for node in link] for link in links), defaultdict(list)
        for block in self.blocks:
            units[roots[block.layers[0].output]].append(block)
        return list(units.values())

    def _find_shares(self, cheap: list[Node]) -> dict[str, str]:
        """Give one scale to both sides of a node that selects values, so none is rounded twice.

        Where nothing else reads the input, the output's range is the one that matters.
        """
        shares: dict[str, str] = {}
        for node in filter(lambda node: role(node) is Role.MOVEMENT, cheap):
            for name in self._sources(node):
                if self.only_reader(name) and name not in shares and len(node.outputs) == 1:
                    shares[name] = node.output
                elif len(_operands(node)) == 1:  # Others would bring in values of their own.
                    shares.update(dict.fromkeys(node.outputs, name))
        return shares


def _operands(node: Node) -> list[str]:
    """Return the inputs that are data, as opposed to sizes, axes and the like."""
    arguments = OPERATIONS[node.op].arguments
    return [name for index, name in enumerate(node.inputs) if name and index not in arguments]


class Roots:
    """Gives one name to all the tensors that are linked, directly or through others."""

    def __init__(self, links: Iterable[Iterable[str]]) -> None:
        self._parents: dict[str, str] = {}
        for first, *others in links:
            for name in others:
                if self[name] != self[first]:
                    self._parents[self[name]] = self[first]

    def __getitem__(self, name: str) -> str:
        while (parent := self._parents.get(name)) is not None:
            self._parents[name] = self._parents.get(parent, parent)  # Keeps the paths short.
            name = parent
        return name
