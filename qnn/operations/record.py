"""Operation: all that qnn knows of one operation of the Graph, and the rules that many share.

Each function of a record takes the node's inputs by position, None where omitted, and its
attributes by keyword, just as the reference does.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.operations.site import Native
from qnn.shapes.geometry import broadcast_shapes, normal_axis
from qnn.shapes.types import MOST_SIZES, TensorType, unknown

ShapeRule = Callable[..., Shape | list[Shape] | None]
AxisMap = Callable[..., int | None]


class Role(enum.Enum):
    """What rounding an operation's inputs to 8 bits does."""

    PRODUCT = enum.auto()
    """It makes the operation fast."""
    MOVEMENT = enum.auto()
    """It costs no more than rounding the result, which has the input's values."""
    AVERAGE = enum.auto()
    """It is of use only between integer layers. The result mixes values of the first input."""
    TABLE = enum.auto()
    """The same, for an element-wise operation, if its other inputs are single numbers."""
    ARITHMETIC = enum.auto()
    """As TABLE, but the other inputs may also be rounded tensors or constants of any shape."""
    PRECISE = enum.auto()
    """It is of no use, or does harm."""


@dataclass(frozen=True)
class Operation:
    reference: Callable[..., Any]
    """The meaning, in NumPy; its parameters are the signature. It writes to no input."""
    shapes: ShapeRule | None = None
    """From TensorTypes, the shape of all results or a list with that of each."""
    dtypes: tuple[int | DType, ...] | Callable[..., DType] = (0,)
    """For each result a dtype, or the input whose dtype it has. The last serves any others."""
    axes: AxisMap | None = None
    """`axes(axis, index, result, *inputs)` is the axis of the result along which that axis of that
    input is independent. Without an answer, its positions count as mixed."""
    role: Role | Callable[..., Role] = Role.PRECISE
    """It may be a function of the attributes."""
    arguments: tuple[int, ...] = ()
    """The inputs that are sizes, axes or the like, which a plan needs before it runs."""
    on_sizes: Callable[..., Any] | None = None
    """The reference for integers that follow from sizes, which come as arrays of objects."""
    commutes_with_rounding: bool = False
    """Whether quantizing the inputs gives the same bytes as quantizing the result."""
    commutes_with_scaling: bool = False
    """Whether a positive factor on the first input comes out as it is. Averages need not say so."""
    widens: bool = True
    """Whether the reference gets wider floats: float32 for float16, and float64 where it makes a
    constant. One that rounds at most once, as IEEE 754 says, has no need of that."""
    supports: Callable[..., None] | None = None
    """From TensorTypes, raises Unsupported if `integer` would refuse even quantized inputs."""
    integer: Callable[..., Native] | None = None
    """`integer(site, *inputs)` prepares steps on bytes, or raises Unsupported."""
    floating: Callable[..., Native] | None = None
    """The same for what `integer` refuses. Quantized inputs reach its steps as float32."""


def family(references: Mapping[str, Callable[..., Any]], **shared: Any) -> dict[str, Operation]:
    """Return the records of operations that differ only in their references."""
    return {op: Operation(reference, **shared) for op, reference in references.items()}


def same_shape(x: TensorType, *others: Any, **attrs: Any) -> Shape:
    return x.shape


def same_rank(x: TensorType, *others: Any, **attrs: Any) -> Shape:
    return tuple(unknown() for _ in x.shape)


def broadcast(*inputs: TensorType | None, **attrs: Any) -> Shape:
    return broadcast_shapes(*(x.shape for x in inputs if x))


def or_same_rank(rule: ShapeRule) -> ShapeRule:
    def shapes(*inputs: TensorType, **attrs: Any) -> Shape | list[Shape] | None:
        try:
            return rule(*inputs, **attrs)
        except (LookupError, TypeError):
            return same_rank(*inputs)

    return shapes


def value_of(argument: TensorType | None) -> Any:
    """Return an argument as the reference takes it; raise LookupError if it depends on data."""
    if argument is not None and argument.value is None:
        raise LookupError("an argument is unknown")
    return argument and argument.value


def sizes_in(argument: TensorType) -> Array:
    """Return the sizes that a tensor lists. At least their number must be known."""
    if argument.value is not None:
        return argument.value
    return np.array([unknown() for _ in range(min(argument.size, MOST_SIZES))], object)


def broadcast_axes(axis: int, index: int, result: TensorType, /, *inputs: Any, **attrs: Any) -> int:
    return axis + result.ndim - int(inputs[index].ndim)


def first_axis(axis: int, index: int, /, *types: Any, **attrs: Any) -> int | None:
    """The map of a layer that treats each sample of its first input by itself."""
    return 0 if axis == index == 0 else None


def all_axes_but(default: int) -> AxisMap:
    """Return the map of an operation along its attribute `axis`, which keeps the rank."""

    def axes(axis: int, index: int, result: TensorType, /, *inputs: Any, **attrs: Any) -> Any:
        along = normal_axis(attrs.get("axis", default), result.ndim)
        return axis if index == 0 and axis != along else None

    return axes
