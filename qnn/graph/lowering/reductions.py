"""Rules for Softmax and ArgMax."""

from qnn.graph.ir import Node
from qnn.graph.lowering.context import Context, Instruction, Unsupported
from qnn.operations.geometry import normal_axis
from qnn.ops.reductions import emit_arg_max, emit_softmax
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View


def lower_softmax(context: Context, node: Node) -> Instruction:
    context.require_quantized(node.inputs[0])
    output = context.demand(node.output)

    def emit(schedule: Schedule, x: View) -> View:
        return emit_softmax(schedule, x, normal_axis(node.attrs.get("axis", -1), x.ndim), output)

    return context.native(node, emit) if output else Instruction((node,), node.inputs, emit)


def lower_arg_max(context: Context, node: Node) -> Instruction:
    on_bytes = node.inputs[0] in context.bytes
    if not on_bytes:
        context.require_quantized(node.inputs[0])
    if node.attrs.get("select_last_index"):
        raise Unsupported("it selects the last index")

    def emit(schedule: Schedule, x: View) -> View:
        axis = normal_axis(node.attrs.get("axis", 0), x.ndim)
        indices = emit_arg_max(schedule, x, axis)
        if node.attrs.get("keepdims", 1):
            return indices
        return schedule.reshape(indices, x.shape[:axis] + x.shape[axis + 1 :])

    return Instruction((node,), node.inputs, emit, needs_scales=not on_bytes)


RULES = {"ArgMax": lower_arg_max, "Softmax": lower_softmax}
