"""Operators that move, repeat or convert values. Quantized ones move as plain integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.torch_import.sizes import is_constant, pinned, symbolic
from qnn.formats.torch_import.translation import TorchBuilder, dtype_of, translates

FAR = np.iinfo(np.int64).max  # Slice clamps this to the end of an axis


@translates("alias clone contiguous detach lift_fresh resolve_conj resolve_neg", stored=True)
@translates("int_repr _make_per_tensor_quantized_tensor", stored=True)
def identity(b: TorchBuilder, x: Any, *_: Any) -> str:
    return b.raw(x)


@translates("dropout feature_dropout alpha_dropout feature_alpha_dropout", stored=True)
def dropout(b: TorchBuilder, x: Any, rate: float, training: bool) -> str:
    if training and rate:
        raise ValueError(
            "it is in training mode; call eval() before tracing, or pass training=False"
        )
    return b.raw(x)


@translates("to _to_copy type_as", stored=True)
def convert(b: TorchBuilder, x: Any, *_: Any) -> str:
    return b.raw(x) if dtype_of(x) == b.result.dtype else b.cast(b.raw(x), b.result.dtype)


@translates("copy fill zero")
def overwrite(b: TorchBuilder, x: Any, source: Any = 0, *_: Any) -> str:
    return b.add("Expand", b.real(source, b.real_dtype), b.shape(x))


@translates("view reshape _unsafe_view", stored=True)
def reshape(b: TorchBuilder, x: Any, shape: Any) -> str:
    if not isinstance(shape, list):
        raise ValueError(f"it reinterprets bytes as {shape}")
    return b.add("Reshape", b.raw(x), b.sizes(shape), allowzero=1)


def _replace_axes(b: TorchBuilder, x: str, start: int, stop: int, sizes: Sequence[int]) -> str:
    """Reshape a run of axes, whatever the sizes of the others."""
    parts = b.add("Shape", x, end=start), int64(pinned(sizes)), b.add("Shape", x, start=stop)
    return b.add("Reshape", x, b.add("Concat", *parts, axis=0), allowzero=1)


@translates("flatten", stored=True)
def flatten(b: TorchBuilder, x: Any, start: int, end: int) -> str:
    start, end = start % max(x.ndim, 1), end % max(x.ndim, 1)
    if (start, end) == (1, x.ndim - 1):
        return b.add("Flatten", b.raw(x), axis=1)
    return _replace_axes(b, b.raw(x), start, end + 1, [-1])


@translates("unsqueeze", stored=True)
def unsqueeze(b: TorchBuilder, x: Any, axis: int) -> str:
    return b.add("Unsqueeze", b.raw(x), int64([axis]))


@translates("squeeze", stored=True)
def squeeze(b: TorchBuilder, x: Any, axes: Any = None) -> str:
    listed = range(x.ndim) if axes is None else np.ravel(axes)
    ones = [axis for axis in listed if x.ndim and x.shape[axis] == 1]
    return b.add("Squeeze", b.raw(x), int64(ones)) if ones else b.raw(x)


@translates("permute", stored=True)
def permute(b: TorchBuilder, x: Any, order: Sequence[int]) -> str:
    return b.add("Transpose", b.raw(x), perm=tuple(axis % x.ndim for axis in order))


@translates("transpose t", stored=True)
def transpose(b: TorchBuilder, x: Any, first: int = 0, second: int = -1) -> Any:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(b, x, order)


@translates("expand", stored=True)
def expand(b: TorchBuilder, x: Any, shape: Sequence[int], *_: Any) -> str:
    sizes = [1 if is_constant(n, -1) else n for n in shape]  # ONNX's mark for "keep"
    return b.add("Expand", b.raw(x), b.sizes(sizes))


@translates("repeat", stored=True)
def repeat(b: TorchBuilder, x: Any, counts: Sequence[int]) -> str:
    source = b.raw(x)
    if len(counts) > x.ndim:
        source = b.add("Unsqueeze", source, int64(range(len(counts) - x.ndim)))
    return b.add("Tile", source, b.sizes(counts))


@translates("slice", stored=True)
def slice_(
    b: TorchBuilder, x: Any, axis: int, start: int | None, end: int | None, step: int
) -> str:
    to_the_end = end is None or is_constant(end, FAR)
    if (start is None or is_constant(start, 0)) and to_the_end and is_constant(step, 1):
        return b.raw(x)
    return cut(b, b.raw(x), axis, start, end, step)


def cut(
    b: TorchBuilder, x: str, axis: int, start: int | None, end: int | None, step: int = 1
) -> str:
    bounds = 0 if start is None else start, FAR if end is None else end, axis, step
    return b.add("Slice", x, *(b.sizes([bound]) for bound in bounds))


@translates("select", stored=True)
def select(b: TorchBuilder, x: Any, axis: int, index: int) -> str:
    return b.add("Squeeze", cut(b, b.raw(x), axis, index, end_of(index)), int64([axis]))


def end_of(index: int) -> Any:
    """Return where the slice ends that holds one position."""
    return symbolic("where", symbolic("eq", index, -1), FAR, index + 1)


@translates("flip", stored=True)
def flip(b: TorchBuilder, x: Any, axes: Sequence[int]) -> str:
    starts, ends, steps = (int64([value] * len(axes)) for value in (-1, -FAR, -1))
    return b.add("Slice", b.raw(x), starts, ends, int64(axes), steps)


@translates("tril triu", stored=True)
def triangle(b: TorchBuilder, x: Any, diagonal: int) -> str:
    return b.add("Trilu", b.raw(x), b.real(diagonal, np.dtype(np.int64)), upper=int(b.op == "triu"))


@translates("cat quantized.cat")
def concatenate(b: TorchBuilder, parts: Sequence[Any], axis: int, *_: Any) -> str:
    parts = [
        x for x in parts if x.ndim == b.result.ndim or x.shape[0]
    ]  # PyTorch skips empty vectors
    return b.add("Concat", *(b.real(x, b.real_dtype) for x in parts), axis=axis)


@translates("stack")
def stack(b: TorchBuilder, parts: Sequence[Any], axis: int) -> str:
    layers = (b.real_after(x, "Unsqueeze", int64([axis]), b.real_dtype) for x in parts)
    return b.add("Concat", *layers, axis=axis)


@translates("channel_shuffle", stored=True)
def channel_shuffle(b: TorchBuilder, x: Any, groups: int) -> str:
    grouped = _replace_axes(b, b.raw(x), 1, 2, [groups, -1])
    swapped = b.add("Transpose", grouped, perm=(0, 2, 1, *range(3, x.ndim + 1)))
    return b.add("Reshape", swapped, b.shape(x), allowzero=1)


@translates("pixel_shuffle pixel_unshuffle", stored=True)
def pixel_shuffle(b: TorchBuilder, x: Any, factor: int) -> str:
    if x.ndim != 4:
        raise ValueError(f"its input has {x.ndim} dimensions; qnn supports 4")
    op = "DepthToSpace" if b.op == "pixel_shuffle" else "SpaceToDepth"
    return b.add(op, b.raw(x), blocksize=factor, mode="CRD")


@translates("zeros ones full empty new_zeros new_ones new_full new_empty")
@translates("zeros_like ones_like full_like empty_like")
def fill(b: TorchBuilder, *args: Any) -> str:
    source, following, *_ = args[1:] if b.op.startswith("new") else args
    shape = b.shape(source) if b.op.endswith("like") else b.sizes(source)
    return b.add(
        "Expand", b.real(following if "full" in b.op else "ones" in b.op, b.real_dtype), shape
    )


@translates("scalar_tensor")
def scalar(b: TorchBuilder, value: Any, *_: Any) -> str:
    return b.real(value, b.real_dtype)


@translates("arange", stored=True)
def count_up(b: TorchBuilder, *args: Any) -> str:
    given = args[:-4]
    bounds = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    exact = np.dtype(np.int64 if all(isinstance(n, int) for n in bounds) else np.float64)
    numbers = b.add("Range", *(b.real(n, exact) for n in bounds))
    return numbers if exact == b.result.dtype else b.cast(numbers, b.result.dtype)
