"""Operators that are made of others.

In Python every size is followed, so an operator is taken apart by a rewrite here, or else by the
one that PyTorch keeps for its compiler. What remains is PyTorch's C++, which reads sizes unseen: a
module that needs that keeps the sizes of the operands, unless the operator is known to read none.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qnn.errors import import_extra
from qnn.formats.torch_import.sizes import broadcast_shape, is_constant, symbolic, torch, unchecked

aten = torch.ops.aten
decompositions = import_extra("torch._decomp", "torch").decomposition_table

_FEW_POINTS = 25  # PyTorch's own limit in cdist
_SIZE_BLIND = """
    __and__ __iand__ __ior__ __ixor__ __or__ __xor__ absolute adjoint arctan argsort atleast_1d
    atleast_2d atleast_3d clip concat concatenate divide dstack fliplr flipud greater greater_equal
    grid_sampler hstack is_nonzero isfinite less less_equal linalg_matmul linalg_norm mH mT moveaxis
    movedim multiply negative not_equal numpy_T pairwise_distance row_stack selu special_erf
    special_expit special_expm1 special_log1p special_log_softmax special_logsumexp special_round
    special_softmax square subtract swapaxes swapdims true_divide vstack
"""
SIZE_BLIND = frozenset(_SIZE_BLIND.split())


def python_form(func: Any) -> Callable[..., Any] | None:
    """Return PyTorch's decomposition in Python. That of an in-place operator writes nothing."""
    if func._schema.is_mutable:
        packet = getattr(aten, func._opname.removesuffix("_"), None)
        func = getattr(packet, func._overloadname, None)
        if func is None or func._schema.is_mutable:
            return None
    return decompositions.get(func) or getattr(func, "impl_aten", None)


def _diagonal(x: Any, offset: int, first: int, second: int) -> Any:
    x = x.movedim((first, second), (-2, -1))
    x = aten.slice(x, -1 if offset > 0 else -2, abs(offset))
    rows, columns = x.shape[-2:]
    return aten.slice(x.flatten(-2), -1, 0, symbolic("min", rows, columns) * columns, columns + 1)


def _arc_tangent(y: Any, x: Any) -> Any:
    """A reciprocal shows the sign of a zero, which picks the side of the cut."""
    angle = torch.where(y == 0, 0, torch.atan(y / x))
    half_turn = torch.where((y < 0) | (1 / y < 0), -math.pi, math.pi).to(angle.dtype)
    return torch.where((x < 0) | (1 / x < 0), angle + half_turn, angle)


def _with_mean(spread: Any, x: Any, *options: Any) -> Any:
    axes, correction, keep = options if len(options) == 3 else (None, *options, False)
    correction = 1 if correction is None else float(correction)
    return spread(x, axes, correction=correction, keepdim=keep), x.mean(axes, keep)


def _distances(x: Any, y: Any, order: float, mode: int | None) -> Any:
    """Like PyTorch, take many Euclidean distances from a product, which needs less memory."""
    is_large = max(unchecked([x.size(-2), y.size(-2)])) > _FEW_POINTS
    if order != 2 or not (mode == 1 or (not mode and is_large)):
        return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)
    squares = (x * x).sum(-1, True) + (y * y).sum(-1).unsqueeze(-2)
    return (squares - 2 * x @ y.transpose(-1, -2)).clamp_min(0).sqrt()


def _take_along(x: Any, indices: Any, axis: int | None) -> Any:
    if axis is None:
        return x.flatten()[indices.flatten()]
    sizes = broadcast_shape([x.shape, indices.shape])
    sizes[axis] = -1
    return x.expand(sizes).gather(axis, indices.expand(sizes))


def _narrow(x: Any, axis: int, start: Any, length: int) -> Any:
    if isinstance(start, torch.Tensor):
        return NotImplemented
    start = start + x.size(axis) if start < 0 else start
    if length < 0 or start + length > x.size(axis):
        raise RuntimeError("narrow() reaches past the end of its axis")
    return aten.slice(x, axis, start, start + length)


def _unflatten(x: Any, axis: int, sizes: Sequence[int]) -> Any:
    axis %= x.ndim
    return x.view(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _tensor_split(x: Any, sections: Any, axis: int) -> Any:
    if isinstance(sections, torch.Tensor):
        return NotImplemented
    if not isinstance(sections, list):
        size, spare = divmod(x.size(axis), sections)
        sections = [index * size + symbolic("min", index, spare) for index in range(1, sections)]
    bounds = zip([0, *sections], [*sections, None], strict=True)
    return [aten.slice(x, axis, start, stop) for start, stop in bounds]


def _split_with_sizes(x: Any, sizes: Sequence[int], axis: int) -> Any:
    *cuts, total = itertools.accumulate(sizes)
    if total != x.size(axis):
        raise RuntimeError("the sizes of split() do not add up to that of its axis")
    return _tensor_split(x, cuts, axis)


def _split(x: Any, size: Any, axis: int) -> Any:
    if isinstance(size, list):
        return _split_with_sizes(x, size, axis)
    count = max(int((x.size(axis) + size - 1) // size), 1)
    return _tensor_split(x, [index * size for index in range(1, count)], axis)


def _chunk(x: Any, count: int, axis: int) -> Any:
    return _split(x, (x.size(axis) + count - 1) // count, axis)


def _roll(x: Any, shifts: Sequence[int], axes: Sequence[int]) -> Any:
    if not axes:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % x.size(axis)
        x = torch.cat([aten.slice(x, axis, cut), aten.slice(x, axis, 0, cut)], axis)
    return x


def _repeat_interleave(x: Any, count: Any, *rest: Any) -> Any:
    if not isinstance(count, int) or not rest:
        return NotImplemented
    x, axis = (x.flatten(), 0) if rest[0] is None else (x, rest[0] % x.ndim)
    sizes = [-1] * (axis + 1) + [count] + [-1] * (x.ndim - axis - 1)
    return x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1).clone()


def _meshgrid(vectors: Sequence[Any], indexing: str = "ij") -> Any:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].numel() for axis in axes]
    return [
        vector.view([-1 if axis == own else 1 for axis in range(len(axes))]).expand(shape)
        for vector, own in zip(vectors, axes, strict=True)
    ]


def _broadcast_tensors(tensors: Sequence[Any]) -> Any:
    shape = broadcast_shape([x.shape for x in tensors])
    return [x.expand(shape) for x in tensors]


def _cosine_similarity(x: Any, y: Any, axis: int, epsilon: float) -> Any:
    x, y = (
        v / torch.linalg.vector_norm(v, 2, axis, True).clamp_min(epsilon)
        for v in _broadcast_tensors([x, y])
    )
    return (x * y).sum(axis)


def _tensordot(x: Any, y: Any, left: Sequence[int], right: Sequence[int]) -> Any:
    summed = {b % y.ndim: a % x.ndim for a, b in zip(left, right, strict=True)}
    labels = [summed.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    kept = [label for label in (*range(x.ndim), *labels) if label not in summed.values()]
    return torch.einsum(x, range(x.ndim), y, labels, kept)


def _diff(x: Any, order: int, axis: int, before: Any, after: Any) -> Any:
    x = torch.cat([part for part in (before, x, after) if part is not None], axis)
    for _ in range(order):
        later, earlier = aten.slice(x, axis, 1), aten.slice(x, axis, 0, -1)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


def _one_hot(x: Any, classes: int) -> Any:
    return (x.unsqueeze(-1) == torch.arange(classes)).long() if classes > 0 else NotImplemented


def _im2col(x: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    x = aten.constant_pad_nd(x, [padding[-1]] * 2 + [padding[0]] * 2) if any(padding) else x
    rank = x.ndim
    for axis, index in ((rank - 2, 0), (rank - 1, -1)):
        windows = x.unfold(axis, dilation[index] * (kernel[index] - 1) + 1, stride[index])
        x = aten.slice(windows, -1, 0, None, dilation[index])
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).clone()


REWRITES: dict[str, Callable[..., Any]] = {
    "broadcast_tensors": _broadcast_tensors,
    "broadcast_to": lambda x, shape: x.expand(shape),
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    **dict.fromkeys(("split", "unsafe_split", "split_with_sizes"), _split),
    "unbind": lambda x, axis: [x.select(axis, index) for index in range(x.size(axis))],
    "cosine_similarity": _cosine_similarity,
    "atan2": _arc_tangent,
    "diagonal": _diagonal,
    "diff": _diff,
    "eye": lambda n, *rest: (
        torch.arange(n)[:, None] == torch.arange(rest[0] if len(rest) == 5 else n)
    ).to(rest[-4] or torch.get_default_dtype()),
    "hypot": lambda x, y: (x.double() ** 2 + y.double() ** 2).sqrt().to(torch.result_type(x, y)),
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "log_sigmoid": lambda x: -torch.nn.functional.softplus(-x),
    "std_mean": functools.partial(_with_mean, torch.std),
    "var_mean": functools.partial(_with_mean, torch.var),
    "take_along_dim": _take_along,
    "cdist": _distances,
    "exp2": lambda x: 2.0**x,
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "expand_as": lambda x, like: x.expand(like.shape),
    "im2col": _im2col,
    "meshgrid": _meshgrid,
    "narrow": _narrow,
    "one_hot": _one_hot,
    "outer": lambda x, y: x.unsqueeze(1) * y,
    "ravel": lambda x: x.reshape(-1),
    "repeat_interleave": _repeat_interleave,
    "reshape_as": lambda x, like: x.reshape(like.shape),
    "roll": _roll,
    "tensor_split": _tensor_split,
    "tensordot": _tensordot,
    "tile": lambda x, counts: x.repeat([1] * (x.ndim - len(counts)) + counts),
    "unflatten": _unflatten,
    "view_as": lambda x, like: x.view(like.shape),
}
"""Each takes all that its operator's schema lists, and may return NotImplemented."""


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if torch.is_tensor(start) or torch.is_tensor(end) or not dtype.is_floating_point:
        return NotImplemented
    shares = torch.arange(steps, dtype=torch.float64) / symbolic("max", steps - 1, 1)
    return (shares * (end - start) + start).to(dtype)


def _pool(name: str, input: Any, kernel_size: Any, *rest: Any, **options: Any) -> Any:
    """A window as large as the input is an adaptive pool."""
    rank, options = int(name[-2]), dict(zip(_POOL_OPTIONS[name[:3]], rest, strict=False)) | options
    spans = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size]
    spans *= rank // len(spans)
    stride, padding = options.get("stride"), options.get("padding", 0)
    is_plain = not (stride or options.get("divisor_override") or options.get("return_indices"))
    if input.is_quantized or not is_plain or np.any(padding):
        return NotImplemented
    sizes = list(input.shape[-rank:])
    for axis, span in enumerate(spans):
        if not is_constant(span, 1):
            if span != sizes[axis]:
                return NotImplemented
            sizes[axis] = 1
    if name.startswith("avg"):
        return getattr(aten, f"adaptive_{name}")(input, sizes)
    return input.amax([axis - rank for axis, n in enumerate(sizes) if is_constant(n, 1)], True)


_POOL_OPTIONS = {
    "avg": ("stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
    "max": ("stride", "padding", "dilation", "ceil_mode", "return_indices"),
}
_POOLS = [f"{kind}_pool{rank}d" for kind in _POOL_OPTIONS for rank in (1, 2, 3)]

EARLY_REWRITES: dict[str, Callable[..., Any]] = {
    "linspace": _linspace,
    **{name: functools.partial(_pool, name) for name in _POOLS},
}
"""For functions that fix a size among their arguments before any operator sees it."""
