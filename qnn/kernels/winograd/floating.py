"""Winograd F(4x4, 3x3) on floats.

It rounds differently from a direct sum, so only a layer's weight decides whether it is used: never
the CPU, the batch or the size of the image.
"""

import math

import numpy as np

from qnn.arrays import Array, Pairs, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.matrix.floating import Ending, lay_out_panels, multiply_adds_per_cycle, pack_strips
from qnn.kernels.winograd.winograd import GEOMETRY, POINTS, tile_grid
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import least
from qnn.runtime.view import View

NEAR, FAR = 0.625, 1.5  # as in floats.h
FEWEST_INPUTS = 8  # fewer do not repay the transforms
# Wider layers usually see few pixels, and would wait for weights that are four times the size.
MOST_WEIGHTS = 9 << 17
TILE_UNIT = 6
# A block's transformed inputs and sums should stay in L2. Weights that do not fit beside them
# are read again for each block, which makes larger blocks the lesser evil.
CACHED_WEIGHTS, SMALL_BLOCK, LARGE_BLOCK = 256 << 10, 128 << 10, 512 << 10
FEWEST_TILES = 24
TRANSFORM_CYCLES = 120  # for a vector of channels, in or out


def suits(weight: Array, geometry: Geometry) -> bool:
    return (
        geometry == GEOMETRY and weight.shape[-1] >= FEWEST_INPUTS and weight.size <= MOST_WEIGHTS
    )


def _spread(taps: Array) -> Array:
    """Transform the first axis, element by element: a matrix product's order depends on the CPU."""
    first, middle, last = taps
    points = [first / (NEAR * FAR) ** 2]
    for point, other in ((NEAR, FAR), (FAR, NEAR)):
        scale = 1 / (2 * point**2 * (point**2 - other**2))
        even, odd = (first + point**2 * last) * scale, middle * (point * scale)
        points += [even + odd, even - odd]
    return np.stack([*points, last])


class FloatWinograd:
    def __init__(self, isa: native.InstructionSet, weight: Array) -> None:
        """Transform a weight of shape (out, 3, 3, in), in float64."""
        self.isa, self.weight = isa, weight
        self.matrix = lay_out_panels(isa, 1, (len(weight), POINTS, weight.shape[-1]))
        for start, size, _, first, count, _ in self.matrix.panels.tolist():
            taps = np.ascontiguousarray(weight[first : first + count].transpose(1, 2, 3, 0), float)
            packed = self.matrix.data[start : start + size].reshape(POINTS, -1)
            with np.errstate(all="ignore"):
                points = _spread(_spread(taps).swapaxes(0, 1)).reshape(POINTS, -1, count)
                for point, own in zip(points, packed, strict=True):
                    pack_strips(isa, point.T, own)

    def _block_tiles(self, inputs: int, outputs: int) -> int:
        budget = SMALL_BLOCK if self.matrix.data.size <= CACHED_WEIGHTS else LARGE_BLOCK
        tiles = budget // (4 * POINTS * (inputs + min(outputs, native.FLOAT_PANEL)))
        return round_up(max(tiles, FEWEST_TILES), TILE_UNIT)

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, ending: Ending
    ) -> None:
        tile, (outputs, *_, inputs) = self.isa.float_tile, self.weight.shape
        read, written = round_up(inputs, tile.lanes), round_up(outputs, tile.lanes)
        x = schedule.with_slack(x if x.strides[-1] == 4 else schedule.copy(x), 4 * (read - inputs))
        grid = tile_grid(result)
        tiles, size = math.prod(grid), self.matrix.data.size
        input_cycles = tiles * (read // tile.lanes * TRANSFORM_CYCLES)
        cycles = tiles * (size / 4 / multiply_adds_per_cycle(self.isa)) + input_cycles
        cycles += tiles * (written // tile.lanes * TRANSFORM_CYCLES)
        block = least(self._block_tiles(read, written), tiles)
        step = native.FloatWinogradStep(
            self.isa,
            self.matrix,
            None,
            grid,
            [(view.strides[0], 4 * view.strides[1], 4 * view.strides[2]) for view in (result, x)],
            (block, TILE_UNIT),
            (cycles, size / BYTES_PER_CYCLE, input_cycles),
        )
        corner, border = tuple(before for before, _ in padding), np.zeros(4 * read, np.uint8)
        step.set_image((*x.shape[1:3], inputs), x.strides[1:3], corner, result.shape[1:3], border)
        step.set_layer(self.weight, ending.bias, ending.bounds)
        step.set_blocks(block, 4 * read, 4 * min(written, native.FLOAT_PANEL))
        schedule.emit(
            step,
            f"winograd_f32_{tile.rows}x{tile.columns}_{self.isa.name}",
            result,
            x,
            cycles=cycles,
            multiply_adds=result.size * 9 * inputs,
            takes_followers=True,
        )
