"""Store 8-bit weights as uint8, the form that ONNX Runtime multiplies rightly on every CPU.

On x86 without VNNI it adds pairs of uint8 x int8 products in 16 bits, where they saturate. Adding
128 to the integers and to their zero point keeps every real value.
"""

from dataclasses import replace

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Graph, Node

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")


def with_unsigned_weights(source: Graph) -> Graph:
    graph = replace(source, nodes=[], constants=dict(source.constants), names=set(source.names))
    factors = {name for node in source.nodes if node.op in _PRODUCTS for name in node.inputs[:2]}
    shifted: dict[str, str] = {}

    def unsigned(name: str) -> str:
        if name not in shifted:
            shifted[name] = graph.constant(_plus_128(graph.constants[name]), f"{name}.uint8")
        return shifted[name]

    def rewritten(node: Node, weight: int, zero_point: int, shape: Shape) -> Node:
        inputs = [node.input(index) for index in range(zero_point + 1)]
        values = graph.constants.get(inputs[weight])
        if values is None or values.dtype != np.int8:
            return node
        inputs[zero_point] = inputs[zero_point] or graph.constant(np.zeros(shape, np.int8))
        if inputs[zero_point] not in graph.constants:
            return node
        inputs[weight], inputs[zero_point] = unsigned(inputs[weight]), unsigned(inputs[zero_point])
        return replace(node, inputs=tuple(inputs))

    for node in source.nodes:
        if node.op in _INTEGER_PRODUCTS:
            node = rewritten(node, 1, 3, ())
        elif node.op == "DequantizeLinear" and node.output in factors:
            scale = graph.constants.get(node.inputs[1])
            node = node if scale is None else rewritten(node, 0, 2, scale.shape)
        graph.nodes.append(node)
    return graph


def _plus_128(values: Array) -> Array:
    return np.asarray(values.view(np.uint8) ^ np.uint8(128))
