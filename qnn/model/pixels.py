"""Putting the fitting and the normalization of raw pixels in front of a graph that takes images."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qnn.arrays import Array
from qnn.graph.ir import Graph, Preprocessing, TensorInfo
from qnn.kernels.resize.frames import FITS, boxes
from qnn.operations.dtypes import DTYPE_CODES
from qnn.ops.arguments import check_int, check_number, per_axis
from qnn.tensor import as_float32

NORMALIZATION = {"mean", "std", "divisor"}
FILL = 114  # the grey on which YOLO's detectors are trained
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageLayout:
    """How an input holds images. A size is None where the model leaves it free."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool


def image_layout(
    info: TensorInfo, layout: str | None = None, size: tuple[int, int] | None = None
) -> ImageLayout:
    """Describe an input of images; `size` gives the height and width where those are free."""
    image = _declared_layout(info, layout)
    if size is None:
        return image
    height, width = per_axis(size, "size", 2)
    if (image.height or height, image.width or width) != (height, width):
        raise ValueError(f"size {height}x{width} does not fit input {info.name!r}, {info.shape}")
    return replace(image, height=height, width=width)


def _declared_layout(info: TensorInfo, layout: str | None) -> ImageLayout:
    """Find the channel axis by its size, unless `layout` names it; if free, it then gets 3."""
    if layout not in (None, "nchw", "nhwc"):
        raise ValueError(f"layout must be 'nchw', 'nhwc' or None, got {layout!r}")
    sizes = [size if isinstance(size, int) else None for size in info.shape or ()]
    found = []
    if len(sizes) == 4:
        if layout and sizes[layout.index("c")] is None:
            sizes[layout.index("c")] = 3
        if layout != "nhwc" and sizes[1] in _CHANNEL_COUNTS:
            found.append(ImageLayout(sizes[2], sizes[3], sizes[1], channels_first=True))
        if layout != "nchw" and sizes[3] in _CHANNEL_COUNTS:
            found.append(ImageLayout(sizes[1], sizes[2], sizes[3], channels_first=False))
    what = f"input {info.name!r} has shape {info.shape}"
    if not found and layout is None and len(sizes) == 4 and None in (sizes[1], sizes[3]):
        raise ValueError(f"{what}, with no sure channel axis: set layout to 'nchw' or 'nhwc'")
    if not found:
        layouts = layout.upper() if layout else "NCHW or NHWC"
        raise ValueError(f"{what}, which is not {layouts} images of 1, 3 or 4 channels")
    if len(found) > 1:
        raise ValueError(f"{what}, which may be NCHW or NHWC: set layout to 'nchw' or 'nhwc'")
    return found[0]


def _per_channel(value: ArrayLike, name: str, channels: int) -> Array:
    array = as_float32(value, name).flatten()
    if array.size not in (1, channels) or not np.isfinite(array).all():
        counts = " or ".join(map(str, sorted({1, channels})))
        raise ValueError(f"{name} must be {counts} finite number(s), got {value!r}")
    return array


def _chosen(info: TensorInfo, arguments: dict[str, Any]) -> Preprocessing:
    given = {name: value for name, value in arguments.items() if value is not None}
    recorded = None if given.keys() & NORMALIZATION else info.preprocessing
    steps = replace(recorded or Preprocessing(), **given)
    takes_pixels = info.dtype == np.uint8 and info.scale is None
    if takes_pixels and steps.fit and not given.keys() & NORMALIZATION:
        return replace(steps, mean=(0,), std=(1,), divisor=1)
    return steps


def _fit_attributes(steps: Preprocessing, image: ImageLayout) -> dict[str, Any]:
    if (fit := steps.fit or "crop") not in FITS:
        raise ValueError(f"fit must be one of {', '.join(map(repr, FITS))}, got {fit!r}")
    if image.height is None or image.width is None:
        raise ValueError(f"the model leaves its height or width free: to {fit} frames, give a size")
    if (fill := check_int(FILL if steps.fill is None else steps.fill, "fill", 0)) > 255:
        raise ValueError(f"fill must be a pixel's value, from 0 to 255, got {fill}")
    return {"size": (image.height, image.width), "fit": fit, "fill": fill}


def _normalization(steps: Preprocessing, channels: int) -> tuple[Array, Array]:
    """Return the checked means and standard deviations."""
    mean, std, divisor = steps.mean, steps.std, steps.divisor
    means, stds = _per_channel(mean, "mean", channels), _per_channel(std, "std", channels)
    if not (stds > 0).all() or not 0 < check_number(divisor, "divisor") < np.inf:
        raise ValueError(f"std and divisor must be positive, got {std!r} and {divisor!r}")
    if divisor == 255 and max(abs(means).max(), stds.max()) > 2:
        raise ValueError(
            f"mean {mean!r} and std {std!r} look like 0 to 255, but apply after dividing by 255: "
            "set divisor to 1"
        )
    return means, stds


def _keeps_pixels(info: TensorInfo, means: Array, stds: Array, divisor: float) -> bool:
    """Whether all that is asked is to move pixels into the range of an 8-bit input."""
    if info.dtype not in (np.uint8, np.int8):
        return False
    return bool(divisor == 1 and (stds == 1).all() and (means == -np.iinfo(info.dtype).min).all())


def with_pixel_input(source: Graph, **arguments: Any) -> Graph:
    """Return a graph whose first input is uint8 NHWC; `Model.with_pixel_input` says how."""
    if not source.inputs:
        raise ValueError("the model has no input")
    info = source.inputs[0]
    steps = _chosen(info, arguments)
    image = image_layout(info, steps.layout, steps.size)
    means, stds = _normalization(steps, image.channels)
    if info.dtype.kind != "f" and info.scale is None:
        if not _keeps_pixels(info, means, stds, steps.divisor):
            raise ValueError(
                f"input {info.name!r} takes plain {info.dtype} already, so there is nothing to "
                "normalize: pass it the pixels, with no mean, std or divisor"
            )
        info = replace(info, scale=1.0, zero_point=0)
    if steps.swap_red_blue and image.channels != 3:
        raise ValueError(f"swapping red and blue needs 3 channels; the model has {image.channels}")

    assert info.shape is not None
    sides = info.shape[2:] if image.channels_first else info.shape[1:3]
    resizes = steps.fit is not None or steps.size is not None
    shape = (info.shape[0], *((None, None) if resizes else sides), image.channels)
    graph = replace(source, nodes=[], constants=dict(source.constants), names=set(source.names))
    x = graph.fresh_name("pixels")
    graph.inputs = [TensorInfo(x, shape, np.dtype(np.uint8)), *source.inputs[1:]]
    if steps.swap_red_blue:
        start, end, axis, step = np.array([[2], [-4], [3], [-1]], np.int64)
        x = graph.add("Slice", x, start, end, axis, step, name="swap_red_blue")
    if resizes:
        x = graph.add("FitFrame", x, name="fit", **_fit_attributes(steps, image))
    x = graph.add("Cast", x, name="normalize", to=DTYPE_CODES[means.dtype])
    x = graph.add("Div", x, np.float32(steps.divisor))
    x = graph.add("Div", graph.add("Sub", x, means), stds)
    if image.channels_first:
        x = graph.add("Transpose", x, perm=(0, 3, 1, 2))
    if info.scale is not None:
        zero_point = np.array(info.zero_point, info.dtype)
        x = graph.add("QuantizeLinear", x, np.float32(info.scale), zero_point)
    elif info.dtype != np.float32:
        x = graph.add("Cast", x, to=DTYPE_CODES[info.dtype])
    graph.add("Identity", x, output=info.name)
    graph.nodes += source.nodes
    return graph


class Placement(NamedTuple):
    """A frame's point lies at `point * scale + offset` in the model's input; all are (x, y)."""

    scale: tuple[float, float]
    offset: tuple[float, float]

    def to_frame(self, points: ArrayLike) -> Array:
        """Map the input's pixel coordinates back: points (x, y), or boxes (x1, y1, x2, y2)."""
        array = np.asarray(points, np.float64)
        if not array.ndim or array.shape[-1] % 2:
            raise ValueError(f"points must end in an axis of x and y in turn, got {array.shape}")
        pairs = array.reshape(*array.shape[:-1], array.shape[-1] // 2, 2)
        return np.reshape((pairs - self.offset) / self.scale, array.shape)


def placement(graph: Graph, height: int, width: int) -> Placement:
    if not (node := next((node for node in graph.nodes if node.op == "FitFrame"), None)):
        raise ValueError(
            "the model does not resize frames: make one with with_pixel_input(fit=...)"
        )
    frame = check_int(height, "height"), check_int(width, "width")
    source, target = boxes(frame, node.attrs["size"], node.attrs["fit"])
    scale = np.divide(target.sizes, source.sizes)
    offset = target.corner - scale * source.corner
    return Placement(tuple(scale[::-1].tolist()), tuple(offset[::-1].tolist()))
