"""What may be passed as a model: a file, a Model, or what PyTorch holds."""

import itertools
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from qnn.formats.reading import read_graph
from qnn.graph.ir import Graph
from qnn.model import Model
from qnn.model.loading import from_torch

Source = str | os.PathLike[str] | Model | Graph | Any
"""The last stands for PyTorch's modules and exported programs."""


def _is_a(source: Any, module: str, name: str) -> bool:
    """Whoever holds an object of PyTorch has imported it, so qnn need not."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def graph_of(source: Source, argument: str) -> Graph:
    if isinstance(source, Graph):
        return source
    if isinstance(source, Model):
        return source.graph
    if isinstance(source, str | os.PathLike):
        return read_graph(source)
    if _is_a(source, "torch.export", "ExportedProgram"):
        return from_torch(source).graph
    raise TypeError(
        f"{argument} is a {type(source).__name__}; pass a path or a qnn.Model, which "
        "qnn.from_torch(module, example) makes of a PyTorch module"
    )


def with_module_imported(source: Source, samples: Any) -> tuple[Source, Any]:
    """Import a PyTorch module on the first sample, and return the samples with that put back."""
    if not _is_a(source, "torch.nn", "Module"):
        return source, samples
    if samples is None or isinstance(samples, str | bytes | Mapping):
        raise TypeError(
            "a PyTorch module needs an example: pass a list of input batches as samples, or "
            "qnn.from_torch(module, example) in place of the module"
        )
    if hasattr(samples, "ndim"):
        first = samples[:1]
    elif (first := next(rest := iter(samples), None)) is None:
        raise ValueError("samples is empty; pass at least one batch of typical inputs")
    else:
        samples = itertools.chain([first], rest)
    is_double = isinstance(first, np.ndarray) and first.dtype == np.float64  # NumPy's default
    return from_torch(source, first.astype(np.float32) if is_double else first), samples
