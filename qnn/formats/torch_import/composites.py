"""Operators that are made of others.

PyTorch's own decompositions are C++, which reads sizes unseen, so a module that needs one keeps
the sizes of its operands. The operators here are the exceptions: those whose decomposition reads
no size, and those that are written again in Python, where every size is followed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from qnn.formats.torch_import.sizes import broadcast_shape, symbolic, torch

aten = torch.ops.aten

_SIZE_BLIND = """
    __and__ __iand__ __ior__ __ixor__ __or__ __xor__ absolute adjoint arctan argsort atleast_1d
    atleast_2d atleast_3d clip concat concatenate divide dstack fliplr flipud greater greater_equal
    grid_sampler hstack is_nonzero isfinite less less_equal linalg_matmul linalg_norm mH mT moveaxis
    movedim multiply negative not_equal numpy_T pairwise_distance row_stack selu special_erf
    special_expit special_expm1 special_log1p special_log_softmax special_logsumexp special_round
    special_softmax square subtract swapaxes swapdims true_divide vstack
"""
SIZE_BLIND = frozenset(_SIZE_BLIND.split())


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
    "diff": _diff,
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
