"""Rules for moving data, which mostly changes a view and emits nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.graph.lowering.context import Context, Instruction, Unsupported
from qnn.graph.lowering.elementwise import dequantized, requantized
from qnn.operations import MOVEMENT, OPERATIONS
from qnn.operations.geometry import integers, normal_axis, pad_pairs, reshape_target
from qnn.operations.limits import check_result_shape
from qnn.ops import movement
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.tensor import quantize


@dataclass(frozen=True)
class _Movable:
    """Enough of an array's interface for the NumPy forms of the movements."""

    schedule: Schedule
    view: View

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return self.view.ndim

    def reshape(self, shape: Shape) -> "_Movable":
        return _Movable(self.schedule, self.schedule.reshape(self.view, shape))

    def transpose(self, axes: Sequence[int]) -> "_Movable":
        return _Movable(self.schedule, self.view.transpose(axes))

    def __getitem__(self, slices: tuple[slice, ...]) -> "_Movable":
        return _Movable(self.schedule, self.view[slices])


def lower_movement(context: Context, node: Node) -> Instruction:
    context.require_static(*node.inputs[1:])
    attrs = {**node.attrs, "num_outputs": len(node.outputs)} if node.op == "Split" else node.attrs

    def emit(schedule: Schedule, x: View, *arguments: Array) -> View | tuple[View, ...]:
        if node.op == "Expand":
            return x.broadcast_to(
                check_result_shape(np.broadcast_shapes(x.shape, integers(*arguments)))
            )
        moved = OPERATIONS[node.op](_Movable(schedule, x), *arguments, **attrs)
        return tuple(part.view for part in (moved if isinstance(moved, tuple) else (moved,)))

    for kind in (context.quantized, context.bytes):
        if node.inputs[0] in kind:
            kind.update(node.outputs)
    return Instruction((node,), node.inputs[:1], emit, node.inputs[1:], needs_scales=False)


def _shuffling_reshape(context: Context, concat: Node) -> Node | None:
    """Return the Reshape with which a channel shuffle of two joined halves would begin."""
    reshape = context.only_reader(concat, "Reshape")
    if len(concat.inputs) != 2 or reshape is None or reshape.input(1) not in context.constants:
        return None
    transpose, axis = context.only_reader(reshape, "Transpose"), concat.attrs["axis"]
    perm = transpose.attrs.get("perm", ()) if transpose else ()
    if axis < 0:  # The Reshape adds one axis to the Concat's.
        axis += len(perm) - 1
    return reshape if perm[axis : axis + 2] == (axis + 1, axis) else None


def lower_concat(context: Context, node: Node) -> Instruction:
    on_bytes = not context.bytes.isdisjoint(node.inputs)
    if not on_bytes and context.quantized.isdisjoint(node.inputs):
        raise Unsupported("none of its inputs is quantized with one scale")
    output, reshape = context.demand(node.output), _shuffling_reshape(context, node)
    nodes = (node, reshape) if reshape else (node,)

    def emit(schedule: Schedule, *parts: View) -> View:
        axis = normal_axis(node.attrs["axis"], parts[0].ndim)
        if output is not None:
            # The last input was computed last, so its table can fuse if it comes first.
            parts = tuple(requantized(schedule, x, output) for x in parts[::-1])[::-1]
        elif len({(x.scale, x.zero_point, x.dtype) for x in parts}) > 1:
            parts = tuple(dequantized(schedule, x) for x in parts)
        joined = check_result_shape(movement.joined_shape(parts, axis))
        if reshape is None:
            return movement.emit_concat(schedule, parts, axis)
        target = context.constants[reshape.inputs[1]]
        shape, (a, b) = reshape_target(joined, target, **reshape.attrs), parts
        stacked = (*a.shape[:axis], 2, *a.shape[axis:])
        if shape == stacked and a.shape == b.shape and a.dtype.itemsize == 1:
            # With the halves interleaved in memory, the rest of the shuffle is a view.
            return movement.emit_interleaved_stack(schedule, a, b, axis)
        return schedule.reshape(movement.emit_concat(schedule, parts, axis), shape)

    if on_bytes:
        context.bytes.add(nodes[-1].output)
    elif output is not None:
        context.quantized.add(nodes[-1].output)
    return Instruction(nodes, node.inputs, emit, needs_scales=False)


def lower_pad(context: Context, node: Node) -> Instruction:
    mode, output = node.attrs.get("mode", "constant"), context.demand(node.output)
    if mode not in movement.PAD_MODES.values():
        raise Unsupported(f"its mode is {mode}")

    def emit(
        schedule: Schedule,
        x: View,
        pads: Array,
        value: Array | None = None,
        axes: Array | None = None,
    ) -> View:
        pairs = pad_pairs(pads, x.ndim, axes)
        check_result_shape([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)])
        if any(before == -after != 0 for before, after in pairs[:1]):
            raise Unsupported("it shifts the batch")  # shapes hide that from batching.py
        cuts = zip(x.shape, pairs, strict=True)
        x = x[tuple(slice(max(-a, 0), max(size + min(b, 0), 0)) for size, (a, b) in cuts)]
        widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
        if mode != "constant" and not movement.has_enough_to_repeat(x.shape, widths, mode):
            raise Unsupported("it pads by more than its input's size")
        fill = 0 if value is None or mode != "constant" else value.item()
        if x.scale is not None and output is not None:
            x = requantized(schedule, x, output)
        if x.scale is not None:
            q = quantize(fill, x.scale, x.zero_point, x.dtype)
            if output is None and q.dequantize() != fill:
                raise Unsupported(f"its input's scale cannot express the value {fill}")
            fill = q.values.item()
        return movement.emit_pad(schedule, x, widths, mode, fill)

    return context.rearranging(node, emit)


RULES = {**dict.fromkeys(MOVEMENT, lower_movement), "Concat": lower_concat, "Pad": lower_pad}
