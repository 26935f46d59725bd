"""Translate an ONNX model into a Graph."""

import json
import os
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qnn.arrays import Array
from qnn.errors import ModelError, import_extra, unsupported_operators
from qnn.formats.annotations import KEYS, annotate
from qnn.formats.onnx_import import fused, operators, quantized, transformers
from qnn.formats.onnx_import.operators import Converter, Operator
from qnn.formats.onnx_import.tensors import onnx, read_attribute, read_info, read_tensor
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.sizes import Sizes
from qnn.graph.validate import validate
from qnn.operations import MISFITS, MOVEMENT, OPERATIONS, tflite
from qnn.operations.limits import MAX_NODES

protobuf = import_extra("google.protobuf.message", "onnx")

OLDEST_OPSET = 7
_MAX_NESTING = 32
_NOT_IN_ONNX = {"AdaptiveAveragePool", "DynamicLinear", "Linear", "Require", "When"}
_NOT_IN_ONNX |= set(tflite.OPERATIONS)

CONVERTERS: dict[str, dict[str, Converter]] = {
    "": {
        **{op: Operator.keep for op in OPERATIONS if op not in _NOT_IN_ONNX},
        **operators.CONVERTERS,
        **quantized.STANDARD,
        **transformers.STANDARD,
    },
    "com.microsoft": quantized.MICROSOFT | fused.MICROSOFT | transformers.MICROSOFT,
}
"""The supported operators of each domain."""


def read_onnx(path: str | os.PathLike[str]) -> Graph:
    path = Path(path)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except protobuf.DecodeError as error:
        raise ModelError(f"{path} is truncated, damaged or not an ONNX model") from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{path} is truncated or not an ONNX model: it lacks a graph or an opset")
    return graph_from_onnx(model, path)


def graph_from_onnx(
    model: onnx.ModelProto, path: Path | None = None, weights: Mapping[str, Array] | None = None
) -> Graph:
    """Translate a model. External data is read from beside `path`, and from nowhere without it.

    `weights` give the values of inputs, or replace initializers, by name.
    """
    try:
        graph = _Importer(model, path, weights or {}).graph
        validate(graph)
        _describe_quantization(graph)
        entries = {e.key: json.loads(e.value) for e in model.metadata_props if e.key in KEYS}
        annotate(graph, entries)
    except ModelError:
        raise
    except (*MISFITS, OSError) as error:
        raise ModelError(f"the model is damaged: {error}") from error
    return graph


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        if node.op_type in ("If", "Loop", "Scan"):
            for subgraph in _subgraphs(node):
                yield from _nested(subgraph.node)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Return a node's inputs, and the names that its branches use."""
    names: list[str] = node.input[:]
    for branch in _subgraphs(node) if node.op_type == "If" else ():
        names += [name for inner in branch.node for name in _reads(inner)]
        names += [value.name for value in branch.output]
    return names


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield each node after those that it reads, and otherwise in the file's order."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
    seen, done = set[int](), set[int]()
    pending = list(range(len(nodes)))[::-1]
    while pending:
        index = pending.pop()
        if index in done:
            continue
        sources = {writers[name] for name in _reads(nodes[index]) if name in writers} - done
        if not sources:
            done.add(index)
            yield nodes[index]
        elif index in seen:
            raise ModelError(f"the graph has a cycle through the node {_label(nodes[index])!r}")
        else:
            seen.add(index)
            pending += [index, *sorted(sources, reverse=True)]


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def _text(name: object) -> str:
    if not isinstance(name, str):  # Protobuf hands over invalid UTF-8 as bytes.
        raise ModelError(f"the model is damaged: the name {name!r} is not valid text")
    return name


@dataclass
class _Scope:
    """The main graph, a branch or a function call: its opset, local names and attributes."""

    opset: int
    names: MutableMapping[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    depth: int = 0


class _Importer:
    def __init__(
        self, model: onnx.ModelProto, path: Path | None, weights: Mapping[str, Array]
    ) -> None:
        source = model.graph
        self._path, self._visited = path, 0
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        scope = _Scope(_opset(model.opset_import, onnx.defs.onnx_opset_version()))
        nodes = source.node[:]
        self._refuse_unsupported(nodes)
        if source.sparse_initializer:
            raise ModelError("the model has sparse initializers; qnn supports dense ones")
        constants = dict(weights)
        for tensor in source.initializer:
            if tensor.name not in weights:
                constants[_text(tensor.name)] = read_tensor(tensor, path)
        inputs = [read_info(value) for value in source.input if _text(value.name) not in constants]
        self.graph = Graph(inputs, [read_info(value) for value in source.output], [], constants)
        self.graph.names.update(_text(name) for node in nodes for name in node.output[:])
        self.graph.source_nodes = frozenset(node.name for node in nodes if node.name)
        self._sizes = Sizes(self.graph)
        self._add_nodes(nodes, scope)

    def _function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _refuse_unsupported(self, nodes: Sequence[onnx.NodeProto]) -> None:
        unsupported, called, bodies = defaultdict(list), set(), [nodes]
        while bodies:
            for node in _nested(bodies.pop()):
                domain = _domain(node.domain)
                if self._functions and (function := self._function(node)):
                    if id(function) not in called:
                        called.add(id(function))
                        bodies.append(function.node)
                elif node.op_type not in CONVERTERS.get(domain, ()):
                    unsupported[f"{domain}.{node.op_type}".lstrip(".")].append(_label(node))
        if unsupported:
            raise unsupported_operators(unsupported)

    def _add_nodes(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        self._visited += len(nodes)
        if self._visited > MAX_NODES:
            raise ModelError(f"the model has more than {MAX_NODES} nodes, which is the limit")
        if scope.depth > _MAX_NESTING:
            raise ModelError(f"functions and branches nest more than {_MAX_NESTING} deep")
        for node in _in_order(nodes):
            try:
                self._add_node(node, scope)
            except ModelError:
                raise
            except MISFITS as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                where = f"{node.op_type} node {_label(node)!r}"
                raise ModelError(f"{where} is malformed: {cause}") from error

    def _add_node(self, source: onnx.NodeProto, scope: _Scope) -> None:
        inputs = [scope.names.get(name, name) for name in source.input[:]]
        outputs = source.output[:]
        while outputs and not outputs[-1] and source.op_type != "Split":
            outputs.pop()
        for index, name in enumerate(outputs):
            if scope.depth or not name:
                outputs[index] = self.graph.fresh_name(name or "unused")
                scope.names.update({name: outputs[index]} if name else {})
        name, attrs = _text(source.name) or outputs[0], self._attributes(source.attribute, scope)
        node = Operator(
            self.graph, self._sizes, scope.opset, source.op_type, name, inputs, (*outputs,), attrs
        )
        if not outputs:
            raise ModelError(f"{node} has no output")
        if scope.opset < OLDEST_OPSET and not _domain(source.domain):
            _refuse_outdated(node)
        if self._functions and (function := self._function(source)):
            self._add_call(node, function, scope)
        elif node.op == "If":
            self._add_branches(node, scope)
        else:
            CONVERTERS[_domain(source.domain)][node.op](node)

    def _attributes(self, source: Iterable[onnx.AttributeProto], scope: _Scope) -> dict[str, Any]:
        attrs = {}
        for attribute in source:
            if not attribute.ref_attr_name:
                attrs[attribute.name] = read_attribute(attribute, self._path)
            elif attribute.ref_attr_name in scope.attributes:
                attrs[attribute.name] = scope.attributes[attribute.ref_attr_name]
        return attrs

    def _add_call(self, node: Operator, function: onnx.FunctionProto, caller: _Scope) -> None:
        scope = _Scope(
            _opset(function.opset_import, caller.opset),
            {name: node.input(index) for index, name in enumerate(function.input)},
            self._attributes(function.attribute_proto, caller) | node.attrs,
            caller.depth + 1,
        )
        self._add_nodes(function.node, scope)
        for index, output in enumerate(node.outputs):
            node.step("Identity", scope.names[function.output[index]], output=output)

    def _add_branches(self, node: Operator, outer: _Scope) -> None:
        results = []
        # The guards are nodes, so that an enclosing branch guards them in turn.
        for key, test in (("then_branch", "Identity"), ("else_branch", "Not")):
            branch, guard = node.attrs[key], node.step(test, node.inputs[0])
            scope = replace(outer, names=ChainMap({}, outer.names), depth=outer.depth + 1)
            for tensor in branch.initializer:
                value = read_tensor(tensor, self._path)
                scope.names[tensor.name] = self.graph.constant(value, _text(tensor.name))
            start = len(self.graph.nodes)
            self._add_nodes(branch.node, scope)
            self.graph.nodes[start:] = [_guarded(n, guard) for n in self.graph.nodes[start:]]
            results.append([scope.names.get(value.name, value.name) for value in branch.output])
        for output, then, otherwise in zip(node.outputs, *results, strict=True):
            node.main_step("If", node.inputs[0], then, otherwise, output=output)


def _guarded(node: Node, guard: str) -> Node:
    if node.op == "When":
        return node
    attrs = {**node.attrs, "operation": node.op}
    return Node("When", (guard, *node.inputs), node.outputs, attrs, node.name)


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return max((entry.version for entry in imports if not _domain(entry.domain)), default=default)


def _refuse_outdated(node: Operator) -> None:
    """Of an older opset, accept only the operators that have not changed since."""
    defs, op = onnx.defs, node.op
    if (
        not defs.has(op, OLDEST_OPSET)
        or defs.get_schema(op, OLDEST_OPSET).since_version > node.opset
    ):
        raise ModelError(
            f"{node} is of opset {node.opset}; qnn reads opset {OLDEST_OPSET} and later, "
            "to which onnx.version_converter can raise the model"
        )


def _describe_quantization(graph: Graph) -> None:
    """Give integer inputs and outputs the scale and zero point of the nearest conversion."""

    def described(info: TensorInfo, nodes: Mapping[str, Node], conversion: str) -> TensorInfo:
        node = nodes.get(info.name)
        while node and (node.op in MOVEMENT or node.op == "MaxPool"):
            node = nodes.get(node.inputs[0] if conversion == "QuantizeLinear" else node.output)
        if not node or node.op != conversion or info.dtype.itemsize > 4:
            return info
        scale, zero_point = (graph.constants.get(node.input(index)) for index in (1, 2))
        if scale is None or scale.size != 1:
            return info
        if zero_point is None or zero_point.size != 1 or zero_point.dtype.kind not in "iu":
            return info if node.input(2) else replace(info, scale=float(scale.item()), zero_point=0)
        return replace(info, scale=float(scale.item()), zero_point=zero_point.item())

    if any(info.dtype.kind in "iu" for info in graph.inputs + graph.outputs):
        readers = {node.inputs[0]: node for node in reversed(graph.nodes) if node.op != "Shape"}
        writers = graph.producers()
        graph.inputs = [described(info, readers, "DequantizeLinear") for info in graph.inputs]
        graph.outputs = [described(info, writers, "QuantizeLinear") for info in graph.outputs]
