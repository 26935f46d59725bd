"""The steps of attention and of rotary embedding, on views of (batch, heads, length, size)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from qnn.kernels.matrix.floating import multiply_adds_per_cycle
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.maps import emit_cast, emit_where, joint_shape, number
from qnn.runtime import native
from qnn.runtime.schedule import BYTES_PER_CYCLE, Schedule
from qnn.runtime.view import BOOL, FLOAT32, View

MULTIPLY_ADDS_PER_WEIGHT = 16  # what the softmax costs for each pair of a query and a key


def _with_rows(schedule: Schedule, x: View) -> View:
    """Return `x` with a contiguous last axis. It stays broadcast along the others."""
    if x.strides[-1] == 4 or x.shape[-1] == 1 or not x.size:  # whose strides may all be 0
        return x
    own = (n if stride else 1 for n, stride in zip(x.shape[:-1], x.strides, strict=False))
    return schedule.copy(replace(x, shape=(*own, x.shape[-1]))).broadcast_to(x.shape)


def _additive(schedule: Schedule, mask: View) -> View:
    if mask.dtype == BOOL:
        return emit_where(schedule, mask, number(schedule, 0), number(schedule, -math.inf))
    return emit_cast(schedule, mask, FLOAT32)


def emit_attention(
    schedule: Schedule,
    query: View,
    key: View,
    value: View,
    masks: Sequence[View] = (),
    scale: float | None = None,
    is_causal: bool = False,
) -> View:
    """Return a result whose heads lie side by side. The sum of the `masks` is added to scores."""
    # The products that an Attention was found in let all samples share the queries or the keys.
    batch = (key if query.shape[0] == 1 else query).shape[0]
    query, key, value = (
        x.broadcast_to((batch, *x.shape[1:])) if x.shape[0] == 1 else x for x in (query, key, value)
    )
    (_, heads, queries, size), (_, shared, keys, _) = query.shape, key.shape
    if key.shape != (batch, shared, keys, size) or value.shape[:3] != key.shape[:3]:
        raise ValueError("keys must have the queries' batch and size, and the values' length")
    if not shared or heads % shared:
        raise ValueError(f"{heads} query heads cannot share {shared} heads of keys and values")
    result = schedule.new((batch, heads, queries, value.shape[3]), FLOAT32, (0, 2, 1, 3))
    pairs = replace(result, shape=(batch, heads, queries, keys))
    if joint_shape(pairs, *masks) != pairs.shape:
        raise ValueError(f"the mask does not broadcast to {pairs.shape}")
    terms: tuple[list[View], list[View]] = [], []  # those of the keys alone, and those of pairs
    for mask in masks:
        mask = _additive(schedule, mask).broadcast_to(pairs.shape)
        terms[bool(mask.strides[2])].append(mask)
    nothing = replace(schedule.new((0,) * 4, FLOAT32), strides=(0, 0, 0, 4))
    sums = (emit_all(schedule, "add", *each) if each else nothing for each in terms)
    query, key, value, *masks = (_with_rows(schedule, x) for x in (query, key, value, *sums))

    if scale is None:
        scale = 1 / math.sqrt(int(size))
    step = native.AttentionStep(schedule.isa, key, value, scale, is_causal, *map(bool, terms))
    group = heads // shared

    def by_query(x: View) -> tuple[int, ...]:
        return x.strides[0], group * x.strides[1], *x.strides[1:3]

    by_key = ((*x.strides[:2], 0, 0) for x in (key, value))
    strides = [by_query(result), by_query(query), *by_key, *map(by_query, masks)]
    step.loop_over((batch, shared, group, queries), strides)
    multiply_adds = pairs.size * (size + value.shape[3])
    work = multiply_adds + pairs.size * MULTIPLY_ADDS_PER_WEIGHT
    moved = 4 * (query.size + key.size + value.size + result.size)
    schedule.emit(
        step,
        f"attention_f32_{schedule.isa.name}",
        result,
        query,
        key,
        value,
        *masks,
        cycles=work / multiply_adds_per_cycle(schedule.isa) + moved / BYTES_PER_CYCLE,
        multiply_adds=multiply_adds,
    )
    return result


def emit_rotation(schedule: Schedule, x: View, cos: View, sin: View, interleaved: bool) -> View:
    """Turn the first pairs of features: as many as the tables, which broadcast, have columns."""
    pairs, every = cos.shape[-1], (slice(None),) * 3
    cuts = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        cuts = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    first, second = (x[(*every, cut)] for cut in cuts)
    if joint_shape(first, cos, sin) != first.shape:
        raise ValueError(f"tables of shape {cos.shape} do not broadcast to {first.shape}")
    result = schedule.new(x.shape, FLOAT32, (0, 2, 1, 3))
    for cut, combine, a, b in (cuts[0], "subtract", cos, sin), (cuts[1], "add", sin, cos):
        terms = [emit_binary(schedule, "multiply", *each) for each in ((first, a), (second, b))]
        schedule.copy_into(result[(*every, cut)], emit_binary(schedule, combine, *terms))
    if 2 * pairs < x.shape[3]:
        rest = (*every, slice(2 * pairs, None))
        schedule.copy_into(result[rest], x[rest])
    return result
