"""The x86 tile that adds products in 16 bits stays exact, however large its inputs are."""

import itertools

import numpy as np
import pytest

from qnn import QTensor, ops
from qnn.kernels.matrix import direct
from qnn.kernels.winograd import winograd
from tests.support import reference
from tests.support.layers import VIEWS, Numbers, assert_same, with_real_result

WITHOUT_DOT_PRODUCTS = ("avx2", "avx512bw")
# Distances from the zero point.
SPREADS = {
    "small": lambda rng, shape: rng.integers(-31, 32, shape),
    "tiny": lambda rng, shape: rng.laplace(0, 11, shape),
    "a few large": lambda rng, shape: rng.laplace(0, 27, shape),
    "one large span": lambda rng, shape: np.pad(
        [255] * 8, (np.prod(shape) - 8, 0), constant_values=1
    ).reshape(shape),
    "large later on": lambda rng, shape: (
        rng.normal(0, 1, shape) * np.linspace(0, 200, np.prod(shape)).reshape(shape)
    ),
    "large": lambda rng, shape: rng.integers(200, 256, shape) * rng.choice([-1, 1, 1], shape),
}


@pytest.fixture(autouse=True)
def uses_the_tile_where_there_is_one(isa, monkeypatch, planned_kernels):
    monkeypatch.setattr(direct, "FEWEST_SPLIT_PRODUCTS", 0)
    monkeypatch.setattr(winograd, "estimate", lambda *_: (np.inf, 0, 0))
    yield
    assert any("small" in name for name in planned_kernels) == (isa in WITHOUT_DOT_PRODUCTS)


@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("zero_point", [0, 119])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride", "dilation", "view"),
    [
        pytest.param((2, 9, 11, 32), (65, 1, 1, 32), 1, 1, "contiguous", id="one vector"),
        pytest.param((1, 3, 3, 968), (90, 1, 1, 968), 1, 1, "unaligned", id="121 spans"),
        pytest.param((1, 9, 8, 24), (112, 3, 3, 24), 2, 1, "contiguous", id="strided"),
        pytest.param((1, 6, 5, 40), (64, 3, 2, 40), 1, 2, "contiguous", id="dilated"),
        pytest.param((3, 5, 5, 72), (70, 3, 3, 72), 1, 1, "contiguous", id="skipped padding"),
        pytest.param((1, 4, 5, 29), (49, 2, 3, 29), 1, 1, "contiguous", id="part of a span"),
        pytest.param((1, 7, 5, 58), (64, 1, 1, 58), 1, 1, "some channels", id="some channels"),
    ],
)
def test_convolution(spread, zero_point, x_shape, weight_shape, stride, dilation, view):
    numbers = Numbers()
    x, weight = numbers.operands(x_shape, weight_shape)
    values = SPREADS[spread](np.random.default_rng(0), x_shape) + zero_point
    x = QTensor(VIEWS[view](values.clip(0, 255).astype(np.uint8)), x.scale, zero_point + stride - 1)
    options = {"stride": (stride,) * 2, "dilation": (dilation,) * 2}
    options["padding"] = [(weight_shape[1] // 2,) * 2] * 2
    options["groups"] = 1
    numbers.check(
        ops.Conv2d, x, weight, reference.convolution_sums(x, weight, **options), **options
    )


def exact_linear(weights, zero_point=0):
    weight = QTensor(weights, 1, zero_point)
    return with_real_result(ops.Linear(weight, output_scale=1, output_zero_point=0))


def check_sums(op, values, zero_point, weights):
    sums = (values.astype(np.int64) - zero_point) @ weights.T
    assert np.abs(sums).max() < 2**24  # so that float32 shows every bit
    assert_same(op(QTensor(values, 1, zero_point)), sums.astype(np.float32))


@pytest.mark.parametrize(
    ("zero_point", "distances"),
    [
        (0, [0, 1, 7, 14, 64, 65, 121, 128, 242, 243, 255]),
        (128, [-128, -114, -64, -7, 0, 1, 7, 14, 63, 113, 127]),
        (17, [-17, 0, 7, 63, 64, 114, 127, 128, 238]),
        (255, [-255, -129, -128, -127, -113, -64, -63, -14, 0]),
    ],
)
def test_sums_on_both_sides_of_int16(zero_point, distances):
    rng = np.random.default_rng(0)
    fours = np.array(list(itertools.product(distances, repeat=4)))
    values = np.zeros((2, len(fours), 32), int)  # small enough in all not to be taken as words
    values[0][:, [0, 1, 4, 5]] = values[1][:, [26, 27, 30, 31]] = fours  # they share a sum
    weights = rng.choice(np.int8([-128, 127]), (48, 32))
    weights[0], weights[1] = -128, 127
    values = (values.reshape(-1, 32) + zero_point).astype(np.uint8)
    check_sums(exact_linear(weights), values, zero_point, weights)


@pytest.mark.parametrize("bits", [8, 7, 4])
@pytest.mark.parametrize("zero_point", [0, 17, 128, 255])
def test_long_spans_on_both_sides_of_int16(zero_point, bits):
    """One row in four has a stretch of equal bytes, and one more in half of its lanes."""
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    sizes = [size + step for size in (8, 16, 32, 64, 128) for step in (-1, 0, 1)] + [200, 255]
    cases = list(itertools.product(sizes, (-1, 1), (8, 16, 32), (0, 32, 1056)))
    values = np.zeros((len(cases), 4, 1104), int)
    for index, (size, sign, length, start) in enumerate(cases):
        values[index, index % 4, start : start + length] = sign * size
        values[index, index % 4, start + 1] += sign
    weights = np.random.default_rng(0).choice(np.int8([low, high]), (48, 1104))
    weights[0], weights[1] = low, high
    values = (values.reshape(-1, 1104) + zero_point).clip(0, 255).astype(np.uint8)
    check_sums(exact_linear(weights), values, zero_point, weights)


@pytest.mark.parametrize("rows", [1, 11, 12, 17, 50])
@pytest.mark.parametrize("zero_point", [0, 255])
def test_rows_of_words_with_extreme_weights(rows, zero_point):
    rng = np.random.default_rng(0)
    weights = rng.choice(np.int8([-128, 127]), (135, 72))
    values = rng.choice(np.uint8([0, 255, 255 - zero_point]), (rows, 72))
    check_sums(exact_linear(weights), values, zero_point, weights)


def test_rows_of_a_wider_tensor_that_are_not_whole_spans_apart():
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (64, 32), np.int8)
    check_sums(exact_linear(weights), rng.integers(0, 99, (9, 37), np.uint8)[:, 2:34], 0, weights)


def test_one_operator_follows_the_zero_point_from_form_to_form():
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (64, 32), np.int8)
    op, noise = exact_linear(weights), rng.laplace(0, 20, (70, 32))
    for zero_point in (0, 128, 16, 17, 255, 128):
        check_sums(op, (noise + zero_point).clip(0, 255).astype(np.uint8), zero_point, weights)


@pytest.mark.parametrize("weight_zero_point", [0, 100, 255])
def test_signed_inputs_take_unsigned_weights_with_one_zero_point(weight_zero_point):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 256, (64, 40), np.uint8)
    values = rng.laplace(130, 25, (70, 40)).clip(0, 255).astype(np.uint8)
    op = exact_linear(weights, weight_zero_point)
    check_sums(op, values, 130, weights.astype(int) - weight_zero_point)
