"""From a file to a Model: the suffix picks the reader, and the first bytes explain a mix-up."""

import importlib
import os
import re
from typing import Any

from qnn.errors import ModelError
from qnn.formats.qnn_file import MAGIC
from qnn.graph.ir import Graph
from qnn.model import Model

# Imported on first use, so that `import qnn` needs no optional package.
READERS = {
    ".onnx": ("qnn.formats.onnx_import", "read_onnx"),
    ".tflite": ("qnn.formats.tflite_import", "read_tflite"),
    ".qnn": ("qnn.formats.qnn_file", "read_qnn"),
}

OPTIONS = {"signature": ".tflite"}
"""The options of `load` that only one reader has."""

# How a file starts, the suffix under which qnn reads it, and what to tell the user otherwise.
SIGNATURES = [
    (re.escape(MAGIC), ".qnn", "a qnn model: rename it to end in .qnn"),
    (rb".{4}TFL3", ".tflite", "a TFLite model: rename it to end in .tflite"),
    (rb".{4}ORTM", None, "in ONNX Runtime's own format: load the .onnx file it was made from"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", ".onnx", "an ONNX model: rename it to .onnx"),
    (rb"version https://git-lfs", None, "a Git LFS pointer, not the model: run `git lfs pull`"),
    (rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html)", None, "a web page: download the raw file"),
    (rb"\x1f\x8b\x08", None, "a gzip archive: unpack it first"),
    (
        rb"PK\x03\x04|\x80[\x02-\x05][\x8a\x95c}]",
        None,
        "a zip archive or a pickle: unpack it, or, if PyTorch saved it, load it with PyTorch "
        "and call qnn.from_torch(module, example)",
    ),
]


def read_graph(path: str | os.PathLike[str], **options: Any) -> Graph:
    """Read a model file. The options are those of `load`, and None leaves one unset."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    path = os.fspath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ModelError(f"{path} is a folder or a device; name an .onnx, .tflite or .qnn file")
    with open(path, "rb") as file:
        start = file.read(256)
    if not start:
        raise ModelError(f"{path} is empty")
    suffix = os.path.splitext(path)[1].lower()
    for pattern, proper_suffix, explanation in SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            if suffix == proper_suffix:
                break
            raise ModelError(f"{path} is {explanation}")
    if suffix not in READERS:
        raise ModelError(f"{path} has the suffix {suffix!r}; qnn reads {', '.join(READERS)}")
    module, function = READERS[suffix]
    options = {name: value for name, value in options.items() if value is not None}
    if suffix != ".tflite":
        options.pop("carry_state", None)  # the state of other files is among their inputs already
    for name in options.keys() & OPTIONS.keys():
        if suffix != OPTIONS[name]:
            raise ValueError(f"{name} is for {OPTIONS[name]} files, and {path} is not one")
    graph: Graph = getattr(importlib.import_module(module), function)(path, **options)
    return graph


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    strict: bool = False,
    *,
    carry_state: bool | None = None,
    signature: str | None = None,
) -> Model:
    """Load an .onnx, .tflite or .qnn file. With `strict`, refuse a model that needs NumPy.

    A streaming TFLite model needs `carry_state`: True makes its variables inputs and outputs, for
    `Model.stream`, and False starts each call afresh. `signature` picks one of a TFLite file's.
    """
    graph = read_graph(path, carry_state=carry_state, signature=signature)
    return Model(graph, threads, strict)


def from_torch(
    module: Any, example: Any, threads: int | None = None, strict: bool = False
) -> Model:
    """Convert a quantized or float PyTorch module by running it on an example, or a tuple."""
    from qnn.formats.torch_import import graph_from_torch

    return Model(graph_from_torch(module, example), threads, strict)
