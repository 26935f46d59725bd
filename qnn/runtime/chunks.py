"""A program for a few images, run on each part of a larger batch."""

import numpy as np

from qnn.arrays import Array
from qnn.runtime import native

SMALL_ARENA = 512 << 10  # fits L2
WEIGHTS_PER_ARENA_BYTE = 5  # each chunk reads all the weights, so large ones ask for larger chunks


def chunk_size(batch: int, sample_bytes: int, weight_bytes: int) -> int:
    """Return the largest divisor of the batch whose arena is within the budget."""
    budget = max(SMALL_ARENA, weight_bytes // WEIGHTS_PER_ARENA_BYTE)
    most = min(max(budget // max(sample_bytes, 1), 1), batch)
    return next(size for size in range(most, 0, -1) if batch % size == 0)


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
