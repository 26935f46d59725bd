"""Weights in the panel layout of the matrix tile, which isa/tiles.h describes."""

from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, round_up
from qnn.ops.requantization import Requantization
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory

NO_PATCHES = np.empty(0, np.int8)


def pad_axis(array: Array, axis: int, unit: int) -> Array:
    """Append zeros along an axis, up to a multiple of `unit`."""
    size = array.shape[axis]
    if size % unit == 0:
        return array
    shape = (*array.shape[:axis], round_up(size, unit), *array.shape[axis + 1 :])
    padded = np.zeros(shape, array.dtype)
    padded[(slice(None),) * axis + (slice(size),)] = array
    return padded


def with_spare_lanes(parameters: Requantization, spare: int) -> Requantization:
    """Tiles load biases and multipliers in whole vectors, so the last channel needs followers."""

    def extended(array: Array) -> Array:
        return np.concatenate([array, np.zeros(spare, array.dtype)])

    multiplier = None if parameters.multiplier is None else extended(parameters.multiplier)
    return Requantization(extended(parameters.bias), multiplier, parameters.range)


def panel_starts(columns: int, tile: "native.GemmTile") -> list[tuple[int, int]]:
    """Return the first column and the number of columns of each panel."""
    return [
        (first, min(tile.columns, columns - first)) for first in range(0, columns, tile.columns)
    ]


class PackedMatrix(NamedTuple):
    element: int
    tile: "native.GemmTile"
    data: Array
    panels: Array
    run_length: int
    """Elements in a run, rounded up to whole groups."""
    patch_starts: Array | None = None
    patch_groups: Array | None = None
    """The group of an input row that each patch multiplies."""

    @property
    def itemsize(self) -> int:
        """Of a weight, and of an input: a word tile reads a widened copy."""
        return 2 if self.element == native.WORDS else 1

    @property
    def cycles_per_row(self) -> float:
        return self.data.size // self.itemsize / self.tile.multiply_adds_per_cycle


def _peel_patches(rest: Array, tile: "native.GemmTile") -> tuple[Array, Array, Array]:
    """Return the vector, the group and the weights of the patches that add up to `rest`."""
    blocks = rest.reshape(-1, tile.lanes, rest.shape[-1] // tile.depth, tile.depth)
    words = blocks.view(f"u{2 * min(tile.depth, 4)}")  # fewer elements to search
    vector, group = np.nonzero(np.bitwise_or.reduce(words, axis=1).any(axis=-1))
    rest = np.ascontiguousarray(blocks[vector, :, group])
    layers = [(vector[:0], group[:0], rest[:0].astype(np.int8))]
    while len(rest):
        layers.append((vector, group, native.peel_bytes(rest, tile.pair_limit)))
        left = rest.any(axis=(1, 2))
        vector, group, rest = vector[left], group[left], rest[left]
    vector, group, weights = (np.concatenate(each) for each in zip(*layers, strict=True))
    order = np.argsort(vector, kind="stable")
    return vector[order], group[order], weights[order]


def _rows(weights: Array, tile: "native.GemmTile") -> tuple[Array, int]:
    """Return (group of channels, column, element) in whole vectors, and the length of a run."""
    padded = pad_axis(pad_axis(weights, 3, tile.depth), 1, tile.lanes)
    return np.ascontiguousarray(padded).reshape(*padded.shape[:2], -1), padded.shape[3]


def _lay_out(
    rows: Array, shape: tuple[int, ...], tile: "native.GemmTile", vectors: Array, patches: Array
) -> tuple[Array, Array, Array]:
    """Return the panels' bytes, their table, and the number of each vector's first patch."""
    starts = np.searchsorted(vectors, np.arange(len(rows) * rows.shape[1] // tile.lanes + 1))
    data, table, start = aligned_memory(rows.nbytes + patches.nbytes), [], 0
    for group in range(len(rows)):
        for first, count in panel_starts(shape[1], tile):
            block = rows[group, first : first + round_up(count, tile.lanes)]
            vector = (group * rows.shape[1] + first) // tile.lanes
            own = patches[starts[vector] : starts[vector + len(block) // tile.lanes]]
            middle, end = start + block.nbytes, start + block.nbytes + own.nbytes
            native.interleave(block, tile.depth * block.itemsize, data[start:middle])
            data[middle:end] = own.reshape(-1).view(np.uint8)
            channel = group * shape[1] + first
            table.append((start, end - start, group * shape[3], channel, count, vector))
            start = end
    return data, np.array(table, np.intp), starts


def _as_bytes(rows: Array, tile: "native.GemmTile") -> tuple[Array, Array, Array, Array]:
    """Return the int8 rows that a byte tile can take, and the patches that make up the rest."""
    if rows.dtype == np.int8 and not (tile.pair_limit or tile.joins_groups):
        return rows, NO_PATCHES, NO_PATCHES, NO_PATCHES
    rest = rows.astype(np.int16)
    rows = native.peel_bytes(rest, tile.pair_limit)
    if tile.joins_groups:
        lowest = rows == -128
        second = lowest[..., tile.depth :] & lowest[..., : -tile.depth]
        rows[..., tile.depth :] += second
        rest[..., tile.depth :] -= second
    return rows, *_peel_patches(rest, tile)


def pack_for_small_inputs(isa: native.InstructionSet, weights: Array) -> PackedMatrix:
    """Pack weights that fit int8, shaped as for `pack_matrix`, whose runs are whole spans."""
    tile = isa.gemm[native.SMALL_BYTES]
    assert tile is not None
    rows, run_length = _rows(weights.astype(np.int8, copy=False), tile)
    data, panels, _ = _lay_out(rows, weights.shape, tile, NO_PATCHES, NO_PATCHES)
    return PackedMatrix(native.SMALL_BYTES, tile, data, panels, run_length)


def pack_matrix(isa: native.InstructionSet, weights: Array) -> PackedMatrix:
    """Pack int8 or int16 weights of shape (group of channels, column, run, element).

    Bytes are chosen unless their patches would make them slower than words.
    """
    byte_tile, word_tile, _ = isa.gemm
    if byte_tile is not None:
        rows, run_length = _rows(weights, byte_tile)
        rows, vector, group, patches = _as_bytes(rows, byte_tile)
        byte_cycles = (rows.size + patches.size) / byte_tile.multiply_adds_per_cycle
        word_count = rows.size // run_length * round_up(weights.shape[3], word_tile.depth)
        if byte_cycles <= word_count / word_tile.multiply_adds_per_cycle:
            data, panels, starts = _lay_out(rows, weights.shape, byte_tile, vector, patches)
            patch_tables = (starts, group) if len(group) else ()
            return PackedMatrix(native.BYTES, byte_tile, data, panels, run_length, *patch_tables)
    rows, run_length = _rows(weights.astype(np.int16, copy=False), word_tile)
    data, panels, _ = _lay_out(rows, weights.shape, word_tile, NO_PATCHES, NO_PATCHES)
    return PackedMatrix(native.WORDS, word_tile, data, panels, run_length)
