"""Make a float16 model compute in float32, which the kernels have and which rounds less."""

from dataclasses import replace

import numpy as np

from qnn.graph.ir import Graph, Node
from qnn.graph.sizes import Sizes
from qnn.operations.dtypes import DTYPE_CODES

_HALF, _SINGLE = (DTYPE_CODES[np.dtype(kind)] for kind in (np.float16, np.float32))
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")


def widened(source: Graph) -> Graph:
    """Return a graph in which only the inputs, the outputs and explicit roundings are float16."""
    halves = {name for name, value in source.constants.items() if value.dtype == np.float16}
    inputs = [info.name for info in source.inputs if info.dtype == np.float16]
    if not (halves or inputs or any(map(_makes_halves, source.nodes))):
        return source
    sizes, readers = Sizes(source), source.consumers()
    outputs = {
        info.name: None
        for info in source.outputs
        if (info.dtype if (dtype := sizes.dtype(info.name)) is None else dtype) == np.float16
        and info.name not in inputs
    }
    graph = replace(source, nodes=[], constants={}, names=set(source.names))
    wide = {name: graph.fresh_name(f"{name}.float32") for name in (*inputs, *outputs)}
    for name, value in source.constants.items():
        graph.constants[wide.get(name, name)] = (
            value.astype(np.float32) if name in halves else value
        )
    for name in inputs:
        graph.add("Cast", name, output=wide[name], to=_SINGLE)
    for node in source.nodes:
        casts = [each.op == "Cast" for each in (node, *readers[node.output])]
        only_rounds = all(casts) and node.output not in outputs
        attrs = node.attrs | dict.fromkeys(() if only_rounds else _makes_halves(node), _SINGLE)
        ins, outs = (tuple(wide.get(n, n) for n in names) for names in (node.inputs, node.outputs))
        graph.nodes.append(replace(node, inputs=ins, outputs=outs, attrs=attrs))
    for name in outputs:
        graph.add("Cast", wide[name], output=name, to=_HALF)
    return graph


def _makes_halves(node: Node) -> list[str]:
    """Return the attributes that ask for a float16 result."""
    return [key for key in _TYPE_ATTRIBUTES if node.attrs.get(key) == _HALF]
