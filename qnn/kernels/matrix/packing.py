"""Weights in the panel layout of the matrix tile, which isa/tiles.h describes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qnn.arrays import Array, Shape, ceil_div, round_up
from qnn.kernels.convolution.requantization import Requantization
from qnn.kernels.convolution.weights import PIECE
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory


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

    bias, multiplier = extended(parameters.bias), extended(parameters.multiplier)
    return parameters._replace(bias=bias, multiplier=multiplier)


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


class Source(NamedTuple):
    """Weights to pack, of `shape` (group of channels, column, run, element)."""

    shape: Shape
    read: Callable[[int, int], Array]
    """Returns the channels of a range, counted through all groups, as (channel, run, element)."""


class _Patches(NamedTuple):
    vectors: Array
    groups: Array
    weights: Array


def _pieces(source: Source, tile: "native.GemmTile") -> Iterator[tuple[int, int, int, Array]]:
    """Yield whole groups, or whole panels of one group, padded to whole vectors and tile groups.

    Each is its first group, first column, number of columns, and (group, column, element).
    """
    groups, columns, runs, length = source.shape
    channels = round_up(max(PIECE // (runs * length), native.CENTRED_TOGETHER), tile.columns)
    together = max(channels // columns, 1)
    for group in range(0, groups, together):
        for first in range(0, columns, channels):
            count, start = min(channels, columns - first), group * columns + first
            piece = source.read(start, start + min(together, groups - group) * count)
            piece = piece.reshape(-1, count, runs, length)
            piece = pad_axis(pad_axis(piece, 3, tile.depth), 1, tile.lanes)
            yield group, first, count, piece.reshape(*piece.shape[:2], -1)


def _peel_bytes(rest: Array) -> Array:
    """Return as much of an int16 array as int8 holds, and leave the rest in place."""
    peeled: Array = rest.clip(-128, 127).astype(np.int8)
    rest -= peeled
    return peeled


def _as_bytes(rows: Array, tile: "native.GemmTile") -> tuple[Array, _Patches]:
    """Return the int8 rows that a byte tile can take, and the patches that make up the rest."""
    rest = rows.astype(np.int16)
    rows = _peel_bytes(rest)
    if tile.joins_groups:
        lowest = rows == -128
        second = lowest[..., tile.depth :] & lowest[..., : -tile.depth]
        rows[..., tile.depth :] += second
        rest[..., tile.depth :] -= second
    blocks = rest.reshape(-1, tile.lanes, rest.shape[-1] // tile.depth, tile.depth)
    words = blocks.view(f"u{2 * min(tile.depth, 4)}")  # fewer elements to search
    vector, group = np.nonzero(np.bitwise_or.reduce(words, axis=1).any(axis=-1))
    rest = np.ascontiguousarray(blocks[vector, :, group])
    layers = [(vector[:0], group[:0], rest[:0].astype(np.int8))]
    while len(rest):
        layers.append((vector, group, _peel_bytes(rest)))
        left = rest.any(axis=(1, 2))
        vector, group, rest = vector[left], group[left], rest[left]
    vector, group, weights = (np.concatenate(each) for each in zip(*layers, strict=True))
    order = np.argsort(vector, kind="stable")
    return rows, _Patches(vector[order], group[order], weights[order])


def _join_groups(panel: Array, runs: int, columns: int, depth: int) -> None:
    """Put each two groups of a column side by side. A run may have one left over."""
    groups = panel.view(f"u{depth}").reshape(runs, -1, columns)
    joined = groups[:, : groups.shape[1] // 2 * 2]
    joined[...] = joined.reshape(runs, -1, 2, columns).swapaxes(2, 3).reshape(joined.shape).copy()


def padded_size(shape: Shape, tile: "native.GemmTile") -> int:
    """Return the weights in the panels of a source of this shape, without patches."""
    groups, columns, runs, length = shape
    return groups * round_up(columns, tile.lanes) * runs * round_up(length, tile.depth)


def count_patches(source: Source, tile: "native.GemmTile") -> int:
    return sum(len(_as_bytes(rows, tile)[1].groups) for *_, rows in _pieces(source, tile))


def pack_matrix(
    source: Source, element: int, tile: "native.GemmTile", patch_count: int = 0
) -> PackedMatrix:
    """Without patches, weights that do not fit the tile's element wrap."""
    dtype = np.dtype(np.int16 if element == native.WORDS else np.int8)
    size = padded_size(source.shape, tile) + patch_count * tile.lanes * tile.depth
    data, table, start, vector = aligned_memory(size * dtype.itemsize), [], 0, 0
    patch_starts = np.zeros(source.shape[0] * ceil_div(source.shape[1], tile.lanes) + 1, np.intp)
    patch_groups = np.empty(patch_count, np.int32)
    group_bytes = 4 if element == native.SMALL_BYTES else tile.depth * dtype.itemsize
    for first_group, first_column, columns, rows in _pieces(source, tile):
        if patch_count:
            rows, patches = _as_bytes(rows, tile)
            vectors, done = len(rows) * rows.shape[1] // tile.lanes, patch_starts[vector]
            starts = np.searchsorted(patches.vectors, np.arange(vectors + 1))
            patch_starts[vector : vector + vectors + 1] = done + starts
            patch_groups[done : done + starts[-1]] = patches.groups
        for group, own in enumerate(np.ascontiguousarray(rows, dtype), first_group):
            for first, count in panel_starts(columns, tile):
                block = own[first : first + round_up(count, tile.lanes)]
                end, next_vector = start + block.nbytes, vector + len(block) // tile.lanes
                native.interleave(block, group_bytes, data[start:end])
                if tile.joins_groups:
                    _join_groups(data[start:end], source.shape[2], len(block), tile.depth)
                if patch_count:
                    tail = patches.weights[slice(*patch_starts[[vector, next_vector]] - done)]
                    data[end : end + tail.size] = tail.reshape(-1).view(np.uint8)
                    end += tail.size
                channel = group * source.shape[1] + first_column + first
                table.append((start, end - start, group * source.shape[3], channel, count, vector))
                start, vector = end, next_vector
    patch_tables = (patch_starts, patch_groups) if patch_count else ()
    run_length = round_up(source.shape[3], tile.depth)
    return PackedMatrix(element, tile, data, np.array(table, np.intp), run_length, *patch_tables)


def pack_fastest(isa: native.InstructionSet, source: Source, low: int, high: int) -> PackedMatrix:
    """Pack weights from `low` to `high` as bytes, unless patches make those slower than words."""
    byte_tile, word_tile = isa.gemm[:2]
    if byte_tile is not None:
        plain = low >= -128 + byte_tile.joins_groups and high <= 127
        patches = 0 if plain else count_patches(source, byte_tile)
        size = padded_size(source.shape, byte_tile) + patches * byte_tile.lanes * byte_tile.depth
        word_cycles = padded_size(source.shape, word_tile) / word_tile.multiply_adds_per_cycle
        if size / byte_tile.multiply_adds_per_cycle <= word_cycles:
            return pack_matrix(source, native.BYTES, byte_tile, patches)
    return pack_matrix(source, native.WORDS, word_tile)
