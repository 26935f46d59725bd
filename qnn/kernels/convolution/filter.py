"""Filter: a layer's weights, and the choice of algorithm."""

import math

import numpy as np

from qnn.arrays import Array
from qnn.kernels.convolution.bounds import INT32_LIMIT, within_int32
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.depthwise.depthwise import Depthwise
from qnn.kernels.matrix.direct import Direct, suits_small_inputs
from qnn.kernels.winograd import winograd
from qnn.ops.arguments import Pairs
from qnn.ops.requantization import OutputRange, Requantization
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT32, View, dense_strides
from qnn.tensor import QTensor

TAPS_PER_PART = 32768  # 255 * 255 * 32768 fits int32
SMALL_ZERO_POINT = 16  # activations gather around their zero point
UNCLAMPED = OutputRange(0, 0, 255)


class Filter:
    def __init__(self, weight: QTensor, geometry: Geometry) -> None:
        """Pack an immutable weight of shape (out, *kernel, in / groups)."""
        self.isa, self.weight, self.geometry = settings.active, weight, geometry
        # Threads that race to pack a layout each pack it: a fork could leave a lock held.
        self._direct: dict[bool, list[tuple[Direct, Array]]] = {}  # by whether inputs are small
        self._winograd: winograd.Winograd | None = None
        self._winograd_untried = geometry == winograd.GEOMETRY
        self._depthwise: Depthwise | None = None

        weights = self._centred()
        self.sums, magnitudes = native.weight_sums(weights.reshape(len(weights), -1))
        self.largest_sums = 255 * magnitudes
        self._suits_small = suits_small_inputs(self.isa, weights, geometry.groups)
        if geometry.groups > 1 and weight.shape[-1] == 1:
            self._depthwise = Depthwise(self.isa, weights, geometry)
        else:
            self._direct[self._suits_small] = self._pack_direct(weights, self._suits_small)

    def _centred(self) -> Array:
        """Return contiguous (out, taps, in / groups) less the zero points, as int8 or int16."""
        values = self.weight.values
        values = values.reshape(len(values), -1, values.shape[-1])
        if values.dtype == np.int8 and not np.any(self.weight.zero_point):
            return np.ascontiguousarray(values)
        return native.centre_weights(values, np.full(len(values), self.weight.zero_point, np.int16))

    def _pack_direct(self, weights: Array, small: bool) -> list[tuple[Direct, Array]]:
        """Return parts whose sums fit int32, with their weights' sums. Real layers have one."""
        if self.largest_sums.max() <= INT32_LIMIT:
            return [(Direct(self.isa, weights, self.geometry, small), self.sums)]
        part = np.arange(weights[0].size).reshape(weights.shape[1:]) // TAPS_PER_PART
        parts = (weights * (part == index) for index in range(part.max() + 1))
        return [(Direct(self.isa, each, self.geometry, small), each.sum((1, 2))) for each in parts]

    def _direct_parts(self, x: View) -> list[tuple[Direct, Array]]:
        small = self._suits_small and x.unsigned_zero_point <= SMALL_ZERO_POINT
        if small not in self._direct:
            self._direct[small] = self._pack_direct(self._centred(), small)
        return self._direct[small]

    def _fastest(
        self, schedule: Schedule, x: View, result: View
    ) -> Direct | Depthwise | winograd.Winograd:
        if self._depthwise is not None:
            return self._depthwise
        ((direct, _),) = self._direct_parts(x)
        if self.geometry != winograd.GEOMETRY:
            return direct
        if winograd.estimate(self.isa, self.weight.shape[-1], result)[0] >= direct.cycles(result):
            return direct
        if self._winograd_untried:
            self._winograd = winograd.pack(self.isa, self._centred())
            self._winograd_untried = False
        return self._winograd or direct

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        """Fill `result`, which is 8-bit, float32, or int32 for the bare sums, from unsigned `x`."""
        if not result.size:
            return
        narrow = within_int32(parameters, self.largest_sums)
        if narrow is None:
            self._emit_wide(schedule, x, padding, result, parameters)
            return
        algorithm = self._fastest(schedule, x, result)
        # A tile multiplies `x - centre`, so the bias makes up for the zero point. Sums wrap on the
        # way, but they end inside int32.
        start = narrow.bias + (algorithm.centre - x.unsigned_zero_point) * self.sums
        dense = isinstance(algorithm, Direct) or result.is_dense()
        target = result if dense else schedule.new_like(result, result.shape)
        algorithm.emit(schedule, x, padding, target, narrow._replace(bias=start.astype(np.int32)))
        if not dense:
            schedule.copy_into(result, target)

    def _emit_wide(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        """Store int32 sums, and finish them in a step of their own."""
        parts = self._direct_parts(x)
        if result.dtype == INT32 and len(parts) > 1:
            raise ValueError("the sums of this weight can exceed int32, the dtype of the output")
        sums = result if result.dtype == INT32 else schedule.new((len(parts), *result.shape), INT32)
        for index, (part, weight_sums) in enumerate(parts):
            start = ((part.centre - x.unsigned_zero_point) * weight_sums).astype(np.int32)
            own = sums if sums is result else sums[(slice(index, index + 1),)]
            target = schedule.reshape(own, result.shape)
            part.emit(schedule, x, padding, target, Requantization(start, None, UNCLAMPED))
        if sums is result:
            return
        target = result if result.is_dense() else schedule.new_like(result, result.shape)
        step = native.RescaleStep(self.isa, parameters, len(parts), sums.strides[0])
        shape = (math.prod(result.shape[:-1]), result.shape[-1])
        step.loop_over(
            shape, [dense_strides(shape, view.dtype.itemsize) for view in (target, sums)]
        )
        kernel = "rescale_float" if result.dtype == FLOAT32 else "rescale_wide"
        schedule.emit(step, kernel, target, sums, cycles=3 * result.size)
        if target is not result:
            schedule.copy_into(result, target)
