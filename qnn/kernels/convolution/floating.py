"""FloatFilter: a float layer's weights, packed for the algorithm that suits them."""

from qnn.arrays import Array, Pairs, Shape
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.depthwise.floating import FloatDepthwise
from qnn.kernels.matrix.floating import Ending, FloatDirect
from qnn.kernels.winograd import floating as winograd
from qnn.runtime import settings
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View


class FloatFilter:
    def __init__(self, weight: Array, geometry: Geometry) -> None:
        """Pack an immutable float32 weight of shape (out, *kernel, in / groups)."""
        isa, self.geometry = settings.active, geometry
        self.outputs, self.inputs = len(weight), weight.shape[-1] * geometry.groups
        self.algorithm: FloatDepthwise | winograd.FloatWinograd | FloatDirect
        if geometry.groups > 1 and weight.shape[-1] == 1:
            self.algorithm = FloatDepthwise(isa, weight, geometry)
        elif winograd.suits(weight, geometry):
            self.algorithm = winograd.FloatWinograd(isa, weight)
        else:
            self.algorithm = FloatDirect(isa, weight, geometry)
        self.takes_tails = isinstance(self.algorithm, FloatDirect) and self.algorithm.takes_tails

    def emit(
        self, schedule: Schedule, x: View, padding: Pairs, result: View, ending: Ending
    ) -> None:
        """Fill `result`. Both views are channels-last, and the result's channels contiguous."""
        if result.size:
            self.algorithm.emit(schedule, x, padding, result, ending)

    def emit_new(
        self, schedule: Schedule, x: View, padding: Pairs, sizes: Shape, ending: Ending
    ) -> View:
        result = schedule.new((x.shape[0], *sizes, self.outputs), FLOAT32)
        self.emit(schedule, x, padding, result, ending)
        return result

    def emit_linear(self, schedule: Schedule, x: View, ending: Ending) -> View:
        """Multiply along the last axis."""
        if x.shape[-1:] != (self.inputs,):
            raise ValueError(f"it takes {self.inputs} channels on the last axis")
        rows = x if x.ndim > 1 else schedule.reshape(x, (1, self.inputs))
        result = self.emit_new(schedule, rows, (), rows.shape[1:-1], ending)
        return result if x.ndim > 1 else schedule.reshape(result, (self.outputs,))
