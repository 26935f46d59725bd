"""Write the quantized graph: the float one with QuantizeLinear and DequantizeLinear nodes added."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.calibration.placement import ARITHMETIC, Placement
from qnn.calibration.ranges import Grid
from qnn.calibration.samples import progress
from qnn.calibration.weights import LayerFit, scale_axis
from qnn.graph.ir import Graph, Node
from qnn.operations.quantization import quantize_linear

EQUALIZED = ".equalized"
"""Ends the name of a tensor that differs from its float namesake by a factor for each channel."""


class Rewriter:
    """Inserts QuantizeLinear and DequantizeLinear nodes where a Placement says."""

    def __init__(
        self,
        placement: Placement,
        grids: Mapping[str, Grid],
        fits: Mapping[Node, LayerFit],
        equalized: Collection[str],
    ) -> None:
        self._placement, self._source = placement, placement.graph
        self._grids, self._fits, self._equalized = grids, fits, equalized
        source = self._source
        self._graph = Graph(source.inputs, source.outputs, names=set(source.names))
        self._exact = {info.name: info.name for info in source.inputs}
        """Where float nodes find each tensor."""
        self._rounded: dict[str, str] = {}
        """Where integer nodes find it."""

    def run(self) -> Graph:
        for info in self._source.inputs:
            self._round(info.name)
        for node in progress(self._source.nodes, "Rounding weights"):
            self._copy(node)
        for info in self._source.outputs:
            self._read(info.name, integer=False)
        return self._graph

    def _read(self, name: str, integer: bool) -> str:
        if name in self._source.constants:
            self._graph.constants[name] = self._source.constants[name]
        return (
            self._rounded[name]
            if integer and name in self._rounded
            else self._exact.get(name, name)
        )

    def _copy(self, node: Node) -> None:
        graph, integer = self._graph, node in self._placement.integer
        inputs: tuple[str, ...]
        if node in self._fits:
            inputs = (self._rounded[node.inputs[0]], *self._parameters(node))
        elif integer and node.op in {*ARITHMETIC, "Concat"} and node not in self._placement.tables:
            inputs = tuple(self._operand(name) for name in node.inputs)
        else:
            inputs = tuple(self._read(name, integer) for name in node.inputs)
        results = {info.name for info in graph.outputs} if integer else set()
        for name in node.outputs:
            # A model's output hands its name on to the DequantizeLinear.
            if name in results and name in self._grids:
                self._exact[name] = graph.fresh_name(f"{name}.float")
            else:
                suffixed = name in self._equalized
                self._exact[name] = graph.fresh_name(name + EQUALIZED) if suffixed else name
        outputs = tuple(self._exact[name] for name in node.outputs)
        graph.nodes.append(
            replace(node, inputs=inputs, outputs=outputs, name=node.name or node.output)
        )
        for name in node.outputs:
            self._round(name, output=name if name in results else "")
            if integer and name in self._grids:
                self._exact[name] = self._rounded[name]

    def _round(self, name: str, output: str = "") -> None:
        if name in self._grids:
            graph, grid = self._graph, self._grids[name]
            parameters = (
                graph.constant(grid.scale, f"{name}.scale"),
                graph.constant(grid.zero_point, f"{name}.zero_point"),
            )
            stored = graph.add(
                "QuantizeLinear", self._exact[name], *parameters, name=f"{name}.uint8"
            )
            self._rounded[name] = graph.add(
                "DequantizeLinear", stored, *parameters, name=f"{name}.rounded", output=output
            )

    def _operand(self, name: str) -> str:
        if name not in self._source.constants:
            return self._rounded[name]
        value = self._source.constants[name]
        grid = Grid.covering(float(value.min(initial=0)), float(value.max(initial=0)))
        stored = np.asarray(quantize_linear(value, *map(np.asarray, grid)))
        return self._graph.add("DequantizeLinear", stored, *grid, name=f"{name}.rounded")

    def _parameters(self, node: Node) -> tuple[str, str]:
        """Add a layer's integer weight and bias, and return their dequantized names."""
        layer = self._fits[node].integers(self._grids[node.inputs[0]].scale)
        axis = scale_axis(node, layer.weight)
        scales = layer.weight_scales[: layer.weight.shape[axis]]
        return (
            self._dequantized(layer.weight, scales, axis, node.inputs[1]),
            self._dequantized(layer.bias, layer.bias_scales, 0, node.inputs[2]),
        )

    def _dequantized(self, integers: Array, scales: Array, axis: int, name: str) -> str:
        zero_points = np.zeros(scales.shape, integers.dtype)
        return self._graph.add(
            "DequantizeLinear", integers, scales, zero_points, name=name, axis=axis
        )
