"""The rule for Resize."""

import numpy as np

from qnn.arrays import Array
from qnn.graph.ir import Node
from qnn.graph.lowering.context import Context, Instruction, Unsupported
from qnn.operations import geometry
from qnn.ops.requantization import Output
from qnn.ops.resize import emit_resize
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View


def _image_axes(x: View, changed: list[int]) -> list[int]:
    """Return (n, h, w, c) or (n, length, c) as axes of `x`, with `changed` between n and c."""
    kept = [axis for axis in x.order if axis not in changed]
    if x.ndim not in (3, 4) or len(kept) < 2:
        raise Unsupported(f"it resizes {len(changed)} of {x.ndim} axes")
    # An axis of size 1 says nothing by its stride, and would make the worst channels.
    channels = max(reversed(kept), key=lambda axis: x.shape[axis] > 1)
    batch = next(axis for axis in kept if axis != channels)
    return [batch, *(axis for axis in range(x.ndim) if axis not in (batch, channels)), channels]


def lower_resize(context: Context, node: Node) -> Instruction:
    attrs, mode = node.attrs, node.attrs.get("mode", "nearest")
    transformation = attrs.get("coordinate_transformation_mode", "half_pixel")
    if mode not in ("nearest", "linear"):
        raise Unsupported(f"its mode is {mode}")
    if transformation == "tf_crop_and_resize":
        raise Unsupported("it crops")
    on_bytes = node.inputs[0] in context.bytes
    output = Output() if mode == "nearest" or on_bytes else context.quantized_output(node)

    def emit(
        schedule: Schedule,
        x: View,
        roi: Array | None = None,
        scales: Array | None = None,
        sizes: Array | None = None,
    ) -> View:
        policy = attrs.get("keep_aspect_ratio_policy", "stretch")
        shape, factors = geometry.resize_target(x.shape, scales, sizes, attrs.get("axes"), policy)
        if 0 in shape or not x.size:
            raise Unsupported("its input or its result is empty")
        if shape[:1] == x.shape[:1] and any(factor != 1 for factor in factors[:1]):
            raise Unsupported("it shifts the batch")  # shapes hide that from batching.py
        if mode == "linear" and attrs.get("antialias") and min(factors) < 1:
            raise Unsupported("it shrinks with antialiasing")

        def positions(axis: int) -> Array:
            size, factor = x.shape[axis], factors[axis]
            if factor == 1:
                return np.arange(size)
            found = geometry.resize_coordinates(size, shape[axis], factor, transformation)
            if mode == "linear":
                return found
            return geometry.nearest_indices(
                found, size, attrs.get("nearest_mode", "round_prefer_floor")
            )

        axes = _image_axes(x, [axis for axis, factor in enumerate(factors) if factor != 1])
        image = x.transpose(axes).quantized(1.0) if on_bytes else x.transpose(axes)
        result = emit_resize(schedule, image, [positions(axis) for axis in axes[1:-1]], output)
        result = result.transpose(np.argsort(axes).tolist())
        return result.quantized(None) if on_bytes else result

    return context.rearranging(node, emit)


RULES = {"Resize": lower_resize}
