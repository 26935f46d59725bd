"""Attention and rotary embedding: their error against float64, and what keeps their bytes."""

import numpy as np
import pytest

import qnn
from qnn.graph.ir import Graph, TensorInfo
from qnn.operations.attention import attention, rotary_embedding
from qnn.runtime import settings
from tests.support.arrays import floats
from tests.support.float_graphs import float_model

LOWEST = np.finfo(np.float32).min


def one_node(op, *inputs, **attrs):
    infos = [TensorInfo(f"x{i}", (None,) * x.ndim, x.dtype) for i, x in enumerate(inputs)]
    graph = Graph(infos, [TensorInfo("y", None, inputs[0].dtype)])
    graph.add(op, *(info.name for info in infos), output="y", **attrs)
    return qnn.Model(graph, strict=True)


def attend(*inputs, **attrs):
    return one_node("Attention", *inputs, **attrs)(*inputs)


def in_float64(*inputs, **attrs):
    with np.errstate(all="ignore"):
        return attention(*(x if x.dtype == bool else x.astype(float) for x in inputs), **attrs)[0]


def operands(queries, keys, size=8, value_size=8, heads=2, shared=2):
    shapes = (heads, queries, size), (shared, keys, size), (shared, keys, value_size)
    return [floats(2, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def padding(*lengths):
    return (np.arange(max(lengths)) < np.c_[list(lengths)])[:, None, None]


def additive(mask, fill):
    return np.where(mask, 0, fill).astype(np.float32)


WINDOW = abs(np.arange(70)[:, None] - np.arange(70)) < 5
CASES = {
    "one key": (operands(3, 1), {}),
    "no key": (operands(3, 0), {}),
    "one query": (operands(1, 37), {}),
    "odd sizes": (operands(19, 15, 13, 23), {"scale": 0.4}),
    "two vectors": (operands(30, 9, 3, 2), {}),
    "three vectors": (operands(44, 11, 2, 1), {}),
    "blocks": (operands(75, 135, 17, 7, 1, 1), {}),
    "grouped": (operands(5, 6, heads=6, shared=2), {}),
    "causal": (operands(70, 70), {"is_causal": 1}),
    "causal with more keys": (operands(5, 9), {"is_causal": 1}),
    "causal and padded": ([*operands(20, 20), padding(20, 7)[..., ::-1]], {"is_causal": 1}),
    "padded": ([*operands(9, 20), padding(20, 0)], {}),
    "padded by -10000": ([*operands(9, 20), additive(padding(20, 3), -1e4)], {}),
    "holes": ([*operands(9, 20), floats(2, 1, 1, 20) > 0], {}),
    "bias": ([*operands(18, 21), floats(2, 18, 21)], {}),
    "mask of queries": ([*operands(9, 20), floats(9, 1) > 0], {}),
    "one number": ([*operands(9, 20), floats()], {}),
    "window": ([*operands(70, 70), WINDOW], {}),
    "transposed": ([x.mT.copy().mT for x in (*operands(7, 9), floats(7, 9))], {}),
    "joined heads": (
        np.split(floats(2, 11, 42), [18, 27], 2),
        {"q_num_heads": 6, "kv_num_heads": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_error_and_bytes(case, isa, threaded, monkeypatch):
    inputs, attrs = CASES[case]
    qnn.set_num_threads(3)
    found = attend(*inputs, **attrs)
    np.testing.assert_allclose(found, in_float64(*inputs, **attrs), atol=3e-6, rtol=0)
    qnn.set_num_threads(1)
    monkeypatch.setattr(settings, "active", settings.INSTRUCTION_SETS["portable"])
    assert found.tobytes() == attend(*inputs, **attrs).tobytes()


@pytest.mark.parametrize("fill", [None, -np.inf, LOWEST, -1e4, -200])
def test_padding_changes_no_byte(fill, isa):
    query, key, value = operands(80, 80, heads=1, shared=1)
    for kept in (np.arange(21), np.arange(9, 80), np.arange(0, 80, 3)):
        mask = np.isin(np.arange(80), kept)
        mask = mask if fill is None else additive(mask, fill)
        alone = attend(*(x[:1, :, kept] for x in (query, key, value)))
        for spread in (mask, np.tile(mask, (80, 1))):
            assert attend(query, key, value, spread)[:1, :, kept].tobytes() == alone.tobytes()


def test_a_finite_mask_only_lowers_scores(isa):
    query, key, value = operands(4, 6)
    everywhere = attend(query, key, value, np.full(6, LOWEST))
    np.testing.assert_allclose(everywhere, value.mean(2, keepdims=True).repeat(4, 2), atol=1e-6)
    query[...], key[:, :, -1] = 100, 100
    for mask in (additive(np.arange(6) < 5, -1e4), additive(np.tri(4, 6, dtype=bool), -1e4)):
        np.testing.assert_array_equal(attend(query, key, value, mask), value[:, :, [5] * 4])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("index", range(3))
def test_what_is_not_finite_spreads_as_in_the_reference(index, poison, isa):
    inputs = operands(20, 20)
    inputs[index][0, 1, 18, 3] = -poison
    for mask, attrs in ([], {}), ([np.arange(20) < 9], {}), ([], {"is_causal": 1}):
        found = attend(*inputs, *mask, **attrs)
        np.testing.assert_allclose(found, in_float64(*inputs, *mask, **attrs), atol=3e-6)
        assert (found[np.isnan(found)].view(np.uint32) == 0x7FC00000).all()


@pytest.mark.parametrize("projected", [False, True])
def test_a_mask_that_is_a_sum(projected, planned_kernels):
    """The kernel adds the terms itself, unless the layer that makes one has taken over the sum."""
    x, weight = floats(2, 2, 7, 4), floats(7, 4)
    offsets = floats(2, 2, 7, 7) if projected else additive(padding(7, 3), -1e4)

    def build(add, offsets, x):
        bias = add("Linear", x, weight) if projected else floats(7, 7)
        return add("Attention", x, x, x, add("Add", bias, offsets))

    found = float_model(build, offsets=offsets.shape, x=x.shape)(offsets, x)
    mask = (x @ weight.T if projected else floats(7, 7)) + offsets
    np.testing.assert_allclose(found, in_float64(x, x, x, mask), atol=3e-6)
    assert "add" not in planned_kernels


def test_a_new_length_is_not_planned_again(planned_kernels):
    model = one_node("Attention", *operands(5, 5), padding(5, 2))
    model(*operands(5, 5), padding(5, 2))
    planned_kernels.clear()
    for length in (6, 70, 3, 130):
        inputs = *operands(length, length), padding(length, 2)
        np.testing.assert_allclose(model(*inputs), in_float64(*inputs), atol=3e-6)
    assert not planned_kernels


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (operands(3, 4, heads=3), "3 query heads cannot share 2"),
        ([*operands(3, 4)[:2], floats(2, 2, 5, 8)], "the values' length"),
        ([*operands(3, 4), floats(5)], "broadcast"),
        ([*operands(1, 4), floats(3, 4)], "broadcast"),
    ],
)
def test_shapes_that_do_not_fit(inputs, message):
    with pytest.raises(qnn.ModelError, match=message):
        attend(*inputs)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [0, 4])
def test_rotation_has_the_bytes_of_its_reference(turned, interleaved, isa):
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": 3}
    cos, sin = floats(2, 9, (turned or 10) // 2)
    positions = np.array([[0, 1, 2, 3, 4], [8, 6, 4, 2, 0]])
    for x in (floats(2, 5, 30), floats(2, 3, 5, 10)):
        for tables in (cos, sin, positions), (cos[None, :5], sin[None, :5]):
            found = one_node("RotaryEmbedding", x, *tables, **attrs)(x, *tables)
            np.testing.assert_array_equal(found, rotary_embedding(x, *tables, **attrs))
