"""Planner: runs a model's stages, binding a program for each when it meets new shapes."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.compile.lower import Instruction, Lowering
from qnn.compile.plan import ABSENT, Walk, typed
from qnn.compile.stages import Stage, cut_into_stages
from qnn.errors import ModelError
from qnn.graph.batching import keeps_samples_apart
from qnn.graph.branches import are_met
from qnn.graph.ir import Graph
from qnn.operations import MOVEMENT, blas, evaluate
from qnn.runtime import native
from qnn.runtime.cache import Binder, ProgramCache
from qnn.runtime.chunks import ChunkedProgram, chunk_size
from qnn.runtime.link import Template

PROGRAM_BYTES = 8 << 20  # for all stages of a model
Runnable = native.Program | ChunkedProgram


class TimedStep(NamedTuple):
    name: str
    kernel: str
    shape: Shape | None
    seconds: float
    multiply_adds: int = 0


Observer = Callable[[TimedStep], None]


class Planner:
    def __init__(self, graph: Graph, strict: bool) -> None:
        self.graph, self.strict, self.lowering = graph, strict, Lowering(graph)
        self.instructions = self.lowering.lower()
        self.fallbacks = {str(each.node): each.reason for each in self.instructions if each.reason}
        if strict and self.fallbacks:
            causes = "; ".join(f"{node}: {reason}" for node, reason in self.fallbacks.items())
            raise ModelError(f"strict=True, but these nodes would run in NumPy: {causes}")
        self.stages, self._last_reader = cut_into_stages(
            graph, self.instructions, self.lowering.is_constant
        )
        self.arenas: list[Array] = []
        self.programs = {
            stage: ProgramCache[Runnable](PROGRAM_BYTES // len(self.stages))
            for stage in self.stages
        }
        self.binders = {stage: Binder(self.arenas) for stage in self.stages}
        self._constants: dict[str, Array | None] = {}

    def constant(self, name: str) -> Array | None:
        """Weights are dequantized only when something asks for them as floats."""
        if name and name not in self._constants:
            self._constants[name] = self.lowering.constant(self.lowering.inputs[name])
        return self._constants.get(name)

    def run(
        self, inputs: tuple[Array, ...], threads: int, observe: Observer | None = None
    ) -> tuple[Array, ...]:
        values = dict(zip(self.stages[0].imports, inputs, strict=True))
        for stage in self.stages[:-1]:
            values.update(
                zip(stage.exports, self._run_program(stage, values, threads, observe), strict=True)
            )
            with native.StandardFloats(), blas.limited_to(threads or native.get_threads()):
                for instruction in stage.numpy:
                    self._run_numpy(instruction, values, observe)
        return self._run_program(self.stages[-1], values, threads, observe)

    def _run_program(
        self, stage: Stage, values: dict[str, Array], threads: int, observe: Observer | None
    ) -> tuple[Array, ...]:
        arrays = tuple([values.get(name, ABSENT) for name in stage.imports])
        self._release(stage, stage.imports, values)
        key, programs = native.program_key(arrays, stage.settings), self.programs[stage]
        program = programs.get(key) or programs.add(key, self._bind_batch(stage, arrays, threads))
        return (
            program(arrays, threads)
            if observe is None
            else _observed(program, arrays, threads, observe)
        )

    def _run_numpy(
        self, instruction: Instruction, values: dict[str, Array], observe: Observer | None
    ) -> None:
        def value(name: str) -> Any:
            return values[name] if name in values else self.constant(name)

        node, start = instruction.node, time.perf_counter()
        if are_met(instruction.guards, value):
            for name, y in zip(
                node.outputs, evaluate(node, [*map(value, node.inputs)]), strict=True
            ):
                if name in self._last_reader:
                    values[name] = typed(y, self.lowering.inputs[name])
            if observe:
                observe(describe_instruction(instruction, time.perf_counter() - start))
        self._release(instruction, instruction.reads, values)

    def _release(self, reader: object, names: Iterable[str], values: dict[str, Array]) -> None:
        for name in names:
            if self._last_reader[name] is reader:
                values.pop(name, None)

    def _bind(self, stage: Stage, arrays: tuple[Array, ...], threads: int) -> native.Program:
        def plan() -> Template:
            walk = Walk(
                self.lowering.inputs, self.constant, dict(zip(stage.imports, arrays, strict=True))
            )
            walk.run(stage.planned)
            return walk.finish(stage.exports, for_the_caller=stage is self.stages[-1])

        return self.binders[stage].bind(arrays, plan, None, threads)

    def _bind_batch(self, stage: Stage, arrays: tuple[Array, ...], threads: int) -> Runnable:
        """Bind a few samples at a time, where that helps and changes nothing."""
        batch, *others = {x.shape[0] if x.ndim else 0 for x in arrays} or {0}
        if batch > 1 and not others and len(self.stages) == 1 and self._keeps_samples_apart:
            with contextlib.suppress(ModelError):  # The batch size is written into the model.
                single = self._bind(stage, tuple(x[:1] for x in arrays), threads)
                size = chunk_size(batch, single.arena_bytes, self._weight_bytes)
                if size < batch:
                    chunk = (
                        single
                        if size == 1
                        else self._bind(stage, tuple(x[:size] for x in arrays), threads)
                    )
                    return ChunkedProgram(chunk, batch, size)
        return self._bind(stage, arrays, threads)

    @functools.cached_property
    def _keeps_samples_apart(self) -> bool:
        return keeps_samples_apart(self.graph)

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(value.nbytes for value in self.graph.constants.values())


def describe_instruction(instruction: Instruction, seconds: float = 0) -> TimedStep:
    node = instruction.node
    if instruction.reason:
        kernel = f"NumPy {node.op} (float fallback: {instruction.reason})"
    else:
        kernel = f"{'view:' if node.op in MOVEMENT else 'native'} {node.op}"
    return TimedStep(node.name or node.output, kernel, None, seconds)


def _observed(
    program: Runnable, arrays: tuple[Array, ...], threads: int, observe: Observer
) -> tuple[Array, ...]:
    inner, chunks, example = program, 1, arrays
    if isinstance(program, ChunkedProgram):
        inner, chunks = program.program, program.batch // program.size
        example = tuple(x[: program.size] for x in arrays)
    assert isinstance(inner, native.Program)
    tasks = inner.template.tasks
    results, times = program.allocate_outputs(), np.empty(len(tasks) + 1)
    program.run(arrays + results, threads, times)
    sizes = inner.template.resolve(
        example, [(task.output.shape, task.multiply_adds) for task in tasks]
    )
    for task, (shape, work), seconds in zip(tasks, sizes, np.diff(times).tolist(), strict=True):
        kernel = " + ".join(link.kernel for link in task.chain)
        observe(TimedStep(task.name, kernel, shape, seconds, work * chunks))
    return results
