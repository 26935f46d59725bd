"""From a Graph of ONNX's own operators to a checked file."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.errors import ModelError, import_extra
from qnn.formats.annotations import describe_annotations
from qnn.formats.atomic import atomic_write
from qnn.formats.onnx_export.spellings import standard
from qnn.formats.onnx_export.weights import with_unsigned_weights
from qnn.formats.onnx_import.tensors import read_info
from qnn.graph.branches import Guards, find_guards
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.simplify import prune, simplify

onnx = import_extra("onnx", "onnx")

# More runtimes read 21 than 23, and the operators that both have mean the same.
_OPSETS = (21, 23)
_REMEDY = "save the model as .qnn"
# Sizes to try for the free axes, where only running the graph tells an output's rank.
_TRIAL_SIZES = (1, 2, 64)


def write_onnx(graph: Graph, path: str | os.PathLike[str]) -> None:
    graph = simplify(graph)
    model = _model(prune(with_unsigned_weights(standard(graph))))
    for key, record in describe_annotations(graph).items():
        model.metadata_props.add(key=key, value=json.dumps(record))
    try:
        _declare_outputs(model, graph)
        onnx.checker.check_model(data := model.SerializeToString(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"the model is not valid as ONNX; {_REMEDY}. {error}") from error
    with atomic_write(path) as file:
        file.write(data)


def _model(graph: Graph) -> Any:
    opset = max(map(_opset, graph.nodes), default=_OPSETS[0])
    nodes = list(_NodeWriter(graph, opset).nodes(graph.nodes, ()))
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in graph.constants.items()]
    body = onnx.helper.make_graph(nodes, "qnn", list(map(_value_info, graph.inputs)), [], constants)
    return onnx.helper.make_model_gen_version(
        body, opset_imports=[onnx.helper.make_opsetid("", opset)], producer_name="qnn"
    )


class _NodeWriter:
    """Writes nodes, and puts those that only a branch needs back into the subgraphs of its If."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self._opset, self._guards = opset, find_guards(graph)
        self._tensors = Graph(names=set(graph.names))
        self._names = Graph()  # ONNX Runtime refuses two nodes of one name.

    def nodes(self, nodes: Sequence[Node], scope: Guards) -> Iterator[Any]:
        for group in _joined(nodes, lambda node: self._guards.get(node, ())):
            if self._guards.get(first := group[0], ()) != scope:
                continue
            name = self._names.fresh_name(first.name or first.op)
            if first.op != "If":
                yield _node(first, name, self._opset)
                continue
            then, otherwise = (self._branch(nodes, scope, group, place) for place in (1, 2))
            outputs = [node.output for node in group]
            yield onnx.helper.make_node(
                "If", first.inputs[:1], outputs, name, then_branch=then, else_branch=otherwise
            )

    def _branch(self, nodes: Sequence[Node], outer: Guards, group: list[Node], place: int) -> Any:
        scope = (*outer, (group[0].inputs[0], place == 1))
        results = [node.inputs[place] for node in group]
        needed, body = set(results), []
        for node in reversed(nodes):
            if self._guards.get(node, ())[: len(scope)] == scope and needed & set(node.outputs):
                needed.update(filter(None, node.inputs))
                body.append(node)
        written, outputs = list(self.nodes(body[::-1], scope)), []
        for result in results:  # A subgraph may not return an outer tensor, or one twice.
            name = self._tensors.fresh_name(f"{result}.branch")
            written.append(onnx.helper.make_node("Identity", [result], [name]))
            outputs.append(onnx.helper.make_empty_tensor_value_info(name))
        return onnx.helper.make_graph(written, self._names.fresh_name("branch"), [], outputs)


def _joined(nodes: Sequence[Node], guards: Callable[[Node], Guards]) -> list[list[Node]]:
    """Group adjacent Ifs on one condition, which stand for one with several outputs."""
    groups: list[list[Node]] = []
    for node in nodes:
        last = groups[-1] if groups else []
        alike = all((x.op, x.input(0)) == ("If", node.input(0)) for x in (node, *last))
        if (
            last
            and alike
            and all(guards(x) == guards(node) and x.output not in node.inputs for x in last)
        ):
            last.append(node)
        else:
            groups.append([node])
    return groups


def _value_info(info: TensorInfo) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(info.dtype)
    return onnx.helper.make_tensor_value_info(info.name, kind, info.shape)


def _declare_outputs(model: Any, graph: Graph) -> None:
    """ONNX wants each output's type and rank, which a graph may not state, or state wrongly."""
    body = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    names = {info.name for info in graph.outputs}
    found = {v.name: read_info(v) for v in (*body.value_info, *body.input) if v.name in names}
    for info in graph.outputs:
        inferred = found.get(info.name, info)
        if info.shape is None or _contradicts(inferred, info):
            info = replace(info, shape=inferred.shape)
        if info.shape is None:
            info = replace(info, shape=(None,) * _rank_on_trial(graph, info.name))
        model.graph.output.append(_value_info(replace(info, dtype=inferred.dtype)))


def _contradicts(inferred: TensorInfo, declared: TensorInfo) -> bool:
    if inferred.shape is None or declared.shape is None:
        return False
    return len(inferred.shape) != len(declared.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(inferred.shape, declared.shape, strict=True)
    )


def _rank_on_trial(graph: Graph, name: str) -> int:
    for free in _TRIAL_SIZES:
        feeds = {
            info.name: np.zeros(
                [size if isinstance(size, int) else free for size in info.shape or ()], info.dtype
            )
            for info in graph.inputs
        }
        try:
            return run_graph(graph, feeds)[name].ndim
        except ModelError:
            continue
    raise ModelError(f"ONNX needs the rank of the output {name!r}, which is not known; {_REMEDY}")


def _opset(node: Node) -> int:
    if node.attrs.get("ceil_mode"):  # Opset 21 also counts a window that starts after the input.
        return _OPSETS[-1]
    for opset in _OPSETS:
        if onnx.defs.has(node.op, opset):
            return opset
    raise ModelError(f"{node} has no form in ONNX that qnn can write; {_REMEDY}")


def _node(node: Node, name: str, opset: int) -> Any:
    declared = onnx.defs.get_schema(node.op, opset).attributes
    attrs = dict(node.attrs)
    note = attrs.pop("doc_string", None)
    result = onnx.helper.make_node(node.op, node.inputs, node.outputs, name, note)
    if node.op == "Split" and not node.input(1):
        attrs["num_outputs"] = len(node.outputs)
    for key, value in attrs.items():
        if key not in declared:
            raise ModelError(f"{node} has {key}={value!r}, which ONNX lacks; {_REMEDY}")
        kind = declared[key].type
        if kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        result.attribute.append(onnx.helper.make_attribute(key, value, attr_type=int(kind)))
    return result
