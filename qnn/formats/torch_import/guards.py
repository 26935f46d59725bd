"""The conditions under which a recording holds, as Require nodes that each call has to pass."""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from qnn.formats.torch_import.sizes import ARITHMETIC, COMPARISONS, Expression, Guard
from qnn.formats.torch_import.translation import TorchBuilder
from qnn.graph.ir import Graph

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def _text(e: Expression, name_of: Callable[[int], str], outcome: bool | None = None) -> str:
    if e.op == "constant":
        return str(e.example)
    if e.op in ("size", "item"):
        return name_of(e.args[0]) + (f".shape[{e.args[1]}]" if e.op == "size" else "")
    operands = [_text(x, name_of) for x in e.args]
    if not (sign := (ARITHMETIC | COMPARISONS).get(e.op)):
        return f"{'not ' * (outcome is False)}{e.op}({', '.join(operands)})"
    text = f" {_OPPOSITES[sign] if outcome is False else sign} ".join(operands)
    return f"({text})" if outcome is None else text


def _holds(condition: Expression, outcome: bool) -> Expression:
    return condition if outcome else Expression.apply("not", condition)


def _joined(op: str, conditions: Sequence[Expression]) -> Expression:
    return functools.reduce(functools.partial(Expression.apply, op), conditions)


def add_guards(
    b: TorchBuilder, guards: dict[Expression, Guard], flips: Collection[frozenset[Expression]]
) -> str:
    """Return an integer zero that can be computed only if the guards hold.

    Each of the `flips` is a set of guards that gave the same graph when all came out otherwise.
    """
    names = {number: call.name for number, call in b.sources.items()}
    names |= {x.number: b.names[x.number] for x in b.trace.inputs}
    loose = [condition for condition in guards if any(condition in flip for flip in flips)]
    required = {c: _holds(c, guard.outcome) for c, guard in guards.items() if c not in loose}
    if len(loose) > 1:
        cases = [
            [_holds(c, guards[c].outcome != (c in flip)) for c in loose] for flip in [(), *flips]
        ]
        required[loose[0]] = _joined("or", [_joined("and", case) for case in cases])
    start, zero = len(b.graph.nodes), ""
    with b.translating("a condition on sizes", "guard"):
        for condition, requirement in required.items():
            outcome, place = guards[condition]
            text = _text(condition, names.__getitem__, outcome)
            message = f"the module was imported for sizes with {text}, on which {place} depends"
            operands = zero or np.zeros(1, np.int64), b.shapes.of(requirement)
            zero = b.add("Require", *operands, message=message)
    _hoist(b.graph, start)
    return zero


def _hoist(graph: Graph, start: int) -> None:
    """Run the nodes from `start` on as early as they can, so that theirs is the first error."""
    ready: dict[str, int] = {}
    places = {}
    for index, node in enumerate(graph.nodes):
        places[node] = index if index < start else max(ready.get(x, -1) for x in node.inputs)
        ready.update(dict.fromkeys(node.outputs, places[node]))
    graph.nodes.sort(key=places.__getitem__)
