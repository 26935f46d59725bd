"""The rule for raw pixels: Cast, arithmetic with a constant for each channel, and quantization.

A channel has 256 possible values, so the chain becomes a table for each. The tables come from the
NumPy operations themselves, in float32, and so hold exactly what those would have computed.
"""

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.graph.lowering.context import Context, Instruction, Unsupported
from qnn.operations import evaluate
from qnn.operations.dtypes import DTYPES
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View, loop_nest
from qnn.tensor import quantize

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
MOST_CHANNELS = 64  # whose tables fill half of an L1 cache


def _chain(context: Context, cast: Node) -> tuple[tuple[Node, ...], dict[str, Array]]:
    """Follow the arithmetic after a Cast up to its quantization; return it with its constants."""
    chain, constants = [cast], {}
    while context.demand(name := chain[-1].output) is None:
        readers = context.consumers[name]
        if name in context.results or len(readers) != 1 or readers[0].op not in ARITHMETIC:
            raise Unsupported("its result is not quantized with one scale")
        (operand,) = (other for other in readers[0].inputs if other != name)
        if operand not in context.constants or context.constants[operand].dtype != FLOAT32:
            raise Unsupported(f"{readers[0]} after it has no float32 constant")
        constants[operand] = context.constants[operand]
        chain.append(readers[0])
    return tuple(chain), constants


def _emit_tables(schedule: Schedule, tables: Array, axis: int, x: View, result: View) -> View:
    pixels = [view[(slice(None),) * axis + (slice(1),)] for view in (result, x)]
    step = native.ChannelLookupStep(schedule.isa, tables, x.strides[axis])
    step.loop_over(*loop_nest(*pixels), unit=64)
    schedule.emit(step, "lookup per channel", result, x, cycles=result.size)
    return result


def lower_cast(context: Context, node: Node) -> Instruction:
    if node.inputs[0] not in context.bytes or DTYPES.get(node.attrs["to"]) != FLOAT32:
        raise Unsupported("qnn has an integer operator only for 8-bit integers cast to float32")
    chain, constants = _chain(context, node)
    output = context.quantized_output(chain[-1])
    spread: Shape = np.broadcast_shapes(*(value.shape for value in constants.values()))
    channels = max(spread, default=1)
    if not 1 <= channels == np.prod(spread) <= MOST_CHANNELS:
        raise Unsupported("the constants after it are not one for each of a few channels")

    def tabulate(x: View, result: View) -> Array:
        stored = np.arange(256, dtype=np.uint8) ^ np.uint8(128 * x.flipped)
        values = {**constants, node.inputs[0]: stored.view(x.dtype).reshape(-1, *[1] * len(spread))}
        for link in chain:
            (values[link.output],) = evaluate(link, [values[name] for name in link.inputs])
        real = values[chain[-1].output].reshape(256, channels).T
        return quantize(real, output.scale or 1, result.unsigned_zero_point).values

    def emit(schedule: Schedule, x: View) -> View:
        x = x.broadcast_to(np.broadcast_shapes(x.shape, spread))
        if channels == 1:
            result = output.new(schedule, x, x.shape, x.order)
            step = native.RowStep(schedule.isa, "lookup", tabulate(x, result)[0].tobytes())
            return schedule.rows(step, "lookup", result, x)
        axis = x.ndim - len(spread) + spread.index(channels)
        order = [*(other for other in range(x.ndim) if other != axis), axis]
        result = output.new(schedule, x, x.shape, order)
        return _emit_tables(schedule, tabulate(x, result), axis, x, result)

    context.quantized.add(chain[-1].output)
    return Instruction(chain, node.inputs, emit, needs_scales=False)


RULES = {"Cast": lower_cast}
