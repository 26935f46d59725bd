"""Lowering: each dequantize -> operation -> quantize of a Graph becomes an integer operator.

It runs once for a model, and packs the weights. A rule returns an Instruction, or raises
Unsupported to leave its node to NumPy.
"""

from collections.abc import Callable
from dataclasses import replace

from qnn.errors import ModelError
from qnn.graph.ir import Graph, Node
from qnn.graph.lowering import elementwise, layers, movement, pixels, pools, reductions, resize
from qnn.graph.lowering.context import Context, Instruction, Unsupported
from qnn.operations import MISFITS, MOVEMENT

RULES: dict[str, Callable[[Context, Node], Instruction]] = {
    **elementwise.RULES,
    **layers.RULES,
    **movement.RULES,
    **pixels.RULES,
    **pools.RULES,
    **reductions.RULES,
    **resize.RULES,
}


def _lower_node(context: Context, node: Node) -> Instruction:
    if node.output in context.static:
        return Instruction((node,), node.inputs)
    try:
        if node.op not in RULES:
            raise Unsupported("qnn has no integer operator for it")
        return RULES[node.op](context, node)
    except Unsupported as reason:
        return Instruction((node,), node.inputs, reason="" if node.op in MOVEMENT else str(reason))
    except ModelError:
        raise
    except MISFITS as error:
        raise ModelError(f"{node} is malformed: {error}") from error


def _is_movement(instruction: Instruction) -> bool:
    return instruction.nodes[0].op in MOVEMENT


def _needed(instructions: list[Instruction], context: Context) -> list[Instruction]:
    """Drop what native steps took over, and leave to NumPy the movements between NumPy steps."""
    near_native: set[str] = set()
    for instruction in instructions:
        if instruction.emit and (
            not _is_movement(instruction) or instruction.inputs[0] in near_native
        ):
            near_native.update(instruction.outputs)
    live, kept = set(context.results), []
    for instruction in reversed(instructions):
        if live.isdisjoint(instruction.outputs):
            continue
        if _is_movement(instruction) and near_native.isdisjoint(instruction.outputs):
            instruction = replace(instruction, emit=None)
        if instruction.emit:
            near_native.update(instruction.inputs)
        live.update(instruction.reads)
        kept.append(instruction)
    return kept[::-1]


def lower(graph: Graph) -> list[Instruction]:
    """Return the instructions of a simplified graph, in execution order."""
    context, instructions, absorbed = Context(graph), [], set[Node]()
    for node in graph.nodes:
        if node not in absorbed:
            instructions.append(_lower_node(context, node))
            absorbed.update(instructions[-1].nodes)
    return _needed(instructions, context)
