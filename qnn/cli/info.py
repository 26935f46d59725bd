"""`qnn info`."""

import argparse
from typing import Any

from qnn.cli.files import load_model
from qnn.cli.inputs import random_inputs
from qnn.cli.result import Result
from qnn.graph.ir import TensorInfo
from qnn.model.inputs import default_shape
from qnn.runtime import native, settings
from qnn.runtime.system import cpu_name
from qnn.version import __version__


def info(options: argparse.Namespace) -> Result:
    """Describe the CPU, kernels and threads; or a model's inputs, outputs, steps and memory."""
    return _model(options) if options.model else _machine(options.threads)


def _machine(threads: int | None) -> Result:
    data = {
        "version": __version__,
        "cpu": cpu_name(),
        "isa": settings.isa(),
        "supported_isas": settings.supported_isas(),
        "threads": threads or settings.get_num_threads(),
        "openmp": bool(native.HAS_OPENMP),
    }
    lines = [
        f"qnn      {data['version']}",
        f"CPU      {data['cpu']}",
        f"kernels  {data['isa']} (this CPU runs {', '.join(settings.supported_isas())})",
        f"threads  {data['threads']}" + " (built without OpenMP)" * (not data["openmp"]),
    ]
    return Result("\n".join(lines), data)


def _tensor(info: TensorInfo) -> dict[str, Any]:
    quantization = {"scale": info.scale, "zero_point": info.zero_point}
    return {"name": info.name, "shape": info.shape, "dtype": str(info.dtype), **quantization}


def _model(options: argparse.Namespace) -> Result:
    model = load_model(options)
    is_planned = options.shape or None not in map(default_shape, model.inputs)
    inputs = random_inputs(model, options.shape) if is_planned else ()
    summary, steps = model.summary(*inputs), model.profile(*inputs, repeats=1) if inputs else None
    weights = sum(constant.nbytes for constant in model.graph.constants.values())
    arena = f"{model.arena_bytes:,} bytes" if is_planned else "depends on the sizes: give --shape"
    data = {
        "inputs": [_tensor(info) for info in model.inputs],
        "outputs": [_tensor(info) for info in model.outputs],
        "steps": steps and [{"name": s.name, "kernel": s.kernel, "shape": s.shape} for s in steps],
        "accuracy": model.accuracy,
        "exact": model.exact,
        "fallbacks": model.fallbacks,
        "weight_bytes": weights,
        "arena_bytes": model.arena_bytes if is_planned else None,
    }
    return Result(f"{summary}\nweights {weights:,} bytes; arena {arena}", data)
