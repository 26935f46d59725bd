"""`qnn quantize` and `qnn convert`, the commands that write a model."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from qnn.arrays import ceil_div
from qnn.calibration import compare, quantize_model
from qnn.cli.files import check_target, find_files, load_model, read_model
from qnn.cli.inputs import Batch, Reader
from qnn.cli.pictures import image_options, preprocessing
from qnn.cli.result import Result, json_number
from qnn.errors import import_extra
from qnn.formats.atomic import atomic_write
from qnn.model import Model
from qnn.model.report import describe_accuracy
from qnn.tables import printable

# The report's figures settle within a few inputs.
COMPARED_FILES = 8
MODEL_SUFFIXES = (".qnn", ".onnx")


def quantize(options: argparse.Namespace) -> Result:
    """Quantize a float model. With typical inputs, also report each layer's error."""
    check_target(options.output, MODEL_SUFFIXES, options.model)
    settings = {"exclude": options.exclude, "min_db": options.min_db}
    settings |= {"method": options.method} if options.method else {}
    if not options.samples:
        if options.plot or image_options(options):
            raise ValueError("--plot and the image options need samples")
        return Result(*_save(quantize_model(read_model(options), **settings), options.output))
    if options.plot:
        check_target(options.plot, (".png", ".svg", ".pdf"), options.model)
        import_extra("matplotlib", "plot").use("agg")
    # Unlike the Model's graph, this one still has every node that --exclude may name.
    graph, (found, unreadable) = read_model(options), find_files(options.samples)
    if unreadable:
        raise unreadable[0]
    source, files = Model(graph, options.threads), list(found)
    reader = Reader(source, files, options)

    def samples(paths: list[Path]) -> Iterator[Batch]:
        return (batch for path in paths for batch in reader.batches(path))

    model = quantize_model(graph, samples(files), **settings)
    if image_options(options) and reader.preprocessing:
        recorded = replace(model.inputs[0], preprocessing=reader.preprocessing)
        model = Model(replace(model.graph, inputs=[recorded]), options.threads)
    line, data = _save(model, options.output)
    errors = compare(source, model, samples(files[:: ceil_div(len(files), COMPARED_FILES)]))
    if options.plot:
        with atomic_write(options.plot) as file:
            errors.plot().savefig(file, format=options.plot.suffix[1:].lower())
    data["layers"] = [
        {key: json_number(x) if isinstance(x, float) else x for key, x in asdict(e).items()}
        for e in errors
    ]
    data["accuracy"], line = model.accuracy, f"{line}, calibrated on {len(files)} file(s)"
    return Result("\n".join([str(errors), *describe_accuracy(model.accuracy), line]), data)


def convert(options: argparse.Namespace) -> Result:
    """Write a model as .qnn or .onnx. With image options, the new one takes uint8 pixels."""
    check_target(options.output, MODEL_SUFFIXES, options.model)
    model = load_model(options)
    if image_options(options):
        if not model.inputs:
            raise ValueError("the image options need a model with an input")
        model = model.with_pixel_input(**asdict(preprocessing(model, options)))
    return Result(*_save(model, options.output))


def _save(model: Model, target: Path) -> tuple[str, dict[str, Any]]:
    model.save(target)
    size, fallbacks = target.stat().st_size, model.fallbacks
    steps = f"{len(fallbacks)} step(s) in NumPy" if fallbacks else "all steps native"
    data = {"file": str(target), "bytes": size, "exact": model.exact, "fallbacks": fallbacks}
    return printable(f"wrote {target}: {size:,} bytes, {steps}"), data
