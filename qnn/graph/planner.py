"""Planning: from instructions and the layouts of the inputs to stages that can run.

A stage is one native program and then the NumPy instructions up to the next. What those return
may have a shape that depends on the data, so each stage is planned when it is first reached, for
the layouts that it then finds. A wholly native model is a single stage.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.graph import batching
from qnn.graph.ir import Graph
from qnn.graph.lowering import lower
from qnn.graph.lowering.context import Instruction, Unsupported
from qnn.operations import MISFITS, RANDOM, SHAPE_READERS, evaluate
from qnn.runtime import native
from qnn.runtime.chunks import ChunkedProgram
from qnn.runtime.fuse import Task
from qnn.runtime.link import Template
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View, dense_strides
from qnn.tensor import emit_dequantize

Observer = Callable[[Task | Instruction, float], None]
"""Hears of each step that ran, and of the seconds that it took."""


@dataclass
class Stage:
    program: native.Program | ChunkedProgram
    tasks: list[Task]
    imports: tuple[str, ...]
    exports: tuple[str, ...]
    """The program's first outputs. A quantized tensor is exported as its bytes."""
    reals: tuple[str, ...] = ()
    """Its other outputs: quantized tensors as floats, for the NumPy instructions."""
    numpy: list[tuple[Instruction, list[str]]] = field(default_factory=list)
    """Each with the tensors that it is the last to read."""
    end: int = 0
    live: tuple[str, ...] = ()
    known: dict[str, Array] = field(default_factory=dict)
    quantization: dict[str, tuple[float | None, int]] = field(default_factory=dict)
    following: dict[object, "Stage"] | None = None
    takes_all_inputs: bool = False
    """Whether the program alone is the model: its inputs, in order, give its outputs."""


class Planner:
    def __init__(self, graph: Graph, strict: bool) -> None:
        self.graph, self.strict = graph, strict
        self.instructions = lower(graph)
        self.fallbacks: dict[str, str] = {}
        for instruction in self.instructions:
            self.note_fallback(instruction)
        self.refuse_if_strict()
        self.first: dict[object, Stage] = {}
        self.arenas: list[Array] = []
        self._producers = graph.producers()
        self._dequantized: dict[str, Array] = {}
        self.last_use = {
            name: index for index, each in enumerate(self.instructions) for name in each.reads
        }
        self.last_use.update((info.name, len(self.instructions)) for info in graph.outputs)

    def note_fallback(self, instruction: Instruction) -> None:
        if instruction.is_fallback:
            self.fallbacks[str(instruction.nodes[0])] = instruction.reason

    def refuse_if_strict(self) -> None:
        if self.strict and self.fallbacks:
            causes = "; ".join(f"{node}: {reason}" for node, reason in self.fallbacks.items())
            raise ModelError(f"strict=True, but these nodes would run in NumPy: {causes}")

    def constant(self, name: str) -> Array | None:
        """Return a constant. Weights are dequantized only when NumPy asks for them."""
        if name in self.graph.constants:
            return self.graph.constants[name]
        if name not in self._dequantized:
            node = self._producers.get(name)
            if node is None or not all(
                n in self.graph.constants for n in filter(None, node.inputs)
            ):
                return None
            inputs = [self.graph.constants.get(source) for source in node.inputs]
            self._dequantized.update(zip(node.outputs, evaluate(node, inputs), strict=True))
        return self._dequantized[name]

    def run(
        self, inputs: tuple[Array, ...], threads: int, observe: Observer | None = None
    ) -> tuple[Array, ...]:
        values = {info.name: x for info, x in zip(self.graph.inputs, inputs, strict=True)}
        cache, stage = self.first, None
        while True:
            key = native.layout_keys(tuple(values.values()))
            stage = cache.get(key) or cache.setdefault(key, self._plan(stage, values, threads))
            results = _run_program(
                stage, [values[name] for name in stage.imports], threads, observe
            )
            if stage.following is None:
                return results
            values.update(zip(stage.exports, results, strict=False))
            reals = zip(stage.reals, results[len(stage.exports) :], strict=True)
            floats = {**stage.known, **values, **dict(reals)}
            values = {name: values[name] for name in stage.live if name in values}
            del results, reals
            for instruction, dead in stage.numpy:
                start = time.perf_counter()
                self.run_numpy(instruction, floats)
                for name in dead:
                    floats.pop(name, None)
                if observe:
                    observe(instruction, time.perf_counter() - start)
            values = {name: values[name] if name in values else floats[name] for name in stage.live}
            cache = stage.following

    def _plan(self, previous: Stage | None, arrays: dict[str, Array], threads: int) -> Stage:
        for_threads = (threads or native.get_threads()) > 1
        sizes = {x.shape[0] if x.ndim else 0 for x in arrays.values()}
        batch = sizes.pop() if previous is None and len(sizes) == 1 and not self.fallbacks else 0
        chunked = self._plan_chunks(arrays, batch, for_threads) if batch > 1 else None
        return chunked or _StageBuilder(self, previous, arrays, for_threads).build()

    def _plan_chunks(self, arrays: dict[str, Array], batch: int, for_threads: bool) -> Stage | None:
        """Return a stage that runs a few images at a time, if that helps and changes nothing."""
        whole = _StageBuilder(self, None, arrays, False)
        sketch = whole.build()
        weight_bytes = sum(value.nbytes for value in self.graph.constants.values())
        size = batching.chunk_size(batch, sketch.program.arena_bytes, weight_bytes)
        if size == batch or not sketch.takes_all_inputs:
            return None
        firsts = {name: x[:size] for name, x in arrays.items()}
        chunk = _StageBuilder(self, None, firsts, for_threads)
        try:
            stage = chunk.build()
        except ModelError:  # the batch size is written into the model
            return None
        walks = (
            batching.Walk(batch, whole.views, whole.known),
            batching.Walk(size, chunk.views, chunk.known),
        )
        outputs = [info.name for info in self.graph.outputs]
        if not stage.takes_all_inputs or not batching.keeps_images_apart(
            self.instructions, arrays, outputs, *walks
        ):
            return None
        count = batch // size
        tasks = [replace(task, multiply_adds=task.multiply_adds * count) for task in stage.tasks]
        return replace(stage, program=ChunkedProgram(stage.program, batch, size), tasks=tasks)

    def run_numpy(self, instruction: Instruction, values: dict[str, Array]) -> None:
        def find(names: Iterable[str]) -> list[Array | None]:
            return [values[name] if name in values else self.constant(name) for name in names]

        if instruction.call:
            try:
                values[instruction.outputs[0]] = instruction.call(*find(instruction.inputs))
            except MISFITS as error:
                raise ModelError(f"{instruction.nodes[0]} cannot run: {error}") from error
            return
        for node in instruction.nodes:
            values.update(zip(node.outputs, evaluate(node, find(node.inputs)), strict=True))
        values.pop("", None)


def _run_program(
    stage: Stage, inputs: list[Array], threads: int, observe: Observer | None
) -> tuple[Array, ...]:
    if observe is None:
        return stage.program(tuple(inputs), threads)
    results, times = stage.program.allocate_outputs(), np.empty(len(stage.tasks) + 1)
    stage.program.run((*inputs, *results), threads, times)
    for task, seconds in zip(stage.tasks, np.diff(times).tolist(), strict=True):
        observe(task, seconds)
    return results


class _StageBuilder:
    """Walks the instructions with views in place of arrays, folding what follows from shapes."""

    def __init__(
        self, planner: Planner, previous: Stage | None, arrays: dict[str, Array], for_threads: bool
    ) -> None:
        self.planner, self.arrays = planner, arrays
        self.position = previous.end if previous else 0
        self.known = dict(previous.known) if previous else {}
        self.quantization = dict(previous.quantization) if previous else {}
        self.schedule, self.for_threads = Schedule(tuple(arrays.values())), for_threads
        self.views: dict[str, View] = {}
        self.imports: list[str] = []
        self.is_first = previous is None
        for name in arrays:
            self._view(name)

    def _value(self, name: str) -> Array | None:
        return self.known[name] if name in self.known else self.planner.constant(name)

    def _view(self, name: str) -> View:
        if name in self.views:
            return self.views[name]
        if name in self.arrays:
            self.imports.append(name)
            view = self.schedule.input()
            view = view.quantized(*self.quantization.get(name, (None, 0)))
        else:
            value = self._value(name)
            assert value is not None
            view = self.schedule.constant(value)
        self.views[name] = view
        return view

    def _fold(self, instruction: Instruction) -> bool:
        node = instruction.nodes[0]
        if node.op in SHAPE_READERS:
            hollow = np.broadcast_to(np.uint8(0), self._view(node.inputs[0]).shape)
            (self.known[node.output],) = evaluate(node, [hollow])
        elif node.op in RANDOM or any(self._value(name) is None for name in instruction.reads):
            return False
        elif self.planner.constant(node.output) is None:
            self.planner.run_numpy(instruction, self.known)
        return True

    def _emit(self, instruction: Instruction) -> None:
        assert instruction.emit is not None
        node = instruction.nodes[0]
        views = [self._view(name) for name in instruction.inputs]
        arguments = [self._value(name) for name in instruction.arguments]
        if instruction.needs_scales and any(view.scale is None for view in views):
            raise Unsupported("its input came from NumPy")
        self.schedule.name = node.name or node.output
        try:
            results = instruction.emit(self.schedule, *views, *arguments)
        except MISFITS as error:
            shapes = ", ".join(str(view.shape) for view in views)
            raise ModelError(f"{node} cannot run on inputs of shape {shapes}: {error}") from error
        results = results if isinstance(results, tuple) else (results,)
        self.views.update(zip(instruction.outputs, results, strict=False))

    def _link(self) -> native.Program:
        arrays, arenas = self.schedule.arrays, self.planner.arenas
        program = Template(self.schedule).bind(arrays, arenas, aligned_memory, self.for_threads)
        assert program is not None
        return program

    def build(self) -> Stage:
        instructions = self.planner.instructions
        while self.position < len(instructions):
            instruction = instructions[self.position]
            self.position += 1
            if instruction.emit is None:
                if not self._fold(instruction):
                    return self._up_to_numpy(instruction)
                continue
            mark = self.schedule.mark()
            try:
                self._emit(instruction)
            except Unsupported as reason:
                self.schedule.undo(mark)
                instruction = replace(instruction, emit=None, reason=str(reason))
                self.planner.note_fallback(instruction)
                self.planner.refuse_if_strict()
                return self._up_to_numpy(instruction)
        results = [self._view(info.name) for info in self.planner.graph.outputs]
        for info, view in zip(self.planner.graph.outputs, results, strict=True):
            self.schedule.name = info.name
            if view.scale is not None:
                view = emit_dequantize(self.schedule, view)
            self.schedule.output(view, dense_strides(view.shape, view.dtype.itemsize))
        program = self._link()
        return Stage(
            program, program.template.tasks, tuple(self.imports), (), takes_all_inputs=self.is_first
        )

    def _up_to_numpy(self, first: Instruction) -> Stage:
        """End the program, and add the instructions that NumPy runs before the next one."""
        planner, start, numpy = self.planner, self.position - 1, [first]
        for instruction in planner.instructions[self.position :]:
            if instruction.emit or instruction.nodes[0].op in SHAPE_READERS:
                break
            if not self._fold(instruction):
                numpy.append(instruction)
            self.position += 1
        last_use, end = planner.last_use, self.position
        read = dict.fromkeys(name for instruction in numpy for name in instruction.reads)
        self.quantization.update(
            (name, (view.scale, view.zero_point)) for name, view in self.views.items() if view.scale
        )
        reals = {name: self._view(name) for name in read if name in self.quantization}
        made = [n for n in self.views if n not in self.arrays and self._value(n) is None]
        exports = [n for n in made if last_use.get(n, -1) >= (end if n in reals else start)]
        for name in exports:
            self.schedule.output(self.views[name].quantized(None))
        for name, view in reals.items():
            self.schedule.name = name
            self.schedule.output(emit_dequantize(self.schedule, view))

        last_reader = {name: instruction for instruction in numpy for name in instruction.reads}
        dead = [
            [n for n in each.reads if last_reader[n] is each and last_use[n] < end]
            for each in numpy
        ]
        computed = [name for instruction in numpy for name in instruction.outputs]
        program = self._link()
        return Stage(
            program,
            program.template.tasks,
            tuple(self.imports),
            tuple(exports),
            tuple(reals),
            list(zip(numpy, dead, strict=True)),
            end,
            tuple(n for n in (*self.arrays, *exports, *computed) if last_use.get(n, -1) >= end),
            self.known,
            self.quantization,
            {},
        )
