"""Measure how a model's latency falls with the number of threads."""

import argparse
import os
from functools import partial
from pathlib import Path

from timing import in_turns, sample_input

import qnn
from qnn.tables import format_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--most", type=int, default=os.cpu_count(), help="threads")
    args = parser.parse_args()
    counts, rows = [1 << power for power in range(args.most.bit_length())], []
    for path in args.models:
        graph = qnn.load(path).graph
        models = [qnn.Model(graph, threads) for threads in counts]
        times = in_turns([partial(model, sample_input(model)) for model in models], duration=0.1)
        rows.append([path.name, *(f"{t * 1e3:.3f} ({times[0] / t:.1f}x)" for t in times)])
    print(format_table(["ms on threads:", *map(str, counts)], rows, 1))


if __name__ == "__main__":
    main()
