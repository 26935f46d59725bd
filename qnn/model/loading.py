"""From a file or a PyTorch module to a Model."""

import os
from typing import Any

from qnn.formats.reading import read_graph
from qnn.model import Model
from qnn.runtime import native


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    strict: bool = False,
    *,
    carry_state: bool | None = None,
    signature: str | None = None,
    init_net: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Model:
    """Load an .onnx, .tflite, .qnn or Caffe2 .pb file. With `strict`, refuse what needs NumPy.

    A streaming TFLite model needs `carry_state`: True makes its variables inputs and outputs, for
    `Model.stream`, and False starts each call afresh. `signature` picks one of a TFLite file's.
    `init_net` is the file with a Caffe2 net's weights, if that does not lie beside it.
    With a `seed`, an ONNX file's random operators draw the same numbers on every call.
    """
    with native.StandardFloats():  # Importers compute scales and tables.
        graph = read_graph(
            path, carry_state=carry_state, signature=signature, init_net=init_net, seed=seed
        )
    return Model(graph, threads, strict)


def from_torch(
    module: Any, example: Any = None, threads: int | None = None, strict: bool = False
) -> Model:
    """Convert a quantized or float PyTorch module, or a program of torch.export.

    example: a tensor, a tuple of them, or a dict of keyword arguments. A program needs none.
    """
    from qnn.formats.torch_import import graph_from_torch

    return Model(graph_from_torch(module, example), threads, strict)
