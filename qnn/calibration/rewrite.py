"""Write the quantized graph: the float one with QuantizeLinear and DequantizeLinear nodes added."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.calibration.fitting import Calibration
from qnn.calibration.placement import Choice, Precision
from qnn.calibration.ranges import Grid
from qnn.calibration.structure import identity, is_layer
from qnn.calibration.weights import scale_axis
from qnn.graph.ir import Graph, Node

EQUALIZED = ".equalized"
"""Ends the name of a tensor that differs from its float namesake by a factor for each channel."""
SMOOTHED = ".smoothed"
"""Ends the name of a layer's input after it was multiplied by such factors."""


def rewrite(calibration: Calibration, choice: Choice) -> Graph:
    return _Rewriter(calibration, choice).run()


class _Rewriter:
    def __init__(self, calibration: Calibration, choice: Choice) -> None:
        self._calibration, self._choice = calibration, choice
        placement = calibration.placement
        source = self._source = placement.graph
        self._graph = Graph(source.inputs, source.outputs, names=set(source.names))
        blocks = [b for b in placement.blocks if b.is_on_bytes(choice)]
        self._grids = {name: calibration.grids[name] for block in blocks for name in block.rounded}
        self._on_bytes = {node for block in blocks for node in block.nodes}
        self._writers = self._on_bytes | {
            node for node, precision in placement.layers.items() if precision is Precision.BYTES
        }
        """Nodes whose results are rounded for all of their readers or for none."""
        self._outputs = {info.name for info in source.outputs}
        self._exact: dict[str, str] = {}
        """Where float nodes find the tensors that have a new name."""
        self._rounded: dict[str, str] = {}
        """Where nodes on bytes find them."""
        self._made: dict[Hashable, str] = {}
        """Constants and conversions that several nodes may read."""

    def run(self) -> Graph:
        for info in self._source.inputs:
            self._round(info.name)
        for node in self._source.nodes:
            self._copy(node)
        for name in self._outputs.intersection(self._source.constants):
            self._graph.constants[name] = self._source.constants[name]
        return self._graph

    def _read(self, name: str, rounded: bool = False) -> str:
        if (value := self._source.constants.get(name)) is not None:
            name = self._made.setdefault(identity(value), name)
            self._graph.constants[name] = value
        return (
            self._rounded[name] if rounded and name in self._grids else self._exact.get(name, name)
        )

    def _copy(self, node: Node) -> None:
        graph = self._graph
        if node not in self._choice:
            inputs = tuple(self._read(name, node in self._on_bytes) for name in node.inputs)
            node_on_integers = replace(node, inputs=inputs)
        elif is_layer(self._source, node):
            node_on_integers = self._layer(node)
        else:
            table = self._calibration.integers(node, None, False)
            rows = self._dequantized(table.weight, table.scales, 0, node.inputs[0])
            node_on_integers = replace(node, inputs=(rows, self._read(node.inputs[1])))
        final = [name for name in node.outputs if name in self._grids and node in self._writers]
        for name in node.outputs:
            if name in final and name in self._outputs:  # The DequantizeLinear takes its name.
                self._exact[name] = graph.fresh_name(f"{name}.float")
            elif name in self._calibration.equalized:
                self._exact[name] = graph.fresh_name(name + EQUALIZED)
        outputs = tuple(self._exact.get(name, name) for name in node.outputs)
        graph.nodes.append(
            replace(node_on_integers, outputs=outputs, name=node.name or node.output)
        )
        for name in node.outputs:
            self._round(name, name if name in final and name in self._outputs else "")
        self._exact.update((name, self._rounded[name]) for name in final)

    def _round(self, name: str, output: str = "") -> None:
        if name in self._grids:
            self._rounded[name] = self._through_bytes(
                self._read(name), self._grids[name], name, output
            )

    def _through_bytes(self, x: str, grid: Grid, name: str, output: str = "") -> str:
        graph = self._graph
        scale = graph.constant(grid.scale, f"{name}.scale")
        zero_point = graph.constant(grid.zero_point, f"{name}.zero_point")
        stored = graph.add("QuantizeLinear", x, scale, zero_point, name=f"{name}.uint8")
        return graph.add(
            "DequantizeLinear", stored, scale, zero_point, name=f"{name}.rounded", output=output
        )

    def _layer(self, node: Node) -> Node:
        calibration, name = self._calibration, node.inputs[0]
        takes_floats = self._choice[node] is Precision.FLOATS
        smoothed = takes_floats and name in calibration.smoothing
        by_rows = takes_floats and node.op == "Linear"
        grids = calibration.own_grids if takes_floats else self._grids
        x = self._read(name, not takes_floats)
        if smoothed:
            if (key := (name, "smoothed")) not in self._made:
                factors = 1 / calibration.smoothing[name]
                self._made[key] = self._graph.add("Mul", x, factors, name=name + SMOOTHED)
            x = self._made[key]
        if takes_floats and not by_rows:
            if (key := (x, "rounded")) not in self._made:
                self._made[key] = self._through_bytes(x, grids[name], x)
            x = self._made[key]
        layer = calibration.integers(node, None if by_rows else float(grids[name].scale), smoothed)
        axis = scale_axis(node, layer.weight)
        scales = layer.scales[: layer.weight.shape[axis]]
        inputs = x, self._dequantized(layer.weight, scales, axis, node.inputs[1])
        if by_rows or node not in calibration.fits:  # Only a fit sees to it that int32 holds it.
            bias = self._graph.constant(layer.bias.astype(np.float32), node.inputs[2])
        else:
            steps = grids[name].scale * layer.scales
            integers = np.rint(layer.bias / steps).astype(np.int32)
            bias = self._dequantized(integers, steps, 0, node.inputs[2])
        return replace(node, op="DynamicLinear" if by_rows else node.op, inputs=(*inputs, bias))

    def _dequantized(self, integers: Array, scales: Array, axis: int, name: str) -> str:
        if (key := identity(integers)) not in self._made:
            zero_points = np.zeros(scales.shape, integers.dtype)
            self._made[key] = self._graph.add(
                "DequantizeLinear", integers, scales, zero_points, name=name, axis=axis
            )
        return self._made[key]
