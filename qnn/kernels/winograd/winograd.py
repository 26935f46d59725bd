"""Exact Winograd F(4x4, 3x3): a quarter of the multiplications, on weights eight times larger."""

import math

import numpy as np

from qnn.arrays import Array, Pairs, ceil_div, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.kernels.convolution.weights import Weights
from qnn.kernels.matrix.packing import PackedMatrix, pad_axis, panel_starts, with_spare_lanes
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import least, most
from qnn.runtime.view import View

GEOMETRY = Geometry(kernel=(3, 3), stride=(1, 1), dilation=(1, 1))
POINTS = 36
CENTRE = 128
SUM_LIMIT = 1 << 25  # winograd/transforms.h derives it
INT16_LIMIT = 32767
WEIGHT_GAIN, INPUT_GAIN = 144, 100  # the most by which the transforms multiply a magnitude
SHORTEST_PAIRING = 48  # input channels; with fewer, the correction costs what pairing saves
PAIRED_TIME = 0.8  # measured with VNNI on Zen 4, where the instruction count promises 2/3
TILE_UNIT = 4
# A block's transformed inputs and sums should stay in L2. Weights that do not fit beside them
# are read again for each block, which makes larger blocks the lesser evil.
CACHED_WEIGHTS, SMALL_BLOCK, LARGE_BLOCK = 512 << 10, 256 << 10, 512 << 10
FEWEST_TILES = 16
# Cycles, measured on Zen 4: to transform one channel of a tile in and out, and to start
# and end a tile's row at one point.
INPUT_CYCLES, OUTPUT_CYCLES, ROW_CYCLES = 5, 13, 4
# Bytes a cycle for weights that stay in L3, and for those that push other layers' out of it.
NEAR_WEIGHTS, NEAR_RATE, FAR_RATE = 2 << 20, 16, 5


def tile_grid(result: View) -> tuple[int, int, int]:
    return result.shape[0], ceil_div(result.shape[1], 4), ceil_div(result.shape[2], 4)


def _block_tiles(tile: "native.GemmTile", inputs: int, outputs: int) -> int:
    budget = SMALL_BLOCK if 2 * POINTS * inputs * outputs <= CACHED_WEIGHTS else LARGE_BLOCK
    tiles = budget // (POINTS * (2 * inputs + 4 * tile.columns))
    return round_up(max(tiles, FEWEST_TILES), TILE_UNIT)


def _pairs(tile: "native.GemmTile", inputs: int) -> bool:
    return tile.has_spare_adders and inputs >= SHORTEST_PAIRING


def estimate(isa: native.InstructionSet, inputs: int, result: View) -> tuple[float, float, float]:
    """Return the cycles of the whole layer, of reading the weights once, and of the inputs."""
    tile, tiles = isa.gemm[1], math.prod(tile_grid(result))
    outputs = round_up(result.shape[-1], tile.lanes)
    weights = POINTS * inputs * outputs
    multiplying = tiles * weights / tile.multiply_adds_per_cycle
    multiplying *= PAIRED_TIME if _pairs(tile, inputs) else 1
    multiplying += tiles * POINTS * ceil_div(outputs, tile.columns) * ROW_CYCLES
    reading = 2 * weights / (NEAR_RATE if 2 * weights <= NEAR_WEIGHTS else FAR_RATE)
    blocks = ceil_div(tiles, _block_tiles(tile, inputs, outputs))
    passes = 1 if 2 * weights <= CACHED_WEIGHTS else blocks
    input_cycles = tiles * round_up(inputs, native.WINOGRAD_CHANNELS) * INPUT_CYCLES
    output_cycles = tiles * outputs * OUTPUT_CYCLES
    # Prefetching hides most of the shorter of the two.
    shorter, longer = least(multiplying, passes * reading), most(multiplying, passes * reading)
    return longer + shorter / 3 + input_cycles + output_cycles, reading, input_cycles


def pack(isa: native.InstructionSet, weights: Weights) -> "Winograd | None":
    """Transform the weights, or return None if they break a bound."""
    largest = WEIGHT_GAIN * max(weights.high, -weights.low)
    if CENTRE * weights.magnitudes.max() >= SUM_LIMIT or largest > INT16_LIMIT:
        return None
    tile, table, start = isa.gemm[1], [], 0
    depth = round_up(weights.shape[2], tile.depth)
    data = aligned_memory(2 * POINTS * round_up(len(weights), tile.lanes) * depth)
    for first, count in panel_starts(len(weights), tile):
        block = pad_axis(weights.read(first, first + count), 2, tile.depth)
        block = pad_axis(block, 0, tile.lanes).astype(np.int16)
        taps, size = np.empty((9, block.size // 9), np.int16), block.nbytes // 9 * POINTS
        native.interleave(block, 2 * tile.depth, taps)
        native.winograd_weights(taps, data[start : start + size])
        table.append((start, size, 0, first, count, 0))
        start += size
    matrix = PackedMatrix(native.WORDS, tile, data, np.array(table, np.intp), depth)
    pairs = _pairs(tile, depth) and largest + INPUT_GAIN * CENTRE <= INT16_LIMIT
    return Winograd(isa, matrix, depth // tile.depth // 3 * pairs)


def _pair_products(matrix: PackedMatrix, groups: int) -> Array:
    """Return the biases of a tile that pairs the first `groups` of each panel with the next."""
    products = []
    for start, size, *_ in matrix.panels.tolist():
        panel = matrix.data[start : start + size].view(np.int16)
        panel = panel.reshape(POINTS, matrix.run_length // matrix.tile.depth, -1)
        first, second = panel[:, :groups], panel[:, groups : 2 * groups]
        products.append(np.einsum("pgw,pgw->pw", first, second, dtype=np.int32).ravel())
    return np.asarray(-np.concatenate(products).reshape(-1, matrix.tile.depth).sum(1, np.int32))


class Winograd:
    centre, rectifies = CENTRE, False

    def __init__(
        self, isa: native.InstructionSet, matrix: PackedMatrix, paired_groups: int
    ) -> None:
        self.isa, self.matrix = isa, matrix
        self.paired_words = paired_groups * matrix.tile.depth
        self.pair_products = _pair_products(matrix, paired_groups) if paired_groups else None

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        inputs, tile = x.shape[-1], self.matrix.tile
        read = round_up(self.matrix.run_length, native.WINOGRAD_CHANNELS)
        x = schedule.with_slack(schedule.contiguous(x), read - inputs)
        grid, costs = tile_grid(result), estimate(self.isa, inputs, result)
        tiles = least(_block_tiles(tile, inputs, result.shape[-1]), math.prod(grid))
        step = native.WinogradStep(
            self.isa,
            self.matrix,
            with_spare_lanes(parameters, tile.lanes),
            grid,
            [(view.strides[0], 4 * view.strides[1], 4 * view.strides[2]) for view in (result, x)],
            (tiles, TILE_UNIT),
            costs,
        )
        corner = tuple(before for before, _ in padding)
        border = np.full(read, x.unsigned_zero_point, np.uint8)
        image = (*x.shape[1:3], self.matrix.run_length)
        step.set_image(image, x.strides[1:3], corner, result.shape[1:3], border)
        step.set_blocks(tiles, 2 * read, 4 * tile.columns)
        shape = f"{tile.rows}x{tile.columns}"
        if self.pair_products is not None:
            shape = "paired"
            step.pair(self.paired_words, self.pair_products)
        schedule.emit(
            step,
            f"winograd_i16_{shape}_{self.isa.name}",
            result,
            x,
            cycles=costs[0],
            multiply_adds=result.size * 9 * inputs,
            takes_followers=True,
        )
