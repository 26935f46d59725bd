"""What preparing a node may know, and what it answers with."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.kernels.output import UNBOUNDED, Quantization
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8, View
from qnn.shapes.types import TensorType
from qnn.tensor import QTensor

T = TypeVar("T")


class Unsupported(ValueError):
    """No native step covers a node, so it runs in NumPy. The message says why."""


@dataclass(frozen=True, eq=False)
class Input(TensorType):
    name: str = ""
    held: Quantization | None = None
    """How steps hold a float tensor, if as bytes. Its view then carries the scale."""
    is_static: bool = False
    """Whether it follows from constants and sizes, so that a plan can know its value."""
    rounded: tuple[Any, ...] | None = None
    """The integers, scale, zero point and axis of a dequantized constant."""

    @functools.cached_property
    def quantized(self) -> QTensor | None:
        """A dequantized constant, if it has 8 or 32 bits and a scale for at most one axis."""
        if self.rounded is None or self.dtype != FLOAT32 or self.rounded[1].dtype != FLOAT32:
            return None
        try:
            return QTensor(*self.rounded) if self.rounded[0].dtype in (UINT8, INT8, INT32) else None
        except ValueError:
            return None

    @property
    def is_bytes(self) -> bool:
        return self.dtype in (UINT8, INT8)

    def real(self) -> Array | None:
        """Return a constant, dequantized if need be."""
        if self.value is not None and self.value.dtype != object:
            return self.value
        return None if self.quantized is None else self.quantized.dequantize()

    def quantization(self) -> Quantization:
        if self.held is None:
            raise Unsupported(f"its input {self.name!r} is not quantized with one scale")
        return self.held


class Native(NamedTuple):
    """A prepared node. `emit(schedule, *views, *values)` appends its steps for one layout.

    It gets a view of each of `inputs` and the value of each of `arguments`, and returns the view
    of the result, or a tuple of them. It may refuse wrong shapes, but never as Unsupported.
    """

    emit: Callable[..., View | tuple[View, ...]]
    inputs: tuple[Input | None, ...]
    arguments: tuple[Input | None, ...] = ()
    held: Quantization | None = None
    """How the results are held, if as bytes where the graph still says float."""
    nodes: tuple[Node, ...] = ()
    """All nodes that it computes, if more than one. Its results are those of the last."""


@dataclass
class Surroundings:
    """The graph around a node. That of an operator object is empty."""

    producers: Mapping[str, Node] = field(default_factory=dict)
    consumers: Mapping[str, list[Node]] = field(default_factory=dict)
    results: frozenset[str] = frozenset()
    inputs: dict[str, Input] = field(default_factory=dict)
    """Every tensor; `held` is set for those that earlier nodes make."""
    demands: dict[str, Quantization | None] = field(default_factory=dict)
    """The quantization that every use of a tensor ends in, if they agree on one."""
    absorbed: set[Node] = field(default_factory=set)
    """The nodes that earlier instructions compute together. What lies between them never exists."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    guards: Mapping[Node, Any] = field(default_factory=dict)
    """The conditions under which the nodes of branches run."""

    packed: dict[str, Any] = field(default_factory=dict)
    """The weights that an operator object has packed as it was created."""

    def constant(self, x: Input) -> Array | None:
        """Return a tensor that follows from constants alone, in whatever way they are quantized."""
        return x.real()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make what several nodes can share, such as a packed weight, for the first of them."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]  # type: ignore[no-any-return]

    def siblings(self, node: Node) -> list[Node]:
        """Return the later nodes of the same operation and first input that run when it does."""
        readers = list(dict.fromkeys(self.consumers.get(node.inputs[0], [node])))
        kind = node.op, node.inputs[0], self.guards.get(node)
        later = readers[readers.index(node) + 1 :]
        return [each for each in later if (each.op, each.inputs[0], self.guards.get(each)) == kind]

    def only_reader(self, node: Node, *ops: str) -> Node | None:
        """Return the node of one of these kinds that alone uses the result of `node`."""
        readers = self.consumers.get(node.output, [])
        alone = len(readers) == 1 and node.output not in self.results
        return readers[0] if alone and readers[0].op in ops else None


class Site(NamedTuple):
    node: Node
    graph: Surroundings
    output: Quantization | None
    """The quantization that the result will get, if there is one."""
    bounds: tuple[float, float] = UNBOUNDED
    """Those of a clamp that alone follows. Steps that apply them compute `with_clamp`."""
    with_clamp: tuple[Node, ...] = ()

    def packed(self, weight: Input, pack: Callable[[], T]) -> T:
        """Pack a weight once for all nodes that use it alike."""
        if weight.name in self.graph.packed:
            return self.graph.packed[weight.name]  # type: ignore[no-any-return]
        return self.graph.once(
            (weight.name, pack.__code__, self.node.op, repr(self.node.attrs)), pack
        )

    def quantized_output(self) -> Quantization:
        if self.output is None:
            raise Unsupported("its result is not quantized with one scale")
        return self.output

    def clamped_output(self) -> Quantization:
        return self.quantized_output()._replace(bounds=self.bounds)
