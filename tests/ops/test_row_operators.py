"""Softmax and DynamicLinear, which both look at a whole row."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn
from qnn import QTensor, ops
from tests.support.layers import assert_same, numbers, random_tensor, random_weight
from tests.support.operators import (
    assert_near,
    check_everywhere,
    from_steps,
    outputs,
    plain,
    real,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("threaded")
long_rows = st.tuples(st.integers(1, 4), st.sampled_from([128, 129, 1001]))


@given(tensors(shapes() | long_rows), st.just({}) | outputs(1e-3), st.data())
def test_softmax(x, output, data):
    dim = data.draw(st.just(-1) | st.integers(0, x.ndim - 1))
    exact = np.exp(real(x) - real(x).max(dim, keepdims=True))
    powers, unit = np.float32(exact), np.float32(2 ** (62 - x.shape[dim].bit_length()))
    total = np.float32(np.rint(powers * unit).astype(np.int64).sum(dim, keepdims=True)) / unit
    lowest = np.iinfo(x.dtype).min
    given = output or {"output_scale": 2**-8, "output_zero_point": lowest, "output_dtype": x.dtype}
    expected = from_steps(powers / (total * np.float32(given["output_scale"])), **given)
    result = check_everywhere(lambda: ops.Softmax(dim, **output), [x], expected)
    assert_near(result, exact / exact.sum(dim, keepdims=True))


@pytest.mark.parametrize(("scale", "expected"), [(1e30, [0, 128, 128]), (1e-30, [85, 85, 85])])
def test_softmax_at_extreme_scales(scale, expected, isa):
    assert ops.Softmax()(plain([0, 255, 255], scale)).values.tolist() == expected


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_softmax_of_nothing(shape):
    assert ops.Softmax()(plain(np.zeros(shape))).shape == shape


@given(shapes((1, 2, 3)), st.sampled_from([1, 7, 64, 100]), numbers)
def test_dynamic_linear(shape, outputs, numbers):
    q, weight = numbers.operands(shape, (outputs, shape[-1]))
    rng = np.random.default_rng(numbers.seed)
    x = q.dequantize()
    x *= np.float32(10 ** rng.uniform(-3, 3, (*shape[:-1], 1)))
    bias = np.float32(rng.normal(size=outputs)) if numbers.bias else None

    low, high = (each(x, -1, keepdims=True, initial=0) for each in (np.min, np.max))
    scale = np.float32((high.astype(float) - low) / 255).clip(np.finfo(np.float32).tiny)
    zero_point = np.rint(-low / scale)
    steps = (np.rint(x / scale) + zero_point).clip(0, 255) - zero_point
    sums = steps.astype(np.int64) @ (weight.values.T.astype(np.int64) - weight.zero_point)
    expected = np.float32(sums) * np.float32(weight.scale) * scale + (0 if bias is None else bias)
    result = check_everywhere(lambda: ops.DynamicLinear(weight, bias), [x], expected)

    matrix = weight.dequantize().astype(float)
    exact = x @ matrix.T + (0 if bias is None else bias)
    assert (np.abs(result - exact) <= 0.51 * scale * np.abs(matrix).sum(1) + 1e-6).all()


def test_a_row_does_not_depend_on_its_batch(isa):
    rng = np.random.default_rng(0)
    layer = ops.DynamicLinear(random_weight(rng, 9, 70), np.arange(9))
    x = np.float32(rng.normal(size=(6, 70)).T * [1, 1e30, 0, 1, 1, 1e-3]).T
    x[3, 69], x[4, 0] = np.nan, -np.inf
    y = layer(x)
    assert_same(y, np.stack([layer(row) for row in x]))
    assert y[2].tolist() == list(range(9))
    assert np.isnan(y).all(1).tolist() == [False, False, False, True, True, False]
    assert layer(x[:0]).shape == (0, 9)


def test_dynamic_linear_refuses_what_it_cannot_run():
    weight = QTensor(np.ones((2, 3), np.int8), 1, 0)
    with pytest.raises(ValueError, match="3 channels"):
        ops.DynamicLinear(weight)(np.zeros((1, 4)))
    with pytest.raises(TypeError, match="QTensor"):
        ops.DynamicLinear(np.ones((2, 3)))
    with pytest.raises(ValueError, match="sums"):
        ops.DynamicLinear(plain(np.full((1, 40_000), 255)))


def test_a_long_row_whose_sums_fit():
    layer = ops.DynamicLinear(plain(np.ones((1, 100_000))))
    assert layer(np.full(100_000, 255.0)) == 25_500_000


def test_operators_survive_pickling():
    rng = np.random.default_rng(0)
    x, output = random_tensor(rng, (1, 3, 3, 4)), {"output_scale": 0.1, "output_zero_point": 9}
    for op, inputs in [
        (ops.Softmax(1), [x]),
        (ops.DynamicLinear(random_weight(rng, 2, 4), [1, 2]), [qnn.dequantize(x)]),
        (ops.PReLU([1, 2, 3, 4], **output), [x]),
        (ops.Mul(**output), [x, x]),
        (ops.Concat(1, **output), [x, x, x]),
        (ops.Pad(1, 2.0), [x]),
        (ops.Resize(5, mode="bilinear"), [x]),
        (ops.ChannelShuffle(2), [x]),
        (ops.AvgPool2d(2), [x]),
    ]:
        assert_same(pickle.loads(pickle.dumps(op))(*inputs), op(*inputs))
