"""What every translator shares: reading a TFLite tensor as real numbers, and storing one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from qnn.arrays import Array, int64
from qnn.formats.builder import GraphBuilder, Translators, channels_first, channels_last
from qnn.formats.tflite_import.schema import ACTIVATIONS, Subgraph, Tensor, TFLiteOp
from qnn.graph.ir import TensorInfo

TRANSLATORS = Translators[Callable[["TFLiteBuilder", TFLiteOp], None]]()
translates = TRANSLATORS.register

Variable = Tensor | str
"""A tensor that is marked as one, or the handle of a resource variable."""

CLIP_RANGES = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def describe(
    name: str, tensor: Tensor, shape: tuple[int | None, ...] | None, alias: str = ""
) -> TensorInfo:
    if tensor.dtype.kind == "c":
        raise ValueError(f"{tensor.name!r} is complex; inputs and outputs must be real")
    info = TensorInfo(name, shape, tensor.dtype, alias=alias)
    if tensor.scale is None or tensor.zero_point is None or tensor.scale.ndim:
        return info
    return replace(info, scale=float(tensor.scale), zero_point=int(tensor.zero_point))


class TFLiteBuilder(GraphBuilder):
    """A TFLite tensor keeps its name, its dtype and its channels-last shape.

    The exception is a complex tensor, which is float32 with a last axis of 2, as in ONNX's DFT.
    """

    def __init__(
        self, subgraphs: list[Subgraph], main: Subgraph, carried: Collection[Variable]
    ) -> None:
        super().__init__()
        self.subgraphs = subgraphs
        self.carried = carried
        """The variables that become inputs. The others start each call afresh."""
        self.names = {
            tensor: self.graph.fresh_name(tensor.name or "tensor")
            for tensor in dict.fromkeys(main.inputs + main.outputs + main.tensors)
        }
        self.values: dict[Tensor, str] = {}
        """Where each tensor is now. Loops write one tensor many times."""
        self.dequantized: dict[Tensor, Tensor] = {}
        """The constant behind each result of a DEQUANTIZE."""
        self.variables: dict[Variable, str] = {}
        """Where each variable is now."""
        self.initialized: dict[Variable, str] = {}
        """What the file's CALL_ONCE has put into variables."""
        self.first_reads: dict[Variable, tuple[str, Tensor]] = {}
        """The variables that are read before they are written: where from, and as what."""
        self.streaming: set[Variable] = set()
        """The variables that exist to last from one call to the next."""
        self._stored: set[str] = set()

    def inline(self, index: int, inputs: Sequence[str]) -> list[str]:
        """Translate a subgraph on the given values, and return where its outputs are."""
        subgraph = self.subgraphs[index]
        self.spend(1 + len(subgraph.operators) + len(inputs))
        self.values.update(zip(subgraph.inputs, inputs, strict=True))
        for op in subgraph.operators:
            with self.translating(op.kind, op.name):
                TRANSLATORS[op.kind](self, op)
        return [self.raw(tensor) for tensor in subgraph.outputs]

    def constant(self, tensor: Tensor, real: bool = False) -> Array:
        value = self.known(self.real(tensor) if real else self.raw(tensor))
        if value is None:
            raise ValueError(f"{tensor.name!r} depends on the model's input; qnn needs a constant")
        return value

    def raw(self, tensor: Tensor) -> str:
        """Return a tensor as it is stored."""
        if tensor not in self.values:
            if tensor.is_variable:
                return self.variable(tensor, tensor)
            if tensor.data is not None and tensor.dtype.kind != "c":
                self.values[tensor] = self.graph.constant(tensor.data, tensor.name)
            elif 0 in tensor.shape:
                self.values[tensor] = self.graph.constant(np.empty(tensor.shape, tensor.dtype))
            else:
                raise ValueError(f"nothing has written the {tensor.dtype} tensor {tensor.name!r}")
        return self.values[tensor]

    def like(self, tensor: Tensor, value: str) -> Tensor:
        """Return a new tensor that stores `value`, with the type and scale of `tensor`."""
        moved = replace(tensor)
        self.values[moved] = value
        return moved

    def variable(self, variable: Variable, like: Tensor) -> str:
        if variable not in self.variables:
            if variable in self.carried:
                count = sum(other in self.carried for other in self.first_reads)
                value = self.graph.fresh_name(f"state{count}")
            else:
                value = self.initial_value(variable, like)
            self.variables[variable], self.first_reads[variable] = value, (value, like)
        return self.variables[variable]

    def initial_value(self, variable: Variable, like: Tensor) -> str:
        if variable in self.initialized:
            return self.initialized[variable]
        zero = np.array(0 if like.zero_point is None else like.zero_point, like.dtype)
        return self.add("Expand", zero, int64(like.shape))

    def changed_variables(self) -> set[Variable]:
        """Return the variables in which a call leaves something for the next."""
        reads = self.first_reads.items()
        return {variable for variable, (first, _) in reads if self.variables[variable] != first}

    def indices(self, tensor: Tensor) -> str:
        """Return sizes or positions as the int64 that ONNX wants."""
        if tensor.data is not None:
            return self.graph.constant(int64(tensor.data), tensor.name)
        return self.cast(self.raw(tensor), np.int64)

    def real(self, tensor: Tensor, order: Sequence[int] | None = None) -> str:
        """Return the numbers that a tensor stands for, with its axes in the given order."""
        tensor = self.dequantized.get(tensor, tensor)
        value, axis = self.raw(tensor), tensor.axis
        if order is not None:
            value, axis = self.transpose(value, order), order.index(axis)
        if tensor.dtype == np.float16:
            if value in self.graph.constants:
                return self.graph.constant(self.graph.constants[value].astype(np.float32), value)
            return self.cast(value, np.float32)
        if tensor.scale is None or tensor.zero_point is None:
            return value
        if tensor.dtype.itemsize >= 4 and tensor.data is None:
            return value  # an index that has inherited a scale
        if tensor.block_size:
            parameters = (
                x.transpose(order) if order else x for x in (tensor.scale, tensor.zero_point)
            )
            return self.add(
                "DequantizeLinear", value, *parameters, axis=axis, block_size=tensor.block_size
            )
        if tensor.dtype == np.int64:  # DequantizeLinear stops at 32 bits
            return self.add("Mul", self.cast(value, np.float32), tensor.scale)
        return self.dequantize(value, tensor.scale, tensor.zero_point, axis)

    def channels_first(self, tensor: Tensor, rank: int = 4) -> str:
        return self.real(tensor, channels_first(rank))

    def activate(self, value: str, kind: str) -> str:
        if kind in CLIP_RANGES:
            return self.add("Clip", value, *np.array(CLIP_RANGES[kind], np.float32))
        if kind in ("RELU", "TANH"):
            return self.add(kind.title(), value)
        if kind != "NONE":
            raise ValueError(f"the fused activation {kind} is unsupported")
        return value

    def fused_activation(self, op: TFLiteOp, value: str) -> str:
        kind = ACTIVATIONS[op.option("FusedActivationFunction")]
        if kind == "TANH" and op.kind != "SVDF":
            raise ValueError("it has a fused TANH, which LiteRT's kernels skip or refuse")
        if kind in CLIP_RANGES and op.output.scale is None and op.output.dtype.kind == "i":
            return self.add("Clip", value, *np.array(CLIP_RANGES[kind], op.output.dtype))
        return self.activate(value, kind)

    def encode(self, tensor: Tensor, value: str) -> str:
        """Convert real numbers to what `tensor` stores."""
        if tensor.dtype == np.float16:
            return self.cast(value, tensor.dtype)
        if tensor.scale is None or tensor.zero_point is None or tensor.dtype.itemsize >= 4:
            return value
        return self.quantize(value, tensor.scale, tensor.zero_point, tensor.axis)

    def store(self, tensor: Tensor, value: str) -> None:
        """Make `value` the stored form of a tensor; the node that just made it takes its name."""
        outputs = self.graph.nodes[-1].outputs if self.graph.nodes else ()
        if value in outputs and value not in self._stored and tensor in self.names:
            value = self.rename(value, self.names.pop(tensor))
        self._stored.add(value)
        if tensor in self.variables:
            self.variables[tensor] = value
        else:
            self.values[tensor] = value

    def finish(self, op: TFLiteOp, value: str) -> None:
        """Apply an operator's fused activation to its real result, and store that."""
        self.store(op.output, self.encode(op.output, self.fused_activation(op, value)))

    def finish_channels_first(self, op: TFLiteOp, value: str, rank: int = 4) -> None:
        value = self.encode(op.output, self.fused_activation(op, value))
        self.store(op.output, self.transpose(value, channels_last(rank)))
