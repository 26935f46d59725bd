"""What the image options of a command line mean for a model, the same in every command."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from qnn import images
from qnn.arrays import Array
from qnn.cli.result import tell
from qnn.graph.ir import Graph, Preprocessing, TensorInfo
from qnn.model import Model
from qnn.model.pixels import NORMALIZATION, image_layout

FITTING = {"fit", "fill", "size"}


def image_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Preprocessing` that the command line gives."""
    values = {field.name: getattr(options, field.name, None) for field in fields(Preprocessing)}
    return {name: value for name, value in values.items() if value is not None}


def preprocessing(model: Model, options: argparse.Namespace) -> Preprocessing:
    """Return the options, completed by what the model records or else by its input's type."""
    info = model.inputs[0]
    given, chosen = image_options(options), info.preprocessing or Preprocessing()
    if given.keys() & FITTING and any(node.op == "FitFrame" for node in model.graph.nodes):
        raise ValueError("the model fits frames by itself: leave out --fit, --fill and --size")
    if given.keys() & NORMALIZATION:  # These three mean something only together.
        chosen = replace(chosen, **{name: getattr(Preprocessing, name) for name in NORMALIZATION})
    elif info.dtype in (np.uint8, np.int8):  # Such an input nearly always is the pixel itself.
        black = (info.zero_point or 0) - np.iinfo(info.dtype).min
        chosen = replace(chosen, mean=(black,), std=(1 / (info.scale or 1),), divisor=1)
    chosen = replace(chosen, **given)
    image_layout(info, chosen.layout, chosen.size)  # An error should be the only line.
    if not (given.keys() & NORMALIZATION or info.dtype.itemsize == 1 or info.preprocessing):
        tell("pixels are scaled to 0..1; use --mean, --std or --divisor if the model differs")
    return chosen


def image_reader(info: TensorInfo, steps: Preprocessing) -> Callable[[Path], Array]:
    """Return a function that makes a batch of one for this input out of an image file."""
    layout = image_layout(info, steps.layout, steps.size)
    size = layout.height, layout.width
    if steps.fit and None not in size:
        size = None, None  # the model's own pass does it, as after `qnn convert --fit`
    else:  # On a free side each image keeps its proportions, and there is nothing to fit.
        steps = replace(steps, fit=None, size=None)
    info = replace(info, shape=(1, *(info.shape or ())[1:]), preprocessing=None)
    prepare = Model(Graph([info], [info])).with_pixel_input(**asdict(steps))
    return lambda path: prepare(images.read_image(path, size, channels=layout.channels)[None])
