"""Schedule: collects the steps of an operator or a model, with the views that they work on."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import MAX_ELEMENTS, Array, DType, Shape
from qnn.runtime import native, settings
from qnn.runtime.fuse import ByteMap, Task
from qnn.runtime.memory import aligned_memory
from qnn.runtime.sizes import Derived, derive_sizes, most
from qnn.runtime.view import INT8, UINT8, Buffer, View, dense_strides, loop_nest

BYTES_PER_CYCLE = 8  # what one core moves beyond its L2 cache
ROW_BYTES_PER_CYCLE = 16  # what a typical element-wise kernel reads and writes
LONGEST_PERIOD = 4096  # elements; beyond it few blocks span two rows


def _is_short_constant(x: View, length: int) -> bool:
    """Whether a run of `length` elements of `x` is the whole of a small constant."""
    values = x.buffer.constant
    if not isinstance(values, np.ndarray) or not values.flags.c_contiguous:
        return False
    return values.size <= LONGEST_PERIOD and length * x.dtype.itemsize == values.nbytes


class Schedule:
    def __init__(self, arrays: tuple[Array, ...]) -> None:
        """`arrays` are the program's inputs, and perhaps the arrays that will be its outputs."""
        self.isa, self.arrays, self.tape = settings.active, arrays, native.Tape(arrays)
        self.name = ""
        """Labels the tasks that are emitted next."""
        self.tasks: list[Task] = []
        self.results: list[View] = []
        self._next_slot = native.FIRST_ARRAY_SLOT

    def _take_slot(self) -> int:
        self._next_slot += 1
        return self._next_slot - 1

    def input(self, free: Container[int] = ()) -> View:
        """Declare the next of the arrays an input, whose sizes may change on the `free` axes.

        All inputs come before the first output.
        """
        index = self._next_slot - native.FIRST_ARRAY_SLOT
        (shape, strides), dtype = self.tape.layout(index, free), self.arrays[index].dtype
        buffer = Buffer(math.prod(shape) * dtype.itemsize, self._take_slot())
        return View(buffer, shape, strides, dtype)

    def constant(self, array: Any) -> View:
        """Return a view of an array, or of one that is derived from sizes."""
        example = array.example if isinstance(array, Derived) else array
        layout = derive_sizes(lambda each: each.shape + each.strides, array)
        shape, strides = layout[: example.ndim], layout[example.ndim :]
        # As for inputs: a Size that is always 1 would only cost guards.
        shape = tuple(
            n if known > 1 else int(n) for n, known in zip(shape, example.shape, strict=True)
        )
        buffer = Buffer(math.prod(shape) * example.itemsize, native.CONSTANT_SLOT, array)
        return View(buffer, shape, strides, example.dtype)

    def new(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        """Return a view of fresh arena memory. Steps write int8 in its unsigned form."""
        if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
            raise ValueError(
                f"a tensor of shape {shape} exceeds the limit of {MAX_ELEMENTS} elements"
            )
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        strides = dense_strides(shape, dtype.itemsize, order)
        return View(buffer, shape, strides, dtype, flipped=dtype == INT8)

    def new_like(self, x: View, shape: Shape, order: Sequence[int] | None = None) -> View:
        """Return fresh memory for bytes that mean what those of `x` do."""
        fresh = self.new(shape, x.dtype, order)
        return replace(fresh, scale=x.scale, zero_point=x.zero_point, flipped=x.flipped)

    def emit(
        self,
        step: native.Step,
        kernel: str,
        output: View,
        *inputs: View,
        more_outputs: tuple[View, ...] = (),
        cycles: float | None = None,
        multiply_adds: int = 0,
        takes_followers: bool = False,
    ) -> None:
        """Append a step. One that `takes_followers` reports each finished range of its output."""
        outputs, operands = (output, *more_outputs), (output, *more_outputs, *inputs)
        for code, view in zip(step.types, operands, strict=False):
            stored = UINT8 if view.dtype == INT8 else view.dtype
            assert code in (".", stored.char) or stored == code, kernel  # an integer has two codes
        if not any(view.size for view in outputs):
            return
        if cycles is None:
            cycles = sum(view.size * view.dtype.itemsize for view in operands) / ROW_BYTES_PER_CYCLE
        step.operand_count = len(operands)
        step.complaint = f"node {self.name!r} cannot run: {step.complaint}"
        details = (cycles, multiply_adds, takes_followers)
        self.tasks.append(Task(step, kernel, self.name, outputs, inputs, *details))

    def rows(
        self,
        step: native.RowStep,
        kernel: str,
        output: View,
        *inputs: View,
        cycles: float | None = None,
    ) -> View:
        """Append an element-wise step, and return the fresh `output`. Inputs broadcast to it."""
        assert output.fills_buffer, kernel
        views = [self._along_rows(x.broadcast_to(output.shape), output) for x in inputs]
        step.cover(output.size, [x.dtype.itemsize for x in (output, *views)])
        for index, x in enumerate(views, 1):
            shape, (_, strides) = loop_nest(output, x)
            if strides == (0, x.dtype.itemsize) and _is_short_constant(x, shape[1]):
                step.repeat(index, int(shape[1]))
                views[index - 1] = replace(x, buffer=self._repeated(x, step.block))
            elif strides != (x.dtype.itemsize,):
                step.walk(index, shape, strides)
        self.emit(step, kernel, output, *views, cycles=cycles, takes_followers=True)
        return output

    def byte_rows(self, byte_map: ByteMap, kernel: str, output: View, *inputs: View) -> View:
        """The same for a step that tables.py may compose with its neighbours."""
        self.rows(native.RowStep(*byte_map), kernel, output, *inputs)
        if output.size:
            self.tasks[-1].byte_map = byte_map
        return output

    def _repeated(self, x: View, more: int) -> Buffer:
        """Continue a constant for each channel, so that a block may start anywhere within it."""
        values = x.buffer.constant
        longer = aligned_memory((values.size + more) * values.itemsize).view(values.dtype)
        longer[:] = np.resize(values, longer.size)
        return self.constant(longer).buffer

    def _along_rows(self, x: View, output: View) -> View:
        """Return `x` with an innermost loop that is contiguous or repeats one element."""
        _, (_, strides) = loop_nest(output, x)
        if strides[-1] in (0, x.dtype.itemsize):
            return x
        own = tuple(n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True))
        return self.copy(replace(x, shape=own), output.order).broadcast_to(x.shape)

    def copy_into(self, target: View, source: View) -> None:
        """Copy between views of equal shape and dtype. Only a fresh target can differ in flip."""
        if target.flipped != source.flipped:
            self.byte_rows(ByteMap(self.isa, "clamp", bytes([128, 0, 255])), "flip", target, source)
            return
        shape, strides = loop_nest(target, source)
        itemsize = source.dtype.itemsize
        step: native.LoopStep
        if strides[0][-1] == strides[1][-1] == itemsize:
            if len(shape) == 1:
                step, unit = native.CopyStep(self.isa, itemsize), 256
            else:
                step, unit = native.CopyStep(self.isa, shape[-1] * itemsize), 1
                shape, strides = shape[:-1], [each[:-1] for each in strides]
        elif itemsize in (1, 4) and strides[0][-1] == itemsize and itemsize in strides[1]:
            step, unit = native.TransposeStep(self.isa, shape[-1], strides[1][-1], itemsize), 64
            columns = strides[1].index(itemsize)
            axes = [*(axis for axis in range(len(shape) - 1) if axis != columns), columns]
            shape, *strides = (tuple(each[axis] for axis in axes) for each in (shape, *strides))
        else:
            step, unit = native.CopyStep(self.isa, itemsize), 64
        step.loop_over(shape, strides, unit)
        kernel = "transpose" if isinstance(step, native.TransposeStep) else "copy"
        self.emit(step, kernel, target, source)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        target = self.new_like(x, x.shape, order)
        self.copy_into(target, x)
        return target

    def contiguous(self, x: View) -> View:
        return x if x.is_dense() else self.copy(x)

    def unsigned(self, x: View) -> View:
        """Return `x` with bytes that kernels can read."""
        if x.is_unsigned:
            return x
        target = replace(self.new_like(x, x.shape, x.order), flipped=True)
        self.copy_into(target, x)
        return target

    def with_slack(self, x: View, slack: int) -> View:
        """Return `x` in memory where reading `slack` bytes beyond either end is harmless."""
        if slack and x.buffer.slot is not None:
            x = self.copy(x)
        x.buffer.slack = most(x.buffer.slack, slack)
        return x

    def reshape(self, x: View, shape: Shape) -> View:
        """Reshape as NumPy does. A copy keeps as much of the memory order as it can."""
        if math.prod(shape) != x.size or any(size < 0 for size in shape):
            raise ValueError(f"cannot reshape {x.shape} to {shape}")
        if (view := x.reshaped(shape)) is None:
            groups = sorted(x.merged_axes(shape), key=lambda g: -min(abs(x.strides[a]) for a in g))
            order = [axis for axis in range(x.ndim) if x.shape[axis] == 1]
            return self.reshape(self.copy(x, order + [a for g in groups for a in g]), shape)
        return view

    def pad(self, x: View, widths: Sequence[tuple[int, int]], byte: int) -> View:
        """Return `x`, contiguous, with (before, after) more of `byte` on each axis."""
        padded = [axis for axis, pair in enumerate(widths) if sum(pair)]
        if not padded:
            return x
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        result, last = self.new_like(x, shape), padded[-1]
        if not x[(slice(1),) * last].is_dense():
            x = self.copy(x)
        outer = list(zip(x.shape[:last], x.strides, widths, strict=False))
        inside = [(0, 1)] + [(before, before + size) for size, _, (before, _) in outer]
        lengths = (widths[last][0], x.shape[last], widths[last][1])
        left, middle, right = (length * result.strides[last] for length in lengths)
        step = native.PadStep(self.isa, inside, left, middle, right, byte)
        step.loop_over((1, *shape[:last]), [(0, *each.strides[:last]) for each in (result, x)])
        corner = x.offset - sum(before * stride for _, stride, (before, _) in outer)
        self.emit(step, "pad", result, replace(x, offset=corner))
        return result

    def output(self, x: View, strides: Shape | None = None) -> None:
        """Declare the program's next output, by default without gaps and in the order of `x`."""
        if strides is None:
            strides = dense_strides(x.shape, x.dtype.itemsize, x.order)
        target = View(Buffer(x.size * x.dtype.itemsize), x.shape, strides, x.dtype)
        self.results.append(replace(target, scale=x.scale, zero_point=x.zero_point))
        if x.flipped:
            order = target.order if target.fills_buffer else x.order
            plain = replace(self.new_like(x, x.shape, order), flipped=False)
            self.copy_into(plain, x)
            x = plain
        unclaimed = x.buffer.slot is None and not x.buffer.slack
        if unclaimed and x.fills_buffer and x.has_strides(strides):
            x.buffer.slot = self._take_slot()
        else:
            target.buffer.slot = self._take_slot()
            self.copy_into(target, x)
