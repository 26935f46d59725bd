"""Whether the samples of a batch are independent, by the axis maps of the operations."""

from collections.abc import Iterator

from qnn.graph.inference import Types
from qnn.graph.ir import Graph, Node
from qnn.operations import MISFITS, OPERATIONS, RANDOM
from qnn.operations.evaluation import keywords
from qnn.shapes.types import depends_on, quotient, unknown


def _destinations(
    node: Node, types: Types, axes: dict[str, int], batch: int
) -> Iterator[int | None]:
    """Yield the axis of the result on which each input puts the samples, or their number."""
    operation, inputs = OPERATIONS[node.op], [types[name] if name else None for name in node.inputs]
    for index, (name, x) in enumerate(zip(node.inputs, inputs, strict=True)):
        sizes = x.value.flat if x and x.value is not None and x.value.dtype == object else ()
        counted = [place for place, size in enumerate(sizes) if depends_on([size], batch)]
        for axis in [axes[name]] if name in axes else counted:
            if operation.axes is None or (index in operation.arguments) == (name in axes):
                yield None
            else:
                yield operation.axes(axis, index, types[node.output], *inputs, **keywords(node))


def sample_axes(graph: Graph, types: Types, batch: int) -> dict[str, int] | None:
    """Return the axis on which each tensor has the samples, one after another; None if they mix.

    `types` are those for the unknown size `batch`. A tensor without samples is left out.
    """
    axes = {info.name: 0 for info in graph.inputs}
    try:
        for node in graph.nodes:
            if types[node.output].value is not None:  # Its sizes tell whether they count samples.
                continue
            axis, *others = set(_destinations(node, types, axes, batch)) or {-1}
            if axis is None or others or node.op in RANDOM:
                return None
            for name in filter(None, node.outputs if axis >= 0 else ()):
                shape, axes[name] = types[name].shape, axis
                each = quotient(shape[axis], batch)
                if each is None or depends_on([each, *shape[:axis], *shape[axis + 1 :]], batch):
                    return None
    except MISFITS:
        return None
    return axes


def keeps_samples_apart(graph: Graph) -> bool:
    """Whether each part of a batch, along the first axis of every input, gives its part of all."""
    types = Types(graph, batch := unknown())
    axes = sample_axes(graph, types, batch) or {}
    return all(axes.get(y.name) == 0 and types[y.name].shape[0] == batch for y in graph.outputs)
