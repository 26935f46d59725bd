"""The random operators, all as RandomNormalLike or RandomUniformLike."""

from dataclasses import replace

import numpy as np

from qnn.arrays import int64
from qnn.formats.onnx_import.operators import Converter, OnnxOp, ignoring
from qnn.graph.ir import Graph
from qnn.operations import RANDOM

_SEEDS = 1 << 24  # ONNX stores a seed as a float32, which holds this many whole numbers.


def with_seed(graph: Graph, seed: int) -> Graph:
    """Give each random node a seed of its own that follows from `seed`."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a whole number of 0 or more, got {seed!r}")
    drawing = [node for node in graph.nodes if node.op in RANDOM]
    seeds = np.random.default_rng(seed).choice(_SEEDS, len(drawing), replace=False)
    seeded = {
        node: replace(node, attrs={**node.attrs, "seed": float(own)})
        for node, own in zip(drawing, seeds, strict=True)
    }
    return replace(graph, nodes=[seeded.get(node, node) for node in graph.nodes])


def _of_shape(node: OnnxOp) -> None:
    node.inputs = [node.step("ConstantOfShape", int64(node.attrs.pop("shape")))]
    node.op += "Like"
    ignoring()(node)


def _uniform(node: OnnxOp, like: str) -> str:
    seed = {"seed": node.attrs["seed"]} if "seed" in node.attrs else {}
    return node.main_step("RandomUniformLike", like, **seed)


def _bernoulli(node: OnnxOp) -> None:
    (chances,) = node.inputs
    hits = node.step("Less", _uniform(node, chances), chances)
    if "dtype" not in node.attrs:
        return node.finish("CastLike", hits, chances)
    node.op, node.inputs, node.attrs = "Cast", [hits], {"to": node.attrs["dtype"]}
    return ignoring()(node)


def _multinomial(node: OnnxOp) -> None:
    """Each class wins by its probability, after Gumbel noise is added to its logarithm."""
    logits = node.step("Unsqueeze", node.inputs[0], int64([1]))
    logits = node.step("Expand", logits, int64([1, node.attrs.get("sample_size", 1), 1]))
    noise = node.step("Log", node.step("Neg", node.step("Log", _uniform(node, logits))))
    winners = node.step("ArgMax", node.step("Sub", logits, noise), axis=2, keepdims=0)
    node.op, node.inputs, node.attrs = "Cast", [winners], {"to": node.attrs.get("dtype", 6)}
    ignoring()(node)


STANDARD: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomUniform"), _of_shape),
    **dict.fromkeys(RANDOM, ignoring()),
}
