"""What every translator shares: the blobs, as real numbers or as they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qnn.arrays import Array
from qnn.formats.builder import GraphBuilder, Translators, channels_first, channels_last
from qnn.formats.caffe2_import.schema import Caffe2Op
from qnn.graph.inference import Types
from qnn.graph.ir import TensorInfo


@dataclass(frozen=True)
class Blob:
    """What a name stands for at one point of a net. Nets write the same name again and again."""

    value: str
    scale: float | None = None
    """Only an Int8 tensor has one. Its values are uint8, or int32 for a bias."""
    zero_point: int = 0
    dtype: type[np.generic] = np.float32

    def holding(self, value: str) -> "Blob":
        return replace(self, value=value)


TRANSLATORS = Translators[Callable[["Caffe2Builder", Caffe2Op], Blob]]()
translates = TRANSLATORS.register


def with_int8(*kinds: str) -> list[str]:
    return [*kinds, *(f"Int8{kind}" for kind in kinds)]


def output_steps(op: Caffe2Op) -> tuple[float, int]:
    """Return the scale and the zero point of an Int8 operator's result."""
    if op.on_server and ("Y_scale" not in op or "followed_by" in op):
        raise ValueError("it chooses its output's range as it runs; qnn needs a fixed Y_scale")
    scale, zero_point = op.real("Y_scale", 1), op.integer("Y_zero_point", 0)
    if not (0 < scale < np.inf and 0 <= zero_point <= 255):
        raise ValueError(f"its Y_scale is {scale} and its Y_zero_point {zero_point}")
    return scale, zero_point


class Caffe2Builder(GraphBuilder):
    """A blob keeps its layout; Transposes, which become views, wrap an NHWC layer."""

    def __init__(self) -> None:
        super().__init__()
        self.blobs: dict[str, Blob | None] = {}
        """None stands for a result that only training uses, such as a dropout mask."""
        self.types = Types(self.graph)

    def add_inputs(self, inputs: list[TensorInfo]) -> None:
        self.graph.inputs = inputs
        self.graph.names.update(info.name for info in inputs)
        self.blobs.update((info.name, Blob(info.name)) for info in inputs)
        self.types = Types(self.graph)

    def rank(self, blob: Blob, default: int | None = None) -> int:
        rank = self.types[blob.value].rank
        if rank is not None:
            return rank
        if default is None:
            raise ValueError("it needs the rank of its input, which the net does not show")
        return default

    def run(self, operators: Sequence[Caffe2Op]) -> None:
        for op in operators:
            with self.translating(op.kind, op.name), np.errstate(all="ignore"):
                result = TRANSLATORS[op.kind](self, op)
            self.blobs.update(dict.fromkeys(op.outputs[1:]))
            self.blobs[op.outputs[0]] = result

    def blob(self, op: Caffe2Op, index: int = 0) -> Blob:
        if index >= len(op.inputs):
            raise ValueError(f"input {index} is missing")
        if (blob := self.blobs[op.inputs[index]]) is None:
            raise ValueError(f"it reads {op.inputs[index]!r}, a side result that qnn lacks")
        return blob

    def operand(self, op: Caffe2Op, index: int = 0) -> Blob:
        """Return an input, which is quantized if and only if the operator is."""
        blob = self.blob(op, index)
        if op.is_int8 and blob.scale is None:
            raise ValueError(
                f"no Int8 operator has written {op.inputs[index]!r}, so it has no scale"
            )
        if blob.scale is not None and not op.is_int8:
            raise ValueError(f"it takes floats, and {op.inputs[index]!r} is quantized")
        return blob

    def array(self, op: Caffe2Op, index: int) -> Array:
        if (values := self.known(self.blob(op, index).value)) is None:
            raise ValueError(f"the init net does not fill {op.inputs[index]!r}")
        return values

    def real(self, blob: Blob, order: Sequence[int] | None = None) -> str:
        """Return the numbers that a blob stands for, with its axes in the given order."""
        value = blob.value if order is None else self.transpose(blob.value, order)
        if blob.scale is None:
            return value
        return self.dequantize(value, blob.scale, np.array(blob.zero_point, blob.dtype))

    def image(self, op: Caffe2Op, rank: int, index: int = 0) -> str:
        """Return an input as real numbers with its channels first."""
        blob = self.operand(op, index)
        if (found := self.rank(blob, rank)) != rank:
            raise ValueError(f"{op.inputs[index]!r} has {found} axes, not {rank}")
        return self.real(blob, channels_first(rank) if op.channels_last else None)

    def result(self, op: Caffe2Op, value: str, like: Blob | None = None) -> Blob:
        """Apply a fused ReLU, and quantize as the operator says or else as `like` is."""
        if op.base.endswith("Relu") and op.base not in ("LeakyRelu", "PRelu"):
            value = self.add("Relu", value)
        if not op.is_int8 or (op.on_server and op.integer("dequantize_output", 0)):
            return Blob(value)
        scale, zero_point = output_steps(op) if like is None else (like.scale, like.zero_point)
        value = self.quantize(value, scale, np.array(zero_point, np.uint8))
        return Blob(value, scale, zero_point, np.uint8)

    def image_result(self, op: Caffe2Op, value: str, rank: int, like: Blob | None = None) -> Blob:
        blob = self.result(op, value, like)
        if not op.channels_last:
            return blob
        return blob.holding(self.transpose(blob.value, channels_last(rank)))
