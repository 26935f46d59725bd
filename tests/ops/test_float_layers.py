"""Operators with a float weight."""

import pickle

import numpy as np
import pytest

import qnn
from qnn import ops
from tests.support.arrays import floats

LAYERS = {
    "Linear": ((6, 4), {"activation": "relu"}, (2, 3, 4)),
    "Conv1d": ((6, 3, 2), {"groups": 2, "dilation": 2}, (2, 9, 4)),
    "Conv2d": ((6, 3, 3, 8), {"padding": 1, "activation": (-1, 0.5)}, (2, 5, 7, 8)),
    "Conv3d": ((4, 2, 2, 2, 1), {"groups": 4, "padding": "same"}, (2, 3, 4, 5, 4)),
    "ConvTranspose1d": ((6, 4, 4), {"stride": 2, "padding": 1}, (2, 9, 4)),
    "ConvTranspose2d": (
        (6, 3, 3, 2),
        {"stride": 2, "groups": 2, "output_padding": 1},
        (2, 3, 4, 4),
    ),
}


def whole(*shape):
    """Small integers, on which float and quantized layers are both exact."""
    return np.rint(floats(*shape)).clip(-2, 2)


@pytest.mark.parametrize("name", LAYERS)
def test_a_float_layer_means_what_the_quantized_one_does(name):
    shape, options, x_shape = LAYERS[name]
    weight, bias, x = whole(*shape), whole(shape[0]), whole(*x_shape)
    output = {"output_scale": 0.5, "output_zero_point": 128}
    quantized = getattr(ops, name)(qnn.quantize(weight, 1, 0, np.int8), bias, **options, **output)
    expected = quantized(qnn.quantize(x, 0.5, 9)).dequantize()
    y = getattr(ops, name)(weight, bias, **options)(x)
    np.testing.assert_allclose(y, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", LAYERS)
def test_a_float_layer_traces_and_pickles(name):
    shape, options, x_shape = LAYERS[name]
    weight, x = floats(*shape), floats(*x_shape)
    layer = getattr(ops, name)(weight, floats(shape[0]), **options)
    y = layer(x)
    weight[...] = np.nan
    for other in (pickle.loads(pickle.dumps(layer)), qnn.trace(layer, x)):
        assert other(x).tobytes() == y.tobytes()
    assert layer(x[1:].astype(np.float64)).tobytes() == y[1:].tobytes()


WINDOWS = {
    "MaxPool1d": lambda: ops.MaxPool1d(3, 2, 1, ceil_mode=True),
    "MaxPool2d": lambda: ops.MaxPool2d(2, dilation=2),
    "AvgPool1d": lambda: ops.AvgPool1d(2),
    "AvgPool2d": lambda: ops.AvgPool2d(3, padding=1, count_include_pad=False),
    "AdaptiveAvgPool2d": lambda: ops.AdaptiveAvgPool2d((2, None)),
    "GlobalAvgPool": ops.GlobalAvgPool,
    "Resize": lambda: ops.Resize(scale_factor=1.5, mode="bilinear"),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_pools_and_resize_keep_floats(name):
    layer = WINDOWS[name]()
    q = qnn.quantize(floats(*((2, 9, 3) if "1d" in name else (2, 5, 7, 3))), 0.03, 128)
    x = q.dequantize()
    y = layer(x)
    np.testing.assert_allclose(y, layer(q).dequantize(), atol=0.016, strict=True)
    for other in (pickle.loads(pickle.dumps(layer)), qnn.trace(layer, x)):
        assert other(x).tobytes() == y.tobytes()


def test_setup_binds_arrays_and_is_skipped_for_the_same_ones():
    layer, x = ops.Conv2d(floats(3, 1, 1, 2)), floats(1, 4, 4, 2)
    out = np.empty((1, 3, 4, 4), np.float32).transpose(0, 2, 3, 1)
    for _ in range(2):
        layer.setup(x, out=out)
    x += 1
    assert layer.run() is out and layer.stats.skipped == 1
    np.testing.assert_array_equal(out, layer(x))


def test_floats_and_quantized_arguments_do_not_mix():
    weight = floats(3, 2)
    with pytest.raises(TypeError, match="weight must be a QTensor"):
        ops.Linear(weight, output_scale=1, output_zero_point=0)
    with pytest.raises(TypeError, match="weight must be a QTensor"):
        ops.Linear(weight.astype(np.int8))
    with pytest.raises(TypeError, match="output_scale"):
        ops.Linear(qnn.quantize(weight, 0.1, 0, np.int8))
    with pytest.raises(TypeError, match="must be a float32 array"):
        ops.Linear(weight)(qnn.quantize(floats(1, 2), 0.1, 0))
    with pytest.raises(ValueError, match=r"weight must have shape \(out, kh, kw, in / groups\)"):
        ops.Conv2d(weight)
