"""Set the tile for small inputs against the word tile, from tiny inputs to the largest.

Only x86 without VNNI has that tile; QNN_ISA=avx2 selects it on any newer CPU.
"""

from functools import partial
from unittest import mock

import numpy as np
from timing import in_turns

from qnn import QTensor, ops
from qnn.kernels.convolution import filter as filters
from qnn.tables import format_table

# (rows, inputs, outputs). The first three are the smallest layers that take the tile.
SHAPES = [
    (784, 32, 192),
    (784, 64, 64),
    (196, 80, 48),
    (196, 384, 96),
    (128, 384, 1536),
    (8, 512, 512),
    (1, 512, 512),
]
DEVIATIONS = [5, 10, 20, 30, 40, 50, 70, 100, 300]  # in steps from the zero point


def main() -> None:
    rng, table = np.random.default_rng(0), []
    for rows, inputs, outputs in SHAPES:
        weight = QTensor(rng.integers(-127, 128, (outputs, inputs), np.int8), 1.0, 0)
        layer = partial(ops.Linear, weight, output_scale=500.0, output_zero_point=0)
        small = layer()
        with mock.patch.object(filters, "suits_small_inputs", return_value=False):
            words = layer()
        for zero_point in (0, 120):
            noise = (rng.normal(zero_point, each, (rows, inputs)) for each in DEVIATIONS)
            xs = [QTensor(each.clip(0, 255).astype(np.uint8), 1.0, zero_point) for each in noise]
            calls = [partial(words, xs[0]), *(partial(small, x) for x in xs)]
            reference, *times = in_turns(calls, turns=31, duration=0.001)
            name = f"{rows} x {inputs} x {outputs}, zero point {zero_point}"
            table.append([name, *(f"{seconds / reference:.2f}" for seconds in times)])
    print(format_table(["time over words, at a deviation of", *map(str, DEVIATIONS)], table, 1))


if __name__ == "__main__":
    main()
