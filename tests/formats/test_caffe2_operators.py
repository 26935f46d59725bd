"""Caffe2's operators against their definitions, written out here in plain NumPy."""

import itertools

import numpy as np
import pytest

import qnn
from tests.support.caffe2_nets import Caffe2Nets, steps

RNG = np.random.default_rng(0)
X_STEPS, Y_STEPS, W_STEPS = steps(0.05, 120), steps(0.11, 100), steps(0.003, 131)
X = (RNG.integers(0, 256, (2, 6, 7, 4)) - 120) * np.float32(0.05)  # NHWC, and on its steps
SERVER = {"engine": "DNNLOWP"}


def run(tmp_path, nets, kind, inputs="a", x=X, **arguments):
    """Run one operator on `a`, which is x, quantized if the operator is."""
    int8 = kind.startswith("Int8")
    nets.op("Int8Quantize" if int8 else "Copy", "x", "a", **X_STEPS)
    nets.op(kind, inputs, "a", **arguments)
    nets.op("Int8Dequantize" if int8 else "Copy", "a", "y")
    return qnn.load(nets.save(tmp_path))(x)


def assert_close(y, expected, kind):
    """An Int8 result is the nearest of its steps, but for the ties."""
    int8 = kind.startswith("Int8")
    assert y.shape == expected.shape
    expected = expected.clip(-100 * 0.11, 155 * 0.11) if int8 else expected
    np.testing.assert_allclose(y, expected, rtol=0, atol=0.056 if int8 else 1e-4)


def layer(kind, shape, outputs, order=(0, 1)):
    """Return nets with a weight `w` and a bias `b`, and the numbers that those stand for."""
    nets, weight = Caffe2Nets(), RNG.integers(0, 256, shape, np.uint8)
    bias = RNG.integers(-9999, 9999, outputs, np.int32)
    real = (weight - np.float32(131)) * np.float32(0.003), np.float32(bias * 0.05 * 0.003)
    if kind.startswith("Int8"):
        nets.fill("w", weight.transpose(order), **W_STEPS)
        nets.fill("b", bias, **steps(7.0))  # Caffe2 never reads this scale
    else:
        nets.fill("w", real[0].transpose(order))
        nets.fill("b", real[1])
    return nets, *real


def windows(x, kernel, strides, pads, dilation=1, fill=0.0):
    """Return (n, h, w, c, kernel height, kernel width); pads are top, left, bottom, right."""
    x = np.pad(x, [(0, 0), pads[::2], pads[1::2], (0, 0)], constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size in kernel]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    return views[:, :: strides[0], :: strides[1], :, ::dilation, ::dilation]


def in_order(order):
    return (0, 1, 2, 3) if order == "NHWC" else (0, 3, 1, 2)


ORDERS = pytest.mark.parametrize("order", ["NHWC", "NCHW"])


@ORDERS
@pytest.mark.parametrize("kind", ["Conv", "Int8Conv", "Int8ConvRelu"])
@pytest.mark.parametrize(
    ("arguments", "window"),
    [
        ({"pad": 1, "stride": 2}, ((2, 2), (1, 1, 1, 1))),
        ({"pad_t": 0, "pad_l": 1, "pad_b": 2, "pad_r": 3}, ((1, 1), (0, 1, 2, 3))),
        ({"pads": [2, 0, 1, 1], "strides": [1, 2], "dilation": 2}, ((1, 2), (2, 0, 1, 1), 2)),
        ({"legacy_pad": 2, "stride_h": 2, "stride_w": 1}, ((2, 1), (0, 0, 1, 1))),
    ],
)
def test_grouped_convolution(tmp_path, order, kind, arguments, window):
    nets, weight, bias = layer(kind, (6, 3, 2, 2), 6, axes := in_order(order))
    y = run(
        tmp_path,
        nets,
        kind,
        "a w b",
        X.transpose(axes),
        group=2,
        order=order,
        **arguments,
        **Y_STEPS,
    )
    patches = windows(X, (3, 2), *window)
    patches = patches.reshape(*patches.shape[:3], 2, 2, 3, 2)
    sums = np.einsum("nhwgcij,goijc->nhwgo", patches, weight.reshape(2, 3, 3, 2, 2))
    expected = (sums.reshape(*sums.shape[:3], 6) + bias).transpose(axes)
    assert_close(y, expected.clip(0) if "Relu" in kind else expected, kind)


@ORDERS
@pytest.mark.parametrize("kind", ["ConvTranspose", "Int8ConvTranspose"])
def test_transposed_convolution(tmp_path, order, kind):
    nets, weight, bias = layer(kind, (4, 3, 3, 5), 5, axes := in_order(order))
    arguments = {"stride": 2, "pad": 1, "adj": 1, "order": order, **Y_STEPS}
    full = np.zeros((2, 13, 15, 5))
    for i, j in itertools.product(range(3), repeat=2):
        full[:, i : i + 12 : 2, j : j + 14 : 2] += X @ weight[:, i, j]
    y = run(tmp_path, nets, kind, "a w b", X.transpose(axes), **arguments)
    assert_close(y, (full[:, 1:, 1:] + bias).transpose(axes), kind)


@pytest.mark.parametrize(("kind", "axis"), [("FC", 1), ("FC", 3), ("Int8FC", 1)])
def test_fully_connected(tmp_path, kind, axis):
    rows = X.reshape(*X.shape[:axis], -1) / 8
    nets, weight, bias = layer(kind, (5, rows.shape[-1]), 5)
    rows = np.rint(rows / 0.05) * 0.05
    y = run(tmp_path, nets, kind, "a w b", rows.reshape(X.shape), axis=axis, **Y_STEPS)
    assert_close(y, rows @ weight.T + bias, kind)


@ORDERS
@pytest.mark.parametrize(
    ("arguments", "pads"),
    [
        ({"pad": 1}, (1, 1, 1, 1)),
        ({"legacy_pad": 3}, (0, 0, 1, 0)),
        ({"legacy_pad": 2}, (0, 1, 1, 1)),
    ],
)
@pytest.mark.parametrize(
    ("kind", "options", "reduce", "fill"),
    [
        ("MaxPool", {}, np.max, -np.inf),
        ("Int8MaxPoolRelu", {}, lambda x, axes: x.max(axes).clip(0), -np.inf),
        ("AveragePool", {}, np.nanmean, np.nan),
        ("AveragePool", {"count_include_pad": 1}, np.mean, 0),
        ("Int8AveragePool", {}, np.mean, 0),
        ("Int8AveragePool", SERVER, np.nanmean, np.nan),
    ],
)
def test_pool(tmp_path, order, arguments, pads, kind, options, reduce, fill):
    arguments = {"kernel": 3, "stride": 2, "order": order, **arguments, **options, **Y_STEPS}
    y = run(tmp_path, Caffe2Nets(), kind, "a", X.transpose(in_order(order)), **arguments)
    expected = reduce(windows(X, (3, 3), (2, 2), pads, fill=fill), (4, 5))
    assert_close(y, expected.transpose(in_order(order)), kind)


def shuffled(x, axis):
    return np.take(x, np.arange(x.shape[axis]).reshape(2, -1).T.ravel(), axis)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


SQUARES = np.pad(X**2, [(0, 0)] * 3 + [(1, 1)])
NHWC = {"order": "NHWC"}
BOTH = [
    ("Relu", "a", {}, X.clip(0)),
    ("LeakyRelu", "a", {"alpha": 0.3}, np.where(X < 0, 0.3 * X, X)),
    ("Sigmoid", "a", {}, 1 / (1 + np.exp(-X))),
    ("Softmax", "a", {}, softmax(X, (1, 2, 3))),
    ("Add", "a a", {}, 2 * X),
    ("SumRelu", "a a a", {}, (3 * X).clip(0)),
    ("Mul", "a a", {}, X * X),
    ("MaxPool", "a", {"global_pooling": 1, **NHWC}, X.max((1, 2), keepdims=True)),
    ("AveragePool", "a", {"global_pooling": 1}, X.mean((2, 3), keepdims=True)),
    ("Concat", "a a", NHWC, np.concatenate([X, X], 3)),
    ("Concat", "a a", {"axis": 2}, np.concatenate([X, X], 2)),
    ("ChannelShuffle", "a", {"group": 2, **NHWC}, shuffled(X, 3)),
    ("ChannelShuffle", "a", {"group": 2}, shuffled(X, 1)),
    ("Flatten", "a", {"axis": 2}, X.reshape(12, 28)),
    ("Reshape", "a", {"shape": [0, -1, 2]}, X.reshape(2, -1, 2)),
    ("Transpose", "a", {"axes": [0, 2, 3, 1]}, X.transpose(0, 2, 3, 1)),
    ("Slice", "a", {"starts": [0, 1, -4, 0], "ends": [-1, -2, -1, 3]}, X[:, 1:-1, -3:, :3]),
    (
        "ResizeNearest",
        "a",
        {"height_scale": 1.5, "width_scale": 0.5, **NHWC},
        X[:, np.arange(9) * 2 // 3, :6:2],
    ),
]
OTHERS = [
    ("Int8Concat", "a a", {}, np.concatenate([X, X], 0)),
    ("Int8Concat", "a a", SERVER, np.concatenate([X, X], 1)),
    ("Concat", "a a", {"axis": 1, "add_axis": 1}, np.stack([X, X], 1)),
    ("Softmax", "a", {"axis": 2}, softmax(X, (2, 3))),
    ("NHWC2NCHW", "a", {}, X.transpose(0, 3, 1, 2)),
    ("ExpandDims", "a", {"dims": [1, 5]}, X[:, None, ..., None]),
    ("Dropout", "a", {"is_test": 1}, X),
    ("Clip", "a", {"min": 0.0, "max": 6.0}, X.clip(0, 6)),
    ("Scale", "a", {"scale": 0.5}, X / 2),
    ("Elu", "a", {}, np.where(X < 0, np.expm1(X), X)),
    (
        "LRN",
        "a",
        {"size": 3, "alpha": 0.3, "beta": 0.75, **NHWC},
        X / (1 + 0.1 * sum(SQUARES[..., i : i + 4] for i in range(3))) ** 0.75,
    ),
]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [*BOTH, *((f"Int8{kind}", *rest) for kind, *rest in BOTH), *OTHERS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operators_without_weights(tmp_path, kind, inputs, arguments, expected):
    assert_close(run(tmp_path, Caffe2Nets(), kind, inputs, **arguments, **Y_STEPS), expected, kind)


P, Q, R, S = np.float32(RNG.random((4, 6, 1, 1)) + 0.5)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("SpatialBN", "a p q r s", {"is_test": 1}, (X - R) / np.sqrt(S + 1e-5) * P + Q),
        ("AffineChannel", "a p q", {}, X * P + Q),
        ("PRelu", "a p", {}, np.where(X < 0, P * X, X)),
        ("Sub", "a p", {"broadcast": 1, "axis": 1}, X - P),
        ("Div", "a p", {"broadcast": 1, "axis_str": "C"}, X / P),
    ],
)
def test_a_value_for_each_channel(tmp_path, kind, inputs, arguments, expected):
    nets = Caffe2Nets()
    for name, values in zip("pqrs", (P, Q, R, S), strict=True):
        nets.fill(name, values.ravel())
    nets.op("MaxPool", "x", "x", kernel=1)  # which shows that the input has four axes
    assert_close(run(tmp_path, nets, kind, inputs, **arguments), expected, kind)


@pytest.mark.parametrize("kind", ["RoIAlign", "Int8RoIAlign"])
@pytest.mark.parametrize("images", [[], [1]])
def test_regions_with_and_without_the_index_of_their_image(tmp_path, kind, images):
    nets, order = Caffe2Nets(), {} if kind.startswith("Int8") else {"order": "NHWC"}
    nets.fill("r", np.float32([[*images, 2, 4, 10, 8]]))
    arguments = {"pooled_w": 2, "spatial_scale": 0.5, "aligned": 1, **order, **Y_STEPS}
    region = X[sum(images), 2:4, 1:5].reshape(1, 1, 2, 2, 2, 4)
    assert_close(run(tmp_path, nets, kind, "a r", **arguments), region.mean((2, 4)), kind)


@pytest.mark.parametrize("zero_point", [0, 100])
def test_fbgemm_sums_in_float(tmp_path, zero_point):
    nets, scale = Caffe2Nets(), np.float32(0.0731)
    nets.op("Int8Quantize", "x", "b", **steps(0.0617, 128))
    y = run(tmp_path, nets, "Int8SumRelu", "a b", **SERVER, **steps(float(scale), zero_point))
    total = np.float32(X) + np.rint(np.float32(X) / np.float32(0.0617)) * np.float32(0.0617)
    expected = np.rint(total / scale).clip(0, 255 - zero_point) * scale
    np.testing.assert_array_equal(y, expected)
