"""Small inputs on which convolutions and linear layers of int8 engines are known to go wrong."""

import itertools

import numpy as np
import pytest

from qnn import QTensor, ops
from tests.support import reference
from tests.support.layers import Numbers

pytestmark = pytest.mark.usefixtures("isa")

UNIT = {"output_scale": 1, "output_zero_point": 0}


def tensor(values, shape=None, dtype=np.uint8, scale=1, zero_point=0):
    """`values` is reshaped, or repeated if it is one number."""
    values = np.array(values, dtype)
    return QTensor(np.resize(values, shape or values.shape), scale, zero_point)


def weight(values, shape=None, scale=1):
    return tensor(values, shape, np.int8, scale)


def flat(q):
    return q.values.ravel().tolist()


def test_padding_reads_as_the_zero_point():
    conv = ops.Conv2d(weight(1, (1, 3, 3, 1)), dilation=2, padding=2, **UNIT)
    y = conv(tensor(-127, (1, 5, 5, 1), np.int8, zero_point=-128)).values[0, :, :, 0]
    assert y[0].tolist() == [4, 4, 6, 4, 4]
    assert y[2].tolist() == [6, 6, 9, 6, 6]


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("same", [21, 32, 43, 4]), ([(1, 0)], [10, 21, 32, 43]), ("valid", [21, 32, 43])],
)
def test_the_odd_padding_goes_after(padding, expected):
    conv = ops.Conv1d(weight([1, 10], (1, 2, 1)), padding=padding, **UNIT)
    assert flat(conv(tensor([1, 2, 3, 4], (1, 4, 1)))) == expected


def test_depthwise_kernel_wider_than_the_image():
    conv = ops.Conv2d(weight(1, (9, 5, 5, 1)), stride=2, padding=2, groups=9, **UNIT)
    assert conv(tensor(1, (1, 7, 1, 9))).values[0, :, 0].T.tolist() == [[3, 5, 5, 3]] * 9


def test_groups_use_their_own_scales():
    ones = QTensor(np.ones((4, 1, 1, 2), np.int8), [1, 2, 3, 4], 0, axis=0)
    conv = ops.Conv2d(ones, groups=2, **UNIT)
    assert flat(conv(tensor([1, 2, 3, 4], (1, 1, 1, 4)))) == [3, 6, 21, 28]


def test_depth_multiplier():
    conv = ops.Conv2d(weight([1, 2, 3, 4], (4, 1, 1, 1)), groups=2, **UNIT)
    assert flat(conv(tensor([1, 2], (1, 1, 1, 2)))) == [1, 2, 6, 8]


def test_transposed_with_output_padding():
    ones = weight(1, (1, 3, 3, 1))
    conv = ops.ConvTranspose2d(ones, stride=2, padding=1, output_padding=1, **UNIT)
    y = conv(tensor([1, 2, 3, 4], (1, 2, 2, 1))).values[0, :, :, 0]
    assert y.tolist() == [[1, 3, 2, 2], [4, 10, 6, 6], [3, 7, 4, 4], [3, 7, 4, 4]]


@pytest.fixture(params=["linear", "3x3", "depthwise", "transposed"])
def scaled(request):
    """Return a function that multiplies each input by one weight, through each kind of layer."""

    def multiply(inputs, w, bias=None, *, input_scale=1, weight_scale=1, **output):
        channels, side = 17, 1 if request.param == "linear" else 3
        groups = channels if request.param == "depthwise" else 1
        values = np.zeros((channels, side, side, channels // groups), np.int8)
        values[:, side // 2, side // 2, 0] = w
        if bias is not None:
            bias = bias(channels) if callable(bias) else [bias] * channels
        options = {**UNIT, **output}
        if request.param == "linear":
            layer = ops.Linear(QTensor(values[:, 0, 0], weight_scale, 0), bias, **options)
        else:
            kind = ops.ConvTranspose2d if request.param == "transposed" else ops.Conv2d
            layer = kind(
                QTensor(values, weight_scale, 0), bias, padding=1, groups=groups, **options
            )
        pixels = np.uint8(inputs).reshape(1, 1, -1, 1).repeat(channels, -1)
        y = layer(QTensor(pixels, input_scale, 0)).values[0, 0]
        assert (y == y[:, :1]).all()
        return y[:, 0].tolist()

    return multiply


def test_multipliers_above_one(scaled):
    assert scaled([0, 1, 63, 64], 1, output_scale=0.25) == [0, 4, 252, 255]
    for output_scale in (2.0**-20, 2.0**-40, 1e-38):
        assert scaled([0, 1, 63, 64], 1, output_scale=output_scale) == [0, 255, 255, 255]
        assert scaled([0, 255], -1, output_scale=output_scale, output_zero_point=9) == [9, 0]


def test_a_vanishing_multiplier_gives_the_zero_point(scaled):
    assert scaled([0, 255], 127, weight_scale=1e-30, output_zero_point=77) == [77, 77]


@pytest.mark.parametrize("weight_scale", [1.27e-7 / 127, 1e-20, 1e-38])
def test_a_bias_beyond_int32_survives(scaled, weight_scale):
    options = {"input_scale": 0.5, "weight_scale": weight_scale, "output_zero_point": 10}
    assert scaled([0, 255], 127, 5.0, **options) == [15, 15]
    assert scaled([0, 255], 127, -3.0, **options) == [7, 7]


def test_the_sum_with_the_bias_does_not_wrap(scaled):
    def bias(channels):
        return tensor(-2147483647, (channels,), np.int32)

    assert scaled([255], -127, bias, output_scale=2.0**25, output_zero_point=128) == [64]


def test_ties_round_to_even(scaled):
    assert scaled([1, 2, 5, 6, 10], 1, output_scale=4) == [0, 0, 1, 2, 2]
    assert scaled([1, 2, 5, 6, 10], -1, output_scale=4, output_zero_point=11) == [11, 11, 10, 9, 9]


def test_relu_before_an_int8_output(scaled):
    assert scaled([0, 10], 1, -5.0, activation="relu", output_dtype=np.int8) == [0, 5]


def test_pairs_do_not_saturate():
    linear = ops.Linear(weight([[127, 127]]), output_scale=512, output_zero_point=0)
    assert flat(linear(tensor([255, 255]))) == [127]


@pytest.mark.usefixtures("threaded")
def test_sums_beyond_int32():
    x = tensor(255, (2, 70_000))
    w = QTensor(np.uint8([[255], [0], [7]]).repeat(70_000, 1), [1, 1, 1], [0, 255, 0], axis=0)
    sums = reference.linear_sums(x, w)
    assert sums.max() > 2**32
    Numbers(bias=None).check(ops.Linear, x, w, sums)


@pytest.mark.parametrize("dtypes", list(itertools.product([np.uint8, np.int8], repeat=2)))
def test_a_zero_point_for_each_channel(dtypes):
    w = QTensor(np.array([[10], [10]], dtypes[0]), [1, 1], [2, 7], axis=0)
    assert flat(ops.Linear(w, **UNIT)(tensor([3], dtype=dtypes[1]))) == [24, 9]


def test_empty_batches():
    linear = ops.Linear(weight(1, (3, 4)), **UNIT)
    for batch in (0, 2, 0):
        assert linear(tensor(1, (batch, 4))).values.tolist() == [[4] * 3] * batch
    empty = tensor(1, (0, 8, 8, 3))
    assert linear(tensor(1, (2, 0, 4))).shape == (2, 0, 3)
    assert ops.Conv2d(weight(1, (5, 3, 3, 3)), **UNIT)(empty).shape == (0, 6, 6, 5)
    assert ops.Conv2d(weight(1, (3, 3, 3, 1)), groups=3, **UNIT)(empty).shape == (0, 6, 6, 3)
    assert ops.ConvTranspose2d(weight(1, (5, 3, 3, 3)), **UNIT)(empty).shape == (0, 10, 10, 5)
