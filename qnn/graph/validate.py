"""Check that a Graph is well formed, so that later passes need not."""

import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from qnn.errors import ModelError
from qnn.graph.ir import Graph, Node
from qnn.operations import OPERATIONS
from qnn.shapes.limits import MAX_NODES

_SCALARS: dict[type, tuple[type, ...]] = {
    int: (int, numbers.Integral),
    float: (float, numbers.Real),
    str: (str,),
}


class _Signature(NamedTuple):
    """What an operation accepts, read from its reference."""

    required_inputs: int
    most_inputs: int | None
    attributes: dict[str, Callable[[object], bool]]
    required_attributes: frozenset[str]


def _type_test(annotation: Any) -> Callable[[object], bool]:
    if annotation in _SCALARS:
        return lambda value: isinstance(value, _SCALARS[annotation])
    test = _type_test(typing.get_args(annotation)[0])  # The T of Sequence[T] or of T | None.
    if typing.get_origin(annotation) is Sequence:
        return lambda value: isinstance(value, tuple | list) and all(map(test, value))
    return test


@functools.cache
def _signature(op: str) -> _Signature:
    own = list(inspect.signature(OPERATIONS[op].reference).parameters.values())
    # The annotation of `**attrs` names the function that they are passed on to.
    helpers = (p.annotation.__metadata__[0] for p in own if p.kind is Parameter.VAR_KEYWORD)
    passed_on = [p for helper in helpers for p in inspect.signature(helper).parameters.values()]
    inputs = [p for p in own if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    keywords = [p for p in (*own, *passed_on) if p.kind is Parameter.KEYWORD_ONLY]
    return _Signature(
        sum(p.default is p.empty for p in inputs),
        None if any(p.kind is Parameter.VAR_POSITIONAL for p in own) else len(inputs),
        {
            p.name: _type_test(type(p.default) if p.annotation is p.empty else p.annotation)
            for p in keywords
        },
        frozenset(p.name for p in keywords if p.default is p.empty),
    )


def _check_node(node: Node) -> None:
    if not node.outputs:
        raise ModelError(f"{node.op} node {node.name!r} has no output")
    if node.op not in OPERATIONS:
        raise ModelError(f"{node} is an operation that qnn does not have")
    signature = _signature(node.op)
    least, most = signature.required_inputs, signature.most_inputs
    if most is not None and len(node.inputs) > most:
        raise ModelError(f"{node} has {len(node.inputs)} inputs; it takes at most {most}")
    if len(node.inputs) < least or not all(node.inputs[: None if most is None else least]):
        raise ModelError(f"{node} lacks an input: it has {node.inputs} and needs {least}")
    for name, value in node.attrs.items():
        if name not in signature.attributes:
            known = ", ".join(signature.attributes) or "none"
            raise ModelError(f"{node} has the unknown attribute {name!r}; it takes {known}")
        if not signature.attributes[name](value):
            raise ModelError(f"{node} has an attribute of the wrong type: {name} = {value!r:.80}")
    if missing := signature.required_attributes - node.attrs.keys():
        raise ModelError(f"{node} lacks the attribute {min(missing)!r}")


def validate(graph: Graph) -> None:
    """Raise ModelError unless every node is known, complete and reads what was written before."""
    if len(graph.nodes) > MAX_NODES:
        raise ModelError(f"the model has {len(graph.nodes)} nodes; the limit is {MAX_NODES}")
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    defined = set(graph.constants)
    for info in graph.inputs:
        if not info.name or info.name in defined:
            raise ModelError(f"the input name {info.name!r} is empty or used twice")
        defined.add(info.name)
    for node in graph.nodes:
        _check_node(node)
        for name in node.inputs:
            if name and name not in defined:
                raise ModelError(f"{node} reads {name!r}, which nothing before it defines")
        for name in filter(None, node.outputs):
            if name in defined:
                raise ModelError(f"{node} writes {name!r}, which is already defined")
            defined.add(name)
    for info in graph.outputs:
        if not info.name or info.name not in defined:
            raise ModelError(f"nothing defines the model's output {info.name!r}")
