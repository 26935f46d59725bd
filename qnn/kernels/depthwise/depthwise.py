"""Depthwise convolution over flat rows, as isa/tiles.h describes it."""

import itertools
import math

import numpy as np

from qnn.arrays import Array, DType, Pairs, Shape, ceil_div, round_up
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.kernels.matrix.packing import pad_axis
from qnn.runtime import native
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, dense_strides

SHARING_HEIGHTS, SHARING_STRIDES = (3, 5), (1, 2)  # the tiles in which output rows share loads
BAND_ROWS = 14  # each band starts the tile anew, but a tall one pushes its own lines out of L1
OPERATIONS_PER_GROUP, OPERATIONS_PER_OUTPUT = 2, 4  # for each vector of sums; two run in a cycle


def in_three_dimensions(values: Shape, missing: int = 1) -> Shape:
    return (missing,) * (3 - len(values)) + values


def with_repeated_channels(schedule: Schedule, x: View, channels: int) -> View:
    """A depth multiplier repeats each input channel."""
    if x.shape[-1] == channels:
        return x
    repeated = schedule.reshape(x, (*x.shape, 1)).broadcast_to((*x.shape, channels // x.shape[-1]))
    return schedule.reshape(repeated, (*x.shape[:-1], channels))


def _period(channels: int, width: int) -> int:
    """Return the bytes of the fewest whole pixels that leave at most 1/8 of the lanes idle."""
    lengths = itertools.count(channels, channels)
    return next(length for length in lengths if 8 * length >= 7 * round_up(length, width))


class Depthwise:
    def __init__(self, isa: native.InstructionSet, weights: Array, geometry: Geometry) -> None:
        """Pack centred weights of shape (channels, taps, 1)."""
        self.isa, self.channels = isa, len(weights)
        kernel, stride, dilation = (
            in_three_dimensions(sizes)
            for sizes in (geometry.kernel, geometry.stride, geometry.dilation)
        )
        self.geometry = Geometry(kernel, stride, dilation)
        byte_tile, self.tile = isa.depthwise
        self.element = native.WORDS
        if byte_tile is not None and weights.min() >= -128 and weights.max() <= 127:
            self.tile, self.element = byte_tile, native.BYTES
        self.centre, self.rectifies = self.tile.centre, self.tile.rectifies

        # Taps are (plane, row, column); the tile walks `height` rows of each by itself.
        self.height, self.stride = kernel[1], stride[1]
        shares = self.height in SHARING_HEIGHTS and self.stride in SHARING_STRIDES
        if not shares or kernel[2] == 1 or min(self.stride, dilation[1]) > 1:
            self.height = self.stride = 1
        listed = np.indices((kernel[0], kernel[1] // self.height, kernel[2])).reshape(3, -1)
        self.tap_count = listed.shape[1]
        # The last tap is repeated, with weights of 0, to fill the last group.
        self.taps = np.pad(listed, [(0, 0), (0, -listed.shape[1] % self.tile.depth)], "edge")

        # A vector can span pixels only where neighbouring outputs read neighbouring inputs. With
        # few channels that is worth a copy that sorts the columns by their remainder.
        width = self.tile.width
        self.sorts_columns = stride[2] > 1 and 2 * self.channels <= width
        flat = stride[2] == 1 or self.sorts_columns
        self.period = _period(self.channels, width) if flat else self.channels
        # The channel of each lane, in the order in which the tile's interleaving leaves them.
        lanes = np.arange(round_up(self.period, width)).reshape(
            -1, self.tile.lanes // 4, width // self.tile.lanes, 4
        )
        self.lane_channels = lanes.swapaxes(1, 2).ravel() % self.channels
        self.data = self._pack(weights)
        upside_down = weights.reshape(self.channels, *kernel)[:, :, ::-1]
        self.flipped_data = self._pack(upside_down) if self.height > 1 else None

    def _pack(self, weights: Array) -> Array:
        dtype: DType = np.dtype(np.int8 if self.element == native.BYTES else np.int16)
        planes, depth = self.geometry.kernel[0], self.tile.depth
        by_row = weights.reshape(self.channels, planes, self.height, -1).swapaxes(1, 2)
        by_row = pad_axis(by_row.reshape(self.channels, self.height, -1), 2, depth)
        shape = (-1, self.tile.width, self.height, by_row.shape[2] // depth, depth)
        blocks = by_row[self.lane_channels].reshape(shape).transpose(0, 3, 2, 1, 4)
        data = aligned_memory(blocks.size * dtype.itemsize)
        data.view(dtype).reshape(blocks.shape)[...] = blocks
        return data

    def _readable(self, schedule: Schedule, x: View, padding: Pairs) -> View:
        """Return contiguous (image, plane, row, column, channel), padded where the tile cannot."""
        x = with_repeated_channels(schedule, x, self.channels)
        x = schedule.reshape(x, (x.shape[0], *in_three_dimensions(x.shape[1:-1]), self.channels))
        rows = padding[1] if self.height == 1 else (0, 0)
        return schedule.pad(x, ((0, 0), padding[0], rows, (0, 0), (0, 0)), x.unsigned_zero_point)

    def _sorted_columns(
        self, schedule: Schedule, x: View, columns: list[int]
    ) -> tuple[View, list[int]]:
        """Copy the columns of each remainder together; return where those of `columns` went."""
        stride = self.geometry.stride[2]
        remainders = sorted({column % stride for column in columns})
        length = ceil_div(x.shape[3], stride)
        result = schedule.new_like(x, (*x.shape[:3], len(remainders) * length, self.channels))
        for index, remainder in enumerate(remainders):
            source = x[:, :, :, remainder::stride]
            start = index * length
            schedule.copy_into(result[:, :, :, start : start + source.shape[3]], source)
        return result, [remainders.index(c % stride) * length + c // stride for c in columns]

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        stride, dilation, channels = self.geometry.stride, self.geometry.dilation, self.channels
        padding = ((0, 0),) * (3 - len(padding)) + padding
        x = self._readable(schedule, x, padding)
        outputs = in_three_dimensions(result.shape[1:-1])
        planes, rows, columns = (self.taps * np.array(dilation)[:, None]).tolist()
        columns = [column - padding[2][0] for column in columns]
        # For each tap, the bytes of an output row, from and to, that read a real column.
        inside = [
            [-(edge // stride[2]) * channels for edge in (c, c - x.shape[3])] for c in columns
        ]
        input_period = self.period * (1 if self.sorts_columns else stride[2])
        if self.sorts_columns:
            x, columns = self._sorted_columns(schedule, x, columns)
        overhang = (sum(padding[2]) + stride[2]) * channels + self.tile.width
        x = schedule.with_slack(schedule.contiguous(x), overhang)
        image_pitch, plane_pitch, pitch, *_ = dense_strides(x.shape, 1)
        taps = [
            (plane * plane_pitch + row * pitch + column * channels, *bounds)
            for plane, row, column, bounds in zip(planes, rows, columns, inside, strict=True)
        ]

        bias, multiplier = (each[self.lane_channels] for each in parameters[:2])
        parameters = parameters._replace(bias=bias, multiplier=multiplier)
        length = outputs[2] * channels
        row_bytes = length * result.dtype.itemsize
        step = native.DepthwiseStep(
            self.isa, self, parameters, taps, length, input_period, x.unsigned_zero_point
        )
        if self.height == 1:
            step.set_rows(outputs[1], pitch * stride[1], row_bytes, 0, 1, BAND_ROWS)
        else:
            step.set_rows(
                x.shape[2], pitch, row_bytes, padding[1][0], dilation[1], BAND_ROWS * dilation[1]
            )
        shape = (x.shape[0], *outputs[:2])
        step.loop_over(
            shape, [dense_strides(shape, row_bytes), (image_pitch, plane_pitch * stride[0], 0)]
        )
        groups = len(taps) // self.tile.depth * self.height
        operations = groups * OPERATIONS_PER_GROUP + OPERATIONS_PER_OUTPUT
        schedule.emit(
            step,
            f"depthwise_i{16 if self.element == native.WORDS else 8}_{self.isa.name}",
            result,
            x,
            cycles=result.size / self.tile.lanes * operations / 2,
            multiply_adds=result.size * math.prod(self.geometry.kernel),
            takes_followers=True,
        )
