"""Which nodes belong to a branch of an If, and so must not run unless it is taken."""

from collections.abc import Callable
from itertools import takewhile

from qnn.arrays import Array
from qnn.graph.ir import Graph, Node
from qnn.operations.control import is_true

Guards = tuple[tuple[str, bool], ...]
"""Conditions and the values that they must have, the outermost first."""


def _common(first: Guards, second: Guards) -> Guards:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(guard for guard, _ in pairs)


def find_guards(graph: Graph) -> dict[Node, Guards]:
    """Map each node that only branches need to their conditions, as far as those come before it."""
    if all(node.op != "If" for node in graph.nodes):
        return {}
    position = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs}
    needs: dict[str, Guards] = {info.name: () for info in graph.outputs}
    found = {}
    for index, node in reversed(list(enumerate(graph.nodes))):
        guards, *others = [needs[name] for name in node.outputs if name and name in needs] or [()]
        for other in others:
            guards = _common(guards, other)
        guards = tuple(takewhile(lambda guard: position.get(guard[0], -1) < index, guards))  # noqa: B023
        if guards:
            found[node] = guards
        for place, name in enumerate(node.inputs):
            own = (*guards, (node.inputs[0], place == 1)) if node.op == "If" and place else guards
            needs[name] = _common(needs.get(name, own), own)
    return found


def are_met(guards: Guards, value: Callable[[str], Array]) -> bool:
    return all(is_true(value(name)) == wanted for name, wanted in guards)
