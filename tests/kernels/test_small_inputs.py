"""The x86 tile that adds products in 16 bits stays exact, however large its inputs are."""

import itertools

import numpy as np
import pytest

from qnn import QTensor, ops
from qnn.kernels.winograd import winograd
from qnn.ops.convolution import SUMS
from tests.support import reference
from tests.support.layers import VIEWS, Numbers, assert_same

WITHOUT_DOT_PRODUCTS = ("avx2", "avx512bw")
SPREADS = {
    "small": lambda rng, shape: rng.integers(0, 65, shape),
    "a few large": lambda rng, shape: rng.exponential(35, shape).clip(0, 255),
    "one large span": lambda rng, shape: np.pad(
        [255] * 8, (np.prod(shape) - 8, 0), constant_values=1
    ).reshape(shape),
    "large": lambda rng, shape: rng.integers(200, 256, shape),
}


@pytest.fixture(autouse=True)
def uses_the_tile_where_there_is_one(isa, monkeypatch, planned_kernels):
    monkeypatch.setattr(winograd, "estimate", lambda *_: (np.inf, 0, 0))
    yield
    assert any("small" in name for name in planned_kernels) == (isa in WITHOUT_DOT_PRODUCTS)


@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride", "dilation", "view"),
    [
        pytest.param((2, 9, 11, 8), (65, 1, 1, 8), 1, 1, "contiguous", id="one span"),
        pytest.param((1, 3, 3, 968), (90, 1, 1, 968), 1, 1, "unaligned", id="121 spans"),
        pytest.param((1, 9, 8, 24), (112, 3, 3, 24), 2, 1, "contiguous", id="strided"),
        pytest.param((1, 6, 5, 40), (64, 3, 2, 40), 1, 2, "contiguous", id="dilated"),
        pytest.param((3, 5, 5, 72), (70, 3, 3, 72), 1, 1, "contiguous", id="skipped padding"),
        pytest.param((1, 4, 5, 48), (140, 3, 3, 24), 1, 1, "contiguous", id="groups"),
        pytest.param((1, 7, 5, 24), (64, 1, 1, 24), 1, 1, "some channels", id="some channels"),
    ],
)
def test_convolution(spread, x_shape, weight_shape, stride, dilation, view):
    numbers = Numbers()
    x, weight = numbers.operands(x_shape, weight_shape)
    values = SPREADS[spread](np.random.default_rng(0), x_shape).astype(np.uint8)
    x = QTensor(VIEWS[view](values), x.scale, 3 * (stride > 1))
    options = {"stride": (stride,) * 2, "dilation": (dilation,) * 2}
    options["padding"] = [(weight_shape[1] // 2,) * 2] * 2
    options["groups"] = x_shape[-1] // weight_shape[-1]
    numbers.check(
        ops.Conv2d, x, weight, reference.convolution_sums(x, weight, **options), **options
    )


def exact_linear(weights):
    return ops.Linear(QTensor(weights, 1, 0), output_scale=1, output_zero_point=0).variant(
        output=SUMS
    )


def check_sums(op, values, zero_point, weights):
    sums = (values.astype(np.int64) - zero_point) @ weights.T
    assert_same(op(QTensor(values, 1, zero_point)), sums.astype(np.int32))


def test_sums_on_both_sides_of_int16():
    rng = np.random.default_rng(0)
    fours = np.uint8(list(itertools.product([0, 1, 2, 63, 64, 65, 127, 128, 129, 255], repeat=4)))
    values = np.zeros((2, len(fours), 8), np.uint8)
    values[0][:, [0, 1, 4, 5]] = values[1][:, [2, 3, 6, 7]] = fours  # the bytes that share a sum
    weights = rng.choice(np.int8([-128, 127]), (64, 8))
    weights[0], weights[1] = -128, 127
    check_sums(exact_linear(weights), values.reshape(-1, 8), 0, weights)


def test_rows_of_a_wider_tensor_that_are_not_whole_spans_apart():
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (64, 16), np.int8)
    check_sums(exact_linear(weights), rng.integers(0, 256, (9, 21), np.uint8)[:, 2:18], 0, weights)


def test_one_operator_follows_the_zero_point_from_tile_to_tile(isa, planned_kernels):
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (64, 32), np.int8)
    op, values = exact_linear(weights), rng.integers(0, 256, (7, 32), np.uint8)
    for zero_point, small in [(0, True), (128, False), (16, True), (17, False)]:
        planned_kernels.clear()
        check_sums(op, values, zero_point, weights)
        assert any("small" in name for name in planned_kernels) == (
            small and isa in WITHOUT_DOT_PRODUCTS
        )
    check_sums(op, values[:3], 0, weights)
