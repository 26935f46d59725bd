"""Shape arithmetic of the Graph's operations, shared by their references, rules and steps."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Pairs, Shape
from qnn.runtime.sizes import most
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import Unknown, computed, is_known, unknown

Ints = Sequence[int]
MAX_STEP = 1 << 30  # keeps products of sizes and strides inside int64


def integers(values: Array | Ints) -> Shape:
    return tuple(int(n) if isinstance(n, float) else n for n in np.ravel(values).tolist())


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not exist in a tensor of {rank} dimensions")
    return axis % rank


def normal_axes(axes: Array | Ints | None, rank: int) -> Shape:
    """Return non-negative axes; None stands for all of them."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(normal_axis(int(axis), rank) for axis in integers(axes))
    if len(set(result)) < len(result):
        raise ValueError(f"axes {result} name an axis twice")
    return result


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        size, *others = [n for n in column if isinstance(n, Unknown) or n != 1] or [1]
        for other in others:
            if is_known((size, other)):
                if size != other:
                    raise ValueError(
                        f"the shapes {' and '.join(map(str, shapes))} do not broadcast"
                    )
            elif not (size == other or is_known([size])):
                size = other if is_known([other]) else unknown(size, other)
        result.append(size)
    return tuple(result[::-1])


def joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    first = shapes[0]
    for shape in shapes:
        differs = any(
            a != b for at, (a, b) in enumerate(zip(first, shape, strict=False)) if at != axis
        )
        if differs or len(shape) != len(first):
            listed = ", ".join(map(str, shapes))
            raise ValueError(
                f"the inputs of Concat may differ only along axis {axis}, got {listed}"
            )
    sizes = [
        next((n for n in column if is_known([n])), column[0])
        for column in zip(*shapes, strict=True)
    ]
    sizes[axis] = sum(shape[axis] for shape in shapes)
    return check_result_shape(sizes)


class Window(NamedTuple):
    """A kernel's walk over the spatial axes, with explicit (before, after) pads for each."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pairs
    output: Shape

    @property
    def spans(self) -> Shape:
        return reaches(self.kernel, self.dilations)


def reaches(kernel: Shape, dilations: Shape) -> Shape:
    """Return how many inputs a window spans along each axis."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))


def _per_axis(name: str, values: Ints | None, count: int, least: int) -> Shape:
    if values is None:
        return (least,) * count
    if len(values) != count or any(n < least for n in values):
        raise ValueError(f"{name} is {tuple(values)}; it needs {count} values of {least} or more")
    if any(n > MAX_STEP for n in values):
        raise ValueError(f"{name} is {tuple(values)}; the limit is {MAX_STEP}")
    return tuple(values)


def window_steps(rank: int, strides: Ints | None, dilations: Ints | None) -> tuple[Shape, Shape]:
    return _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)


def _explicit_pads(pads: Ints | None, rank: int, auto_pad: str) -> Pairs:
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {auto_pad!r}; use NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    flat = _per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    return tuple(zip(flat[:rank], flat[rank:], strict=True))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def sliding_window(
    sizes: Ints,
    kernel_shape: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """Resolve a convolution's or a pool's attributes for an input of these spatial sizes.

    With `ceil_mode` the last window may reach past the pads, but never starts after the input.
    """
    rank = len(sizes)
    kernel = _per_axis("kernel_shape", kernel_shape, rank, 1)
    strides, dilations = window_steps(rank, strides, dilations)
    pairs, output = list(_explicit_pads(pads, rank, auto_pad)), []
    for axis, span in enumerate(reaches(kernel, dilations)):
        size, stride = sizes[axis], strides[axis]
        if auto_pad.startswith("SAME"):
            pairs[axis] = _halves(
                most(0, span - 1 - (size - 1) % stride) if stride > 1 else span - 1, auto_pad
            )
        room = size + sum(pairs[axis]) - span
        count = room // stride + 1
        if ceil_mode:
            count += (room % stride > 0) * (count * stride < size + pairs[axis][0])
        if count < 1:
            raise ValueError(f"a window of {span} does not fit the input's size {tuple(sizes)}")
        output.append(count)
    return Window(kernel, strides, dilations, tuple(pairs), check_result_shape(output))


def transposed_window(
    sizes: Ints,
    kernel_shape: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Window:
    """Resolve ConvTranspose's attributes.

    The pads are what is cut from the full result, of size `(size - 1) * stride + span`. Output
    padding is taken off the pad after, which may thus be negative.
    """
    rank = len(sizes)
    kernel = _per_axis("kernel_shape", kernel_shape, rank, 1)
    strides, dilations = window_steps(rank, strides, dilations)
    extras = _per_axis("output_padding", output_padding, rank, 0)
    pairs, output = list(_explicit_pads(pads, rank, auto_pad)), []
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    for axis, span in enumerate(reaches(kernel, dilations)):
        full = (sizes[axis] - 1) * strides[axis] + span + extras[axis]
        if output_shape is not None:
            total = full - output_shape[axis - rank]
            pairs[axis] = (0, total) if total <= 0 else _halves(total, auto_pad)
        before, after = pairs[axis]
        output.append(full - before - after)
        pairs[axis] = before, after - extras[axis]
    if any(count < 1 for count in output):
        raise ValueError(f"the padding leaves no output of an input of size {tuple(sizes)}")
    return Window(kernel, strides, dilations, tuple(pairs), check_result_shape(output))


SlidingAttribute = Annotated[Any, sliding_window]
TransposedAttribute = Annotated[Any, transposed_window]
"""The annotations of further attributes that an operation passes on to these functions."""


def adaptive_bounds(size: int, count: int) -> list[tuple[int, int]]:
    """Return the start and end of each of an adaptive pool's `count` windows."""
    return [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]


def pad_pairs(pads: Array | Ints, rank: int, axes: Array | Ints | None = None) -> Pairs:
    """Turn Pad's flat `pads` into a (before, after) pair for every axis."""
    flat, padded = integers(pads), normal_axes(axes, rank)
    if len(flat) != 2 * len(padded):
        raise ValueError(f"pads is {flat}; it needs {2 * len(padded)} values")
    pairs = {axis: (flat[index], flat[index + len(padded)]) for index, axis in enumerate(padded)}
    return tuple(pairs.get(axis, (0, 0)) for axis in range(rank))


def reshape_target(shape: Shape, target: Array | Ints, allowzero: int = 0) -> Shape:
    """Resolve the 0 (copy) and -1 (infer) in Reshape's target."""
    wanted = integers(target)
    sizes = [
        shape[axis] if size == 0 and not allowzero and axis < len(shape) else size
        for axis, size in enumerate(wanted)
    ]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
    if math.prod(sizes) != math.prod(shape):
        raise ValueError(f"a tensor of shape {shape} cannot take the shape {wanted}")
    return check_result_shape(sizes)


def slices(
    shape: Shape, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> tuple[slice, ...]:
    """Turn Slice's inputs into one Python slice for every axis."""
    count = len(integers(starts))
    result = [slice(None)] * len(shape)
    for axis, start, end, step in zip(
        normal_axes(range(count) if axes is None else axes, len(shape)),
        integers(starts),
        integers(ends),
        (1,) * count if steps is None else integers(steps),
        strict=True,
    ):
        # Going backwards from before the first element, ONNX takes that element and Python none.
        result[axis] = slice(max(start, -shape[axis]), end, step)
    return tuple(result)


def split_sizes(size: int, split: Array | None, count: int) -> Shape:
    """Return the sizes of Split's parts; without `split` only the last may be smaller."""
    if split is None:
        part = -(-size // count)
        sizes = (part,) * (count - 1) + (size - part * (count - 1),)
    else:
        sizes = integers(split)
    if sum(sizes) != size or any(part < 0 for part in sizes):
        raise ValueError(f"an axis of size {size} cannot be split into {sizes}")
    return sizes


def resize_target(
    shape: Shape,
    scales: Array | None,
    sizes: Array | None,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> tuple[Shape, tuple[float, ...]]:
    """Return Resize's output shape and its scale on every axis."""
    resized = normal_axes(axes, len(shape))
    output, factors = list(shape), [1.0] * len(shape)
    if sizes is not None and sizes.size:
        wanted = dict(zip(resized, integers(sizes), strict=True))
        ratios = {axis: size / shape[axis] if shape[axis] else 1.0 for axis, size in wanted.items()}
        if keep_aspect_ratio_policy != "stretch":
            choose = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy]
            if not is_known(ratios.values()):
                raise LookupError("the ratio depends on the sizes")
            ratios = dict.fromkeys(resized, choose(ratios.values()))
            wanted = {
                axis: computed(int, shape[axis] * ratio + 0.5) for axis, ratio in ratios.items()
            }
    elif scales is not None and scales.size:
        ratios = dict(zip(resized, map(float, scales), strict=True))
        # The product is rounded to the scales' type, so that 10 * float32(0.7) is 7.
        rounded = np.float64 if scales.dtype == np.float64 else np.float32
        wanted = {
            axis: shape[axis]
            if ratio == 1
            else computed(lambda n: int(rounded(n)), shape[axis] * ratio)
            for axis, ratio in ratios.items()
        }
    else:
        raise ValueError("Resize needs either scales or sizes")
    for axis in resized:
        output[axis], factors[axis] = wanted[axis], ratios[axis]
    return check_result_shape(output), tuple(factors)


ROUNDED_STEPS = {
    "float32_asymmetric": (0.0, 0.0),
    "float32_half_pixel": (0.5, 0.5),
    "float32_half_pixel_for_nn": (0.5, 0.0),
}
"""What each mode adds to an index before it multiplies by the step, and subtracts afterwards."""


def resize_coordinates(
    size: int, count: int, scale: float, mode: str, roi: Sequence[float] = (0.0, 1.0)
) -> Array:
    """Return where each of `count` outputs lies among `size` inputs, for a transformation mode.

    The modes that start with "float32_" are qnn's own. They round the step between outputs as
    PyTorch does, which decides the nearest pixel of an output that lies on a boundary.
    """
    index = np.arange(count, dtype=np.float64)
    centres = ((index + 0.5) / scale).astype(np.float32) - 0.5
    if mode == "half_pixel":
        result = centres
    elif mode == "pytorch_half_pixel":
        result = centres * (count > 1)
    elif mode == "half_pixel_symmetric":
        result = centres + (size - count / scale) / 2
    elif mode == "asymmetric":
        result = index / scale
    elif mode == "tf_half_pixel_for_nn":
        result = (index + 0.5) / scale
    elif mode in ROUNDED_STEPS:
        before, after = ROUNDED_STEPS[mode]
        result = (index + before) * float(np.float32(1 / scale)) - after
    elif mode == "align_corners":
        result = index * (size - 1) / max(count - 1, 1)
    elif mode == "tf_crop_and_resize":
        share = index / (count - 1) if count > 1 else index + 0.5
        result = (roi[0] + share * (roi[1] - roi[0])) * (size - 1)
    else:
        raise ValueError(f"coordinate_transformation_mode {mode!r} is not one that ONNX defines")
    # Rounding puts a coordinate that should be whole, such as 1 / float32(1 / 3), on its pixel.
    return result.astype(np.float32)


def nearest_indices(coordinates: Array, size: int, nearest_mode: str) -> Array:
    if nearest_mode == "round_prefer_floor":
        nearest = np.ceil(coordinates - 0.5)
    elif nearest_mode == "round_prefer_ceil":
        nearest = np.floor(coordinates + 0.5)
    else:
        nearest = {"floor": np.floor, "ceil": np.ceil}[nearest_mode](coordinates)
    return np.asarray(np.clip(nearest, 0, size - 1), np.int64)
