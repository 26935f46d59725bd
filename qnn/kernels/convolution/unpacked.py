"""Float convolution with a weight that is only known at run time, as a product of patches."""

import math
from dataclasses import replace

from qnn.arrays import Pairs, Shape
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.matrix.floating import emit_product
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View


def emit_unpacked(
    schedule: Schedule, x: View, weight: View, geometry: Geometry, padding: Pairs, sizes: Shape
) -> View:
    """All are channels-last, and the weight is (out, *kernel, in / groups)."""
    groups, outputs, inputs = geometry.groups, weight.shape[0], weight.shape[-1]
    x = schedule.pad(x, ((0, 0), *padding, (0, 0)), 0)
    image, *pixel, channel = x.strides
    corners, taps = (
        [step * stride for step, stride in zip(steps, pixel, strict=True)]
        for steps in (geometry.stride, geometry.dilation)
    )
    batch, depth = (x.shape[0], groups), math.prod(weight.shape[1:])
    patches = replace(
        x,
        shape=(*batch, *sizes, *geometry.kernel, inputs),
        strides=(image, inputs * channel, *corners, *taps, channel),
    )
    rows = schedule.reshape(patches, (*batch, math.prod(sizes), depth))
    columns = schedule.reshape(weight, (groups, outputs // groups, depth)).transpose((0, 2, 1))
    y = emit_product(schedule, rows, columns, batch).transpose((0, 2, 1, 3))
    return schedule.reshape(y, (x.shape[0], *sizes, outputs))
