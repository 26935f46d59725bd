"""`qnn bench`."""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from qnn.cli.files import check_target, load_model
from qnn.cli.inputs import Batch, random_inputs
from qnn.cli.result import Result
from qnn.formats.atomic import atomic_write
from qnn.model import Model
from qnn.model.report import Profile
from qnn.runtime import settings
from qnn.runtime.system import cpu_name

SECONDS = 2.0
WARM_UP_CALLS = 3
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def bench(options: argparse.Namespace) -> Result:
    """Time a model on random inputs."""
    if options.trace:
        check_target(options.trace, [".json"], options.model)
    model = load_model(options)
    inputs = random_inputs(model, options.shape)
    times = 1e3 * np.array(_time_calls(model, inputs, options.runs))
    latency = {name: float(np.percentile(times, rank)) for name, rank in PERCENTILES.items()}
    data: dict[str, Any] = {
        "cpu": cpu_name(),
        "isa": settings.isa(),
        "threads": model.threads or settings.get_num_threads(),
        "shapes": [x.shape for x in inputs],
        "runs": len(times),
        "latency_ms": latency,
        "arena_bytes": model.arena_bytes,
    }
    shapes = ", ".join("x".join(map(str, x.shape)) for x in inputs)
    lines = [
        f"{data['cpu']}, {data['isa']}, {data['threads']} thread(s)",
        f"{len(times)} calls on {shapes}; arena {model.arena_bytes:,} bytes",
        "latency in ms:" + "".join(f"  {name} {value:.4g}" for name, value in latency.items()),
    ]
    if options.profile or options.trace:
        profile = model.profile(*inputs, repeats=min(len(times), 100))
        if options.profile:
            data["profile"] = [asdict(step) for step in profile]
            lines += ["", str(profile)]
        if options.trace:
            with atomic_write(options.trace) as file:
                file.write(json.dumps({"traceEvents": list(_trace_events(profile))}).encode())
    return Result("\n".join(lines), data)


def _time_calls(model: Model, inputs: Batch, runs: int | None) -> list[float]:
    for _ in range(WARM_UP_CALLS):
        model(*inputs)
    times: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while True:
        start = time.perf_counter()
        model(*inputs)
        times.append(time.perf_counter() - start)
        if len(times) == runs or (runs is None and time.perf_counter() >= deadline):
            return times


def _trace_events(profile: Profile) -> Iterator[dict[str, Any]]:
    """Lay the steps' median times end to end, as complete events in microseconds."""
    start = 0.0
    for step in profile:
        event = {"name": step.name, "cat": step.kernel, "args": asdict(step), "pid": 0, "tid": 0}
        yield {**event, "ph": "X", "ts": start, "dur": step.seconds * 1e6}
        start += step.seconds * 1e6
