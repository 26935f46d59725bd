"""Graph: float operations between QuantizeLinear and DequantizeLinear nodes.

An operation has the name, inputs, attributes and meaning that ONNX opset 23 gives it, so spatial
operations are channels first; an importer of a channels-last format wraps them in Transpose
nodes, which become views. Quantized weights are integer constants behind a DequantizeLinear.
These operations are qnn's own:

    Linear(x, weight, bias?)          x @ weight.T + bias on the last axis; weight is (out, in)
    DynamicLinear(x, weight, bias?)   the same, with each row of x quantized by its own range
    DynamicConv(x, weight, bias?)     Conv, with each sample of x quantized by its own range
    AdaptiveAveragePool(x)            attribute output_size, as in PyTorch
    FitFrame(x)                       uint8 NHWC frames, resized to `size` by `fit`, on `fill`
    Require(value, condition)         value, or an error with the attribute `message`
    Swish(x)                          x * sigmoid(x)

There are no subgraphs. The nodes of both branches of an ONNX If stand in line after the condition,
and a node that only a branch needs runs only if that is taken (see branches.py):

    If(condition, then, otherwise)    one of the two tensors

operations/tflite.py adds the few operators of TFLite that ONNX cannot express.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType

Operand = str | Array | np.generic
"""A tensor's name, or a value that becomes a constant."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input: the arguments of `Model.with_pixel_input`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    divisor: float = 255.0
    swap_red_blue: bool = False
    layout: str | None = None
    fit: str | None = None
    size: tuple[int, int] | None = None
    fill: int | None = None


@dataclass(frozen=True)
class State:
    """What makes an input the state of a streaming model: see `Model.stream`."""

    output: str
    """The output that holds the value for the next call."""
    shape: tuple[int, ...]
    values: tuple[float, ...] = field(repr=False)
    """What the first call gets, in C order; a single value fills the shape."""


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    A dimension is a size, or a name or None where it is free; the shape is None where even the
    rank is unknown. Scale and zero point describe an integer tensor that stands for real numbers.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType
    scale: float | None = None
    zero_point: int | None = None
    as_qtensor: bool = False
    """Whether a model returns this output as a QTensor, as a traced function did."""
    preprocessing: Preprocessing | None = None
    """What the images that calibrated this input went through. The model does not apply it."""
    alias: str = ""
    """The name that a TFLite file's signature gives it."""
    state: State | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. An omitted optional input or output is the empty string.

    Attributes are numbers, strings and tuples of them; arrays are always inputs.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, index: int) -> str:
        """Return an input's name, or the empty string where it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def __str__(self) -> str:
        return f"{self.op} node {self.name or self.output!r}"


@dataclass
class Graph:
    """Nodes in execution order. Each tensor name is written once; constants are never modified."""

    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    names: set[str] = field(default_factory=set, repr=False, compare=False)
    """Names that `fresh_name` avoids. An importer first adds all those that its file uses."""
    source_nodes: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names of an ONNX file's nodes, with those that have since been folded away."""
    accuracy: dict[str, float] = field(default_factory=dict, compare=False)
    """The decibels that `quantize_model` measured for each output, against the float model."""

    def __post_init__(self) -> None:
        self.names.update(self.constants, (info.name for info in self.inputs + self.outputs))
        self.names.update(name for node in self.nodes for name in node.outputs)

    def fresh_name(self, hint: str) -> str:
        name, number = hint, len(self.names)
        while name in self.names:
            name, number = f"{hint}_{number}", number + 1
        self.names.add(name)
        return name

    def constant(self, value: Array | np.generic, hint: str = "constant") -> str:
        name = self.fresh_name(hint)
        self.constants[name] = np.asarray(value)
        return name

    def add(
        self,
        op: str,
        *inputs: Operand,
        name: str = "",
        output: str = "",
        **attrs: Any,
    ) -> str:
        """Append a node with one output and return that output's name. Arrays become constants."""
        hint = name or op
        sources = tuple(
            source if isinstance(source, str) else self.constant(source, f"{hint}.{index}")
            for index, source in enumerate(inputs)
        )
        output = output or self.fresh_name(hint)
        self.names.add(output)
        self.nodes.append(Node(op, sources, (output,), attrs, name or output))
        return output

    def add_many(
        self, op: str, count: int, *inputs: Operand, name: str, **attrs: Any
    ) -> tuple[str, ...]:
        """Append a node with `count` outputs and return their names."""
        first = self.add(op, *inputs, name=name, **attrs)
        outputs = (first, *(self.fresh_name(name or op) for _ in range(count - 1)))
        self.nodes[-1] = replace(self.nodes[-1], outputs=outputs)
        return outputs

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def consumers(self) -> defaultdict[str, list[Node]]:
        """Map each tensor to the nodes that read it, once for each input that it fills."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in filter(None, node.inputs):
                readers[name].append(node)
        return readers
