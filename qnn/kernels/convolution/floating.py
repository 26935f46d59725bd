"""FloatFilter: a float layer's weights and bias, packed for the algorithm that suits them."""

import numpy as np

from qnn.arrays import Array, Pairs
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.depthwise.floating import FloatDepthwise
from qnn.kernels.matrix.floating import UNBOUNDED, Bounds, FloatDirect
from qnn.kernels.winograd import floating as winograd
from qnn.runtime import settings
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View


class FloatFilter:
    def __init__(
        self, weight: Array, bias: Array | None, geometry: Geometry, bounds: Bounds = UNBOUNDED
    ) -> None:
        """Pack an immutable float32 weight of shape (out, *kernel, in / groups)."""
        isa, self.geometry, self.bounds = settings.active, geometry, bounds
        self.outputs, self.inputs = len(weight), weight.shape[-1] * geometry.groups
        self.bias = aligned_memory(4 * (self.outputs + isa.float_tile.lanes)).view(np.float32)
        self.bias[: self.outputs], self.bias[self.outputs :] = 0 if bias is None else bias, 0
        self.algorithm: FloatDepthwise | winograd.FloatWinograd | FloatDirect
        if geometry.groups > 1 and weight.shape[-1] == 1:
            self.algorithm = FloatDepthwise(isa, weight, geometry)
        elif winograd.suits(weight, geometry):
            self.algorithm = winograd.FloatWinograd(isa, weight)
        else:
            self.algorithm = FloatDirect(isa, weight, geometry)

    def emit(self, schedule: Schedule, x: View, padding: Pairs, result: View) -> None:
        """Fill `result`. Both views are channels-last, and the result's channels contiguous."""
        if result.size:
            self.algorithm.emit(schedule, x, padding, result, self.bias, self.bounds)

    def emit_linear(self, schedule: Schedule, x: View) -> View:
        """Multiply along the last axis."""
        if x.shape[-1:] != (self.inputs,):
            raise ValueError(f"the input has shape {x.shape}, and the weight takes {self.inputs}")
        if x.ndim == 1:
            row = self.emit_linear(schedule, schedule.reshape(x, (1, self.inputs)))
            return schedule.reshape(row, (self.outputs,))
        result = schedule.new((*x.shape[:-1], self.outputs), FLOAT32)
        self.emit(schedule, x, (), result)
        return result
