"""Other runs of the module, which show what a model should declare of its shapes.

The guards alone make a model right at every size that it accepts. But many an axis, such as the
channels, has only one size that works, and then `model.inputs` should say which.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qnn.formats.torch_import.calls import Trace, Value
from qnn.formats.torch_import.sizes import Expression, torch
from qnn.formats.torch_import.translation import TorchBuilder

Axis = tuple[int, int]
"""The position of an input or an output, and an axis of that."""


@dataclass
class Freedom:
    inputs: set[Axis] = field(default_factory=set)
    outputs: set[Axis] = field(default_factory=set)
    flips: list[frozenset[Expression]] = field(default_factory=list)
    """Sets of guards that made no difference when they came out the other way."""


def other_values(example: Any, shape: Sequence[int]) -> Any:
    rng = np.random.default_rng(0)
    if example.is_floating_point():
        return torch.from_numpy(np.asarray(rng.random(shape))).to(example.dtype)
    # Integers may be indices, so only those that the example holds are known to be valid.
    values = example.reshape(-1)
    picks = torch.from_numpy(rng.integers(len(values), size=shape).ravel())
    return values.index_select(0, picks).reshape(tuple(shape))


def first_difference(a: TorchBuilder, b: TorchBuilder) -> str | None:
    """Name where two recordings became other graphs. Guards may come out either way."""

    def same_constant(name: str) -> bool:
        x, y = a.graph.constants.get(name), b.graph.constants.get(name)
        return x is y or (
            x is not None and y is not None and np.array_equal(x, y, x.dtype.kind == "f")
        )

    for m, n in zip(a.graph.nodes, b.graph.nodes, strict=False):
        same = (m.op, m.inputs, m.attrs) == (n.op, n.inputs, n.attrs)
        if not (same and all(map(same_constant, m.inputs))):
            return repr(m.name)
    ends = [
        [x.names.get(y.number) for y in x.outputs.values() if isinstance(y, Value)] for x in (a, b)
    ]
    if len(a.graph.nodes) != len(b.graph.nodes) or ends[0] != ends[1]:
        return "its result"
    return None if a.trace.guards.keys() == b.trace.guards.keys() else "a condition on sizes"


def _differ_unguarded(a: Trace, b: Trace) -> bool:
    """Whether a size changed the calls unseen, as where it decides if `reshape` makes a copy."""
    outcomes = [{c: guard.outcome for c, guard in trace.guards.items()} for trace in (a, b)]
    return outcomes[0] == outcomes[1] and [c.op for c in a.calls] != [c.op for c in b.calls]


def _groups(example: Sequence[Any], freedom: Freedom) -> Iterator[frozenset[Axis]]:
    """Yield axes to vary together: those of one size and position, one alone, all of one size."""
    sizes = {(i, axis): size for i, x in enumerate(example) for axis, size in enumerate(x.shape)}
    for own, size in sizes.items():
        equal = [other for other in sizes if sizes[other] == size]
        aligned = [other for other in equal if other[1] == own[1]]
        pairs = ([own, other] for other in equal if other[0] != own[0])
        for group in (aligned, [own], *pairs, equal):
            if own not in freedom.inputs:
                yield frozenset(group)


def find_freedom(
    convert: Callable[[Sequence[Any]], TorchBuilder], example: Sequence[Any], first: TorchBuilder
) -> Freedom:
    freedom, tried, unproven = Freedom(), set(), set[Axis]()

    def works(group: frozenset[Axis], size: int) -> bool:
        shapes = [list(x.shape) for x in example]
        for index, axis in group:
            shapes[index][axis] = size
        try:
            other = convert(list(map(other_values, example, shapes)))
        except Exception:  # a module may refuse an input in any way that it likes
            return False
        if first_difference(first, other):
            if _differ_unguarded(first.trace, other.trace):
                unproven.update(group)
            return False
        guards = first.trace.guards.items()
        flip = frozenset(c for c, guard in guards if guard.outcome != other.trace.guards[c].outcome)
        if flip and flip not in freedom.flips:
            freedom.flips.append(flip)
        for index, (a, b) in enumerate(
            zip(first.outputs.values(), other.outputs.values(), strict=True)
        ):
            pairs = enumerate(zip(a.example_shape, b.example_shape, strict=True))
            freedom.outputs.update((index, axis) for axis, (m, n) in pairs if m != n)
        return True

    for group in _groups(example, freedom):
        if group not in tried:
            tried.add(group)
            index, axis = min(group)
            size = example[index].shape[axis]
            if [n for n in (max(2 * size, 3), size // 2) if n > 1 and works(group, n)]:
                freedom.inputs |= group
                if size > 1:  # alone this shows little, since 1 broadcasts to any size
                    works(group, 1)
    freedom.inputs -= unproven
    return freedom
