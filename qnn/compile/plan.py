"""Planning: a walk over instructions with views in place of arrays, which leaves a Template.

Sizes are those of runtime/sizes.py, so the template serves every shape that takes the same way.
The value of a static tensor is an array, an array of such sizes, or derived from them.
"""

import contextlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.compile.lower import Instruction
from qnn.errors import ModelError
from qnn.graph.branches import are_met
from qnn.graph.inference import NO_DTYPE, compute_on_sizes, may_hold_sizes
from qnn.graph.ir import Node
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.operations import MISFITS, SHAPE_READERS, fold
from qnn.operations.evaluation import as_tuple
from qnn.operations.site import Input
from qnn.runtime.link import Template
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import Derived, derive, derive_sizes, is_free
from qnn.runtime.view import View, dense_strides
from qnn.shapes.types import is_known

ABSENT = np.empty(0, np.float32)
"""Stands for a tensor of a branch that is not taken."""


def typed(x: Any, like: Input | None) -> Any:
    """Hold a value to the dtype that later steps were prepared for."""
    return x if x is None or not like or like.dtype in (x.dtype, NO_DTYPE) else x.astype(like.dtype)


def _as_sizes(value: Any) -> Any:
    """Return a derived array in a form on which planning can decide."""
    if not isinstance(value, Derived):
        return value
    tuple(map(int, derive_sizes(np.shape, value)))
    if value.example.dtype.kind == "f":  # The plan then holds for these numbers alone.
        tuple(map(int, derive_sizes(np.ndarray.tobytes, value)))
        return value.example
    sizes = derive_sizes(lambda array: array.ravel().tolist(), value)
    return np.array(sizes, object).reshape(value.example.shape)


class Walk:
    def __init__(
        self,
        tensors: dict[str, Input],
        constant: Callable[[str], Array | None],
        imports: dict[str, Array],
    ) -> None:
        self.tensors, self.constant = tensors, constant
        self.schedule = Schedule(tuple(imports.values()))
        self.views: dict[str, View] = {}
        self.values: dict[str, Any] = {}
        self._imports = {name: index for index, name in enumerate(imports)}
        for name in imports:
            x = tensors[name]
            free = [
                axis
                for axis in range(imports[name].ndim)
                if x.rank != imports[name].ndim or not is_known([x.shape[axis]])
            ]
            view = self.schedule.input(free)
            self.views[name] = view.quantized(*x.held[:2]) if x.held else view

    def value(self, name: str) -> Any:
        if name in self._imports and name not in self.values:
            # A program may keep a view of it as a constant, and the caller may change the array.
            self.values[name] = derive(np.copy, self.schedule.tape.contents(self._imports[name]))
        return self.values[name] if name in self.values else self.constant(name)

    def view(self, name: str) -> View | None:
        if name not in self.views and (value := self.value(name)) is not None:
            self.views[name] = self.schedule.constant(derive(typed, value, self.tensors[name]))
        return self.views.get(name)

    def run(self, instructions: Sequence[Instruction]) -> None:
        for each in instructions:
            if not are_met(each.guards, lambda name: _as_sizes(self.value(name))):
                continue
            if each.is_static:
                self.values.update(zip(each.outputs, self._compute(each.node), strict=True))
            else:
                self.views.update(zip(each.outputs, self._emit(each), strict=False))

    def _compute(self, node: Node) -> Sequence[Any]:
        inputs, results = (
            [self.tensors.get(name) for name in names] for names in (node.inputs, node.outputs)
        )
        values = [
            self.view(name) if node.op in SHAPE_READERS else self.value(name)
            for name in node.inputs
        ]
        if node.op in SHAPE_READERS or (
            is_free(values) and all(may_hold_sizes(x) for x in inputs + results if x)
        ):
            with contextlib.suppress(*MISFITS):
                found = compute_on_sizes(node, list(map(_as_sizes, values)))
                return [
                    y if is_free(y) else typed(y, x) for y, x in zip(found, results, strict=True)
                ]

        def compute(*arrays: Array | None) -> list[Array]:
            return list(map(typed, fold(node, list(map(typed, arrays, inputs))), results))

        together = derive(compute, *values)
        return [derive(itemgetter(index), together) for index in range(len(results))]

    def _emit(self, instruction: Instruction) -> tuple[View, ...]:
        node, native = instruction.node, instruction.native
        assert native is not None
        views = [x and self.view(x.name) for x in native.inputs]
        arguments = [x and _as_sizes(self.value(x.name)) for x in native.arguments]
        self.schedule.name = node.name or node.output
        try:
            return as_tuple(native.emit(self.schedule, *views, *arguments))
        except MISFITS as error:
            shapes = ", ".join(str(view.shape) for view in views if view)
            raise ModelError(f"{node} cannot run on inputs of shape {shapes}: {error}") from error

    def finish(self, exports: Sequence[str], for_the_caller: bool) -> Template:
        """The caller's results are real and C-contiguous; others stay as steps hold them."""
        for name in exports:
            view = self.view(name) or self.schedule.constant(ABSENT)
            self.schedule.name = name
            if for_the_caller:
                view = emit_dequantize(self.schedule, view)
            strides = dense_strides(view.shape, view.dtype.itemsize) if for_the_caller else None
            self.schedule.output(view.quantized(None), strides)
        return Template(self.schedule)
