"""Direct float convolution, and the product of two float activations."""

import math
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, Pairs, Shape, ceil_div, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.matrix import direct
from qnn.kernels.matrix.direct import SHORTEST_SKIP
from qnn.kernels.output import UNBOUNDED
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import most
from qnn.runtime.view import FLOAT32, View, loop_nest

WIDEST_VECTOR = 16
# Threads that divide the channels fetch inputs from each other, and so will the next layer's.
SHARED_BYTES_PER_CYCLE = 2
STREAMED_BYTES = 2 << 20  # of input and output; less comes from cache in time


def whole_vectors(values: Array) -> Array:
    """Tiles load a number for each channel in whole vectors, so the last one needs followers."""
    padded = aligned_memory(4 * (len(values) + WIDEST_VECTOR)).view(np.float32)
    padded[: len(values)], padded[len(values) :] = values, 0
    return padded


class Ending(NamedTuple):
    """What a float layer adds to its products, and the bounds to which it clamps them.

    In between, a layer that `takes_tails` may add a tensor of its own pixels and at most its own
    channels, and then multiply what is negative by the channel's slope.
    """

    bias: Array
    bounds: tuple[float, float]
    addend: View | None = None
    slopes: Array | None = None

    @classmethod
    def of(cls, bias: Array, bounds: tuple[float, float] = UNBOUNDED) -> "Ending":
        return cls(whole_vectors(bias), bounds)


class FloatPanels(NamedTuple):
    data: Array
    panels: Array


def multiply_adds_per_cycle(isa: native.InstructionSet) -> int:
    return 2 * isa.float_tile.lanes


def strip_bytes(isa: native.InstructionSet, columns: int, depth: int) -> int:
    return 4 * round_up(columns, isa.float_tile.lanes) * depth


def pack_strips(isa: native.InstructionSet, weights: Array, packed: Array) -> None:
    """Write (column, *inputs) to the bytes `packed`, as isa/float_tiles.h lays out strips."""
    tile, inputs, start = isa.float_tile, weights.shape[1:], 0
    for first in range(0, len(weights), tile.columns):
        block = weights[first : first + tile.columns]
        end = start + strip_bytes(isa, len(block), math.prod(inputs))
        strip = packed[start:end].view(np.float32).reshape(*inputs, -1)
        strip[..., : len(block)], strip[..., len(block) :] = np.moveaxis(block, 0, -1), 0
        start = end


def lay_out_panels(isa: native.InstructionSet, groups: int, shape: Shape) -> FloatPanels:
    """Return room for the weights (column, *inputs) of each group, and the table of its panels."""
    (columns, *inputs), table, start = shape, [], 0
    for group in range(groups):
        for first in range(0, columns, native.FLOAT_PANEL):
            count = min(native.FLOAT_PANEL, columns - first)
            size = strip_bytes(isa, count, math.prod(inputs))
            table.append((start, size, 4 * group * inputs[-1], group * columns + first, count, 0))
            start += size
    return FloatPanels(aligned_memory(start), np.array(table, np.intp))


def _with_rows(schedule: Schedule, x: View) -> View:
    return x if x.shape[-1] == 1 or x.strides[-1] == 4 else schedule.copy(x)


class FloatDirect:
    def __init__(self, isa: native.InstructionSet, weight: Array, geometry: Geometry) -> None:
        """Pack a weight of shape (out, *kernel, in / groups)."""
        self.isa, self.geometry, self.inputs = isa, geometry, weight.shape[-1]
        groups = geometry.groups
        self.matrix = lay_out_panels(isa, groups, (len(weight) // groups, *weight.shape[1:]))
        packed = self.matrix.data.reshape(groups, -1)
        for group, own in enumerate(np.split(weight, groups)):
            pack_strips(isa, own, packed[group])
        # An addend needs the pixels in order, which rules out skipping the padding.
        self.takes_tails = sum(n > 1 for n in geometry.kernel) < 2 or self.inputs < SHORTEST_SKIP

    def _addend_rows(self, schedule: Schedule, addend: View) -> View:
        rows = schedule.reshape(addend, (math.prod(addend.shape[:-1]), addend.shape[-1]))
        ragged = self.geometry.groups > 1 or int(rows.shape[1]) % self.isa.float_tile.lanes
        return schedule.with_slack(_with_rows(schedule, rows), 4 * WIDEST_VECTOR * bool(ragged))

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, ending: Ending
    ) -> None:
        geometry, matrix, tile = self.geometry, self.matrix, self.isa.float_tile
        addends = [self._addend_rows(schedule, ending.addend)] if ending.addend else []
        skipped = None if addends else direct.skipped_taps(geometry, x, padding, result)
        x = _with_rows(schedule, schedule.pad(x, ((0, 0), *padding, (0, 0)), 0))
        grid, taps = geometry.kernel, math.prod(geometry.kernel)
        if skipped is None and geometry.dilation[-1:] == (1,) and x.strides[-2] == 4 * self.inputs:
            grid = (*grid[:-1], 1)  # the pixels under a row of the kernel are one run
        runs = direct.tap_offsets(grid, geometry.dilation, x.strides[1:])
        shape, strides = direct.pixel_nest(geometry, x, result)

        pixels, reading = math.prod(shape), matrix.data.size / BYTES_PER_CYCLE
        cycles = most(pixels * (matrix.data.size / 4 / multiply_adds_per_cycle(self.isa)), reading)
        cycles += 4 * result.size / BYTES_PER_CYCLE
        rows = direct.block_rows(matrix.data.size, 4 * self.inputs * geometry.groups, pixels)
        costs = (cycles, reading, 4 * (x.size + result.size) / SHARED_BYTES_PER_CYCLE)
        step = native.FloatConvolutionStep(
            self.isa, matrix, None, shape, strides, (rows, direct.ROW_UNIT), costs
        )
        run_length = taps // len(runs) * self.inputs
        step.set_layer(ending.bias, ending.bounds, ending.slopes, runs, run_length, rows)
        # Larger weights need the tile's prefetches for themselves.
        if (
            matrix.data.size <= direct.SMALL_WEIGHTS
            and taps * self.inputs <= native.LONGEST_FLOAT_PASS
        ):
            step.stream_ahead(4 * (x.size + result.size) // STREAMED_BYTES)
        for addend in addends:
            step.add_rows(addend.strides[0], addend.shape[1])
        if skipped is not None:
            step.skip_zeros(*skipped)
        schedule.emit(
            step,
            f"gemm_f32_{tile.rows}x{tile.columns}_{self.isa.name}",
            result,
            x,
            *addends,
            cycles=cycles,
            multiply_adds=result.size * taps * self.inputs,
            takes_followers=True,
        )


def emit_product(schedule: Schedule, a: View, b: View, batch: Shape) -> View:
    """Multiply matrices whose leading axes broadcast to `batch`."""
    (rows, depth), columns, isa = a.shape[-2:], b.shape[-1], schedule.isa
    result = schedule.new((*batch, rows, columns), FLOAT32)
    a = _with_rows(schedule, a).broadcast_to((*batch, rows, depth))
    b = _with_rows(schedule, b).broadcast_to((*batch, depth, columns))
    corners = (View(view.buffer, batch, view.strides[:-2], FLOAT32) for view in (result, a, b))
    matrices, strides = loop_nest(*corners)
    panel = 4 * native.FLOAT_PANEL
    inner = ((panel, result.strides[-2]), (0, a.strides[-2]), (panel, 0))
    step = native.FloatProductStep(isa, depth, columns, b.strides[-2])
    step.loop_over(
        (*matrices, ceil_div(columns, native.FLOAT_PANEL), rows),
        [(*outer, *own) for outer, own in zip(strides, inner, strict=True)],
    )
    multiply_adds, tile = result.size * depth, isa.float_tile
    schedule.emit(
        step,
        f"matmul_f32_{tile.rows}x{tile.columns}_{isa.name}",
        result,
        a,
        b,
        cycles=multiply_adds / multiply_adds_per_cycle(isa) + (b.size + result.size) / 4,
        multiply_adds=multiply_adds,
        takes_followers=True,
    )
    return result
