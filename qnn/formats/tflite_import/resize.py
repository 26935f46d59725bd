"""Resizing images. Nearest neighbours depend on how LiteRT rounds the step between pixels."""

from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.tflite_import.builder import TFLiteBuilder, translates
from qnn.formats.tflite_import.schema import TFLiteOp


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(b: TFLiteBuilder, op: TFLiteOp) -> None:
    transformation, rounding = "asymmetric", "floor"
    if op.option("AlignCorners") and op.option("HalfPixelCenters"):
        raise ValueError("it has both align_corners and half_pixel_centers; one at most may be set")
    if op.option("AlignCorners"):
        transformation, rounding = "align_corners", "round_prefer_ceil"
    elif op.option("HalfPixelCenters"):
        transformation, rounding = "half_pixel", "round_prefer_ceil"
    sizes = b.indices(op[1])
    attrs = {
        "mode": "linear" if op.kind == "RESIZE_BILINEAR" else "nearest",
        "coordinate_transformation_mode": transformation,
        "nearest_mode": rounding,
    }
    if op.kind == "RESIZE_NEAREST_NEIGHBOR" and not _picks_like_onnx(b, op, sizes, attrs):
        if op.option("AlignCorners") or _steps_in_fixed_point(op):
            y = b.raw(op[0])
            for axis in (1, 2):
                y = b.add("Gather", y, _neighbours(b, op, sizes, axis), axis=axis)
            return b.store(op.output, y)
        rounded = "half_pixel_for_nn" if op.option("HalfPixelCenters") else "asymmetric"
        attrs |= {"coordinate_transformation_mode": f"float32_{rounded}", "nearest_mode": "floor"}
    y = b.add("Resize", b.channels_first(op[0]), "", "", sizes, axes=(2, 3), **attrs)
    return b.finish_channels_first(op, y)


def _steps_in_fixed_point(op: TFLiteOp) -> bool:
    flags = op.option("AlignCorners") or op.option("HalfPixelCenters")
    return op[0].dtype.itemsize == 1 and not flags


def _neighbours(b: TFLiteBuilder, op: TFLiteOp, sizes: str, axis: int) -> str:
    """Return the pixels that LiteRT picks along an axis, with the rounding of its step."""
    count, size = b.add("Gather", sizes, int64(axis - 1)), op[0].signature[axis]
    length = b.graph.constant(int64(size or 0))
    if size is None:
        length = b.add("Gather", b.add("Shape", b.raw(op[0])), int64(axis))
    one, half = int64(1), np.float32(0.5)
    last, positions = b.add("Sub", length, one), b.add("Range", int64(0), count, one)
    if _steps_in_fixed_point(op):
        step = b.add("Add", b.add("Div", b.add("Mul", length, int64(1 << 16)), count), one)
        return b.add("Min", b.add("Div", b.add("Mul", positions, step), int64(1 << 16)), last)
    if op.option("AlignCorners"):
        length, count = last, b.add("Max", b.add("Sub", count, one), one)
    step = b.add("Div", b.cast(length, np.float32), b.cast(count, np.float32))
    positions = b.cast(positions, np.float32)
    if op.option("HalfPixelCenters"):
        positions = b.add("Add", positions, half)
    positions = b.add("Mul", positions, step)
    if op.option("AlignCorners"):  # halves round up, and a sum with one half would be rounded
        halves = b.add("Floor", b.add("Add", positions, positions))
        positions = b.add("Ceil", b.add("Mul", halves, half))
    return b.add("Min", b.cast(positions, np.int64), last)


def _picks_like_onnx(b: TFLiteBuilder, op: TFLiteOp, sizes: str, attrs: dict[str, Any]) -> bool:
    """Whether ONNX's own Resize picks the same pixels. It does for the usual factors."""
    counts = b.known(sizes)
    if counts is None or None in op[0].signature[1:3]:
        return _steps_in_fixed_point(op)  # which only approximates what Resize does
    for axis, count in zip((1, 2), counts, strict=True):
        pixels = b.add("Range", int64(0), int64(op[0].size(axis)), int64(1))
        picked = b.add("Resize", pixels, "", "", int64([count]), **attrs)
        if not np.all(b.known(picked) == b.known(_neighbours(b, op, sizes, axis))):
            return False
    return True
