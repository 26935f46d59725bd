"""The shape of a sliding window."""

from typing import NamedTuple

from qnn.arrays import Shape
from qnn.shapes.geometry import reaches


class Geometry(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape
    groups: int = 1

    @property
    def reach(self) -> Shape:
        return reaches(self.kernel, self.dilation)


NO_WINDOW = Geometry((), (), ())
"""That of a linear layer."""
