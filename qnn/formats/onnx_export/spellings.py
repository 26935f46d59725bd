"""Spell in ONNX's operators what a Graph holds in a form of its own.

Of several valid forms, the one is chosen that ONNX Runtime's optimizer computes rightly.
"""

from collections.abc import Callable
from dataclasses import replace
from string import ascii_lowercase

import numpy as np

from qnn.arrays import int64
from qnn.formats.onnx_export.frames import spell_fit_frame
from qnn.formats.onnx_import.quantized import DYNAMIC_CONV, DYNAMIC_LINEAR
from qnn.graph.inference import Types
from qnn.graph.ir import Graph, Node
from qnn.operations import evaluate
from qnn.operations.dtypes import DTYPE_CODES, DTYPES
from qnn.shapes.geometry import ROUNDED_STEPS

_FLOAT32, _FLOAT64, _INT64 = (DTYPE_CODES[np.dtype(kind)] for kind in ("f4", "f8", "i8"))


def standard(source: Graph) -> Graph:
    graph = replace(source, nodes=[], constants=dict(source.constants), names=set(source.names))
    types = Types(source)
    for node in source.nodes:
        if node.op in _SPELLINGS:
            _SPELLINGS[node.op](graph, node, types[node.inputs[0]].rank)
        else:
            graph.nodes.append(node)
    return graph


def _transposed(graph: Graph, weight: str) -> str:
    """Transpose a matrix; if it is quantized, its integers, so that it stays a product's weight."""
    source = next((node for node in reversed(graph.nodes) if weight in node.outputs), None)
    if weight in graph.constants:
        return graph.constant(graph.constants[weight].T, weight)
    if (
        source is None
        or source.op != "DequantizeLinear"
        or not graph.constants.keys() >= set(filter(None, source.inputs))
    ):
        return graph.add("Transpose", weight, perm=(1, 0))
    parts = (name and graph.constants[name].T for name in source.inputs)
    attrs = {**source.attrs, "axis": 1 - source.attrs.get("axis", 1) % 2}
    return graph.add(source.op, *parts, name=weight, **attrs)


def _linear(graph: Graph, node: Node, rank: int | None) -> None:
    x, weight, bias = (node.input(index) for index in range(3))
    if rank == 2:
        graph.add("Gemm", *filter(None, node.inputs), name=node.name, output=node.output, transB=1)
        return
    weight = _transposed(graph, weight)
    product = graph.add("MatMul", x, weight, name=node.name, output="" if bias else node.output)
    if bias:
        graph.add("Add", product, bias, output=node.output)


def _dynamic_linear(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX quantizes no rows on the fly, so the input stays float. A note tells qnn otherwise."""
    start = len(graph.nodes)
    _linear(graph, node, rank)
    for index, step in enumerate(graph.nodes[start:], start):
        if step.op in ("Gemm", "MatMul", "Add"):
            graph.nodes[index] = replace(step, attrs={**step.attrs, "doc_string": DYNAMIC_LINEAR})


def _dynamic_conv(graph: Graph, node: Node, rank: int | None) -> None:
    graph.nodes.append(replace(node, op="Conv", attrs={**node.attrs, "doc_string": DYNAMIC_CONV}))


def _swish(graph: Graph, node: Node, rank: int | None) -> None:
    (x,) = node.inputs
    graph.add("Mul", x, graph.add("Sigmoid", x), name=node.name, output=node.output)


def _space_to_depth(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX puts the position in a block before the channel; `pixel_unshuffle` puts it after."""
    block, add = node.attrs["blocksize"], graph.add
    if node.attrs.get("mode", "DCR") == "DCR":
        graph.nodes.append(replace(node, attrs={"blocksize": block}))
        return
    y = add("Transpose", add(node.op, *node.inputs, blocksize=block), perm=(0, 2, 3, 1))
    y = add("Transpose", add("Reshape", y, int64([0, 0, 0, block**2, -1])), perm=(0, 1, 2, 4, 3))
    y = add("Reshape", y, int64([0, 0, 0, -1]))
    add("Transpose", y, name=node.name, output=node.output, perm=(0, 3, 1, 2))


def _constant_of_shape(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX has the value as an attribute, and a Graph as an input."""
    value = graph.constants[node.inputs[1]] if node.input(1) else np.zeros((), np.float32)
    graph.add("Expand", value.reshape(()), node.inputs[0], name=node.name, output=node.output)


def _resize(graph: Graph, node: Node, rank: int | None) -> None:
    """Give a size or a scale for every axis: ONNX Runtime cannot optimize a Resize for some."""
    attrs, x = dict(node.attrs), node.inputs[0]
    if attrs.get("coordinate_transformation_mode") in ROUNDED_STEPS:
        return _nearest_by_rounded_steps(graph, node)
    stretches = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if "axes" in attrs and node.input(3) and not node.input(1) and stretches:
        axes = np.array(attrs.pop("axes"), np.int64)
        sizes = graph.add("ScatterElements", graph.add("Shape", x), axes, node.inputs[3])
        node = replace(node, inputs=(x, "", "", sizes), attrs=attrs)
    elif "axes" in attrs and node.input(2) and not node.input(1) and rank:
        operands = np.ones(rank, np.float32), int64(attrs.pop("axes")), node.inputs[2]
        node = replace(node, inputs=(x, "", graph.add("ScatterElements", *operands)), attrs=attrs)
    return graph.nodes.append(node)


def _nearest_by_rounded_steps(graph: Graph, node: Node) -> None:
    """ONNX leaves the rounding of positions to the runtime, so compute them and gather."""
    x, axes, add = node.inputs[0], node.attrs["axes"], graph.add
    before, after = map(np.float64, ROUNDED_STEPS[node.attrs["coordinate_transformation_mode"]])
    for position, axis in enumerate(axes):
        size = add("Cast", add("Gather", add("Shape", x), np.int64(axis)), to=_FLOAT64)
        given = add("Gather", node.input(3) or node.inputs[2], np.int64(position))
        given = add("Cast", given, to=_FLOAT64)
        count = given if node.input(3) else add("Floor", add("Mul", size, given))
        step = add("Div", size if node.input(3) else np.float64(1), given)
        step = add("Cast", add("Cast", step, to=_FLOAT32), to=_FLOAT64)
        index = add("Range", before, count, np.float64(1))
        index = add("Cast", add("Sub", add("Mul", index, step), after), to=_FLOAT32)
        last = add("Cast", add("Sub", size, np.float64(1)), to=_FLOAT32)
        index = add("Cast", add("Min", add("Add", index, np.float32(after)), last), to=_INT64)
        output = node.output if position == len(axes) - 1 else ""
        x = add("Gather", x, index, name=node.name, output=output, axis=axis)


def _require(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX has no assertion, but an index out of range is an error."""
    (value, condition), add = node.inputs, graph.add
    index = add("Cast", add("Not", add("Reshape", condition, np.zeros(0, np.int64))), to=_INT64)
    row = add("Unsqueeze", value, np.zeros(1, np.int64))
    add("Gather", row, index, name=node.attrs["message"], output=node.output)


def _adaptive_average_pool(graph: Graph, node: Node, rank: int | None) -> None:
    """Multiply each axis by a matrix of window weights, built from its size at run time."""
    (x,), counts, add = node.inputs, node.attrs["output_size"], graph.add
    if set(counts) == {1}:
        add("GlobalAveragePool", x, name=node.name, output=node.output)
        return
    letters = ascii_lowercase[: len(counts) + 2]
    for axis, count in enumerate(map(np.int64, counts), 2):
        size = add("Gather", add("Shape", x), np.int64(axis))
        # Window j holds the pixels i whose stretch [i, i + 1) / size meets [j, j + 1) / count.
        pixels = add("Mul", add("Range", np.int64(0), size, np.int64(1)), count)
        windows = add("Mul", np.arange(count, dtype=np.int64)[:, None], size)
        inside = add(
            "And",
            add("Less", pixels, add("Add", windows, size)),
            add("Less", windows, add("Add", pixels, count)),
        )
        ones = add("Cast", inside, to=_FLOAT32)
        weights = add("Div", ones, add("ReduceSum", ones, np.array([1], np.int64)))
        equation = f"{letters},z{letters[axis]}->{letters.replace(letters[axis], 'z')}"
        output = node.output if axis == len(letters) - 1 else ""
        x = add("Einsum", x, weights, name=node.name, output=output, equation=equation)


def _attention(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX Runtime broadcasts a mask over samples and heads only."""
    if mask := node.input(3):
        queries, keys = (graph.add("Shape", x, start=-2, end=-1) for x in node.inputs[:2])
        keys_or_one = np.array([1], np.int64) if node.input(4) else keys
        mask = graph.add("Expand", mask, graph.add("Concat", queries, keys_or_one, axis=0))
        node = replace(node, inputs=(*node.inputs[:3], mask, *node.inputs[4:]))
    graph.nodes.append(node)


def _pool(graph: Graph, node: Node, rank: int | None) -> None:
    """Turn `ceil_mode` into padding at the end, which is the same for inputs of every size."""
    attrs, x = dict(node.attrs), node.inputs[0]
    if not attrs.pop("ceil_mode", 0) or attrs.get("auto_pad", "").startswith("SAME"):
        return graph.nodes.append(replace(node, attrs=attrs))
    kernel = np.array(attrs["kernel_shape"])
    given = attrs.get("pads", 0) if attrs.pop("auto_pad", "NOTSET") == "NOTSET" else 0
    before, after = np.broadcast_to(given, 2 * kernel.size).reshape(2, -1)
    # One more window fits, unless it would start after the input.
    reach = (kernel - 1) * attrs.get("dilations", 1)
    wider = np.maximum(after, np.minimum(after + attrs.get("strides", 1) - 1, reach))
    if (wider >= kernel).any():  # ONNX Runtime refuses such pads, which dilation can call for.
        return graph.nodes.append(node)
    if attrs.pop("count_include_pad", 0) and np.any(given):  # Only the given pads count.
        x = graph.add("Pad", x, np.array([0, 0, *before, 0, 0, *after], np.int64))
        before, wider = 0 * before, wider - after
    attrs["pads"] = (*before.tolist(), *wider.tolist())
    return graph.nodes.append(replace(node, inputs=(x,), attrs=attrs))


def _quantize(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX quantizes to 16 bits at most. For more, round and clip in float64."""
    default = np.zeros((), DTYPES[node.attrs.get("output_dtype") or 2])
    zero_point, add = graph.constants.get(node.input(2), default), graph.add
    if zero_point.itemsize <= 2 or zero_point.size > 1:
        return graph.nodes.append(node)
    limits = np.iinfo(zero_point.dtype)
    steps = add("Cast", add("Round", add("Div", *node.inputs[:2])), to=_FLOAT64)
    steps = add("Add", steps, np.float64(zero_point.item()))
    steps = add("Clip", steps, np.float64(limits.min), np.float64(limits.max))
    add("Cast", steps, name=node.name, output=node.output, to=DTYPE_CODES[zero_point.dtype])
    return None


def _dequantize(graph: Graph, node: Node, rank: int | None) -> None:
    """ONNX dequantizes no type wider than int32, and that one only without a zero point."""
    x, scale, zero_point = (graph.constants.get(node.input(index)) for index in range(3))
    typed = zero_point if x is None else x
    offset = zero_point is not None and zero_point.any()
    if typed is None or typed.itemsize <= 2 or (typed.dtype == np.int32 and not offset):
        graph.nodes.append(node)
    elif x is not None and scale is not None:
        (graph.constants[node.output],) = evaluate(node, [x, scale, zero_point])
    elif typed.size == 1:
        steps = graph.add("Cast", node.inputs[0], to=_FLOAT64)
        steps = graph.add("Cast", graph.add("Sub", steps, np.float64(typed.item())), to=_FLOAT32)
        graph.add("Mul", steps, node.inputs[1], name=node.name, output=node.output)
    else:
        graph.nodes.append(node)


_SPELLINGS: dict[str, Callable[[Graph, Node, int | None], None]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "AdaptiveAveragePool": _adaptive_average_pool,
    "Attention": _attention,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": _dequantize,
    "DynamicConv": _dynamic_conv,
    "DynamicLinear": _dynamic_linear,
    "FitFrame": spell_fit_frame,
    "Linear": _linear,
    "QuantizeLinear": _quantize,
    "Require": _require,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Swish": _swish,
}
