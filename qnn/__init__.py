"""A small int8 inference engine for CPUs that gives the same bytes on all of them."""

import importlib
from typing import TYPE_CHECKING, Any

from qnn import ops
from qnn.errors import ModelError
from qnn.model import Model
from qnn.model.loading import from_torch, load
from qnn.runtime.allocator import CachingAllocator
from qnn.runtime.settings import get_num_threads, isa, set_num_threads, supported_isas
from qnn.tensor import QTensor, choose_quantization, dequantize, quantize
from qnn.version import __version__ as __version__

if TYPE_CHECKING:
    from qnn.calibration import compare, quantize_model
    from qnn.model.tracing import trace

__all__ = [
    "CachingAllocator",
    "Model",
    "ModelError",
    "QTensor",
    "choose_quantization",
    "compare",
    "dequantize",
    "from_torch",
    "get_num_threads",
    "isa",
    "load",
    "ops",
    "quantize",
    "quantize_model",
    "set_num_threads",
    "supported_isas",
    "trace",
]

# Imported on first use, so that a process that only runs models starts sooner.
_LAZY = {"compare": "calibration", "quantize_model": "calibration", "trace": "model.tracing"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qnn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qnn.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
