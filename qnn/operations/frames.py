"""FitFrame: uint8 (n, height, width, channels) of any size, cropped, stretched or letterboxed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.kernels.resize.frames import FITS, MOST_CHANNELS, boxes, emit_frames, taps
from qnn.operations.record import Operation, first_axis
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.operations.tables import pixel_tables
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import UINT8, View
from qnn.shapes.limits import check_result_shape


def _fitted_shape(x: Any, *, size: Sequence[int], fit: str, fill: int) -> Shape:
    if x.ndim != 4 or x.dtype != UINT8:
        raise ValueError("it takes uint8 frames of (batch, height, width, channels)")
    if fit not in FITS or len(size) != 2 or min(size) < 1 or fill not in range(256):
        raise ValueError(f"it cannot {fit} frames to {size} with a fill of {fill}")
    return x.shape[0], *size, x.shape[3]


def _filtered(x: Array, axis: int, count: int) -> Array:
    starts, weights = taps(x.shape[axis], count)
    total: Any = np.float32(0)
    for tap, column in enumerate(weights.T):
        total = total + column.reshape(-1, *[1] * (3 - axis)) * x.take(starts + tap, axis)
    return np.asarray(total)


def fit_frame(x: Array, *, size: Sequence[int], fit: str, fill: int) -> Array:
    check_result_shape(shape := _fitted_shape(x, size=size, fit=fit, fill=fill))
    source, target = boxes(x.shape[1:3], shape[1:3], fit)
    picture = x[(slice(None), *source.slices)]
    for axis, count in enumerate(target.sizes, 1):
        picture = _filtered(picture, axis, count)
    result = np.full(shape, fill, np.uint8)
    result[(slice(None), *target.slices)] = np.rint(picture).clip(0, 255)
    return result


def _prepare(site: Site, x: Input, **attrs: Any) -> Native:
    """A normalization and quantization that follow become the step's tables."""
    channels = _fitted_shape(x, **attrs)[3]
    if not isinstance(channels, int) or not 1 <= channels <= MOST_CHANNELS:
        raise Unsupported(f"its frames may have more than {MOST_CHANNELS} channels")
    tables, output = np.arange(256, dtype=np.uint8), None
    chain: tuple[Node, ...] = ()
    if cast := site.graph.only_reader(site.node, "Cast"):
        with contextlib.suppress(Unsupported):
            found = pixel_tables(site._replace(node=cast), site.graph.inputs[site.node.output])
            if found.spread in ((), (1,), (channels,)):
                tables, output, chain = found.tables, found.output, (site.node, *found.chain)
    tables = np.broadcast_to(tables, (channels, 256))

    def emit(schedule: Schedule, x: View) -> View:
        shape = _fitted_shape(x, **attrs)
        result = output.new(schedule, shape) if output else schedule.new(shape, UINT8)
        return emit_frames(schedule, result, x, attrs["fit"], attrs["fill"], tables)

    return Native(emit, (x,), held=output, nodes=chain)


OPERATIONS = {"FitFrame": Operation(fit_frame, _fitted_shape, axes=first_axis, integer=_prepare)}
