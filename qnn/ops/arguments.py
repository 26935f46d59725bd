"""Checks of the arguments that several operators share."""

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Protocol

import numpy as np

from qnn.arrays import Array, DType, Pairs, Shape
from qnn.kernels.output import UNBOUNDED
from qnn.runtime.memory import frozen
from qnn.runtime.view import INT8, INT32, UINT8
from qnn.shapes.geometry import MAX_STEP
from qnn.tensor import QTensor, as_float32, check_dtype, check_scale, check_zero_point

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Activation = str | tuple[float, float] | None
ACTIVATIONS = {None: UNBOUNDED, "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


class Shaped(Protocol):
    """A view while an operator plans, and an example while it is traced."""

    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...


def check_int(value: Any, name: str, minimum: int = 1) -> int:
    if not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= value <= MAX_STEP:
        raise ValueError(f"{name} must be from {minimum} to {MAX_STEP}, got {value}")
    return operator.index(value)


def check_number(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, got NaN")
    # Model files hold such numbers in float32, and a traced operator must give the same bytes.
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def check_dim(dim: int, x: Shaped, owner: object) -> int:
    """Return the axis of `x` that `dim` names, counted from the front."""
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim of {type(owner).__name__} is {dim}, but x has shape {x.shape}")
    return dim % x.ndim


def activation_bounds(activation: Any) -> tuple[float, float]:
    if isinstance(activation, str | None) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if isinstance(activation, tuple | list) and len(activation) == 2:
        low, high = activation
        if isinstance(low, Real) and isinstance(high, Real) and low <= high:
            return float(low), float(high)
    raise ValueError(f'activation must be "relu", "relu6", (low, high) or None, got {activation!r}')


def check_output(
    scale: Any, zero_point: Any, dtype: Any, optional: bool = False
) -> tuple[float | None, int | None, DType | None]:
    """Check an output's scale, zero point and dtype. With `optional`, all may be left out."""
    dtype = None if dtype is None else check_dtype(dtype, "output_dtype")
    if optional and scale is None and zero_point is None:
        return None, None, dtype
    if scale is None or zero_point is None:
        raise TypeError(
            f"give both output_scale and output_zero_point, got {scale} and {zero_point}"
        )
    # Without a dtype, the zero point is checked again, against that of the input.
    negative = isinstance(zero_point, int | np.integer) and zero_point < 0
    assumed = dtype if dtype is not None else INT8 if negative else UINT8
    return (
        check_scale(scale, "output_scale"),
        check_zero_point(zero_point, "output_zero_point", assumed),
        dtype,
    )


def _is_several(value: Any) -> bool:
    return not isinstance(value, str) and (isinstance(value, Sequence) or np.ndim(value) > 0)


def one_or_each(value: Any, check: Callable[[Any], Any]) -> Any:
    """Check one value or a sequence of them, where only an input will tell the number of axes."""
    return tuple(map(check, value)) if _is_several(value) else check(value)


def for_each_axis(value: Any, name: str, count: int) -> list[Any]:
    if not _is_several(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be one integer or {count} entries, got {value!r}")
    return list(value)


def per_axis(value: Sizes, name: str, rank: int, minimum: int = 1) -> Shape:
    return tuple(check_int(each, name, minimum) for each in for_each_axis(value, name, rank))


def check_padding(padding: Padding, rank: int) -> Pairs | str:
    """Return "same", which depends on the input, or a (before, after) pair for each axis."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be "same", "valid" or integers, got {padding!r}')
        return padding if padding == "same" else ((0, 0),) * rank
    if rank == 1 and isinstance(padding, Sequence) and len(padding) == 2:
        padding = [padding]  # type: ignore[list-item]
    pairs = (
        per_axis(each, "padding", 2, minimum=0) for each in for_each_axis(padding, "padding", rank)
    )
    return tuple((before, after) for before, after in pairs)


def padding_attributes(padding: Pairs | str) -> dict[str, Any]:
    if isinstance(padding, str):
        return {"auto_pad": "SAME_UPPER"}
    before, after = zip(*padding, strict=True)
    return {"pads": before + after}


def check_rank(x: Shaped, rank: int, owner: object) -> None:
    """Check for a channels-last input with `rank` spatial axes."""
    if x.ndim != rank + 2:
        axes = ", ".join(["n", *(["length"] if rank == 1 else "dhw"[3 - rank :]), "c"])
        raise ValueError(
            f"x of {type(owner).__name__} must have {rank + 2} dimensions ({axes}), "
            f"got shape {x.shape}"
        )


def check_image(x: Shaped, rank: int, owner: object) -> None:
    check_rank(x, rank, owner)
    if 0 in x.shape[1:-1]:
        raise ValueError(f"x of {type(owner).__name__} has no pixels: its shape is {x.shape}")


def check_channels(x: Shaped, channels: int, owner: object) -> None:
    if x.shape[-1:] != (channels,):
        first = x.ndim > 2 and x.shape[1] == channels
        raise ValueError(
            f"x of {type(owner).__name__} must have {channels} channels on its last axis, got "
            f"shape {x.shape}" + "; transpose a channels-first tensor, which is free" * first
        )


def _frozen_tensor(q: QTensor) -> QTensor:
    return QTensor(frozen(q.values), q.scale, q.zero_point, q.axis)


def _check_layout(shape: Shape, layout: str) -> None:
    if len(shape) != layout.count(",") + 1 or 0 in shape:
        raise ValueError(f"weight must have shape ({layout}), none of them 0, got {shape}")


def check_any_weight(weight: Any, layout: str) -> QTensor | Array:
    """Like `check_weight`, but floats are taken too, as float32."""
    if isinstance(weight, QTensor) or np.asarray(weight).dtype.kind != "f":
        return check_weight(weight, layout)
    _check_layout(np.shape(weight), layout)
    return frozen(as_float32(weight, "weight"))


def check_weight(weight: QTensor, layout: str) -> QTensor:
    """Return an immutable copy of a weight whose axes `layout` names."""
    if not isinstance(weight, QTensor):
        raise TypeError(f"weight must be a QTensor (see qnn.quantize), got {type(weight).__name__}")
    check_dtype(weight.dtype, "the dtype of weight")
    _check_layout(weight.shape, layout)
    if weight.axis not in (None, 0):
        raise ValueError(f"weight must be quantized per tensor or on axis 0, got {weight.axis}")
    if np.asarray(weight.zero_point).dtype.kind == "f":
        raise ValueError("weight must have integer zero points, got fractional ones")
    return _frozen_tensor(weight)


def check_bias(bias: Any, channels: int) -> QTensor | Array | None:
    if bias is None:
        return None
    if isinstance(bias, QTensor):
        check_dtype(bias.dtype, "the dtype of a quantized bias", (INT32,))
        bias = _frozen_tensor(bias)
    else:
        bias = np.asarray(bias)
        if bias.dtype.kind not in "fiu":
            raise TypeError(f"bias must be real numbers or an int32 QTensor, got {bias.dtype}")
        if not np.isfinite(bias).all():
            raise ValueError("bias must be finite, but holds NaN or infinity")
        bias = frozen(bias.astype(np.float64))
    if bias.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one for each output, got {bias.shape}"
        )
    return bias  # type: ignore[no-any-return]
