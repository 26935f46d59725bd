"""Filter: a layer's weights, and the choice of algorithm."""

import math

import numpy as np

from qnn.arrays import Pairs
from qnn.kernels.convolution.bounds import INT32_LIMIT, rectified, within_int32
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.convolution.requantization import Requantization
from qnn.kernels.convolution.weights import Weights
from qnn.kernels.depthwise.depthwise import Depthwise
from qnn.kernels.matrix.direct import Direct, small_centre, suits_small_inputs
from qnn.kernels.winograd import winograd
from qnn.runtime import native, settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import INT32, View, dense_strides
from qnn.tensor import QTensor

TAPS_PER_PART = 32768  # 255 * 255 * 32768 fits int32


class Filter:
    def __init__(self, weight: QTensor, geometry: Geometry) -> None:
        """Take an immutable weight of shape (out, *kernel, in / groups).

        A layout that every call needs is packed now, and any other when a shape first asks for it.
        """
        self.isa, self.weight, self.geometry = settings.active, weight, geometry
        self.weights = weights = Weights(self.isa, weight)
        self.largest_sums = 255 * weights.magnitudes
        # Threads that race to pack a layout each pack it: a fork could leave a lock held.
        self._direct: dict[int | None, list[Direct]] = {}  # by the centre of small inputs
        self._winograd: winograd.Winograd | None = None
        self._winograd_untried = geometry == winograd.GEOMETRY
        self._depthwise: Depthwise | None = None
        self._suits_small = suits_small_inputs(self.isa, weights, geometry.groups)
        if geometry.groups > 1 and weight.shape[-1] == 1:
            self._depthwise = Depthwise(self.isa, weights.read(0, len(weights)), geometry)
        elif not self._suits_small:
            self._direct[None] = self._pack_direct(None)

    def _pack_direct(self, centre: int | None) -> list[Direct]:
        """Return parts whose sums fit int32. Real layers have one."""
        parts = [self.weights]
        if self.largest_sums.max() > INT32_LIMIT:
            starts = range(0, math.prod(self.weight.shape[1:]), TAPS_PER_PART)
            parts = [Weights(self.isa, self.weight, slice(n, n + TAPS_PER_PART)) for n in starts]
        return [Direct(self.isa, part, self.geometry, centre) for part in parts]

    def _direct_parts(self, x: View) -> list[Direct]:
        centre = small_centre(self.weights, x.unsigned_zero_point) if self._suits_small else None
        if (parts := self._direct.get(centre)) is None:
            # One layout serves every signed centre.
            if centre and (signed := next(filter(None, list(self._direct)), None)):
                return [part.centred_at(centre) for part in self._direct[signed]]
            parts = self._direct[centre] = self._pack_direct(centre)
        return parts

    def _fastest(
        self, schedule: Schedule, x: View, result: View
    ) -> Direct | Depthwise | winograd.Winograd:
        if self._depthwise is not None:
            return self._depthwise
        (direct,) = self._direct_parts(x)
        if self.geometry != winograd.GEOMETRY:
            return direct
        if winograd.estimate(self.isa, self.weight.shape[-1], result)[0] >= direct.cycles(result):
            return direct
        if self._winograd_untried:
            self._winograd = winograd.pack(self.isa, self.weights)
            self._winograd_untried = False
        return self._winograd or direct

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, parameters: Requantization
    ) -> None:
        """Fill `result`, which is 8-bit, float32, or int32 for the bare sums, from unsigned `x`."""
        if not result.size:
            return
        narrow = None if result.dtype == INT32 else within_int32(parameters, self.largest_sums)
        if narrow is None:
            self._emit_wide(schedule, x, padding, result, parameters)
            return
        algorithm = self._fastest(schedule, x, result)
        if algorithm.rectifies:
            narrow = rectified(narrow, self.largest_sums)
        # A tile multiplies `x - centre`, so the bias makes up for the zero point. Sums wrap on the
        # way, but they end inside int32.
        start = narrow.bias + (algorithm.centre - x.unsigned_zero_point) * self.weights.sums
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
        for index, part in enumerate(parts):
            start = ((part.centre - x.unsigned_zero_point) * part.sums).astype(np.int32)
            own = sums if sums is result else sums[(slice(index, index + 1),)]
            target = schedule.reshape(own, result.shape)
            bare = parameters._replace(bias=start, result=native.TO_SUMS)
            part.emit(schedule, x, padding, target, bare)
        if sums is result:
            return
        target = result if result.is_dense() else schedule.new_like(result, result.shape)
        step = native.RescaleStep(self.isa, parameters, len(parts), sums.strides[0])
        shape = (math.prod(result.shape[:-1]), result.shape[-1])
        step.loop_over(
            shape, [dense_strides(shape, view.dtype.itemsize) for view in (target, sums)]
        )
        schedule.emit(step, "rescale_wide", target, sums, cycles=3 * result.size)
        if target is not result:
            schedule.copy_into(result, target)
