"""Attention and rotary position embedding, as ONNX opset 23 defines them.

Both take (batch, heads, length, size), or (batch, length, heads * size) with a count of heads.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.kernels.attention.attention import emit_attention, emit_rotation
from qnn.kernels.copies.gather import emit_gather
from qnn.operations import blas
from qnn.operations.float_layers import float_type, in_float32
from qnn.operations.record import Operation, same_shape
from qnn.operations.reduction import lowest
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.shapes.geometry import broadcast_shapes
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType


def _head_size(shape: Shape, heads: int) -> int:
    if len(shape) != 3 or heads < 1 or shape[2] % heads:
        raise ValueError(f"a tensor of shape {shape} cannot be split into {heads} heads")
    return shape[2] // heads


def _check_angles(cos: Shape, sin: Shape, count: int, size: int) -> None:
    if not 2 * cos[-1] == 2 * sin[-1] == count <= size:
        raise ValueError(f"{count} of {size} features need {count / 2} angles")


def _batch(query: Any, key: Any) -> Shape:
    return broadcast_shapes(query.shape[:1], key.shape[:1])


def _split_heads(x: Array, heads: int) -> Array:
    if x.ndim == 4:
        return x
    return x.reshape(*x.shape[:2], heads, _head_size(x.shape, heads)).swapaxes(1, 2)


def _join_heads(x: Array, rank: int) -> Array:
    batch, heads, length, size = x.shape
    return x if rank == 4 else x.swapaxes(1, 2).reshape(batch, length, heads * size)


def _shared_by(x: Array, heads: int) -> Array:
    """Repeat each head of keys or values for the neighbouring query heads that share it."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {x.shape[1]} heads of keys and values")
    return x if heads == x.shape[1] else x.repeat(heads // x.shape[1], 1)


def _weights(scores: Array) -> Any:
    """Softmax, but a query that may see no key gets zeros."""
    peak = scores.max(-1, keepdims=True, initial=lowest(scores.dtype))
    blind = np.isneginf(peak)
    powers = np.exp(scores - np.where(blind, 0, peak))
    return powers / np.where(blind, 1, powers.sum(-1, keepdims=True))


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[Array, Array, Array, Array]:
    """Return the result, all keys and values so far, and the scores at the stage asked for.

    `mask` broadcasts to (batch, heads, queries, keys). It is added, or is True where a key counts.
    """
    rank, query = query.ndim, _split_heads(query, q_num_heads)
    key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    earlier = 0
    if past_key is not None and past_value is not None:
        earlier = past_key.shape[2]
        key, value = np.concatenate((past_key, key), 2), np.concatenate((past_value, value), 2)
    elif past_key is not None or past_value is not None:
        raise ValueError("past keys and past values must be given together")
    (batch,), (heads, queries, size) = _batch(query, key), query.shape[1:]
    shape = check_result_shape((batch, heads, queries, key.shape[2]))
    check_result_shape((batch, heads, queries, value.shape[3]))
    scale = 1 / math.sqrt(size) if scale is None else scale
    scaled = blas.product(query * scale, _shared_by(key, heads).mT)
    masked = capped = softcap * np.tanh(scaled / softcap) if softcap > 0 else scaled
    if mask is not None:
        mask = np.broadcast_to(mask, shape)
        masked = np.where(mask, masked, -np.inf) if mask.dtype == bool else masked + mask
    if is_causal:
        masked = np.where(np.tri(queries, shape[3], earlier, bool), masked, -np.inf)
    weights = _weights(masked)
    result = _join_heads(blas.product(weights, _shared_by(value, heads)), rank)
    return result, key, value, (scaled, capped, masked, weights)[qk_matmul_output_mode]


def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    """Turn pairs of each head's first features. The tables have a column for each pair."""
    heads = _split_heads(x, num_heads)
    count = rotary_embedding_dim or heads.shape[3]
    _check_angles(cos.shape, sin.shape, count, heads.shape[3])
    if positions is not None:
        check_result_shape((*positions.shape, count))
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[:, None], sin[:, None]
    first = (..., slice(0, count, 2) if interleaved else slice(count // 2))
    second = (..., slice(1, count, 2) if interleaved else slice(count // 2, count))
    result = heads.copy("K")
    result[first] = cos * heads[first] - sin * heads[second]
    result[second] = sin * heads[first] + cos * heads[second]
    return _join_heads(result, x.ndim)


def _split_view(x: View, heads: int) -> View:
    if x.ndim == 4:
        return x
    size = _head_size(x.shape, heads)
    batch, length, feature = x.strides
    shape = x.shape[0], heads, x.shape[1], size
    return replace(x, shape=shape, strides=(batch, size * feature, length, feature))


def _joined_view(x: View, rank: int) -> View:
    """The kernels leave the heads side by side."""
    batch, heads, length, size = x.shape
    joined = replace(x, shape=(batch, length, heads * size), strides=(*x.strides[:3:2], 4))
    return x if rank == 4 else joined


def _terms(site: Site, mask: Input | None) -> tuple[Input, ...]:
    """Leave a sum to the kernel: a bias of positions plus a padding mask would be large."""
    if mask is None:
        return ()
    node = site.graph.producers.get(mask.name)
    if not node or node.op != "Add" or node in site.graph.absorbed:
        return (mask,)
    terms = tuple(site.graph.inputs[name] for name in node.inputs)
    return terms if mask.dtype == FLOAT32 and not mask.is_static else (mask,)


def _prepare_attention(
    site: Site,
    query: Input,
    key: Input,
    value: Input,
    mask: Input | None = None,
    *past: Input | None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Native:
    if any(past) or any(site.node.outputs[1:]):
        raise Unsupported("it has a cache of keys and values, or gives out its scores")
    if softcap > 0:
        raise Unsupported("it caps its scores")

    def emit(schedule: Schedule, query: View, key: View, value: View, *masks: View) -> View:
        key, value = (_split_view(x, kv_num_heads) for x in (key, value))
        operands = _split_view(query, q_num_heads), key, value, masks
        return _joined_view(emit_attention(schedule, *operands, scale, bool(is_causal)), query.ndim)

    inputs = query, key, value, *_terms(site, mask)
    return Native(in_float32(emit, float_type(query, key, value)), inputs)


def _prepare_rotation(
    site: Site,
    x: Input,
    cos: Input,
    sin: Input,
    positions: Input | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Native:
    def emit(schedule: Schedule, x: View, cos: View, sin: View, positions: View | None) -> View:
        heads = _split_view(x, num_heads)
        _check_angles(cos.shape, sin.shape, rotary_embedding_dim or heads.shape[3], heads.shape[3])
        if positions:
            cos, sin = (emit_gather(schedule, table, positions, 0) for table in (cos, sin))
        cos, sin = (_split_view(table, 1) for table in (cos, sin))
        return _joined_view(emit_rotation(schedule, heads, cos, sin, bool(interleaved)), x.ndim)

    return Native(in_float32(emit, float_type(x, cos, sin)), (x, cos, sin, positions))


def _attended_shape(
    query: TensorType, key: TensorType, value: TensorType, *others: Any, **attrs: Any
) -> list[Shape]:
    size = value.shape[-1]
    if query.ndim == 3:
        size = size // attrs.get("kv_num_heads", 0) * attrs.get("q_num_heads", 0)
    return [(*_batch(query, key), *query.shape[1:-1], size)]


def _attention_axes(
    axis: int, index: int, result: TensorType, /, *inputs: Any, **attrs: Any
) -> Any:
    return 0 if axis == 0 and (index != 3 or inputs[3].ndim == 4) else None


OPERATIONS = {
    "Attention": Operation(
        attention, _attended_shape, axes=_attention_axes, floating=_prepare_attention
    ),
    "RotaryEmbedding": Operation(rotary_embedding, same_shape, floating=_prepare_rotation),
}
