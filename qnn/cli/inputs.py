"""From the files and options on a command line to the arrays that a model takes."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from qnn.arrays import Array, Shape
from qnn.cli.files import is_array
from qnn.cli.pictures import FITTING, image_options, image_reader, preprocessing
from qnn.graph.ir import TensorInfo
from qnn.model import Model
from qnn.model.inputs import as_input, default_shape, fits
from qnn.model.report import describe
from qnn.operations.quantization import quantize_linear

Batch = tuple[Array, ...]
"""An array for each of a model's inputs."""


class Reader:
    """Reads each of `files` as batches for one model."""

    def __init__(self, model: Model, files: Collection[Path], options: argparse.Namespace) -> None:
        self._inputs = model.inputs
        self.preprocessing = None
        """What images go through, if there are any."""
        if not all(map(is_array, files)):
            if len(model.inputs) != 1:
                count = len(model.inputs)
                raise ValueError(f"the model has {count} inputs: pass .npz files, not images")
            self.preprocessing = preprocessing(model, options)
            self._read_image = image_reader(model.inputs[0], self.preprocessing)
        elif files and image_options(options).keys() - {"layout", *FITTING}:
            raise ValueError("arrays go to the model as they are; the image options need images")

    def batches(self, path: Path) -> Iterator[Batch]:
        """Yield a file whole, or in pieces if it is longer than the model's fixed first axis."""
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
        except Exception as error:  # Each layer of the format has its own type for damage.
            raise ValueError(f"{path} is not a whole NumPy file of numbers") from error
    if len(arrays) == len(names) == 1:
        names = list(arrays)
    if not set(names) <= set(arrays):
        raise ValueError(f"{path} must be an .npz file with arrays named {names}")
    return [np.asarray(arrays[name]) for name in names]


def _with_batch_axis(x: Array, info: TensorInfo) -> Array:
    return x[None] if not fits(x.shape, info) and fits((1, *x.shape), info) else x


def _cut(arrays: list[Array], inputs: Sequence[TensorInfo]) -> list[Batch]:
    """A free axis is never cut: it may be time, or frames that the model pools."""
    sizes, lengths = {(info.shape or [None])[0] for info in inputs}, {x.shape[:1] for x in arrays}
    size, (length,) = sizes.pop(), lengths.pop() or (0,)
    if sizes or lengths or not (isinstance(size, int) and 0 < size < length) or length % size:
        return [tuple(arrays)]
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, length, size)]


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
