"""Rewrites that bring the graphs of all importers to one form: exact rules, then `patterns`.

Weights are never copied, and quantized weights stay integers behind their DequantizeLinear.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from qnn.arrays import Array, Shape
from qnn.errors import ModelError
from qnn.graph.branches import find_guards
from qnn.graph.inference import Types
from qnn.graph.ir import Graph, Node
from qnn.graph.patterns import PASSES, Finder
from qnn.operations import CONVERSIONS, MISFITS, MOVEMENT, RANDOM, RESHAPES, evaluate, fold
from qnn.operations.control import is_true
from qnn.shapes.geometry import normal_axes, normal_axis, pad_pairs
from qnn.shapes.limits import outputs_limited_to
from qnn.shapes.types import is_known

# A small file must not make loading allocate much. A folded result may be as large as its inputs
# or have _SMALL elements; all together may have _SPARE elements more than twice the constants.
_SMALL = 1 << 20
_SPARE = 1 << 24
# Real graphs settle in two or three rounds, and keep a Pad within five nodes of its Conv.
_MAX_ROUNDS = 8
_MAX_CHAIN = 8


Rewrite = list[Node] | None
"""The nodes that replace one, or None to keep it."""


def simplify(graph: Graph) -> Graph:
    """Return an equivalent graph with the same inputs and outputs; `graph` must be valid."""
    budget = _SPARE + 2 * sum(value.size for value in graph.constants.values())
    graph, budget = _settle(graph, budget)
    finder = Finder(graph)
    for searches in PASSES:
        for search in searches:
            search(finder)
        if finder.replacements:
            graph, budget = _settle(finder.rewritten(), budget)
            finder = Finder(graph)
    return graph


def _settle(graph: Graph, budget: int) -> tuple[Graph, int]:
    """Apply the rules until none does anything. Return what is left of the budget too."""
    graph = prune(graph)
    for _ in range(_MAX_ROUNDS):
        rewriter = _Rewriter(graph, budget)
        if not rewriter.run():
            break
        graph, budget = prune(rewriter.graph), rewriter.budget
    return graph, budget


def _renamed(node: Node, names: dict[str, str]) -> Node:
    if names.keys().isdisjoint(node.inputs + node.outputs):
        return node
    inputs = tuple(names.get(name, name) for name in node.inputs)
    return replace(node, inputs=inputs, outputs=tuple(names.get(n, n) for n in node.outputs))


def prune(graph: Graph) -> Graph:
    """Drop what no output needs, and an Identity whose only job is to name an output."""
    outputs = {info.name for info in graph.outputs}
    fixed = {*outputs, *graph.constants, *(info.name for info in graph.inputs)}
    live, names, nodes = set(outputs), dict[str, str](), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(filter(None, node.inputs))
            if node.op == "Identity" and node.output in outputs and node.inputs[0] not in fixed:
                names[node.inputs[0]] = node.output
                fixed.add(node.inputs[0])
            else:
                nodes.append(node)
    nodes = [_renamed(node, names) for node in reversed(nodes)]
    constants = {name: value for name, value in graph.constants.items() if name in live}
    ends = list(graph.inputs), list(graph.outputs)
    return Graph(*ends, nodes, constants, set(graph.names), graph.source_nodes, graph.accuracy)


def _identity(source: str, node: Node) -> list[Node]:
    return [Node("Identity", (source,), node.outputs[:1], name=node.name)]


def _permutation(transpose: Node, rank: int) -> Shape:
    return normal_axes(transpose.attrs.get("perm", range(rank)[::-1]), rank)


def _axis_after(node: Node, before: Shape, after: Shape, axis: int) -> int | None:
    """Return where a movement takes an axis, if that stays whole."""
    if node.op == "Transpose":
        return _permutation(node, len(before)).index(axis)
    place = before[axis], math.prod(before[:axis])
    places = [(size, math.prod(after[:index])) for index, size in enumerate(after)]
    return places.index(place) if node.op in RESHAPES and place in places else None


class _Rewriter:
    """One round: copies the nodes in order into `graph`, rewriting each by what came before it.

    A rule never changes an earlier node. It adds a changed copy, and `prune` drops the original.
    """

    def __init__(self, source: Graph, budget: int) -> None:
        self.graph = replace(source, nodes=[], constants=dict(source.constants))
        self.budget, self._nodes = budget, source.nodes
        self._constants, self._types = self.graph.constants, Types(self.graph)
        self._in_branches = {node.output for node in find_guards(source)}
        self._outputs = {info.name for info in source.outputs}
        self._readers = Counter(name for node in source.nodes for name in node.inputs)
        self._readers.update(self._outputs)
        self._producers: dict[str, Node] = {}
        self._aliases: dict[str, str] = {}
        self._conversions: dict[object, str] = {}
        self._dynamic_conversions: dict[str, tuple[str, ...]] = {}

    def run(self) -> bool:
        """Fill `graph`, and say whether any rule applied."""
        pending, changed = self._nodes[::-1], False
        while pending:
            node = _renamed(pending.pop(), self._aliases)
            replacement = self._rewrite(node)
            if replacement is None:
                self.graph.nodes.append(node)
                self._producers.update(dict.fromkeys(filter(None, node.outputs), node))
            else:
                changed = True
                pending += replacement[::-1]
        return changed

    def _rewrite(self, node: Node) -> Rewrite:
        try:
            for rule in (_Rewriter._fold, *_RULES.get(node.op, ())):
                if (replacement := rule(self, node)) is not None:
                    return replacement
        except MISFITS as error:
            if node.output in self._in_branches:  # It may never run.
                return None
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"{node} is malformed: {error}") from error
        return None

    def _values(self, names: tuple[str, ...]) -> list[Array | None] | None:
        """Return the values of these inputs if all are constant or omitted."""
        for name in names:
            if name and name not in self._constants:
                return None
        return [self._constants.get(name) for name in names]

    def _producer(self, name: str, *ops: str) -> Node | None:
        node = self._producers.get(name)
        return node if node is not None and node.op in ops else None

    def _dequantized_constant(self, name: str) -> Node | None:
        node = self._producer(name, "DequantizeLinear")
        return node if node and self._values(node.inputs) else None

    def _weight(self, name: str) -> Array | None:
        """Return a constant, or the integers of a dequantized one."""
        node = self._dequantized_constant(name)
        return self._constants.get(node.inputs[0] if node else name)

    def _per_tensor(self, conversion: Node) -> tuple[object, ...] | None:
        """Return a conversion's scale and zero point in comparable form, if single constants."""
        values = self._values(conversion.inputs[1:])
        if values is None or any(value is not None and value.size != 1 for value in values):
            return None
        return tuple((value.dtype, value.item()) for value in values if value is not None)

    def _evaluate(self, node: Node, inputs: list[Array | None]) -> tuple[Array, ...] | None:
        """Evaluate a node, unless that takes more memory than loading may."""
        size = sum(value.size for value in inputs if value is not None)
        if size > self.budget or node.op == "Einsum":  # Einsum alone does not check its size.
            return None
        try:
            with outputs_limited_to(min(self.budget, max(size, _SMALL))):
                results = fold(node, inputs)
        except MemoryError:
            return None
        for result in results:
            if inputs[0] is None or not np.may_share_memory(result, inputs[0]):
                self.budget -= result.size
        return results

    def _fold(self, node: Node) -> Rewrite:
        if node.op in ("DequantizeLinear", *RANDOM) or not (inputs := self._values(node.inputs)):
            return None
        if (results := self._evaluate(node, inputs)) is None:
            return None
        self._constants.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0])
        return []

    def _skip_identity(self, node: Node) -> Rewrite:
        if node.output in self._outputs:
            return None
        self._aliases[node.output] = node.inputs[0]
        self._readers[node.inputs[0]] += self._readers[node.output] - 1
        return []

    def _take_branch(self, node: Node) -> Rewrite:
        if (condition := self._constants.get(node.inputs[0])) is None:
            return None
        return _identity(node.inputs[1 if is_true(condition) else 2], node)

    def _fold_sizes(self, node: Node) -> Rewrite:
        """Sizes that no input can change become constants."""
        if node.op != "Shape" and not self._producer(node.inputs[0], "Shape"):
            return None
        result = self._types.of_next(node)
        if result.value is None or not is_known(result.value.flat):
            return None
        self._constants[node.output] = result.value.astype(result.dtype)
        return []

    def _merge_duplicate(self, node: Node) -> Rewrite:
        if node.inputs[0] in self._constants or not (parameters := self._per_tensor(node)):
            return None
        key = node.op, node.inputs[0], parameters, node.attrs.get("output_dtype", 0)
        first = self._conversions.setdefault(key, node.output)
        return None if first == node.output else _identity(first, node)

    def _share_range(self, node: Node) -> Rewrite:
        """Fused operators each quantize their input, so that query, key and value repeat it."""
        outputs = self._dynamic_conversions.setdefault(node.inputs[0], node.outputs)
        if outputs == node.outputs or len(outputs) != len(node.outputs):
            return None
        pairs = zip(outputs, node.outputs, strict=True)
        return [Node("Identity", (first,), (again,), name=node.name) for first, again in pairs]

    def _skip_round_trip(self, node: Node) -> Rewrite:
        """Quantizing what was dequantized with the same parameters gives the same integers."""
        source = self._producer(node.inputs[0], "DequantizeLinear")
        if not source or not node.input(2) or source.attrs.get("output_dtype"):
            return None
        parameters = self._per_tensor(node)
        if not parameters or parameters != self._per_tensor(source):
            return None
        scale, zero_point = (self._constants[name] for name in node.inputs[1:])
        exact = scale.dtype == np.float32 and 1e-37 < scale.item() < 1e33
        return _identity(source.inputs[0], node) if exact and zero_point.itemsize <= 2 else None

    def _move_integers(self, node: Node) -> Rewrite:
        """Apply a movement of a dequantized constant to its integers."""
        source = self._dequantized_constant(node.inputs[0])
        if not source or (arguments := self._values(node.inputs[1:])) is None:
            return None
        integers, attrs = self._constants[source.inputs[0]], dict(source.attrs)
        if attrs.get("block_size"):
            return self._transpose_blocks(node, source) if node.op == "Transpose" else None
        if not (moved := self._evaluate(node, [integers, *arguments])):
            return None
        if not self._per_tensor(source):
            axis = normal_axis(attrs.get("axis", 1), integers.ndim)
            attrs["axis"] = _axis_after(node, integers.shape, moved[0].shape, axis)
            if attrs["axis"] is None:
                return None
        names = (self.graph.constant(part, source.inputs[0]) for part in moved)
        return [
            Node(source.op, (name, *source.inputs[1:]), (output,), attrs, source.name)
            for name, output in zip(names, node.outputs, strict=True)
        ]

    def _transpose_blocks(self, node: Node, source: Node) -> Rewrite:
        """Scales and zero points by block have the axes of their integers, and move with them."""
        parts = [self._constants[name] for name in filter(None, source.inputs)]
        order = _permutation(node, parts[0].ndim)
        axis = order.index(normal_axis(source.attrs.get("axis", 1), len(order)))
        moved = (part.transpose(order) if part.ndim == len(order) else part for part in parts)
        steps, attrs = self._new_steps(), source.attrs | {"axis": axis}
        steps.add(source.op, *moved, name=source.name, output=node.output, **attrs)
        return steps.nodes

    def _merge_transposes(self, node: Node) -> Rewrite:
        source = self._producer(node.inputs[0], "Transpose")
        if not source or "perm" not in node.attrs:
            return None
        rank = len(node.attrs["perm"])
        order = tuple(_permutation(source, rank)[axis] for axis in _permutation(node, rank))
        if order == tuple(range(rank)):
            return _identity(source.inputs[0], node)
        return [replace(node, inputs=source.inputs, attrs={"perm": order})]

    def _slice_one_index(self, node: Node) -> Rewrite:
        """A Gather of one position, as exporters write `x[:, 0]`, is a view."""
        index = self._constants.get(node.inputs[1])
        if index is None or index.ndim or self._producer(node.inputs[0], "Shape"):
            return None
        start, axis = index.item(), np.array([node.attrs.get("axis", 0)])
        bounds = np.array([[start], [start + 1 or np.iinfo(np.int64).max]])
        steps = self._new_steps()
        part = steps.add("Slice", node.inputs[0], *bounds, axis, name=node.name)
        steps.add("Squeeze", part, axis, name=node.name, output=node.output)
        return steps.nodes

    def _new_steps(self) -> Graph:
        """Return a graph that collects the nodes of a rewrite, and shares names and constants."""
        steps = Graph()
        steps.names, steps.constants = self.graph.names, self._constants
        return steps

    def _make_linear(self, node: Node) -> Rewrite:
        (x, matrix), attrs = node.inputs[:2], node.attrs
        bias, weight = node.input(2) if attrs.get("beta", 1) else "", self._weight(matrix)
        if weight is None or weight.ndim != 2:
            return None
        if attrs.get("transA") and self._types[x].rank != 2:
            return None
        if attrs.get("alpha", 1) != 1 or (bias and attrs.get("beta", 1) != 1):
            return None
        steps = self._new_steps()
        if attrs.get("transA"):
            x = steps.add("Transpose", x, perm=(1, 0))
        if not attrs.get("transB"):
            matrix = steps.add("Transpose", matrix, name=matrix, perm=(1, 0))
        product = steps.add("Linear", x, matrix, name=node.name, output="" if bias else node.output)
        if bias:
            self._readers[product] = 1
            steps.add("Add", product, bias, output=node.output)
        return steps.nodes

    def _merge_bias(self, node: Node) -> Rewrite:
        for product, addend in (node.inputs, node.inputs[::-1]):
            layer, bias = self._producer(product, "Linear", "Conv"), self._weight(addend)
            if not layer or layer.input(2) or self._readers[product] != 1 or bias is None:
                continue
            if (weight := self._weight(layer.inputs[1])) is None:
                continue
            if layer.op == "Conv":
                rank, channel = weight.ndim, (len(weight), *(1,) * (weight.ndim - 2))
            else:
                rank, channel = self._types[product].rank or 1, (len(weight),)
            if bias.shape[-len(channel) :] != channel or bias.size != len(weight):
                continue
            if bias.ndim > rank:  # The Add would give the result more axes.
                continue
            source = self._dequantized_constant(addend)
            if source and bias.dtype != np.int32:
                (real,) = evaluate(source, [self._constants.get(name) for name in source.inputs])
                addend = self.graph.constant(real, addend)
            flat = self.graph.fresh_name(addend)
            return [
                Node("Reshape", (addend, self.graph.constant(np.array([-1]))), (flat,)),
                replace(layer, inputs=(*layer.inputs[:2], flat), outputs=node.outputs),
            ]
        return None

    def _merge_pad(self, node: Node) -> Rewrite:
        """Let a Conv do the padding of a Pad whose value reaches it as exactly zero."""
        chain: list[Node] = []
        name = node.inputs[0]
        while len(chain) < _MAX_CHAIN and (link := self._producer(name, "Transpose", *CONVERSIONS)):
            chain.insert(0, link)
            name = link.inputs[0]
        pad, weight = self._producer(name, "Pad"), self._weight(node.inputs[1])
        if not pad or pad.attrs.get("mode", "constant") != "constant" or weight is None:
            return None
        auto_pad = node.attrs.get("auto_pad", "NOTSET")
        if auto_pad not in ("NOTSET", "VALID") or not self._values(pad.inputs[1:]):
            return None
        value = self._constants.get(pad.input(2), np.zeros((), self._types[pad.inputs[0]].dtype))
        axes = self._constants.get(pad.input(3))
        pairs = np.array(pad_pairs(self._constants[pad.inputs[1]], weight.ndim, axes))
        for link in chain:
            if link.op == "Transpose":
                pairs = pairs[list(_permutation(link, weight.ndim))]
            elif self._per_tensor(link):
                (value,) = evaluate(link, [value, *map(self._constants.get, link.inputs[1:])])
            else:
                return None
        if value.any() or pairs[:2].any() or (pairs < 0).any():
            return None
        own = node.attrs.get("pads", 0) if auto_pad == "NOTSET" else 0
        attrs = {**node.attrs, "pads": tuple((pairs[2:].T.ravel() + own).tolist())}
        attrs.pop("auto_pad", None)
        nodes, name = [], pad.inputs[0]
        for link in chain:
            output = self.graph.fresh_name(link.output)
            nodes.append(replace(link, inputs=(name, *link.inputs[1:]), outputs=(output,)))
            name = output
        return [*nodes, replace(node, inputs=(name, *node.inputs[1:]), attrs=attrs)]


_RULES = {
    **dict.fromkeys(MOVEMENT - {"Expand"}, (_Rewriter._move_integers,)),
    "Add": (_Rewriter._merge_bias,),
    "Conv": (_Rewriter._merge_pad,),
    "DequantizeLinear": (_Rewriter._merge_duplicate,),
    "DynamicQuantizeLinear": (_Rewriter._share_range,),
    "Gather": (_Rewriter._fold_sizes, _Rewriter._slice_one_index),
    "Gemm": (_Rewriter._make_linear,),
    "Identity": (_Rewriter._skip_identity,),
    "If": (_Rewriter._take_branch,),
    "MatMul": (_Rewriter._make_linear,),
    "QuantizeLinear": (_Rewriter._skip_round_trip, _Rewriter._merge_duplicate),
    "Shape": (_Rewriter._fold_sizes,),
    "Slice": (_Rewriter._fold_sizes, _Rewriter._move_integers),
    "Transpose": (_Rewriter._move_integers, _Rewriter._merge_transposes),
}
