"""Direct convolution in any number of dimensions; a linear layer is the case of none."""

import copy
import functools
import math
from operator import itemgetter
from typing import Any

import numpy as np

from qnn.arrays import Array, Pairs, Shape, ceil_div, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.kernels.convolution.weights import Weights
from qnn.kernels.matrix.packing import Source, pack_fastest, pack_matrix, with_spare_lanes
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.sizes import derive, derive_sizes, is_free, least, most
from qnn.runtime.view import View, loop_nest

# Small weights stay in L2 while a block of pixels that fits L1 meets every panel. Large ones are
# read once for each block, so their blocks grow to a share of L2.
SMALL_WEIGHTS, SMALL_BLOCK, LARGE_BLOCK = 256 << 10, 16 << 10, 256 << 10
BLOCK_OF_SUMS = 128 << 10  # a DynamicStep should find them in L2 when it scales them
ROW_UNIT = 24  # a multiple of the tiles' heights
FEWEST_ROWS, MOST_ROWS = 2 * ROW_UNIT, 64 * ROW_UNIT
CYCLES_PER_OUTPUT = 0.2
# Skipping the padding takes a run for each tap and more, smaller tiles.
SHORTEST_SKIP, SMALLEST_SKIP_SHARE, MOST_SKIPPING_PIXELS = 64, 0.04, 4096
# Fewer columns, or fewer products beyond those that pay for a row's setup, do not repay the copy.
FEWEST_SPLIT_COLUMNS, FEWEST_SPLIT_PRODUCTS, SPLIT_SETUP_INPUTS = 48, 3072, 16
SHORTEST_SPLIT_ROW = 32
LONGEST_SPLIT_ROW = 1 << 17  # within the limit of isa/tiles.h, with padding
MOST_SPAN_PADDING = 1.125
UNSIGNED_ZERO_POINT = 16  # up to this, inputs are smaller as they are than as signed bytes
TILE_NAMES = {native.BYTES: "i8", native.WORDS: "i16", native.SMALL_BYTES: "small_i8"}
MASK_BITS = 32  # of zero_runs in isa/tiles.h


def _merged_groups(weights: Weights, groups: int, lanes: int) -> Source:
    """Join groups too narrow for a vector into block-diagonal ones. Each tap is a run."""
    columns, (_, taps, inputs) = len(weights) // groups, weights.shape
    joined = max(n for n in range(1, max(lanes // columns, 1) + 1) if groups % n == 0)

    def read(first: int, last: int) -> Array:
        piece, channels = weights.read(first, last), np.arange(first, last)
        merged = np.zeros((len(piece), taps, joined, inputs), piece.dtype)
        merged[channels - first, :, channels // columns % joined] = piece
        return merged

    shape = (groups // joined, joined * columns, taps, joined * inputs)
    return Source(shape, read if joined > 1 else weights.read)


def _is_channel_slice(x: View) -> bool:
    """Whether `x` is a good share of the channels of a contiguous tensor."""
    pixels = x.reshaped((math.prod(x.shape[:-1]), x.shape[-1]))
    if pixels is None or pixels.strides[1] != 1:
        return False
    return x.shape[-1] <= pixels.strides[0] <= 4 * x.shape[-1]


def tap_offsets(grid: Shape, dilation: Shape, strides: Shape) -> list[int]:
    offsets = [0]
    for size, step, stride in zip(grid, dilation, strides, strict=False):
        offsets = [offset + tap * step * stride for offset in offsets for tap in range(size)]
    return offsets


def _patch_offsets(runs: list[int], run: Array, element: Array) -> Array:
    return np.asarray(np.take(runs, run) + element)


@functools.lru_cache(64)  # the layers of a network share a few sizes
def _padding_taps(
    geometry: Geometry, sizes: Shape, padding: Pairs, pixels: Shape
) -> tuple[tuple[int, int], Array, Array]:
    """Return bit masks of the taps that read padding, and which mask each pixel has.

    Before them come the number of masks, and whether skipping those taps pays.
    """
    taps, masks = math.prod(geometry.kernel), np.zeros(pixels, np.int64)
    for axis, tap in enumerate(np.indices(geometry.kernel).reshape(len(pixels), -1)):
        pixel = np.indices(pixels, sparse=True)[axis][..., None]
        read = pixel * geometry.stride[axis] + tap * geometry.dilation[axis] - padding[axis][0]
        outside = ((read < 0) | (read >= sizes[axis])) @ (1 << np.arange(taps))
        masks = np.where(masks, masks, outside)  # a corner alone would not fill a tile
    kinds, pixel_kinds = np.unique(masks.ravel(), return_inverse=True)
    pays = np.bitwise_count(masks).mean() >= SMALLEST_SKIP_SHARE * taps
    return (len(kinds), int(pays and len(kinds) <= native.MAX_PIXEL_KINDS)), kinds, pixel_kinds


def skipped_taps(
    geometry: Geometry, x: View, padding: Pairs, result: View
) -> tuple[Any, ...] | None:
    """Return the arguments of a step's `skip_zeros`, or None if skipping would not pay."""
    pixels, inputs = result.shape[1:-1], x.shape[-1] // geometry.groups
    if math.prod(geometry.kernel) > MASK_BITS or inputs < SHORTEST_SKIP:
        return None
    if sum(n > 1 for n in geometry.kernel) < 2 and is_free(pixels):
        return None  # Only the ends of a line would gain, and each layer's limit would be a guard.
    if not sum(map(sum, padding)) or not 1 < math.prod(pixels) <= MOST_SKIPPING_PIXELS:
        return None
    found = derive(_padding_taps, geometry, x.shape[1:-1], padding, pixels)
    kinds, pays = derive_sizes(itemgetter(0), found)
    masks, pixel_kinds = (derive(itemgetter(index), found) for index in (1, 2))
    return (kinds, masks, math.prod(pixels), pixel_kinds) if pays else None


def pixel_nest(geometry: Geometry, x: View, result: View) -> tuple[Shape, list[Shape]]:
    """Return the loops over the result's pixels and the corners of their windows in padded `x`."""
    corners = x[(slice(None), *(slice(None, None, step) for step in geometry.stride))]
    pixels = (*(slice(size) for size in result.shape[:-1]), slice(1))
    return loop_nest(result[pixels], corners[pixels])


def block_rows(weight_bytes: int, pixel_bytes: int, pixels: int) -> int:
    budget = SMALL_BLOCK if weight_bytes <= SMALL_WEIGHTS else LARGE_BLOCK
    rows = min(max(budget // pixel_bytes, FEWEST_ROWS), MOST_ROWS)
    return least(round_up(rows, FEWEST_ROWS), pixels)


def _block_span(shape: Shape, strides: Shape, rows: int) -> int:
    """Return a bound on the distance between the first and the last of consecutive pixels."""
    span, inner, covered = 0, 1, 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        span += ceil_div(rows - 1, inner) * most(stride - covered, 0)
        inner, covered = inner * size, stride * size
    return span


def suits_small_inputs(isa: native.InstructionSet, weights: Weights, groups: int) -> bool:
    """Whether the tile for small inputs may pay, if its form for the zero point holds them."""
    inputs, tile = weights.shape[2], isa.gemm[native.SMALL_BYTES]
    if tile is None or groups > 1 or len(weights) < FEWEST_SPLIT_COLUMNS:
        return False
    fills_spans = round_up(inputs, tile.depth) <= MOST_SPAN_PADDING * inputs
    length = weights.shape[1] * inputs
    repays = (length - SPLIT_SETUP_INPUTS) * len(weights) >= FEWEST_SPLIT_PRODUCTS
    return fills_spans and repays and SHORTEST_SPLIT_ROW <= length <= LONGEST_SPLIT_ROW


def small_centre(weights: Weights, zero_point: int) -> int | None:
    """Return the centre at which that tile should take inputs, or None if it should not."""
    if zero_point <= UNSIGNED_ZERO_POINT:
        return 0 if weights.fit_bytes else None
    return zero_point if weights.high - weights.low <= 255 else None


def _span_limit(weights: Weights, is_signed: bool) -> int:
    """Return the `limit` of isa/tiles.h. Weights of 7 bits allow twice what those of 8 do."""
    if is_signed:
        return min(32767 // max(weights.high - weights.low, 1), 254)
    return 32768 // max(weights.high + 1, -weights.low, 2)


class Direct:
    def __init__(
        self, isa: native.InstructionSet, weights: Weights, geometry: Geometry, centre: int | None
    ) -> None:
        """Give a `centre` from `small_centre`, or None for the other tiles."""
        self.isa, self.geometry, self.sums = isa, geometry, weights.sums
        self.taps_per_output = math.prod(weights.shape[1:])
        source = _merged_groups(weights, geometry.groups, isa.gemm[1].lanes)
        groups, columns, taps, length = source.shape
        # Without groups or dilation, the pixels under a kernel row are one run of bytes.
        self.run_grid = geometry.kernel
        if groups == 1 and geometry.dilation[-1:] == (1,):
            self.run_grid, length = (*geometry.kernel[:-1], 1), length * geometry.kernel[-1]
            source = source._replace(shape=(1, columns, taps // geometry.kernel[-1], length))
        self.real_length, self.weight_offset = length, -weights.low if centre else 0
        if centre is not None and (tile := isa.gemm[native.SMALL_BYTES]):
            self.matrix = pack_matrix(source, native.SMALL_BYTES, tile)
            np.add(self.matrix.data, np.uint8(self.weight_offset), out=self.matrix.data)
            self.span_limit = _span_limit(weights, is_signed=centre > 0)
            self.centre, self.slack = centre, native.SPLIT_SLACK
        else:
            self.matrix = pack_fastest(isa, source, weights.low, weights.high)
            self.centre, self.slack = self.matrix.tile.centre, self.matrix.run_length - length
        self.rectifies = self.matrix.tile.rectifies
        self.last_group_start = (groups - 1) * length

    def centred_at(self, centre: int) -> "Direct":
        other = copy.copy(self)
        other.centre = centre
        return other

    def cycles(self, result: View) -> float:
        compute = math.prod(result.shape[:-1]) * self.matrix.cycles_per_row
        return (
            most(compute, self.matrix.data.size / BYTES_PER_CYCLE) + result.size * CYCLES_PER_OUTPUT
        )

    def _readable(self, schedule: Schedule, x: View, padding: Pairs) -> View:
        """Return the padded input with pixels in rising order and every run contiguous."""
        x = schedule.pad(x, ((0, 0), *padding, (0, 0)), x.unsigned_zero_point)
        if not (self.run_grid == self.geometry.kernel and _is_channel_slice(x)):
            x = schedule.contiguous(x)
        return schedule.with_slack(x, self.slack)

    def _skipped_taps(self, x: View, padding: Pairs, result: View) -> tuple[Any, ...] | None:
        """Only padding that equals the tile's centre adds nothing to a sum."""
        inputs, tile = x.shape[-1] // self.geometry.groups, self.matrix.tile
        if x.unsigned_zero_point != self.centre or inputs % (tile.depth << tile.joins_groups):
            return None
        return skipped_taps(self.geometry, x, padding, result)

    def _set_runs(self, step: native.ConvolutionStep, x: View, by_tap: bool) -> int:
        """Say what a pixel reads, and return how many bytes that spans."""
        matrix, kernel, dilation = self.matrix, self.geometry.kernel, self.geometry.dilation
        runs = tap_offsets(self.run_grid, dilation, x.strides[1:])
        patch_offsets = None
        if matrix.patch_groups is not None:
            run, element = np.divmod(matrix.patch_groups * matrix.tile.depth, matrix.run_length)
            patch_offsets = derive(_patch_offsets, runs, run, element)
        reach: int = runs[-1] + self.last_group_start + matrix.run_length
        run_bytes = matrix.itemsize * matrix.run_length
        if by_tap:  # the same bytes in shorter runs, so that a tile can skip each by itself
            run_bytes = run_bytes * len(runs) // math.prod(kernel)
            runs = tap_offsets(kernel, dilation, x.strides[1:])
        runs = [matrix.itemsize * offset for offset in runs]
        step.set_runs(runs, run_bytes, matrix.patch_starts, patch_offsets, reach)
        if matrix.element == native.SMALL_BYTES:
            real_bytes = min(self.real_length, run_bytes)
            step.split_at(self.centre, self.weight_offset, self.span_limit, real_bytes)
        return reach

    def emit(
        self,
        schedule: Schedule,
        x: View,
        padding: Pairs,
        result: View,
        parameters: Requantization,
        ranges: tuple[View, ...] = (),
    ) -> native.ConvolutionStep:
        """With `ranges`, the step is a DynamicStep, which the caller goes on to set up."""
        matrix, skipped = self.matrix, self._skipped_taps(x, padding, result)
        x = self._readable(schedule, x, padding)
        shape, strides = pixel_nest(self.geometry, x, result)
        copied = self.taps_per_output if matrix.element == native.SMALL_BYTES else x.shape[-1]
        rows = block_rows(matrix.data.size, matrix.itemsize * copied, math.prod(shape))
        if ranges:
            rows = least(rows, round_up(ceil_div(BLOCK_OF_SUMS, 4 * len(self.sums)), FEWEST_ROWS))
        cycles = self.cycles(result)
        costs = (cycles, matrix.data.size / BYTES_PER_CYCLE, 2 * x.size / BYTES_PER_CYCLE)
        tile = matrix.tile
        parameters = with_spare_lanes(parameters, tile.lanes)
        step = (native.DynamicStep if ranges else native.ConvolutionStep)(
            self.isa, matrix, parameters, shape, strides, (rows, ROW_UNIT), costs
        )
        reach = self._set_runs(step, x, by_tap=skipped is not None)
        step.set_blocks(rows, _block_span(shape, strides[1], rows) + reach)
        if skipped is not None:
            step.skip_zeros(*skipped)
        schedule.emit(
            step,
            f"gemm_{TILE_NAMES[matrix.element]}_{tile.rows}x{tile.columns}_{self.isa.name}",
            result,
            x,
            *ranges,
            cycles=cycles,
            multiply_adds=result.size * self.taps_per_output,
            takes_followers=True,
        )
        return step
