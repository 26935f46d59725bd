"""Measure what a call costs with a size that the model has never seen, against the same call again.

The last axis of every input takes each of the sizes in random order.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import qnn
from qnn.arrays import Array


def seconds(model: qnn.Model, inputs: list[Array]) -> float:
    start = time.perf_counter()
    model(*inputs)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sizes", type=int, nargs=2, required=True, metavar=("LEAST", "MOST"))
    parser.add_argument("--leading", type=int, nargs="+", default=[1], help="the other axes")
    args = parser.parse_args()
    model, pairs = qnn.load(args.model, threads=1), []
    for size in np.random.default_rng(0).permutation(np.arange(*args.sizes)):
        inputs = [np.ones((*args.leading, size), info.dtype) for info in model.inputs]
        pairs.append((seconds(model, inputs), seconds(model, inputs)))
    first, again = map(sum, zip(*pairs[1:], strict=True))
    median = statistics.median(new / old for new, old in pairs[1:])
    print(f"{again / len(pairs[1:]) * 1e3:.2f} ms a call; a new size takes {median:.2f} times that")
    print(f"in the median, and {first / again:.2f} times in the mean")


if __name__ == "__main__":
    main()
