"""`qnn run`."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.calibration.samples import progress
from qnn.cli.files import find_files, load_model, output_files
from qnn.cli.inputs import Batch, Reader
from qnn.cli.labels import read_labels
from qnn.cli.result import Result, describe_error, json_number
from qnn.formats.atomic import atomic_write
from qnn.model import Model
from qnn.operations.normalization import softmax
from qnn.tables import printable
from qnn.tensor import QTensor

Entry = dict[str, Any]


def run(options: argparse.Namespace) -> Iterator[Result]:
    """Run a model on images or arrays, and show the top classes or describe the outputs."""
    model, (files, errors) = load_model(options), find_files(options.inputs)
    reader = Reader(model, files, options)
    targets = output_files(files, options.output, len(model.outputs)) if options.output else {}
    labels = functools.cache(
        lambda count: read_labels(options.labels, count) if options.labels else {}
    )
    yield from (_failure(error.filename, error) for error in errors)
    # On a terminal the results show the progress, and would tear a bar apart.
    for path in files if sys.stdout.isatty() else progress(files, "Running"):
        try:
            outputs = _outputs(model, list(reader.batches(path)))
        except (OSError, ValueError, MemoryError) as error:
            yield _failure(path, error)
            continue
        entries = _entries(path, outputs, labels, options)
        try:
            if targets:
                _save(targets[path], outputs)
        except OSError as error:
            yield _failure(path, error)
        yield from (Result(_format(entry), entry) for entry in entries)


def _failure(path: Path | str, error: Exception) -> Result:
    """One bad file does not cost the others their results."""
    message = describe_error(error)
    message = message if message.startswith(str(path)) else f"{path}: {message}"
    return Result(message, {"file": str(path), "error": message}, failed=True)


def _outputs(model: Model, batches: list[Batch]) -> dict[str, Array]:
    """Return the outputs of all batches by name, as real numbers where they have a scale."""
    results, outputs = [model(*batch) for batch in batches], {}
    for index, info in enumerate(model.outputs):
        parts = [result[index] if isinstance(result, tuple) else result for result in results]
        parts = [part.values if isinstance(part, QTensor) else part for part in parts]
        y = parts[0] if len(parts) == 1 else _joined(info.name, parts, len(batches[0][0]))
        if info.scale is not None:
            y = (y.astype(np.float32) - (info.zero_point or 0)) * np.float32(info.scale)
        outputs[info.name] = y
    return outputs


def _joined(name: str, parts: list[Array], batch: int) -> Array:
    if any(len(np.atleast_1d(part)) != batch for part in parts):
        raise ValueError(
            f"the model takes {batch} sample(s) at a time, and its output {name!r} of shape "
            f"{parts[0].shape} has no row for each: give each batch a file of its own"
        )
    return np.concatenate(list(map(np.atleast_1d, parts)))


def _entries(
    path: Path,
    outputs: dict[str, Array],
    labels: Callable[[int], Mapping[int, str]],
    options: argparse.Namespace,
) -> list[Entry]:
    """Rank each row of an output that holds class scores; describe any other outputs."""
    scores = next(iter(outputs.values()))
    widths = [size for size in scores.shape[1:] if size != 1]
    if len(outputs) > 1 or len(widths) != 1 or not scores.size:
        if options.labels or options.softmax:
            shapes = ", ".join(str(y.shape) for y in outputs.values())
            raise ValueError(f"--labels and --softmax need one (n, classes) output, got {shapes}")
        return [{"file": str(path), "outputs": [_describe(*each) for each in outputs.items()]}]
    rows, names = scores.reshape(len(scores), -1).astype(np.float64), labels(widths[0])
    entries = []
    for index, row in enumerate(softmax(rows) if options.softmax else rows):
        top = np.argsort(-row, kind="stable")[: options.top].tolist()
        ranks = [{"class": n, "label": names.get(n), "score": json_number(row[n])} for n in top]
        entries.append(
            {"file": str(path), **({"row": index} if len(rows) > 1 else {}), "top": ranks}
        )
    return entries


def _describe(name: str, y: Array) -> Entry:
    entry: Entry = {"name": name, "shape": y.shape, "dtype": str(y.dtype)}
    if y.size:
        with np.errstate(all="ignore"):
            figures = {"min": y.min(), "mean": y.mean(dtype=np.float64), "max": y.max()}
        entry.update((key, json_number(value)) for key, value in figures.items())
    return entry


def _format(entry: Entry) -> str:
    def figure(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.5g}"

    lines = [entry["file"] + (f" [{entry['row']}]" if "row" in entry else "")]
    for rank in entry.get("top", ()):
        lines.append(
            f"  {figure(rank['score']):>10}  {rank['class']:>5}  {rank['label'] or ''}".rstrip()
        )
    for y in entry.get("outputs", ()):
        figures = "".join(f"  {key} {figure(y[key])}" for key in ("min", "mean", "max") if key in y)
        lines.append(f"  {y['name']}: {y['dtype']}{list(y['shape'])}{figures}")
    return "\n".join(map(printable, lines))


def _save(target: Path, outputs: dict[str, Any]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        if len(outputs) == 1:
            np.save(file, *outputs.values())
        else:
            np.savez(file, **outputs)
