"""Float depthwise convolution."""

import math

import numpy as np

from qnn.arrays import Array, Pairs, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.depthwise.depthwise import in_three_dimensions, with_repeated_channels
from qnn.kernels.matrix.floating import Ending, multiply_adds_per_cycle
from qnn.kernels.matrix.packing import pad_axis
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import ROW_BYTES_PER_CYCLE, Schedule
from qnn.runtime.view import View

TILE_PIXELS = 8


class FloatDepthwise:
    def __init__(self, isa: native.InstructionSet, weight: Array, geometry: Geometry) -> None:
        """Pack a weight of shape (channels, *kernel, 1)."""
        self.isa, self.geometry, self.channels = isa, geometry, len(weight)
        lanes, taps = isa.float_tile.lanes, math.prod(geometry.kernel)
        vectors = pad_axis(weight.reshape(-1, taps), 0, lanes).reshape(-1, lanes, taps)
        self.weights = aligned_memory(vectors.nbytes).view(np.float32).reshape(-1, taps, lanes)
        self.weights[...] = vectors.swapaxes(1, 2)

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, ending: Ending
    ) -> None:
        geometry, channels = self.geometry, self.channels
        x = with_repeated_channels(schedule, x, channels)
        if channels > 1 and x.strides[-1] != 4:
            x = schedule.copy(x)
        x = schedule.with_slack(x, 4 * (round_up(channels, self.isa.float_tile.lanes) - channels))
        # The tile runs along the last axis, so axes of one tap and one pixel go first.
        pixels = result.shape[1:-1]
        order = sorted(range(len(pixels)), key=lambda a: geometry.kernel[a] > 1 or pixels[a] > 1)
        fields = (x.shape[1:], *geometry[:3], [before for before, _ in padding], x.strides[1:])
        axes = [tuple(field[axis] for field in fields) for axis in order]
        axes = [(1, 1, 1, 1, 0, 0)] * (3 - len(axes)) + axes
        step = native.FloatDepthwiseStep(self.isa, self.weights, *ending[:2], channels, axes)
        shape = in_three_dimensions(tuple(pixels[axis] for axis in order))
        strides = in_three_dimensions(tuple(result.strides[1 + axis] for axis in order), 0)
        step.loop_over(
            (x.shape[0], *shape),
            [(result.strides[0], *strides), (x.strides[0], 0, 0, 0)],
            TILE_PIXELS,
        )
        multiply_adds = result.size * math.prod(geometry.kernel)
        moving = 4 * (x.size + result.size) / ROW_BYTES_PER_CYCLE
        schedule.emit(
            step,
            f"depthwise_f32_{self.isa.name}",
            result,
            x,
            cycles=multiply_adds / multiply_adds_per_cycle(self.isa) + moving,
            multiply_adds=multiply_adds,
            takes_followers=True,
        )
