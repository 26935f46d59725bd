"""From a file to a Graph: the suffix picks the reader."""

import importlib
import os
from typing import Any

from qnn.errors import ModelError
from qnn.formats.sniffing import check_contents
from qnn.graph.ir import Graph

# Imported on first use, so that `import qnn` needs no optional package.
READERS = {
    ".onnx": ("qnn.formats.onnx_import", "read_onnx"),
    ".tflite": ("qnn.formats.tflite_import", "read_tflite"),
    ".qnn": ("qnn.formats.qnn_file", "read_qnn"),
    ".pb": ("qnn.formats.caffe2_import", "read_caffe2"),
}

OPTIONS = {"init_net": ".pb", "seed": ".onnx", "signature": ".tflite"}
"""The options of `load` that only one reader has."""


def read_graph(path: str | os.PathLike[str], **options: Any) -> Graph:
    """Read a model file. The options are those of `load`, and None leaves one unset."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    path = os.fspath(path)
    suffix = os.path.splitext(path)[1].lower()
    check_contents(path, suffix)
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
