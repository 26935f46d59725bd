"""Attention: softmax(query @ key.T * scale + mask) @ value, and the splitting into heads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Graph, Node
from qnn.graph.patterns.finder import Finder
from qnn.graph.patterns.layouts import MOVES, Layout, runs
from qnn.graph.patterns.masks import Masks, Selection
from qnn.operations import ELEMENTWISE, MISFITS, fold
from qnn.shapes.types import may_differ, quotient

_LONGEST_CHAIN = 16
# In float32, adding any score to so low a number leaves it as it is: to add it is to select it.
_ABSORBING = -1e15
# No score is that low, so any fill from here down gives the same weights, if it is the only mask.
_BELOW_ALL_SCORES = -1e9


class _Scores(NamedTuple):
    """What lies between the product of queries and keys and the product with the values."""

    nodes: tuple[Node, ...]
    """From the last to the first, which is the product."""
    scale: float = 1.0
    masks: tuple[str | Selection, ...] = ()
    """Tensors that are added and selections, in the order in which they apply."""


class _Source(NamedTuple):
    """Heads that lie side by side in the last axis of a (batch, length, width) tensor."""

    name: str
    heads: int
    start: int
    end: int
    scale: float


def find(finder: Finder) -> None:
    masks = Masks(finder)
    for node in finder.graph.nodes:
        if node.op == "MatMul" and (scores := _scores(finder, node)):
            _replace(finder, masks, node, scores)
        elif node.op == "Attention" and len(node.outputs) == 1 and len(node.inputs) <= 4:
            _tidy(finder, masks, node)


def _number(finder: Finder, name: str, depth: int = 0) -> Array | None:
    """Return one fixed number, which may be computed from the size of a head."""
    value = finder.sizes.fixed(name)
    node = finder.producer(name, *ELEMENTWISE, "Cast") if depth < _LONGEST_CHAIN // 2 else None
    if value is None and node and finder.sizes.shape(name) in ((), (1,)):
        inputs = [_number(finder, source, depth + 1) for source in node.inputs[:2]]
        if len(node.inputs) <= 2 and all(each is not None for each in inputs):
            (value,) = fold(node, inputs)
    return value if value is not None and value.size == 1 else None


def _scaling(finder: Finder, node: Node | None) -> tuple[str, float] | None:
    """If a node only multiplies a tensor by a positive number, return both."""
    if node and node.op in ("Mul", "Div"):
        for name, other in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
            factor, rank = _number(finder, other), finder.sizes.rank(name) or 0
            if factor is not None and factor.ndim <= rank and 0 < factor.item() < math.inf:
                return name, factor.item() if node.op == "Mul" else 1 / factor.item()
    return None


def _unscaled(finder: Finder, name: str) -> tuple[str, float]:
    scale = 1.0
    while scaling := _scaling(finder, finder.producers.get(name)):
        name, scale = scaling[0], scale * scaling[1]
    return name, scale


def _scores(finder: Finder, last: Node) -> _Scores | None:
    name, nodes = last.inputs[0], tuple[Node, ...]()
    guard = finder.producer(name, "Where")  # Zeros instead of NaN for a query that sees no key.
    if guard and (test := finder.producer(guard.inputs[0], "IsNaN")):
        if test.inputs[0] != guard.inputs[2] or _number(finder, guard.inputs[1]) != 0:
            return None
        name, nodes = guard.inputs[2], (guard, test)
    if not (softmax := finder.producer(name, "Softmax")) or not finder.is_float32(name):
        return None
    rank = finder.sizes.rank(name) or 0
    if rank not in (3, 4) or softmax.attrs.get("axis", -1) not in (-1, rank - 1):
        return None
    scores = _back_to_product(finder, softmax.inputs[0], _Scores((*nodes, softmax)))
    return scores if scores and finder.are_private(scores.nodes, last) else None


def _back_to_product(finder: Finder, name: str, later: _Scores) -> _Scores | None:
    """Go back through masks, and then through scales."""
    if (node := finder.producers.get(name)) is None or len(later.nodes) > _LONGEST_CHAIN // 2:
        return None
    scores, options = later._replace(nodes=(*later.nodes, node)), []
    if node.op == "MatMul":
        fills = [each.fill for each in scores.masks if isinstance(each, Selection)]
        is_exact = len(scores.masks) == 1 or all(fill <= _ABSORBING for fill in fills)
        return scores if is_exact else None
    if scaling := _scaling(finder, node):
        options.append((scaling[0], scores._replace(scale=scores.scale * scaling[1])))
    elif node.op == "Add" and scores.scale == 1:
        for x, mask in (node.inputs, node.inputs[::-1]):
            options.append((x, scores._replace(masks=(mask, *scores.masks))))
    elif node.op == "Where" and scores.scale == 1:
        condition, first, second = node.inputs
        for x, other, keeps in ((first, second, True), (second, first, False)):
            if (fill := _number(finder, other)) is not None and fill.item() <= _BELOW_ALL_SCORES:
                selection = Selection(condition, keeps, fill.item())
                options.append((x, scores._replace(masks=(selection, *scores.masks))))
    elif node.op == "Reshape":
        options.append((node.inputs[0], scores))
    return next(filter(None, (_back_to_product(finder, *option) for option in options)), None)


def _chain(finder: Finder, name: str, rank: int = 3) -> Iterator[tuple[str, Layout, float]]:
    """Yield the tensors of which this one is a scaled view, the nearest first, with its layout."""
    moves, scale = list[tuple[Node, str]](), 1.0
    for _ in range(_LONGEST_CHAIN):
        if (shape := finder.sizes.shape(name)) is not None and len(shape) == rank:
            try:
                layout = Layout.of(shape)
                for move, output in reversed(moves):
                    layout = layout.after(move, output, finder.sizes)
            except MISFITS:
                pass
            else:
                yield name, layout, scale
        node = finder.producers.get(name)
        if scaling := _scaling(finder, node):
            name, scale = scaling[0], scale * scaling[1]
        elif node and node.op in MOVES:
            moves.append((node, name))
            name = node.inputs[0]
        else:
            return


def _source(finder: Finder, name: str, shape: Shape, transposed: bool = False) -> _Source | None:
    """Find what (batch, heads, length, size) or (batch * heads, length, size) was split from."""
    best = None
    size = shape[-2 if transposed else -1]
    for source, layout, scale in _chain(finder, name):
        batch, length, width = finder.sizes.shape(source) or ()
        heads = shape[1] if len(shape) == 4 else quotient(shape[0], batch)
        if not (isinstance(heads, int) and isinstance(size, int) and isinstance(width, int)):
            continue
        outer = runs(loop for axis in layout.axes[:-2] for loop in axis)
        inner = runs([(length, width)]), runs([(size, 1)])
        end = layout.offset + heads * size
        if outer != runs([(batch, length * width), (heads, size)]) or end > width:
            continue
        # Go further back while the source is whole: no Slice is needed where a Split did it.
        is_better = best is None or end - layout.offset == width
        if is_better and layout.axes[-2:] == (inner[::-1] if transposed else inner):
            best = _Source(source, heads, layout.offset, end, scale)
    return best


def _are_alike(sources: list[_Source]) -> bool:
    """Whether an Attention can read query, key and value where they were split from."""
    return len(sources) == 3 and len({x.heads for x in sources}) == 1 and sources[2].scale == 1


def _only_parts_heads(finder: Finder, scores: _Scores, sources: list[_Source]) -> bool:
    """Whether scores of (batch * heads, ...) are reshaped just to be masked by sample and head."""
    shape = finder.sizes.shape(scores.nodes[-1].output)
    if not (shape and len(shape) == 3 and _are_alike(sources)):
        return False
    parted = (finder.sizes.shape(sources[0].name) or ())[0], sources[0].heads, *shape[1:]
    first = next(index for index, node in enumerate(scores.nodes) if node.op == "Softmax")
    return finder.sizes.shape(scores.nodes[first].output) == shape and all(
        finder.sizes.shape(node.output)
        in ([parted] if node.op in ("Add", "Where") else [parted, shape])
        for node in scores.nodes[first:]
    )


def _absorbing(mask: str | Selection) -> str | Selection:
    return mask if isinstance(mask, str) else mask._replace(fill=min(mask.fill, _ABSORBING))


def _transposed(finder: Finder, steps: Graph, key: str, shape: Shape) -> str:
    """Return the keys as rows. An exporter transposes them by way of reshapes, which would copy."""
    order = *range(len(shape) - 2), len(shape) - 1, len(shape) - 2
    rows = tuple(shape[axis] for axis in order)
    wanted = Layout(tuple(Layout.of(rows).axes[axis] for axis in order))
    for source, layout, scale in _chain(finder, key, len(shape)):
        if (finder.sizes.shape(source), layout, scale) == (rows, wanted, 1):
            return source
    return steps.add("Transpose", key, perm=order)


def _replace(finder: Finder, masks: Masks, last: Node, scores: _Scores) -> None:
    (query, key), value, sizes = scores.nodes[-1].inputs, last.inputs[1], finder.sizes
    q, k, v, result = (sizes.shape(name) or () for name in (query, key, value, last.output))
    if not len(q) == len(k) == len(v) == len(result):
        return
    if not q[:-2] == k[:-2] == v[:-2] == result[:-2] or may_differ(result[-2], q[-2]):
        return  # One of them is broadcast.
    masked_by = [each if isinstance(each, str) else each.condition for each in scores.masks]
    sources = _source(finder, query, q), _source(finder, key, k, True), _source(finder, value, v)
    found = [source for source in sources if source]
    is_regrouped = any(node.op == "Reshape" for node in scores.nodes)
    if is_regrouped and not _only_parts_heads(finder, scores, found):
        return
    steps, name = finder.instead_of(last), scores.nodes[-1].name
    mask = masks.combined(steps, [_absorbing(each) for each in scores.masks])
    if (
        len(q) == 3 and not is_regrouped and 3 in map(sizes.rank, masked_by)
    ):  # It may differ between the heads.
        found = [source for source in found if source.heads == 1]
        mask = steps.add("Expand", mask, np.array([1, 1, 1]))
        mask = steps.add("Unsqueeze", mask, np.array([1]))
    if _are_alike(found):
        heads, scale = found[0].heads, scores.scale * found[0].scale * found[1].scale
        inputs = [*(_narrowed(finder, steps, source) for source in found), *filter(None, [mask])]
        y = steps.add("Attention", *inputs, name=name, **_attributes(scale, heads))
        _split_heads(steps, y, heads, found[2], len(q), last.output)
        return
    (query, first), (key, second) = _unscaled(finder, query), _unscaled(finder, key)
    key = _transposed(finder, steps, key, k)
    attrs = _attributes(scores.scale * first * second, 1 if len(q) == 3 else 0)
    inputs = [query, key, value, *filter(None, [mask])]
    steps.add("Attention", *inputs, name=name, output=last.output, **attrs)


def _tidy(finder: Finder, masks: Masks, node: Node) -> None:
    """Give an Attention that came from the file the form of one that was found."""
    steps, shapes = finder.instead_of(node), [finder.sizes.shape(x) or () for x in node.inputs[:3]]
    mask = [masks.smallest(steps, name) for name in node.inputs[3:] if name]
    pairs = zip(node.inputs, shapes, strict=False)
    found = [s for x, shape in pairs if len(shape) == 4 and (s := _source(finder, x, shape))]
    if len(found) < 3 or found[1].heads != found[2].heads or found[2].scale != 1:
        steps.nodes.append(replace(node, inputs=(*node.inputs[:3], *mask)))
        return
    query, key, value = found
    scale = node.attrs.get("scale", (query.heads / (query.end - query.start)) ** 0.5)
    attrs = node.attrs | _attributes(scale * query.scale * key.scale, key.heads)
    inputs = [*(_narrowed(finder, steps, source) for source in found), *mask]
    attrs["q_num_heads"] = query.heads
    y = steps.add("Attention", *inputs, name=node.name, **attrs)
    _split_heads(steps, y, query.heads, value, 4, node.output)


def _attributes(scale: float, heads: int) -> dict[str, Any]:
    counts = {"q_num_heads": heads, "kv_num_heads": heads} if heads else {}
    return {"scale": float(np.float32(scale)), **counts}  # Rounded as an exported file has it.


def _narrowed(finder: Finder, steps: Graph, source: _Source) -> str:
    if (finder.sizes.shape(source.name) or ())[2] == source.end - source.start:
        return source.name
    return steps.add("Slice", source.name, *np.array([[source.start], [source.end], [2]]))


def _split_heads(steps: Graph, y: str, heads: int, value: _Source, rank: int, output: str) -> None:
    """Give the result the shape that it had. `skip_rejoined_heads` then usually removes this."""
    size = (value.end - value.start) // value.heads
    y = steps.add("Reshape", y, np.array([0, 0, heads, size]))
    y = steps.add("Transpose", y, perm=(0, 2, 1, 3), output=output if rank == 4 else "")
    if rank == 3:
        target = steps.add("Concat", np.array([-1]), steps.add("Shape", y, start=2), axis=0)
        steps.add("Reshape", y, target, output=output)


def skip_rejoined_heads(finder: Finder) -> None:
    """Drop the movements after an Attention that together leave its result as it is."""
    if all(node.op != "Attention" for node in finder.graph.nodes):
        return
    for node in finder.graph.nodes:
        if node.op != "Reshape" or len(shape := finder.sizes.shape(node.output) or ()) != 3:
            continue
        for source, layout, scale in _chain(finder, node.output):
            is_same = (layout, scale, finder.sizes.shape(source)) == (Layout.of(shape), 1, shape)
            if is_same and finder.producer(source, "Attention"):
                finder.instead_of(node).add("Identity", source, name=node.name, output=node.output)
