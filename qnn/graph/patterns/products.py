"""Einsums and transposed products as plain MatMuls, in which layers and attention are found."""

from string import ascii_letters

import numpy as np

from qnn.graph.ir import Graph, Node
from qnn.graph.patterns.finder import Finder


def find(finder: Finder) -> None:
    for node in finder.graph.nodes:
        if node.op == "Transpose" and (product := finder.producer(node.inputs[0], "MatMul")):
            _swap_factors(finder, product, node)
        elif node.op == "Einsum" and finder.is_float32(node.output):
            match _subscripts(finder, node):
                case [source, result] if set(source) == set(result):
                    steps = finder.instead_of(node)
                    _finish(steps, node, _arranged(steps, node.inputs[0], source, result))
                case [left, right, result]:
                    # Only the second factor can give the result its last axis without a Transpose.
                    if result[-1] in right or node.inputs[1] in finder.graph.constants:
                        _multiply(finder, node, node.inputs, left, right, result)
                    else:
                        _multiply(finder, node, node.inputs[::-1], right, left, result)


def _swap_factors(finder: Finder, product: Node, transpose: Node) -> None:
    """Keras computes attention's scores as (key @ query.T).T."""
    order = tuple(transpose.attrs.get("perm", ()))
    rank, readers = len(order), finder.consumers[transpose.output]
    if order != (*range(rank - 2), rank - 1, rank - 2) or not finder.are_private(
        [product], transpose
    ):
        return
    if all(finder.sizes.rank(name) == rank for name in product.inputs) and any(
        reader.op in ("Add", "Softmax") for reader in readers
    ):
        steps = finder.instead_of(transpose)
        factors = [steps.add("Transpose", name, perm=order) for name in product.inputs[::-1]]
        steps.add("MatMul", *factors, name=product.name, output=transpose.output)


def _subscripts(finder: Finder, node: Node) -> list[str] | None:
    """Return a letter for each axis of each input and of the result, if none comes twice."""
    sources, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    terms, ranks = sources.split(","), [finder.sizes.rank(name) or 0 for name in node.inputs]
    if not arrow or len(terms) != len(ranks) or not all(ranks):
        return None
    unused = "".join(letter for letter in ascii_letters if letter not in sources + result)
    spans = [
        rank + 3 - len(term) if "..." in term else 0
        for term, rank in zip(terms, ranks, strict=True)
    ]
    terms = [
        term.replace("...", unused[: max(span, 0)][::-1])
        for term, span in zip((*terms, result), (*spans, max(spans)), strict=True)
    ]
    return terms if all(t.isalpha() and len(set(t)) == len(t) for t in terms) else None


def _arranged(steps: Graph, x: str, letters: str, wanted: str) -> str:
    return (
        x if letters == wanted else steps.add("Transpose", x, perm=(*map(letters.index, wanted),))
    )


def _finish(steps: Graph, node: Node, y: str) -> None:
    steps.add("Identity", y, name=node.name, output=node.output)


def _multiply(
    finder: Finder, node: Node, factors: tuple[str, ...], left: str, right: str, result: str
) -> None:
    batch = "".join(axis for axis in result if axis in left and axis in right)
    rows = "".join(axis for axis in result if axis not in right)
    columns = "".join(axis for axis in result if axis not in left)
    inner = "".join(axis for axis in left if axis not in result)
    if set(left) != {*batch, *rows, *inner} or set(right) != {*batch, *inner, *columns}:
        return
    is_single = len(inner) == len(columns) == 1
    if not (rows and inner and columns) or (batch and not (is_single and len(rows) == 1)):
        return
    steps, kept = finder.instead_of(node), [0] * len(rows)
    a = _arranged(steps, factors[0], left, batch + rows + inner)
    b = _arranged(steps, factors[1], right, batch + inner + columns)
    if len(inner) > 1:
        a = steps.add("Reshape", a, np.array([*kept, -1]))
    y = steps.add(
        "MatMul", a, b if is_single else steps.add("Flatten", b, axis=len(inner)), name=node.name
    )
    if len(columns) > 1:
        sizes = steps.add("Shape", b, start=len(inner))
        y = steps.add("Reshape", y, steps.add("Concat", np.array(kept), sizes, axis=0))
    _finish(steps, node, _arranged(steps, y, batch + rows + columns, result))
