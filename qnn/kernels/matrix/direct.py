"""Direct convolution in any number of dimensions; a linear layer is the case of none."""

import math

import numpy as np

from qnn.arrays import Array, Shape, ceil_div, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.matrix.packing import pack_for_small_inputs, pack_matrix, with_spare_lanes
from qnn.ops.arguments import Pairs
from qnn.ops.requantization import Requantization
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.view import View, loop_nest

# Small weights stay in L2 while a block of pixels that fits L1 meets every panel. Large ones are
# read once for each block, so their blocks grow to a share of L2.
SMALL_WEIGHTS, SMALL_BLOCK, LARGE_BLOCK = 256 << 10, 16 << 10, 256 << 10
ROW_UNIT = 24  # a multiple of the tiles' heights
FEWEST_ROWS, MOST_ROWS = 2 * ROW_UNIT, 64 * ROW_UNIT
CYCLES_PER_OUTPUT = 0.2
# Skipping the padding takes a run for each tap and more, smaller tiles.
SHORTEST_SKIP, SMALLEST_SKIP_SHARE, MOST_SKIPPING_PIXELS = 64, 0.04, 4096
FEWEST_SPLIT_COLUMNS = 64  # fewer do not repay splitting the input, and finding its marks
TILE_NAMES = {native.BYTES: "i8", native.WORDS: "i16", native.SMALL_BYTES: "small_i8"}
MASK_BITS = 32  # of zero_runs in isa/tiles.h


def _merge_groups(weights: Array, lanes: int) -> Array:
    """Join groups too narrow for a vector into block-diagonal ones."""
    groups, columns, taps, inputs = weights.shape
    joined = max(n for n in range(1, max(lanes // columns, 1) + 1) if groups % n == 0)
    if joined == 1:
        return weights
    merged = np.zeros((groups // joined, joined, columns, taps, joined, inputs), np.int16)
    for member in range(joined):
        merged[:, member, :, :, member] = weights[member::joined]
    return merged.reshape(groups // joined, joined * columns, taps, joined * inputs)


def _is_channel_slice(x: View, unit: int) -> bool:
    """Whether `x` is a good share of the channels of a contiguous tensor, of whole `unit`s."""
    pixels = x.reshaped((math.prod(x.shape[:-1]), x.shape[-1]))
    if pixels is None or pixels.strides[1] != 1 or pixels.strides[0] % unit:
        return False
    return x.shape[-1] <= pixels.strides[0] <= 4 * x.shape[-1]


def _tap_offsets(grid: Shape, dilation: Shape, strides: Shape) -> Array:
    offsets = np.zeros(1, np.intp)
    for size, step, stride in zip(grid, dilation, strides, strict=False):
        offsets = (offsets[:, None] + np.arange(size) * (step * stride)).ravel()
    return offsets


def _block_span(shape: Shape, strides: Shape, rows: int) -> int:
    """Return a bound on the distance between the first and the last of consecutive pixels."""
    span, inner, covered = 0, 1, 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        span += ceil_div(rows - 1, inner) * max(stride - covered, 0)
        inner, covered = inner * size, stride * size
    return span


def suits_small_inputs(isa: native.InstructionSet, weights: Array, groups: int) -> bool:
    """Whether the tile for small inputs should take centred weights of shape (out, taps, in)."""
    if isa.gemm[native.SMALL_BYTES] is None or weights.shape[2] % native.SPAN_BYTES:
        return False
    if len(weights) < groups * FEWEST_SPLIT_COLUMNS:
        return False
    return weights.dtype == np.int8 or bool(weights.min() >= -128 and weights.max() <= 127)


class Direct:
    def __init__(
        self, isa: native.InstructionSet, weights: Array, geometry: Geometry, small_inputs: bool
    ) -> None:
        """Pack centred weights of shape (out, taps, in / groups)."""
        self.isa, self.geometry = isa, geometry
        self.taps_per_output = weights[0].size
        grouped = weights.reshape(geometry.groups, -1, *weights.shape[1:])
        grouped = _merge_groups(grouped, isa.gemm[1].lanes)
        # Without groups or dilation, the pixels under a kernel row are one run of bytes.
        self.run_grid = geometry.kernel
        if len(grouped) == 1 and geometry.dilation[-1:] == (1,):
            self.run_grid = (*geometry.kernel[:-1], 1)
            grouped = grouped.reshape(*grouped.shape[:2], math.prod(self.run_grid), -1)
        self.matrix = (pack_for_small_inputs if small_inputs else pack_matrix)(isa, grouped)
        self.centre = self.matrix.tile.centre
        self.last_group_start = (len(grouped) - 1) * grouped.shape[3]
        self.slack = self.matrix.run_length - grouped.shape[3]

    def cycles(self, result: View) -> float:
        compute = math.prod(result.shape[:-1]) * self.matrix.cycles_per_row
        return (
            max(compute, self.matrix.data.size / BYTES_PER_CYCLE) + result.size * CYCLES_PER_OUTPUT
        )

    def _readable(self, schedule: Schedule, x: View, padding: Pairs) -> View:
        """Return the padded input with pixels in rising order and every run contiguous."""
        x = schedule.pad(x, ((0, 0), *padding, (0, 0)), x.unsigned_zero_point)
        unit = native.SPAN_BYTES if self.matrix.element == native.SMALL_BYTES else 1
        if not (self.run_grid == self.geometry.kernel and _is_channel_slice(x, unit)):
            x = schedule.contiguous(x)
        return schedule.with_slack(x, self.slack)

    def _padding_taps(self, x: View, padding: Pairs, result: View) -> tuple[Array, Array] | None:
        """Return bit masks of the taps that read padding, and which mask each pixel has.

        Padding that equals the tile's centre adds nothing to a sum, so those taps can be skipped.
        None means that it does not, or that skipping would not pay.
        """
        geometry, pixels = self.geometry, result.shape[1:-1]
        taps, inputs = math.prod(geometry.kernel), x.shape[-1] // geometry.groups
        if x.unsigned_zero_point != self.centre or taps > MASK_BITS or inputs < SHORTEST_SKIP:
            return None
        if inputs % self.matrix.tile.depth or not 1 < math.prod(pixels) <= MOST_SKIPPING_PIXELS:
            return None
        masks = np.zeros(pixels, np.int64)
        for axis, tap in enumerate(np.indices(geometry.kernel).reshape(len(pixels), -1)):
            pixel = np.indices(pixels)[axis][..., None]
            read = pixel * geometry.stride[axis] + tap * geometry.dilation[axis] - padding[axis][0]
            outside = ((read < 0) | (read >= x.shape[axis + 1])) @ (1 << np.arange(taps))
            masks = np.where(masks, masks, outside)  # a corner alone would not fill a tile
        kinds, pixel_kinds = np.unique(masks.ravel(), return_inverse=True)
        pays = np.bitwise_count(masks).mean() >= SMALLEST_SKIP_SHARE * taps
        return (kinds, pixel_kinds) if pays and len(kinds) <= native.MAX_PIXEL_KINDS else None

    def _block_rows(self, x: View, pixels: int) -> int:
        budget = SMALL_BLOCK if self.matrix.data.size <= SMALL_WEIGHTS else LARGE_BLOCK
        rows = min(max(budget // (self.matrix.itemsize * x.shape[-1]), FEWEST_ROWS), MOST_ROWS)
        return min(round_up(rows, FEWEST_ROWS), pixels)

    def _set_runs(self, step: native.ConvolutionStep, x: View, span: int, by_tap: bool) -> None:
        """Say what a pixel reads. The pixels of a block start within `span` bytes of each other."""
        matrix, kernel, dilation = self.matrix, self.geometry.kernel, self.geometry.dilation
        runs = _tap_offsets(self.run_grid, dilation, x.strides[1:])
        patch_offsets = None
        if matrix.patch_groups is not None:
            run, element = np.divmod(matrix.patch_groups * matrix.tile.depth, matrix.run_length)
            patch_offsets = runs[run] + element
        reach = int(runs[-1]) + self.last_group_start + matrix.run_length
        run_bytes = matrix.itemsize * matrix.run_length
        if by_tap:  # the same bytes in shorter runs, so that a tile can skip each by itself
            run_bytes = run_bytes * len(runs) // math.prod(kernel)
            runs = _tap_offsets(kernel, dilation, x.strides[1:])
        runs = matrix.itemsize * runs
        step.set_runs(runs, run_bytes, matrix.patch_starts, patch_offsets, reach, span + reach)

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        matrix, skipped = self.matrix, self._padding_taps(x, padding, result)
        x = self._readable(schedule, x, padding)
        corners = x[(slice(None), *(slice(None, None, step) for step in self.geometry.stride))]
        pixels = (*(slice(size) for size in result.shape[:-1]), slice(1))
        shape, strides = loop_nest(result[pixels], corners[pixels])

        rows, cycles = self._block_rows(x, math.prod(shape)), self.cycles(result)
        costs = (cycles, matrix.data.size / BYTES_PER_CYCLE, 2 * x.size / BYTES_PER_CYCLE)
        tile = matrix.tile
        parameters = with_spare_lanes(parameters, tile.lanes)
        step = native.ConvolutionStep(
            self.isa, matrix, parameters, shape, strides, (rows, ROW_UNIT), costs
        )
        self._set_runs(step, x, _block_span(shape, strides[1], rows), by_tap=skipped is not None)
        if skipped is not None:
            step.skip_zeros(*skipped)
        schedule.emit(
            step,
            f"gemm_{TILE_NAMES[matrix.element]}_{tile.rows}x{tile.columns}_{self.isa.name}",
            result,
            x,
            cycles=cycles,
            multiply_adds=result.size * self.taps_per_output,
            takes_followers=True,
        )
