"""Reading and writing parts of a tensor."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.torch_import.calls import Call
from qnn.formats.torch_import.masks import ramp_of
from qnn.formats.torch_import.movement import FAR, cut, end_of
from qnn.formats.torch_import.sizes import is_constant, is_symbolic, torch
from qnn.formats.torch_import.translation import TorchBuilder, dtype_of, translates

INT64 = np.dtype(np.int64)
RESHAPES = {f"aten.{op}" for op in ("view", "reshape", "flatten", "squeeze", "unsqueeze")}


@translates("index_select", stored=True)
def index_select(b: TorchBuilder, x: Any, axis: int, indices: Any) -> str:
    return b.add("Gather", b.raw(x), b.add("Reshape", b.raw(indices), int64([-1])), axis=axis)


def _without_mask(positions: Any) -> Sequence[Any]:
    """Return the indices that a constant mask stands for."""
    is_mask = isinstance(positions, torch.Tensor) and positions.dtype == torch.bool
    return positions.nonzero(as_tuple=True) if is_mask else [positions]


@translates("index", stored=True)
def index(b: TorchBuilder, x: Any, indices: Sequence[Any]) -> str:
    indices = [each for positions in indices for each in _without_mask(positions)]
    axes = [axis for axis, positions in enumerate(indices) if positions is not None]
    if any(dtype_of(indices[axis]).kind != "i" for axis in axes):
        raise ValueError("it has a mask, which makes a shape depend on values; use torch.where")
    if len(axes) == 1:
        return b.add("Gather", b.raw(x), b.raw(indices[axes[0]]), axis=axes[0])
    rank = max(indices[axis].ndim for axis in axes)
    ramps = [ramp for axis in axes if (ramp := ramp_of(b, indices[axis]))]
    if len(ramps) == x.ndim and all(m.axis < n.axis for m, n in itertools.pairwise(ramps)):
        corner, lengths = b.raw(x), {ramp.axis: ramp.length for ramp in ramps}
        for axis, ramp in enumerate(ramps):
            corner = cut(b, corner, axis, 0, ramp.length)
        sizes = b.sizes(lengths.get(axis, 1) for axis in range(-rank, 0))
        return b.add("Reshape", corner, sizes, allowzero=1)
    columns = [b.real_after(indices[axis], "Unsqueeze", int64([-1]), INT64) for axis in axes]
    shape = b.add("Shape", functools.reduce(functools.partial(b.add, "Add"), columns))
    columns = [b.add("Expand", column, shape) for column in columns]
    source = b.transpose(b.raw(x), [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    y = b.add("GatherND", source, b.add("Concat", *columns, axis=-1))
    # Indices that stand side by side put their axes in their own place; others put them first.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [
        *range(rank, rank + before),
        *range(rank),
        *range(rank + before, rank + x.ndim - len(axes)),
    ]
    return b.transpose(y, order) if before else y


@translates("gather", stored=True)
def gather(b: TorchBuilder, x: Any, axis: int, indices: Any, *_: Any) -> str:
    return b.add("GatherElements", b.raw(x), b.raw(indices), axis=axis)


@translates("scatter scatter_add", stored=True)
def scatter(b: TorchBuilder, x: Any, axis: int, indices: Any, source: Any, how: str = "") -> str:
    values, shape = b.real(source, b.result.dtype), b.shape(indices)
    if getattr(source, "ndim", 0):  # it may be larger than the indices
        values = b.add("Slice", values, np.zeros(source.ndim, np.int64), shape)
    attrs = {"reduction": how[:3] or "add"} if how or b.op == "scatter_add" else {}
    values = b.cast(b.add("Expand", values, shape), b.result.dtype)
    return b.add("ScatterElements", b.raw(x), b.raw(indices), values, axis=axis, **attrs)


@translates("unfold", stored=True)
def unfold(b: TorchBuilder, x: Any, axis: int, size: int, step: int) -> str:
    axis %= x.ndim
    if size > x.shape[axis]:
        raise ValueError("its window is longer than its axis")
    starts = b.add("Range", *(b.real(n, INT64) for n in (0, x.shape[axis] - size + 1, step)))
    offsets = b.add("Range", *(b.real(n, INT64) for n in (0, size, 1)))
    positions = b.add("Add", b.add("Unsqueeze", starts, int64([1])), offsets)
    windows = b.add("Gather", b.raw(x), positions, axis=axis)
    return b.transpose(windows, [*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1])


def _splice(b: TorchBuilder, x: str, part: str, axis: int, start: Any, end: Any) -> str:
    """Return `x` with `part` in place of a run of positions along an axis."""
    from_first = start is None or is_constant(start, 0)
    pieces = [part] if from_first else [cut(b, x, axis, 0, start), part]
    if end is not None and (is_symbolic(end) or end < FAR):
        # Counting what is there already is right even for bounds that cross.
        lengths = [b.add("Shape", piece, start=axis, end=axis + 1) for piece in pieces]
        done = lengths[0] if from_first else b.add("Add", *lengths)
        pieces.append(b.add("Slice", x, done, int64([FAR]), int64([axis])))
    return b.add("Concat", *pieces, axis=axis) if pieces[1:] else part


def _scatter(b: TorchBuilder, x: Any, part: str, op: str, *args: Any, **attrs: Any) -> str:
    """Write where an operator reads, which shows when it is applied to the positions themselves."""
    flat, shape = int64([-1]), b.shape(x)
    positions = b.add("Range", np.int64(0), b.add("Size", b.raw(x)), np.int64(1))
    outer = b.call
    stand_in = replace(outer.results[0], number=-1, torch_dtype=torch.int64, scale=None)
    b.names[-1] = b.add("Reshape", positions, shape, allowzero=1)
    (places,) = b.apply(Call(op, [stand_in, *args], [stand_in], outer.name))
    b.call = outer
    part = b.add("Expand", part, b.add("Shape", places))
    operands = (b.add("Reshape", name, flat) for name in (b.raw(x), places, part))
    return b.add("Reshape", b.add("ScatterElements", *operands, **attrs), shape, allowzero=1)


@translates("qnn.write_back", stored=True)
def write_back(b: TorchBuilder, x: Any, part: Any, view: str, *args: Any) -> str:
    """Return a tensor after a write to a view of it."""
    if view in RESHAPES:
        return b.add("Reshape", b.raw(part), b.shape(x), allowzero=1)
    if view == "aten.select":
        axis, position = args[0] % x.ndim, args[1]
        layer = b.add("Unsqueeze", b.raw(part), int64([axis]))
        return _splice(b, b.raw(x), layer, axis, position, end_of(position))
    if view == "aten.slice" and args[3] == 1:
        return _splice(b, b.raw(x), b.raw(part), args[0] % x.ndim, *args[1:3])
    return _scatter(b, x, b.raw(part), view, *args)


@translates("slice_scatter select_scatter", stored=True)
def functional_write(b: TorchBuilder, x: Any, part: Any, *args: Any) -> Any:
    return write_back(b, x, part, b.call.op.removesuffix("_scatter"), *args)


@translates("index_put", stored=True)
def index_put(b: TorchBuilder, x: Any, indices: Sequence[Any], source: Any, adds: bool) -> str:
    part = b.cast(b.raw(source), b.result.dtype)
    *skipped, mask = indices
    if dtype_of(mask).kind != "b" or any(positions is not None for positions in skipped):
        attrs = {"reduction": "add"} if adds else {}
        return _scatter(b, x, part, "aten.index", indices, **attrs)
    if adds or math.prod(source.shape) != 1:
        raise ValueError("it writes several values under a mask; use torch.where")
    trailing = range(mask.ndim, x.ndim - len(skipped))
    condition = b.add("Unsqueeze", b.raw(mask), int64(trailing)) if trailing else b.raw(mask)
    return b.add("Where", condition, b.add("Reshape", part, int64([])), b.raw(x))
