"""Time qnn against the other engines on the same files, at batch 1.

Each engine has a process of its own, so that thread pools do not mix, and they take turns, so
that a noisy machine slows them alike. A figure is the median of the turns' medians.

NAME.inputs.npz holds the inputs of the models NAME.* beside it; others get seeded noise. Only qnn
reads NAME.qnn, so against that the other engines run NAME.int8.onnx.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from engines import ENGINES, Feed, engines_for
from timing import median_seconds, sample_input

import qnn
from qnn.tables import format_table

TURNS, TURN_SECONDS = 15, 0.15
SETTLE_SECONDS = 0.15  # lets the last engine's workers stop spinning
LENGTHS = range(5, 45)  # of sentences, in tokens

Results = dict[tuple[str, int], dict[str, float]]


def feeds_for(path: Path, lengths: bool) -> list[Feed]:
    """Return the inputs of the calls that are timed together."""
    if (given := path.with_name(f"{path.name.split('.')[0]}.inputs.npz")).exists():
        feed = dict(np.load(given))
    else:
        model = qnn.load(path)
        feed = {model.inputs[0].name: sample_input(model)}
    if not lengths:
        return [feed]
    cuts = np.random.default_rng(0).permutation(LENGTHS)
    return [{name: x[:, :cut].copy() for name, x in feed.items()} for cut in cuts]


def serve(engine: str, path: Path, threads: int, feeds: list[Feed], pipe: Connection) -> None:
    if engine != "qnn" and path.suffix == ".qnn":
        path = path.with_suffix(".int8.onnx")
    try:
        call = ENGINES[engine](path, threads, feeds)
        call(feeds[0])
    except Exception as error:
        print(f"{engine} cannot run {path.name}: {error!r:.100}", file=sys.stderr)
        pipe.send(False)
        return

    def call_all() -> None:
        for feed in feeds:
            call(feed)

    pipe.send(True)
    while pipe.recv():
        pipe.send(median_seconds(call_all, TURN_SECONDS) / len(feeds))


def race(path: Path, engines: list[str], threads: int, feeds: list[Feed]) -> dict[str, float]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for engine in engines:
        ours, theirs = context.Pipe()
        work = (engine, path, threads, feeds, theirs)
        context.Process(target=serve, args=work, daemon=True).start()
        theirs.close()
        if ours.recv():
            pipes[engine] = ours
    turns: dict[str, list[float]] = {engine: [] for engine in pipes}
    for _ in range(TURNS):
        for engine, pipe in pipes.items():
            time.sleep(SETTLE_SECONDS * (threads > 1))
            pipe.send(True)
            turns[engine].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {engine: statistics.median(times) for engine, times in turns.items()}


def ratio(seconds: dict[str, float]) -> float:
    """Return the fastest peer's time over qnn's."""
    return min(time for engine, time in seconds.items() if engine != "qnn") / seconds["qnn"]


def table(results: Results) -> str:
    rows = [
        [
            name,
            str(threads),
            *(f"{seconds[engine] * 1e3:.3g}" if engine in seconds else "" for engine in ENGINES),
            f"{ratio(seconds):.2f}",
        ]
        for (name, threads), seconds in results.items()
    ]
    return format_table(["model (ms)", "threads", *ENGINES, "ratio"], rows, 1)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    names, counts = (list(dict.fromkeys(column)) for column in zip(*results, strict=True))
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(results)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for index, threads in enumerate(counts):
        rows = [row - 0.4 + (index + 0.5) * height for row in range(len(names))]
        ratios = [ratio(results[name, threads]) for name in names]
        label = f"{threads} thread{'s' * (threads > 1)}"
        axes.bar_label(axes.barh(rows, ratios, height, label=label), fmt=" %.2f", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed of qnn ({qnn.isa()}) over the fastest other engine")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", choices=ENGINES, help="race against this engine alone")
    parser.add_argument("--plot", type=Path, help="write a chart of the ratios to this file")
    parser.add_argument(
        "--lengths", action="store_true", help="cut axis 1 to 5 to 44 tokens, anew for each call"
    )
    args = parser.parse_args()
    results: Results = {}
    for path in args.models:
        name = path.name if path.suffix == ".qnn" else path.stem
        engines = ["qnn", args.only] if args.only else engines_for(path)
        for threads in args.threads:
            results[name, threads] = race(path, engines, threads, feeds_for(path, args.lengths))
    print(table(results))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
