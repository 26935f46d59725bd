"""Measure one MobileNetV2 with four ways of getting its buffers, and the cost of each phase.

python benchmarks/memory_reuse.py [--sizes 32 224 1280] [--threads 1] [--plot memory_reuse.png]

Times are the fastest of their repeats, which other work on the machine disturbs least.
"""

import argparse
import contextlib
import copy
import multiprocessing
import resource
import runpy
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import qnn
from qnn import ops
from qnn.runtime import memory
from qnn.tables import format_table

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mobilenet_stream.py"))
FRESH, CACHED, BOUND, ARENA = WAYS = ("fresh buffers", "caching allocator", "setup once", "arena")
WARM_UP, COUNTED_FRAMES = 2, 2
TIMED_PIXELS, FEWEST_FRAMES, MOST_FRAMES = 200 * 224**2, 8, 2000
NOISE = 0.05  # the least difference in latency that counts as one


@dataclass
class Result:
    allocations: float
    setups: list[int]
    peak_bytes: int
    page_faults: float
    seconds: float


def prepare(way: str, network: Any, frame: Any) -> Callable[[], Callable[[], object]]:
    """Pack the weights. Return the function that sets up, which returns the one for a frame."""
    if way == BOUND:
        return lambda: EXAMPLE["Pipeline"](network, frame).run
    if way == ARENA:
        network = copy.deepcopy(qnn.trace(network, frame[:, :1, :1]))  # a copy has no plan yet
    return lambda: lambda: network(frame)


def count_memory(way: str, network: Any, frame: Any) -> tuple[float, int]:
    """Return the arrays of a frame that the system serves, and the peak of all but the weights."""
    set_up = prepare(way, network, frame)
    # With no room for idle blocks, the allocator only counts. It would not see mapped arenas.
    counter = qnn.CachingAllocator() if way == CACHED else qnn.CachingAllocator(max_bytes=0)
    with counter, mock.patch.object(memory, "SMALLEST_BLOCK", sys.maxsize):
        run = set_up()
        for _ in range(WARM_UP):
            run()
        before = counter.misses
        for _ in range(COUNTED_FRAMES):
            run()
    return (counter.misses - before) / COUNTED_FRAMES, counter.peak_bytes


def measure(way: str, size: int, threads: int, frames: int) -> Result:
    qnn.set_num_threads(threads)
    network, frame = EXAMPLE["MobileNet"](), next(EXAMPLE["camera"](size, 1)).copy()
    set_up = prepare(way, network, frame)
    with qnn.CachingAllocator() if way == CACHED else contextlib.nullcontext():
        run = set_up()
        for _ in range(WARM_UP):
            run()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = timeit.repeat(run, number=1, repeat=frames - WARM_UP)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    stats = [astuple(op.stats) for chain, add in network.blocks for op in [*chain, add] if op]
    allocations, peak = count_memory(way, copy.deepcopy(network), frame)
    setups = np.sum(stats, axis=0).tolist()
    return Result(allocations, setups, peak, faults / len(seconds), min(seconds))


def compare(size: int, threads: int, frames: int, rounds: int) -> dict[str, Result]:
    """Keep each way's fastest round. Each has a process of its own, since malloc learns."""
    results: dict[str, list[Result]] = {way: [] for way in WAYS}
    for way in WAYS * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[way].append(process.submit(measure, way, size, threads, frames).result())
    return {way: min(found, key=lambda r: r.seconds) for way, found in results.items()}


def table(results: dict[str, Result]) -> str:
    rows = []
    for way, result in results.items():
        ratio = results[FRESH].seconds / result.seconds
        gain = "no gain" if abs(ratio - 1) < NOISE else f"{ratio:.2f}x"
        rows.append(
            [
                way,
                f"{result.allocations:g}",
                *(f"{count}" if way != ARENA else "-" for count in result.setups),
                f"{result.page_faults:.0f}",
                f"{result.peak_bytes / 1e6:.1f}",
                f"{result.seconds * 1e3:.3g}",
                gain if way != FRESH else "",
            ]
        )
    setups = ("planned", "rebound", "skipped")
    header = ("", "allocations/frame", *setups, "faults/frame", "peak MB", "ms", "speed")
    return format_table(header, rows, 1)


def plot(results: dict[int, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, Callable[[Result], float]] = {
        "latency (ms)": lambda result: result.seconds * 1e3,
        "peak memory (MB)": lambda result: result.peak_bytes / 1e6,
        "page faults a frame": lambda result: round(result.page_faults),
    }
    figure = Figure(figsize=(9, 0.5 + 1.4 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), len(panels), sharey=True, squeeze=False)
    for row, (size, ways) in zip(grid, results.items(), strict=True):
        row[0].set_ylabel(f"{size} x {size}", fontweight="bold")
        for axes, read in zip(row, panels.values(), strict=True):
            values = [read(result) for result in ways.values()]
            bars = axes.barh(WAYS, values, color=["#999999", "#e69f00", "#009e73", "#0072b2"])
            axes.bar_label(
                bars, [f"{v:.3g}" if v < 1000 else f"{v:.0f}" for v in values], padding=3
            )
            axes.set(xlim=(0, 1.25 * max(values) or 1), xticks=[], ylim=(len(WAYS) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    for axes, title in zip(grid[0], panels, strict=True):
        axes.set_title(title, loc="left")
    figure.savefig(path)


def phase_costs() -> str:
    """Time a convolution so small that the life cycle is all there is to it."""
    weight = qnn.QTensor(np.ones((8, 1, 1, 8), np.int8), 1, 0)
    conv = ops.Conv2d(weight, output_scale=1, output_zero_point=0)
    x, y = (qnn.QTensor(np.ones((1, 1, 1, 8), np.uint8), 1, 0) for _ in range(2))
    rescaled = [qnn.QTensor(x.values, 1 + index, 0) for index in range(200)]
    phases: dict[str, tuple[Callable[[Any], object], list[Any]]] = {
        "setup, skipped": (conv.setup, [x] * 2000),
        "setup, rebound": (conv.setup, [x, y] * 1000),
        "setup, planned from the cache": (conv.setup, rescaled[:2] * 1000),
        "setup, planned anew": (conv.setup, rescaled),
        "run()": (ops.Conv2d.run, [conv] * 2000),
        "op(x)": (conv, [x] * 2000),
    }
    rows = []
    for name, (function, arguments) in phases.items():
        seconds = []
        for _ in range(25):
            start = time.perf_counter()
            for argument in arguments:
                function(argument)
            seconds.append((time.perf_counter() - start) / len(arguments))
        rows.append([name, f"{min(seconds) * 1e6:.2f}"])
    return format_table(("", "microseconds"), rows, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare four ways of getting buffers.")
    parser.add_argument("--sizes", type=int, nargs="*", default=[32, 224, 1280])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--plot", type=Path, default="memory_reuse.png", help="needs matplotlib")
    options = parser.parse_args()
    if min(options.rounds, options.threads, *options.sizes) < 1:
        parser.error("sizes, threads and rounds must be positive")

    print(f"{qnn.isa()}, {options.threads} thread(s)\n\n{phase_costs()}")
    results = {}
    for size in options.sizes:
        frames = min(max(TIMED_PIXELS // size**2, FEWEST_FRAMES), MOST_FRAMES)
        results[size] = compare(size, options.threads, frames, options.rounds)
        print(f"\n{frames} frames of {size} x {size}\n{table(results[size])}")
    if results:
        plot(results, options.plot)
        print(f"\nwrote {options.plot}")


if __name__ == "__main__":
    main()
