"""What a lowering rule may ask about a graph, and what it answers with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.graph.ir import Graph, Node
from qnn.operations import MOVEMENT, RANDOM, SHAPE_READERS
from qnn.operations.dtypes import DTYPES
from qnn.ops.requantization import ACTIVATIONS, Output
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8, View
from qnn.tensor import QTensor

Emitter = Callable[..., View | tuple[View, ...]]
"""Takes the builder, a view of each of the instruction's inputs, and then its arguments."""

CLAMPS = ("Relu", "Clip")
# Quantizing before one of these gives the same bytes as quantizing after it.
_TRANSPARENT = {*MOVEMENT, *CLAMPS, "MaxPool", "Concat"}


class Unsupported(Exception):
    """No native step covers a node, so it runs in NumPy. The message says why."""


@dataclass(frozen=True)
class Instruction:
    """Nodes that run as one: natively if there is an `emit`, else in NumPy.

    A native instruction's result may be quantized already where the graph still says float: the
    view then carries a scale, and the QuantizeLinear that follows finds nothing left to do.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    emit: Emitter | None = None
    arguments: tuple[str, ...] = ()
    """Inputs whose values follow from constants and shapes."""
    call: Callable[..., Array] | None = None
    """Runs integer kernels from Python, where their parameters change with every input."""
    reason: str = ""
    """Why NumPy computes it."""
    needs_scales: bool = True
    """Whether `emit` relies on quantized inputs. An earlier fallback may have left floats."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.nodes[-1].outputs

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs + self.arguments if name)

    @property
    def is_fallback(self) -> bool:
        return bool(self.reason)


class Context:
    def __init__(self, graph: Graph) -> None:
        self.constants = graph.constants
        self.producers, self.consumers = graph.producers(), graph.consumers()
        self.results = {info.name for info in graph.outputs}
        self.static = set(self.constants)
        """Tensors that follow from constants and the shapes of the inputs."""
        for node in graph.nodes:
            if node.op in RANDOM:
                continue
            if node.op in SHAPE_READERS or self.static.issuperset(filter(None, node.inputs)):
                self.static.update(node.outputs)
        self.quantized: set[str] = set()
        """Float tensors that native steps hold as bytes with a scale."""
        self.bytes = {info.name for info in graph.inputs if info.dtype in (UINT8, INT8)}
        self.tables: dict[str, tuple[str, tuple[Node, ...]]] = {}
        """Element-wise functions of one quantized tensor: its name, and the nodes from it."""
        self._demands: dict[str, Output | None] = {}
        for node in reversed(graph.nodes):
            self._demands.update((name, self._common_demand(name)) for name in node.outputs)

    def conversion(self, node: Node) -> Output:
        """Return the parameters of a QuantizeLinear or DequantizeLinear with one 8-bit scale."""
        scale, zero_point = (self.constants.get(node.input(index)) for index in (1, 2))
        if scale is None or (node.input(2) and zero_point is None):
            raise Unsupported("its scale or zero point is computed at run time")
        if zero_point is None:
            code = node.attrs.get("output_dtype") if node.op == "QuantizeLinear" else None
            zero_point = np.zeros((), DTYPES.get(code or 0, UINT8))
        if node.op == "DequantizeLinear" and node.attrs.get("output_dtype", 0) not in (0, 1):
            raise Unsupported("its result is not float32")
        if scale.size != 1 or zero_point.size != 1:
            raise Unsupported("it has a scale for each channel")
        if zero_point.dtype not in (UINT8, INT8) or scale.dtype != FLOAT32:
            raise Unsupported(f"it converts between {zero_point.dtype} and {scale.dtype}")
        if node.op == "QuantizeLinear" and not 0 < abs(scale.item()) < np.inf:
            raise ModelError(f"{node} has the scale {scale.item()}; it must be finite and not 0")
        if not 0 < scale.item() < np.inf:
            raise Unsupported(f"its scale is {scale.item()}")
        return Output(scale.item(), zero_point.item(), zero_point.dtype)

    def _common_demand(self, name: str) -> Output | None:
        if name in self.results:
            return None
        demands: list[Output | None] = []
        for node in self.consumers.get(name, ()):
            if node.op in SHAPE_READERS:
                continue
            if node.op != "Concat" and name in node.inputs[1:]:
                return None
            if node.op in _TRANSPARENT:
                demands += (self._demands[out] for out in node.outputs if self._is_used(out))
            elif node.op == "QuantizeLinear":
                try:
                    demands.append(self.conversion(node))
                except Unsupported:
                    return None
            else:
                return None
        return demands[0] if len(set(demands)) == 1 else None

    def _is_used(self, name: str) -> bool:
        return name in self.results or bool(self.consumers.get(name))

    def demand(self, name: str) -> Output | None:
        """Return the quantization that every use of a tensor ends in, if they agree on one."""
        return self._demands.get(name)

    def quantized_output(self, node: Node) -> Output:
        if (output := self.demand(node.output)) is None:
            raise Unsupported("its result is not quantized with one scale")
        return output

    def with_activation(self, node: Node) -> tuple[tuple[Node, ...], Output]:
        """Return the node with the clamp that alone follows it, and their quantized output."""
        output, readers = self.quantized_output(node), self.consumers[node.output]
        if len(readers) != 1 or readers[0].op not in CLAMPS:
            return (node,), output
        clamp = readers[0]
        low, high = ACTIVATIONS["relu" if clamp.op == "Relu" else None]
        try:
            low = self.scalar(clamp.input(1)) if clamp.input(1) else low
            high = self.scalar(clamp.input(2)) if clamp.input(2) else high
        except Unsupported:
            return (node,), output
        if not low <= high:
            return (node,), output
        return (node, clamp), Output(output.scale, output.zero_point, output.dtype, (low, high))

    def scalar(self, name: str) -> float:
        value = self.constants.get(name)
        if value is None or value.size != 1:
            raise Unsupported(f"its input {name!r} is not one constant number")
        return float(value.item())

    def require_quantized(self, *names: str) -> None:
        for name in names:
            if name not in self.quantized:
                raise Unsupported(f"its input {name!r} is not quantized with one scale")

    def require_static(self, *names: str) -> None:
        for name in filter(None, names):
            if name not in self.static:
                raise Unsupported(f"its input {name!r} depends on the data")

    def quantized_constant(self, name: str) -> QTensor | None:
        """Return the integers and the parameters of a dequantized constant."""
        node = self.producers.get(name)
        if node is None or node.op != "DequantizeLinear" or node.attrs.get("block_size"):
            return None
        if not all(source in self.constants for source in filter(None, node.inputs)):
            return None
        values, scale = self.constants[node.inputs[0]], self.constants[node.inputs[1]]
        real = DTYPES.get(node.attrs.get("output_dtype", 0), scale.dtype)
        if values.dtype not in (UINT8, INT8, INT32) or not scale.dtype == real == FLOAT32:
            return None
        axis = None if scale.size == 1 else node.attrs.get("axis", 1)
        try:
            return QTensor(values, scale, self.constants.get(node.input(2), 0), axis)
        except ValueError:
            return None

    def real_constant(self, name: str) -> Array | None:
        """Return a constant, dequantized if need be."""
        quantized = self.quantized_constant(name)
        return self.constants.get(name) if quantized is None else quantized.dequantize()

    def only_reader(self, node: Node, op: str) -> Node | None:
        """Return the node of kind `op` that alone uses the result of `node`."""
        readers = self.consumers.get(node.output, [])
        alone = len(readers) == 1 and node.output not in self.results
        return readers[0] if alone and readers[0].op == op else None

    def native(self, node: Node, emit: Emitter, arguments: tuple[str, ...] = ()) -> Instruction:
        """Return an instruction that makes a quantized result of the node's first input."""
        self.require_static(*arguments)
        self.quantized.update(node.outputs)
        return Instruction((node,), node.inputs[:1], emit, arguments)

    def rearranging(self, node: Node, emit: Emitter) -> Instruction:
        """Like `native`, for an operation that also takes bytes with no scale."""
        if node.inputs[0] not in self.bytes:
            self.require_quantized(node.inputs[0])
            return self.native(node, emit, node.inputs[1:])
        self.require_static(*node.inputs[1:])
        self.bytes.add(node.output)
        return Instruction((node,), node.inputs[:1], emit, node.inputs[1:], needs_scales=False)


def output_arguments(output: Output) -> dict[str, Any]:
    """Return the keywords with which an operator produces `output`, its clamp apart."""
    return {
        "output_scale": output.scale,
        "output_zero_point": output.zero_point,
        "output_dtype": output.dtype,
    }


def channels_last(x: View) -> View:
    return x.transpose((0, *range(2, x.ndim), 1))


def channels_first(x: View) -> View:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))
