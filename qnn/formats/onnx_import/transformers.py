"""Attention, and the blocks that ONNX Runtime's optimizer makes of a transformer."""

from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.errors import ModelError
from qnn.formats.onnx_import.operators import Converter, OnnxOp, ignoring
from qnn.formats.onnx_import.quantized import integer_product

_EPSILON = 1e-12
_MASKED = -10000.0


def _refuse(node: OnnxOp, present: object, what: str) -> None:
    if present:
        raise ModelError(f"{node} has {what}, which qnn does not support")


def _size(node: OnnxOp, x: str, axis: int) -> str:
    """Return the size of an axis as a vector of one number."""
    return node.step("Shape", x, start=axis, end=axis + 1)


def _positions(node: OnnxOp, x: str, axis: int = 1) -> str:
    count = node.step("Squeeze", _size(node, x, axis), int64([0]))
    return node.step("Range", np.int64(0), count, np.int64(1))


def _standard_attention(node: OnnxOp) -> None:
    windows = [node.attrs.pop(f"{side}_window_size", -1) for side in ("left", "right")]
    _refuse(node, windows != [-1, -1], "a sliding window")
    _refuse(node, node.input(6), "a cache of fixed size (nonpad_kv_seqlen)")
    ignoring("softmax_precision")(node)


def _within_bounds(node: OnnxOp, bounds: str, key: str) -> str:
    """Return which keys count, given each sample's end and perhaps then each sample's start."""
    batch, bounds = _size(node, key, 0), node.step("Cast", bounds, to=7)
    rows = node.step("Reshape", bounds, node.step("Concat", int64([-1]), batch, int64([1]), axis=0))
    end, later = (node.step("Slice", rows, int64([row]), int64([row + 1])) for row in (0, 1))
    start = node.step("ReduceSum", later, int64([0]))  # The sum of no rows is 0.
    positions = _positions(node, key)
    inside = node.step("LessOrEqual", start, positions), node.step("Less", positions, end)
    return node.step("Squeeze", node.step("And", *inside), int64([0]))


def _additive_mask(node: OnnxOp, mask: str, key: str) -> str:
    rank = node.sizes.rank(mask)
    _refuse(node, rank not in (1, 2, 3), f"a mask of {rank or 'unknown'} dimensions")
    if rank == 1:
        counts = _within_bounds(node, mask, key)
    else:
        counts = node.step("Greater", mask, np.int32(0))
    masked = np.float32(node.attrs.get("mask_filter_value", _MASKED))
    offsets = node.step("Where", counts, np.float32(0), masked)
    return node.step("Unsqueeze", offsets, int64([1]) if rank == 3 else int64([1, 2]))


def _attend(node: OnnxOp, query: str, key: str, value: str, mask: str, bias: str) -> None:
    _refuse(node, len(node.outputs) > 1, "outputs for a cache")
    _refuse(node, node.attrs.get("do_rotary"), "a rotary embedding inside it")
    if mask:
        shape = node.sizes.shape(key)
        purpose = mask, shape[:2] if shape else key, node.attrs.get("mask_filter_value")
        if purpose not in node.shared:  # Every layer has the same mask.
            node.shared[purpose] = _additive_mask(node, mask, key)
        mask = node.shared[purpose]
    heads = node.attrs["num_heads"]
    attrs = {"q_num_heads": heads, "kv_num_heads": heads}
    if node.attrs.get("scale"):
        attrs["scale"] = node.attrs["scale"]
    if node.attrs.get("unidirectional"):
        attrs["is_causal"] = 1
    mask = node.step("Add", mask, bias) if mask and bias else mask or bias
    node.finish("Attention", query, key, value, mask, **attrs)


def _thirds(node: OnnxOp, x: str, sizes: Any = None) -> tuple[str, str, str]:
    inputs = (x,) if sizes is None else (x, sizes)
    query, key, value = node.builder.add_many(
        "Split", 3, *inputs, name=f"{node.name}/Split", axis=-1
    )
    return query, key, value


def _projection(node: OnnxOp) -> OnnxOp:
    """Return the operator under the name that its product of inputs and weights bears."""
    return replace(node, name=f"{node.name}/qkv")


def _attention(node: OnnxOp) -> None:
    x, weight, bias, mask, past, attention_bias = map(node.input, range(6))
    _refuse(node, past, "past keys and values")
    product = _projection(node).main_step("MatMul", x, weight)
    product = node.step("Add", product, bias) if bias else product
    sizes = node.attrs.get("qkv_hidden_sizes")
    _attend(node, *_thirds(node, product, sizes and int64(sizes)), mask, attention_bias)


def _quantized_attention(node: OnnxOp) -> None:
    x, weight, bias, x_scale, weight_scale, mask, *zero_points, past = map(node.input, range(9))
    _refuse(node, past, "past keys and values")
    operands = x, weight, x_scale, weight_scale, *zero_points, bias
    _attend(node, *_thirds(node, integer_product(_projection(node), *operands)), mask, "")


def _multi_head_attention(node: OnnxOp) -> None:
    query, key, value, bias, mask, attention_bias = map(node.input, range(6))
    _refuse(node, any(node.inputs[6:]), "past keys and values")
    _refuse(node, not value or node.sizes.rank(key) == 4, "packed or cached keys and values")
    if bias:
        sizes = node.step("Concat", *(_size(node, x, 2) for x in (query, key, value)), axis=0)
        parts = zip((query, key, value), _thirds(node, bias, sizes), strict=True)
        query, key, value = (node.step("Add", *pair) for pair in parts)
    _attend(node, query, key, value, mask, attention_bias)


def _rotary_embedding(node: OnnxOp) -> None:
    x, positions, cos, sin = node.inputs
    _refuse(node, node.attrs.pop("is_packed_batching", 0), "packed batches")
    _refuse(node, node.attrs.pop("scale", 1) != 1, "a scale")
    rank = node.sizes.rank(x)
    _refuse(node, None in (rank, node.sizes.rank(positions)), "inputs of unknown rank")
    if node.sizes.rank(positions) != 2:  # One number, the position of the first token.
        positions = node.step("Add", _positions(node, x, 2 if rank == 4 else 1), positions)
        positions = node.step("Unsqueeze", positions, int64([0]))
    if rank == 4 or node.attrs.get("num_heads"):
        return node.finish("RotaryEmbedding", x, cos, sin, positions, **node.attrs)
    size = node.step("Mul", _size(node, cos, 1), int64([2]))  # The tables tell a head's size.
    heads = node.step("Reshape", x, node.step("Concat", int64([0, 0, -1]), size, axis=0))
    heads = node.step("Transpose", heads, perm=(0, 2, 1, 3))
    heads = node.main_step("RotaryEmbedding", heads, cos, sin, positions, **node.attrs)
    return node.finish(
        "Reshape", node.step("Transpose", heads, perm=(0, 2, 1, 3)), int64([0, 0, -1])
    )


def _normalize(node: OnnxOp, op: str, total: str, parameters: list[str], sum_index: int) -> None:
    """Write the norm of `total` to the first output, and `total` itself to another if named."""
    epsilon = node.attrs.get("epsilon", _EPSILON)
    node.main_step(op, total, *filter(None, parameters), output=node.outputs[0], epsilon=epsilon)
    for output in node.outputs[sum_index:]:
        node.step("Identity", total, output=output)


def _skip_normalization(node: OnnxOp) -> None:
    simplified = "Simplified" in node.op
    x, skip, *parameters, bias = map(node.input, range(4 if simplified else 5))
    total = node.step("Add", node.step("Add", x, bias) if bias else x, skip)
    op = "RMSNormalization" if simplified else "LayerNormalization"
    _normalize(node, op, total, parameters, 3)


def _simplified_normalization(node: OnnxOp) -> None:
    node.op, node.outputs = "RMSNormalization", node.outputs[:1]
    ignoring("stash_type")(node)


def _embed_normalization(node: OnnxOp) -> None:
    ids, segment_ids, words, places, segments, scale, bias, mask, positions = map(
        node.input, range(9)
    )
    place = node.step("Gather", places, positions or _positions(node, ids))
    total = node.step("Add", node.step("Gather", words, ids), place)
    if segment_ids:
        total = node.step("Add", total, node.step("Gather", segments, segment_ids))
    _normalize(node, "LayerNormalization", total, [scale, bias], 2)
    for lengths in node.outputs[1:2]:
        ones = mask or node.step("Mul", ids, np.int32(0))
        ones = node.step("Cast", node.step("Equal", ones, np.int32(1)), to=6)
        node.step("ReduceSum", ones, int64([1]), keepdims=0, output=lengths)


def _quantized_embed_normalization(node: OnnxOp) -> None:
    ids, segment_ids, *tables, mask = node.inputs[:8]
    reals = [
        table and node.step("DequantizeLinear", table, scale, zero_point)
        for table, scale, zero_point in zip(
            tables, node.inputs[8:13], node.inputs[13:], strict=True
        )
    ]
    node.inputs = [ids, segment_ids, *reals, mask]
    _embed_normalization(node)


STANDARD: dict[str, Converter] = {
    "Attention": _standard_attention,
    "SimplifiedLayerNormalization": _simplified_normalization,  # ONNX Runtime puts it here.
}

MICROSOFT: dict[str, Converter] = {
    "Attention": _attention,
    "EmbedLayerNormalization": _embed_normalization,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "QEmbedLayerNormalization": _quantized_embed_normalization,
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
}
