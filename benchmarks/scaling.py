"""Measure how time and work memory grow with the batch and the image, for an NCHW ONNX model."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from timing import in_turns

import qnn
from qnn.tables import format_table

SHAPES = [(1, 224), (2, 224), (4, 224), (8, 224), (32, 224), (1, 708)]  # 708^2 = 10 * 224^2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    graph = qnn.load(args.model).graph
    graph = replace(
        graph, inputs=[replace(info, shape=(None, 3, None, None)) for info in graph.inputs]
    )
    models = [qnn.Model(graph, args.threads) for _ in SHAPES]
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((batch, 3, side, side), np.float32) for batch, side in SHAPES]
    times = in_turns(
        [partial(model, x) for model, x in zip(models, inputs, strict=True)], duration=0.1
    )
    rows = [
        [
            f"{batch} x {side} x {side}",
            f"{seconds * 1e3:.2f}",
            f"{seconds / times[0] * inputs[0].size / x.size:.2f}",
            f"{model.arena_bytes / 2**20:.1f}",
        ]
        for (batch, side), model, x, seconds in zip(SHAPES, models, inputs, times, strict=True)
    ]
    print(format_table(["input", "ms", "time per pixel", "arena MiB"], rows, 1))


if __name__ == "__main__":
    main()
