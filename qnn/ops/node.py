"""The one node that an operator holds, and the two things done with it: planning, and tracing."""

from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import Graph, Node
from qnn.kernels.output import UNBOUNDED, Quantization
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.kernels.rows.quantized import emit_requantize
from qnn.operations.evaluation import as_tuple, prepare
from qnn.operations.site import Input, Site, Surroundings
from qnn.operations.windows import channels_first, channels_last
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.tensor import QTensor


class HeldNode(NamedTuple):
    """An operation on an operator's inputs and then on constants, as the Graph spells it."""

    op: str
    constants: tuple[QTensor | Array | None, ...] = ()
    attrs: dict[str, Any] = {}  # noqa: RUF012
    channels_first: bool = False
    """Whether the operation wants the channels on axis 1, where operators have them last."""


def _constant_input(name: str, value: QTensor | Array) -> Input:
    if isinstance(value, np.ndarray):
        return Input(value.dtype, value.shape, value, name, is_static=True)
    rounded = (value.values, np.asarray(value.scale, FLOAT32), value.zero_point, value.axis)
    return Input(FLOAT32, value.shape, None, name, is_static=True, rounded=rounded)


def emit_node(
    schedule: Schedule,
    held: HeldNode,
    views: tuple[View, ...],
    output: Quantization | None,
    packed: Any = None,
    bounds: tuple[float, float] = UNBOUNDED,
) -> View:
    """Prepare the node as a model would. `packed` is its first constant, if packed already."""
    named = {
        f"x{index}": channels_first(x) if held.channels_first else x
        for index, x in enumerate(views)
    }
    inputs: list[Input | None] = [
        Input(FLOAT32, x.shape, None, name, (x.scale and Quantization.of(x)) or None)
        for name, x in named.items()
    ]
    inputs += [
        c if c is None else _constant_input(f"c{i}", c) for i, c in enumerate(held.constants)
    ]
    graph = Surroundings(
        inputs={x.name: x for x in inputs if x}, packed={"c0": packed} if packed else {}
    )
    node = Node(held.op, tuple(x.name if x else "" for x in inputs), ("y",), held.attrs)
    site = Site(
        node,
        graph,
        output and output._replace(bounds=UNBOUNDED),
        output.bounds if output else bounds,
    )
    native = prepare(site, inputs)
    operands = [x and (named.get(x.name) or schedule.constant(x.real())) for x in native.inputs]
    result = as_tuple(native.emit(schedule, *operands, *(x and x.value for x in native.arguments)))[
        0
    ]
    result = (
        emit_requantize(schedule, result, output) if output else emit_dequantize(schedule, result)
    )
    return channels_last(result) if held.channels_first else result


class Traced(NamedTuple):
    """A tensor of a graph, with the axes that operators see. A QTensor's holds the integers."""

    name: str
    example: Any


class NodeWriter(NamedTuple):
    """Adds one call of an operator to a graph."""

    graph: Graph
    name: str
    inputs: list[Traced]
    result: Any
    bounds: tuple[float, float]

    def add(self, op: str, *inputs: str | QTensor | Array | None, **attrs: Any) -> str:
        sources = (
            self._converted("DequantizeLinear", x.values, x)
            if isinstance(x, QTensor)
            else ""
            if x is None
            else x
            for x in inputs
        )
        return self.graph.add(op, *sources, name=self.name, **attrs)

    def _converted(self, op: str, source: str | Array, q: QTensor) -> str:
        parameters = np.asarray(q.scale, np.float32), np.asarray(q.zero_point, q.dtype)
        attrs: dict[str, Any] = {} if q.axis is None else {"axis": q.axis}
        return self.graph.add(op, source, *parameters, name=f"{self.name}.{op}", **attrs)

    def reals(self, channels_first: bool = False) -> list[str]:
        """Return the inputs as floats."""
        names = []
        for name, x in self.inputs:
            if channels_first:
                name = self.graph.add(
                    "Transpose", name, perm=(0, x.ndim - 1, *range(1, x.ndim - 1))
                )
            names.append(
                self._converted("DequantizeLinear", name, x) if isinstance(x, QTensor) else name
            )
        return names

    def finish(self, name: str, channels_first: bool = False) -> str:
        """Return the operator's result from its floats."""
        if self.bounds == (0, np.inf):
            name = self.add("Relu", name)
        elif self.bounds != UNBOUNDED:
            name = self.add("Clip", name, *(np.array(bound, FLOAT32) for bound in self.bounds))
        if isinstance(self.result, QTensor):
            name = self._converted("QuantizeLinear", name, self.result)
        if channels_first:
            name = self.graph.add("Transpose", name, perm=(0, *range(2, self.result.ndim), 1))
        return name

    def write(self, held: HeldNode) -> str:
        real = self.add(held.op, *self.reals(held.channels_first), *held.constants, **held.attrs)
        return self.finish(real, held.channels_first)
