"""From the files and options on a command line to the arrays that a model takes."""

import argparse
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qnn import images
from qnn.arrays import Array, Shape
from qnn.cli.files import is_array
from qnn.cli.result import tell
from qnn.graph.ir import Graph, TensorInfo
from qnn.model import Model
from qnn.model.inputs import as_input, default_shape, fits
from qnn.model.pixels import image_layout
from qnn.model.report import describe
from qnn.operations.quantization import quantize_linear

Batch = tuple[Array, ...]
"""An array for each of a model's inputs."""


def normalization(options: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `with_pixel_input` that the command line gives."""
    given = {name: getattr(options, name) for name in ("mean", "std", "divisor")}
    return {name: value for name, value in given.items() if value is not None}


class Reader:
    """Reads each of `files` as batches for one model."""

    def __init__(self, model: Model, files: Collection[Path], options: argparse.Namespace) -> None:
        self._inputs = model.inputs
        if not all(map(is_array, files)):
            self._read_image = _image_reader(model.inputs, options)
        elif normalization(options) or options.swap_red_blue:
            raise ValueError("arrays go to the model as they are; the image options need images")

    def batches(self, path: Path) -> Iterator[Batch]:
        names = [info.name for info in self._inputs]
        arrays = _read_arrays(path, names) if is_array(path) else [self._read_image(path)]
        try:
            for batch in _cut(list(map(_with_batch_axis, arrays, self._inputs)), self._inputs):
                yield tuple(map(_as_input, batch, self._inputs))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error


def _read_arrays(path: Path, names: list[str]) -> list[Array]:
    with path.open("rb") as file:
        try:
            loaded = np.load(file)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a whole NumPy file of numbers") from error
    if len(arrays) == len(names) == 1:
        names = list(arrays)
    if not set(names) <= set(arrays):
        raise ValueError(f"{path} must be an .npz file with arrays named {names}")
    return [np.asarray(arrays[name]) for name in names]


def _image_reader(inputs: list[TensorInfo], options: argparse.Namespace) -> Callable[[Path], Array]:
    if len(inputs) != 1:
        raise ValueError(f"the model has {len(inputs)} inputs: pass .npz files, not images")
    (info,), given = inputs, normalization(options)
    layout = image_layout(info, options.layout)
    height, width = options.size or (None, None)
    size = layout.height or height, layout.width or width
    if options.size and options.size != size:
        raise ValueError(f"--size does not fit the model's input, {describe(info)}")
    if not given and info.dtype.itemsize == 1:  # Such an input nearly always is the pixel itself.
        info = replace(info, scale=1 / 255, zero_point=int(np.iinfo(info.dtype).min))
    elif not given:
        tell("pixels are scaled to 0..1; use --mean, --std or --divisor if the model differs")
    info = replace(info, shape=(1, *(info.shape or ())[1:]))
    normalize = Model(Graph([info], [info])).with_pixel_input(
        **given, swap_red_blue=options.swap_red_blue, layout=options.layout
    )
    return lambda path: normalize(
        images.read_image(path, size, channels=layout.channels, crop=not options.stretch)[None]
    )


def _with_batch_axis(x: Array, info: TensorInfo) -> Array:
    return x[None] if not fits(x.shape, info) and fits((1, *x.shape), info) else x


def _cut(arrays: list[Array], inputs: Sequence[TensorInfo]) -> list[Batch]:
    """Cut arrays to the model's batch size, or, to bound memory, into single images."""
    size, length = (inputs[0].shape or [None])[0], arrays[0].shape[:1]
    if not isinstance(size, int):
        size = int(arrays[0].ndim >= 4)  # At lower ranks the free axis may be time.
    lengths_agree = any(length) and all(x.shape[:1] == length for x in arrays)
    if not size or not lengths_agree or length[0] % size:
        return [tuple(arrays)]
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, length[0], size)]


def _as_input(x: Array, info: TensorInfo) -> Array:
    if x.dtype.kind == "f" and info.scale is not None:
        zero_point = np.array(info.zero_point, info.dtype)
        x = quantize_linear(x.astype(np.float32), np.array(info.scale, np.float32), zero_point)
    return as_input(x, info)


def random_inputs(model: Model, shapes: Sequence[Shape] | None) -> Batch:
    """Return seeded inputs with the shapes given, or else the model's own at batch size 1."""
    if shapes and len(shapes) != len(model.inputs):
        raise ValueError(f"give --shape once for each of the {len(model.inputs)} input(s)")
    arrays, rng = [], np.random.default_rng(0)
    for info, shape in zip(model.inputs, shapes or map(default_shape, model.inputs), strict=True):
        if shape is None:
            raise ValueError(f"input {describe(info)} has free sizes: give --shape")
        # Wider integers are mostly indices, of which 0 and 1 are safe.
        high = 256 if info.dtype in (np.uint8, np.int8) else 2
        values = (
            rng.standard_normal(shape) if info.dtype.kind == "f" else rng.integers(high, size=shape)
        )
        arrays.append(as_input(np.asarray(values).astype(info.dtype), info))
    return tuple(arrays)
