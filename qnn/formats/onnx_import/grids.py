"""Give back their integers to weights that an exporter quantized and then folded into floats."""

from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.formats.builder import GraphBuilder
from qnn.graph.ir import Graph, Node
from qnn.operations import MOVEMENT

# How many steps from zero the largest weight may be. The finest symmetric grid is tried first,
# since the bias is rounded to it too; each count below 64 has a multiple among those.
_COUNTS = (*range(127, 63, -1), *range(128, 256))
_SAMPLE = 12
# A weight was rounded to float32 once, and so was the largest, from which the step is taken.
_ROUNDING = 2.0**-22
_KEEP_QUANTIZATION = {*MOVEMENT, "Clip", "Concat", "MaxPool", "Pad", "Relu"}


def with_integer_weights(source: Graph) -> Graph:
    """Put each on-grid weight of a layer with a quantized input behind a DequantizeLinear."""
    builder = GraphBuilder(replace(source, nodes=[], constants=dict(source.constants)))
    quantized, weights = set[str](), dict[tuple[str, int], str]()
    for node in source.nodes:
        axis, is_quantized = _output_axis(node), node.input(0) in quantized
        if node.op == "DequantizeLinear" and node.inputs[0] not in source.constants:
            quantized.add(node.output)
        elif node.op in _KEEP_QUANTIZATION and is_quantized:
            quantized.update(node.outputs)
        elif axis is not None and is_quantized:
            if (key := (node.inputs[1], axis)) not in weights:
                weights[key] = _restored(builder, *key)
            node = replace(node, inputs=(node.inputs[0], weights[key], *node.inputs[2:]))
        builder.graph.nodes.append(node)
    return builder.graph


def _output_axis(node: Node) -> int | None:
    """Return the axis of a layer's weight along which its outputs run."""
    if node.op == "Gemm":
        return 0 if node.attrs.get("transB") else 1
    return {"Conv": 0, "Linear": 0, "ConvTranspose": 1, "MatMul": 1}.get(node.op)


def _restored(builder: GraphBuilder, name: str, axis: int) -> str:
    weight = builder.graph.constants.get(name)
    if weight is None or weight.dtype != np.float32 or weight.ndim < 2 or not weight.any():
        return name
    channels = np.moveaxis(weight, axis, 0)
    for rows in (1, len(channels)) if np.isfinite(weight).all() else ():
        if grid := _grid(channels.reshape(rows, -1)):
            integers = np.moveaxis(grid[0].reshape(channels.shape), 0, axis)
            with builder.translating("DequantizeLinear", name):
                return builder.dequantize(integers, grid[1].squeeze(), grid[2].squeeze(), axis)
    return name


def _lie_on(rows: Array, steps: Array) -> Array:
    counts = rows / steps[:, None]
    return np.asarray((abs(counts - np.rint(counts)) <= _ROUNDING * abs(counts)).all(1))


def _grid(rows: Array) -> tuple[Array, Array, Array] | None:
    """Return int8 values, and a scale and a zero point for each row, if all rows have such."""
    peaks = abs(rows).max(1).astype(np.float64)
    steps, pending = np.zeros(len(rows)), np.flatnonzero(peaks)
    sample = rows[:, :: max(1, rows.shape[1] // _SAMPLE)]
    for count in _COUNTS:
        fits = pending[_lie_on(sample[pending], peaks[pending] / count)]
        fits = fits[_lie_on(rows[fits], peaks[fits] / count)]
        steps[fits] = peaks[fits] / count
        if not (pending := pending[steps[pending] == 0]).size:
            break
    else:
        return None
    steps[peaks == 0] = steps[peaks > 0].min()
    counts = np.rint(rows / steps[:, None])
    low, high = counts.min(1, initial=0), counts.max(1, initial=0)
    if (high - low > 255).any() or steps.min() < np.finfo(np.float32).tiny:
        return None
    zero_points = np.clip(0, -128 - low, 127 - high)
    return (counts + zero_points[:, None]).astype(np.int8), steps, zero_points.astype(np.int8)
