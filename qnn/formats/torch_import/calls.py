"""What one run of a module leaves behind: its calls, and the conditions on sizes that it met."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.errors import ModelError
from qnn.formats.torch_import.sizes import Expression, Guards, torch

QUANTIZED_DTYPES = {"quint8": "uint8", "qint8": "int8", "qint32": "int32"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that the run computed. Its number is the same in every run of the same calls."""

    number: int
    shape: tuple[int, ...]
    """Sizes, unless the tensor follows from constants alone."""
    example_shape: Shape
    torch_dtype: Any
    scale: float | None
    zero_point: int | None
    channels_last: bool
    follows_from: frozenset[Expression] | None
    """The sizes that decide all its values, or None if it depends on an input's values."""
    data: Any
    """A copy of the tensor, if the run kept one."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return numpy_dtype(self.torch_dtype)

    def pin(self) -> None:
        """Require the example's sizes of a tensor that follows from sizes, to make it constant."""
        for expression in sorted(self.follows_from or (), key=repr):
            expression.pin()


@dataclass(frozen=True)
class Call:
    op: str
    """Such as "aten.add" or "quantized.conv2d", without the mark of an in-place variant."""
    args: list[Any]
    """All that the operator's schema lists. A torch.Tensor among them is a constant."""
    results: list[Value]
    name: str


@dataclass
class Trace:
    inputs: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    widths: list[int] = field(default_factory=list)
    """How many channels went into each packed layer."""


def numpy_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8", "complex", "quint4", "quint2")):
        raise ModelError(f"the module computes in {dtype}, which qnn lacks; try module.float()")
    return np.dtype(QUANTIZED_DTYPES.get(name, name))


def array_of(tensor: Any) -> Array:
    """Return a tensor's numbers, or a quantized one's integers, without a copy if possible."""
    numpy_dtype(tensor.dtype)
    return np.asarray((tensor.int_repr() if tensor.is_quantized else tensor).numpy(force=True))


def copy_of(tensor: Any) -> Any:
    """PyTorch can neither clone nor change a tensor with fractional zero points."""
    fixed = tensor.is_quantized and tensor.qscheme() == torch.per_channel_affine_float_qparams
    return tensor if fixed else tensor.detach().clone()


def same_tensor(a: Any, b: Any) -> bool:
    """Whether two tensors hold the same. Unlike `torch.equal`, a NaN equals a NaN."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a is b or bool(
        torch.equal(a, b) or (a.is_floating_point() and a.allclose(b, 0, 0, True))
    )


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]
