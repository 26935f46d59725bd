"""A float layer's tail: the residual sum and the activation that its tile computes in registers.

They round as they would by themselves, so taking them over changes no byte.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.kernels.matrix.floating import Ending, whole_vectors
from qnn.kernels.output import UNBOUNDED
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.kernels.rows.maps import emit_floats
from qnn.operations.site import Input, Site, Surroundings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.shapes.geometry import pad_pairs
from qnn.shapes.types import may_differ


class Tail(NamedTuple):
    nodes: tuple[Node, ...] = ()
    addend: Input | None = None
    """It may lack the last channels, which a Pad filled with zeros."""
    addend_axes: Shape = ()
    """The Transpose that gives it the axes of the layer's result."""
    slopes: Array | None = None

    def addend_view(self, x: View | None) -> View | None:
        assert (x is None) == (self.addend is None)
        return x and x.transpose(self.addend_axes)

    def emit(
        self,
        schedule: Schedule,
        layer: Callable[[Ending], View],
        ending: Ending,
        shape: Shape,
        addend: View | None,
    ) -> View:
        """`layer` emits a result of `shape`. That and the addend are channels-last."""
        if addend is None or addend.shape[:-1] == shape[:-1]:
            return layer(ending._replace(addend=addend, slopes=self.slopes))
        # Sizes that were free at load turn out to broadcast.
        widths = [(0, 0)] * (addend.ndim - 1) + [(0, shape[-1] - addend.shape[-1])]
        y = layer(ending._replace(bounds=UNBOUNDED))
        y = emit_binary(schedule, "add", y, schedule.pad(addend, widths, 0))
        if self.slopes is not None:
            y = emit_binary(schedule, "prelu", y, schedule.constant(self.slopes[: shape[-1]]))
        return emit_floats(schedule, "clip", y, *ending.bounds)


def _before_transpose(graph: Surroundings, x: Input, axes: Shape) -> tuple[Input, Shape]:
    """Return another spelling of `x.transpose(axes)`, if a Transpose made `x`."""
    node = graph.producers.get(x.name)
    if not node or node.op != "Transpose" or "perm" not in node.attrs or node in graph.absorbed:
        return x, axes
    return graph.inputs[node.inputs[0]], tuple(node.attrs["perm"][axis] for axis in axes)


def _before_channel_pad(graph: Surroundings, x: Input, axis: int) -> Input:
    """Return what a Pad made `x` of by appending channels of zeros, or else `x`."""
    node = graph.producers.get(x.name)
    if not node or node.op != "Pad" or node.attrs.get("mode", "constant") != "constant":
        return x
    if any(graph.inputs[name].real() is None for name in node.inputs[1:] if name):
        return x
    pads, fill, axes = (
        graph.inputs[name].real() if name else None for name in map(node.input, (1, 2, 3))
    )
    assert pads is not None
    pairs = list(pad_pairs(pads, x.ndim, axes))
    before, after = pairs.pop(axis)
    appends = before == 0 <= after < x.shape[axis] and not np.any(pairs)
    return (
        graph.inputs[node.inputs[0]] if appends and (fill is None or not any(fill.tobytes())) else x
    )


def _with_sum(site: Site, last: Node, axes: Shape, axis: int, outputs: int) -> Tail:
    """Take a sum whose other operand is ready before the layer, and may have its shape."""
    if not (reader := site.graph.only_reader(last, "Add")):
        return Tail()
    graph, y = site.graph, site.graph.inputs[last.output]
    x = graph.inputs[reader.inputs[reader.inputs[0] == y.name]]
    if x.dtype != FLOAT32 or not x.rank == y.rank == len(axes):
        return Tail()
    if may_differ(x.shape[axis], outputs) or any(map(operator.ne, x.shape, y.shape)):
        return Tail()
    channels = axes[axis]
    x, axes = _before_transpose(graph, x, tuple(np.argsort(axes).tolist()))
    x, axes = _before_transpose(graph, _before_channel_pad(graph, x, axes[channels]), axes)
    order = graph.once("order", lambda: {name: i for i, name in enumerate(graph.producers)})
    is_ready = (
        order.get(x.name, -1) < order[site.node.output] or graph.producers[x.name] in graph.absorbed
    )
    return Tail((reader,), x, axes) if is_ready and not x.held else Tail()


def _slopes(graph: Surroundings, reader: Node, axis: int, rank: int, outputs: int) -> Array | None:
    slopes: Array | None
    if reader.op == "LeakyRelu":
        slopes = np.array(reader.attrs.get("alpha", 0.01), FLOAT32)
    elif (slopes := graph.constant(graph.inputs[reader.inputs[1]])) is None:
        return None
    shape = (1,) * (rank - slopes.ndim) + slopes.shape
    by_channel = len(shape) == rank and shape[axis] == slopes.size and slopes.size in (1, outputs)
    fits = by_channel and slopes.dtype == FLOAT32
    return whole_vectors(np.broadcast_to(slopes.ravel(), outputs)) if fits else None


def find_tail(site: Site, last: Node, axes: Shape, axis: int, outputs: int) -> Tail:
    """Return the tail that follows `last`.

    That gives the layer's result transposed by `axes`, and so has `outputs` channels on `axis`.
    """
    graph, tail = site.graph, _with_sum(site, last, axes, axis, outputs)
    reader = graph.only_reader((last, *tail.nodes)[-1], "PRelu", "LeakyRelu")
    if reader and (slopes := _slopes(graph, reader, axis, len(axes), outputs)) is not None:
        return tail._replace(nodes=(*tail.nodes, reader), slopes=slopes)
    return tail
