"""A program for a few images, run on each part of a larger batch."""

import numpy as np

from qnn.arrays import Array
from qnn.runtime import native


class ChunkedProgram:
    """Stands in for the Program of a whole batch."""

    def __init__(self, program: native.Program, batch: int, size: int) -> None:
        self.program, self.batch, self.size = program, batch, size
        self._layouts = [((batch, *y.shape[1:]), y.dtype) for y in program.allocate_outputs()]

    @property
    def nbytes(self) -> int:
        return self.program.nbytes

    @property
    def last_used(self) -> int:
        return self.program.last_used

    def allocate_outputs(self) -> tuple[Array, ...]:
        return tuple(np.empty(*layout) for layout in self._layouts)

    def run(self, arrays: tuple[Array, ...], threads: int = 0, times: Array | None = None) -> None:
        """`times` receives sums, so their differences are the steps' totals."""
        moments = []
        for start in range(0, self.batch, self.size):
            self.program.run(tuple([x[start : start + self.size] for x in arrays]), threads, times)
            if times is not None:
                moments.append(times - times[0])
        if times is not None:
            times[:] = sum(moments)

    def __call__(self, inputs: tuple[Array, ...], threads: int = 0) -> tuple[Array, ...]:
        outputs = self.allocate_outputs()
        self.run(inputs + outputs, threads)
        return outputs
