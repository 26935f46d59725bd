"""Model: a graph, its plans and its arenas."""

import copyreg
import operator
import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qnn.arrays import Array
from qnn.compile.planner import Planner
from qnn.formats.qnn_file import decode, encode
from qnn.formats.saving import write_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.graph.simplify import simplify
from qnn.graph.validate import validate
from qnn.migration import upgrade_graph
from qnn.model import pixels, report
from qnn.model.inputs import as_input, default_shape
from qnn.model.names import Names
from qnn.model.stream import Stream
from qnn.runtime import native
from qnn.runtime.cache import ProgramCache
from qnn.runtime.settings import check_threads
from qnn.tensor import QTensor


class Model(native.ModelCall):
    """A network that is ready to run; `qnn.load` and its siblings make one.

    `model(*inputs)` returns the output, or a tuple of several, in fresh C-contiguous arrays.
    Any number of threads may call a model at once. They share its weights, and each gets an arena.
    """

    def __init__(self, graph: Graph, threads: int | None = None, strict: bool = False) -> None:
        """With `strict`, refuse a graph of which any part would be computed in NumPy."""
        if not isinstance(graph, Graph):
            raise TypeError(
                f"Model needs a Graph, got {type(graph).__name__}; qnn.load reads files"
            )
        self._threads = check_threads(threads)
        validate(graph := upgrade_graph(graph))  # Released pickles call this with their Graph.
        with native.StandardFloats():
            self.graph = simplify(graph)
            self._planner = Planner(self.graph, strict)
        self._names = Names(self.inputs, self.outputs)
        self._wraps = any(info.as_qtensor for info in self.outputs)
        first, *others = self._planner.stages
        # The extension runs by itself a program that is the whole model, for checked layouts.
        self._shortcuts = ProgramCache(0) if others else self._planner.programs[first]
        self._settings = first.settings

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self.graph.outputs)

    @property
    def accuracy(self) -> dict[str, float]:
        """Each output's signal-to-noise ratio in decibels, where `quantize_model` measured it."""
        return dict(self.graph.accuracy)

    @property
    def threads(self) -> int | None:
        """The model's own thread count, or None to follow `qnn.set_num_threads`."""
        return self._threads or None

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._threads = check_threads(threads)

    @property
    def fallbacks(self) -> dict[str, str]:
        """The nodes that NumPy computes, each with the reason."""
        return dict(self._planner.fallbacks)

    @property
    def exact(self) -> bool:
        """Whether every step is native, so that every CPU gives the same bytes."""
        return not self._planner.fallbacks

    @property
    def arena_bytes(self) -> int:
        """The work memory that the calls so far have needed, and that the model keeps."""
        return sum(arena.size for arena in self._planner.arenas)

    def _first_call(
        self, inputs: tuple[Any, ...], key: Hashable, arrays: tuple[Array, ...]
    ) -> tuple[Array, ...]:
        """Run inputs that have no shortcut; `key` and `arrays` are how the extension sees them."""
        checked = self._arrays(inputs)
        results = self._planner.run(checked, self._threads)
        program = self._shortcuts.get(native.program_key(checked, self._settings))
        if (
            program
            and key
            and key not in self._shortcuts
            and all(map(operator.is_, arrays, checked))
        ):
            self._shortcuts.add(key, program)  # The key of QTensors holds their quantization too.
        return results

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs by name, and return the outputs by name."""
        return self._names.run(self, inputs)

    def stream(
        self, pairs: Mapping[str, str] | None = None, *, initial: Mapping[str, Any] | None = None
    ) -> Stream:
        """Return a callable that owns the model's state and carries it from call to call.

        `pairs` maps inputs to the outputs that feed them, where the file does not declare that.
        `initial` gives first values by input name, in place of the file's or of zeros.
        """
        return Stream(self, pairs, initial)

    def _arrays(self, inputs: tuple[Any, ...]) -> tuple[Array, ...]:
        if len(inputs) != len(self.graph.inputs):
            names = [info.name for info in self.graph.inputs]
            raise TypeError(f"the model takes {len(names)} input(s), {names}, got {len(inputs)}")
        return tuple(map(as_input, inputs, self.graph.inputs))

    def _wrapped(self, results: tuple[Array, ...]) -> tuple[Any, ...]:
        return tuple(
            QTensor._trusted(y, info.scale, info.zero_point, None) if info.as_qtensor else y
            for info, y in zip(self.graph.outputs, results, strict=True)
        )

    def with_pixel_input(
        self,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        *,
        divisor: float | None = None,
        swap_red_blue: bool | None = None,
        layout: str | None = None,
        fit: str | None = None,
        size: tuple[int, int] | None = None,
        fill: int | None = None,
    ) -> "Model":
        """Return a model whose first input is uint8 pixels, (batch, height, width, channels).

        It gives the bytes that this one gives for `(pixels / divisor - mean) / std` in float32.
        `swap_red_blue` first reverses the channels, so `mean` and `std` are in the model's order.
        `layout`, "nchw" or "nhwc", is this model's, and needed only if its shape fits both.
        With `fit`, "crop", "stretch" or "letterbox" on the grey `fill`, frames may have any size;
        `size` is the (height, width) that they get where this model leaves it free.
        The defaults are those of `Preprocessing`; or, without any of `mean`, `std` and `divisor`,
        what `qnn quantize` recorded.
        """
        graph = pixels.with_pixel_input(
            self.graph,
            mean=mean,
            std=std,
            divisor=divisor,
            swap_red_blue=swap_red_blue,
            layout=layout,
            fit=fit,
            size=size,
            fill=fill,
        )
        return Model(graph, self.threads, self._planner.strict)

    def placement(self, height: int, width: int) -> pixels.Placement:
        """Return the scale and offset that `fit` gives a frame of this size."""
        return pixels.placement(self.graph, height, width)

    def profile(self, *inputs: Any, repeats: int = 10) -> report.Profile:
        """Time each step on these inputs. The figures are medians; print the result for a table."""
        return report.profile(self._planner, self._arrays(inputs), self._threads, repeats)

    def summary(self, *inputs: Any) -> str:
        """Describe the inputs, the outputs, and each step with its kernel or why NumPy runs it.

        Kernels depend on shapes: pass inputs where more than the batch size is free.
        """
        arrays = self._arrays(inputs) if inputs else None
        shapes = [shape for shape in map(default_shape, self.inputs) if shape is not None]
        if arrays is None and len(shapes) == len(self.inputs):
            arrays = tuple(map(np.zeros, shapes, (info.dtype for info in self.inputs)))
        return report.summary(self._planner, arrays, self._threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .qnn file, or standard QDQ ONNX if the suffix is .onnx."""
        write_graph(self.graph, path)

    def __reduce__(self) -> tuple[Any, ...]:
        state = (b"".join(encode(self.graph)), self.threads, self._planner.strict)
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[bytes, int | None, bool]) -> None:
        contents, threads, strict = state
        Model.__init__(
            self, decode(np.frombuffer(contents, np.uint8), "the pickle"), threads, strict
        )

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(report.describe, each)) for each in (self.inputs, self.outputs)
        )
        return f"<qnn.Model {inputs} -> {outputs}>"
