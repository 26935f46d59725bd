"""Translate an ONNX model into a Graph."""

import json
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qnn.arrays import Array
from qnn.errors import ModelError, import_extra
from qnn.formats.annotations import KEYS, annotate
from qnn.formats.builder import GraphBuilder, Translators
from qnn.formats.float16 import widened
from qnn.formats.onnx_import import fused, operators, quantized, random, transformers
from qnn.formats.onnx_import.grids import with_integer_weights
from qnn.formats.onnx_import.operators import Converter, OnnxOp
from qnn.formats.onnx_import.tensors import bits_of, onnx, read_attribute, read_info, read_tensor
from qnn.formats.onnx_import.versions import (
    NEWEST_OPSET,
    check_version,
    domain_of,
    opsets_of,
    upgraded,
)
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.sizes import Sizes
from qnn.graph.validate import validate
from qnn.operations import MISFITS, MOVEMENT, OPERATIONS, tflite

protobuf = import_extra("google.protobuf.message", "onnx")

_MAX_NESTING = 32
_NOT_IN_ONNX = {
    "AdaptiveAveragePool",
    "DynamicConv",
    "DynamicLinear",
    "FitFrame",
    "Linear",
    "Require",
}
_NOT_IN_ONNX |= set(tflite.OPERATIONS)

CONVERTERS = Translators[Converter](
    {op: OnnxOp.keep for op in OPERATIONS if op not in _NOT_IN_ONNX}
    | operators.CONVERTERS
    | quantized.STANDARD
    | random.STANDARD
    | transformers.STANDARD
    | {
        f"com.microsoft.{op}": converter
        for family in (fused, quantized, transformers)
        for op, converter in family.MICROSOFT.items()
    }
)


def read_onnx(path: str | os.PathLike[str], seed: int | None = None) -> Graph:
    path = Path(path)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except protobuf.DecodeError as error:
        raise ModelError(f"{path} is truncated, damaged or not an ONNX model") from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{path} is truncated or not an ONNX model: it lacks a graph or an opset")
    return graph_from_onnx(model, path, seed=seed)


def graph_from_onnx(
    model: onnx.ModelProto,
    path: Path | None = None,
    weights: Mapping[str, Array] | None = None,
    seed: int | None = None,
) -> Graph:
    """Translate a model. External data is read from beside `path`, and from nowhere without it.

    `weights` give the values of inputs, or replace initializers, by name.
    """
    try:
        graph = OnnxBuilder(upgraded(model), path, weights or {}).graph
        validate(graph)
        for name, value in graph.constants.items():
            if bits_of(value.dtype):
                graph.constants[name] = value.view(value.dtype.str)
        graph = with_integer_weights(widened(graph))
        _describe_quantization(graph)
        entries = {e.key: json.loads(e.value) for e in model.metadata_props if e.key in KEYS}
        annotate(graph, entries)
    except ModelError:
        raise
    except (*MISFITS, OSError) as error:
        raise ModelError(f"the model is damaged: {error}") from error
    return graph if seed is None else random.with_seed(graph, seed)


def _kind(node: onnx.NodeProto) -> str:
    return f"{domain_of(node.domain)}.{node.op_type}".lstrip(".")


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
    """The main graph, a branch or a function call: its opsets, local names and attributes."""

    opsets: dict[str, int]
    names: MutableMapping[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    depth: int = 0
    shared: MutableMapping[object, str] = field(default_factory=dict)


class OnnxBuilder(GraphBuilder):
    def __init__(
        self, model: onnx.ModelProto, path: Path | None, weights: Mapping[str, Array]
    ) -> None:
        source = model.graph
        self._path = path
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        scope = _Scope(opsets_of(model.opset_import))
        nodes = source.node[:]
        CONVERTERS.refuse_others(self._operators(nodes))
        if source.sparse_initializer:
            raise ModelError("the model has sparse initializers; qnn supports dense ones")
        constants = dict(weights)
        for tensor in source.initializer:
            if tensor.name not in weights:
                constants[_text(tensor.name)] = read_tensor(tensor, path)
        inputs = [read_info(value) for value in source.input if _text(value.name) not in constants]
        super().__init__(Graph(inputs, [*map(read_info, source.output)], [], constants))
        self.graph.names.update(_text(name) for node in nodes for name in node.output[:])
        self.graph.source_nodes = frozenset(node.name for node in nodes if node.name)
        self._sizes = Sizes(self.graph)
        self._add_nodes(nodes, scope)

    def _function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _operators(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[tuple[str, str]]:
        """Yield the kind and the name of each node, those in branches and functions too."""
        called, bodies = set(), [nodes]
        while bodies:
            for node in _nested(bodies.pop()):
                if not (self._functions and (function := self._function(node))):
                    yield _kind(node), _label(node)
                elif id(function) not in called:
                    called.add(id(function))
                    bodies.append(function.node)

    def _add_nodes(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        self.spend(len(nodes))
        if scope.depth > _MAX_NESTING:
            raise ModelError(f"functions and branches nest more than {_MAX_NESTING} deep")
        for node in _in_order(nodes):
            with self.translating(node.op_type, _label(node)):
                self._add_node(node, scope)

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
        domain = domain_of(source.domain)
        opset = scope.opsets.get(domain, 1 if domain else NEWEST_OPSET)
        self.label = name
        node = OnnxOp(
            self, self._sizes, opset, source.op_type, name, inputs, (*outputs,), attrs, scope.shared
        )
        if not outputs:
            raise ModelError(f"{node} has no output")
        if self._functions and (function := self._function(source)):
            return self._add_call(node, function, scope)
        check_version(domain, node.op, opset)
        if node.op == "If":
            return self._add_branches(node, scope)
        if source.doc_string == quantized.DYNAMIC_LINEAR and node.op in ("Add", "Gemm", "MatMul"):
            return quantized.dynamic_linear(node)
        if source.doc_string == quantized.DYNAMIC_CONV and node.op == "Conv":
            return node.finish("DynamicConv", *node.inputs, **node.attrs)
        if node.op == "Cast" and _text(source.doc_string).startswith(operators.FIT_FRAME):
            return operators.fit_frame(node, source.doc_string)
        return CONVERTERS[_kind(source)](node)

    def _attributes(self, source: Iterable[onnx.AttributeProto], scope: _Scope) -> dict[str, Any]:
        attrs = {}
        for attribute in source:
            if not attribute.ref_attr_name:
                attrs[attribute.name] = read_attribute(attribute, self._path)
            elif attribute.ref_attr_name in scope.attributes:
                attrs[attribute.name] = scope.attributes[attribute.ref_attr_name]
        return attrs

    def _add_call(self, node: OnnxOp, function: onnx.FunctionProto, caller: _Scope) -> None:
        scope = _Scope(
            caller.opsets | opsets_of(function.opset_import),
            {name: node.input(index) for index, name in enumerate(function.input)},
            self._attributes(function.attribute_proto, caller) | node.attrs,
            caller.depth + 1,
        )
        self._add_nodes(function.node, scope)
        for index, output in enumerate(node.outputs):
            node.step("Identity", scope.names[function.output[index]], output=output)

    def _add_branches(self, node: OnnxOp, outer: _Scope) -> None:
        results = []
        for branch in (node.attrs["then_branch"], node.attrs["else_branch"]):
            scope = replace(
                outer, names=ChainMap({}, outer.names), depth=outer.depth + 1, shared={}
            )
            for tensor in branch.initializer:
                value = read_tensor(tensor, self._path)
                scope.names[tensor.name] = self.graph.constant(value, _text(tensor.name))
            self._add_nodes(branch.node, scope)
            results.append([scope.names.get(value.name, value.name) for value in branch.output])
        for output, then, otherwise in zip(node.outputs, *results, strict=True):
            node.main_step("If", node.inputs[0], then, otherwise, output=output)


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
