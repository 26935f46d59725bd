"""Models that take raw pixels give the bytes of normalizing in NumPy."""

import pickle

import numpy as np
import pytest

import qnn
from qnn.graph.ir import Graph, TensorInfo
from tests.support import small_models
from tests.support.arrays import bytes_
from tests.support.onnx_models import run_onnxruntime

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FLOAT32 = np.dtype(np.float32)


def normalized(pixels, mean=MEAN, std=STD, divisor=255):
    return (pixels.astype(np.float32) / divisor - mean) / std


def nchw(x):
    return x.transpose(0, 3, 1, 2)


def quantizer(shape, dtype=np.uint8, scale=0.0187, zero_point=114):
    """A model that returns its quantized input, so that each byte of the first step shows."""
    graph = Graph([TensorInfo("x", shape, FLOAT32)], [TensorInfo("y", shape, np.dtype(dtype))])
    graph.add("QuantizeLinear", "x", np.float32(scale), dtype(zero_point), output="y")
    return qnn.Model(graph, strict=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return small_models.quantized(tmp_path_factory.mktemp("pixels"))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 114), (np.int8, -14)])
def test_every_value_of_every_channel(isa, channels, dtype, zero_point):
    model = quantizer(("n", channels, "h", "w"), dtype, zero_point=zero_point)
    mean, std = np.resize(MEAN, channels), np.resize(STD, channels)
    pixels = (np.arange(256 * channels) // channels).astype(np.uint8).reshape(2, 8, 16, channels)
    expected = model(nchw(normalized(pixels, mean, std)))
    np.testing.assert_array_equal(model.with_pixel_input(mean, std)(pixels), expected, strict=True)


def test_ties_fall_as_they_do_in_float32():
    model, pixels = quantizer(("n", "h", "w", 3), scale=2 / 255, zero_point=0), bytes_(1, 64, 64, 3)
    expected = model(normalized(pixels, np.zeros(3, np.float32), 1))
    assert not np.array_equal(expected, np.rint(pixels / 2))
    np.testing.assert_array_equal(model.with_pixel_input([0, 0, 0])(pixels), expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("swap", [False, True])
def test_frames_in_any_layout(threads, swap):
    model = quantizer(("n", 3, "h", "w"))
    direct = model.with_pixel_input(MEAN * 255, STD * 255, divisor=1, swap_red_blue=swap)
    direct.threads, frames = threads, bytes_(2, 211, 223, 4)
    crops = [
        np.s_[..., :3],
        np.s_[:, 5:-9, 7::2, 1:],
        np.s_[::-1, :, ::-1, 2::-1],
        np.s_[:0, ..., 1:],
    ]
    views = [frames[crop] for crop in crops] + [frames[:1, :1, :1, :3], frames[..., :3].copy("F")]
    for view in views:
        real = normalized(view[..., ::-1] if swap else view, MEAN * 255, STD * 255, 1)
        np.testing.assert_array_equal(direct(view), model(nchw(real)), strict=True)


def test_no_float_tensor_comes_before_the_first_layer(classifier):
    direct, pixels = (
        classifier.with_pixel_input(MEAN, STD, swap_red_blue=True),
        bytes_(1, 32, 32, 3),
    )
    kernels = [step.kernel for step in direct.profile(pixels, repeats=1)]
    assert direct.exact
    assert kernels[0] == "lookup per channel"
    assert not {"quantize", "transpose"} & set(kernels)
    assert classifier.inputs[0].dtype == np.float32


@pytest.mark.parametrize("way", ["net.qnn", "net.onnx", "pickle"])
def test_copies_keep_the_pixel_input(classifier, tmp_path, way):
    direct, pixels = (
        classifier.with_pixel_input(MEAN, STD, swap_red_blue=True),
        bytes_(3, 32, 32, 3),
    )
    if way == "pickle":
        copy = pickle.loads(pickle.dumps(direct))
    else:
        direct.save(tmp_path / way)
        copy = qnn.load(tmp_path / way, strict=True)
    np.testing.assert_array_equal(copy(pixels), classifier(nchw(normalized(pixels[..., ::-1]))))


def test_onnx_runtime_reads_the_saved_normalization(tmp_path):
    direct = quantizer(("n", 3, 8, 8)).with_pixel_input(MEAN, STD, swap_red_blue=True)
    direct.save(tmp_path / "net.onnx")
    pixels = bytes_(4, 8, 8, 3)
    expected = run_onnxruntime(tmp_path / "net.onnx", {"pixels": pixels})["y"]
    np.testing.assert_array_equal(direct(pixels), expected)


def test_a_model_with_a_quantized_input(tmp_path):
    model = qnn.load(small_models.write_tflite(tmp_path / "model.tflite"))
    direct, pixels = model.with_pixel_input(MEAN / 2, STD * 4), small_models.photo()[None]
    expected = model(qnn.quantize(normalized(pixels, MEAN / 2, STD * 4), 1 / 255, -128, np.int8))
    assert direct.exact
    np.testing.assert_array_equal(direct(pixels), expected)


def test_a_float_model_normalizes_in_numpy(tmp_path):
    model, pixels = (
        qnn.load(small_models.write_float_onnx(tmp_path / "f.onnx")),
        bytes_(2, 32, 32, 3),
    )
    expected = model(nchw(normalized(pixels)))
    np.testing.assert_array_equal(model.with_pixel_input(MEAN, STD)(pixels), expected)


@pytest.mark.parametrize("shape", [(1, 3, 5, 3), (None,) * 4])
def test_layout_settles_a_shape_that_fits_both(shape):
    model, pixels = quantizer(shape), bytes_(1, 5, 3, 3)
    with pytest.raises(ValueError, match="set layout to"):
        model.with_pixel_input()
    result = model.with_pixel_input(MEAN, STD, layout="nchw")(pixels)
    np.testing.assert_array_equal(result, model(nchw(normalized(pixels))))


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((1, 3, 8, 8), {"mean": (0.5, 0.5)}, "mean must be 1 or 3 finite"),
        ((1, 3, 8, 8), {"std": np.nan}, "std must be 1 or 3 finite"),
        ((1, 3, 8, 8), {"std": (1, 0, 1)}, "must be positive"),
        ((1, 3, 8, 8), {"mean": (123.7, 116.3, 103.5)}, "set divisor to 1"),
        ((1, 3, 8, 8), {"layout": "nhwc"}, "not NHWC images"),
        ((1, 1, 8, 8), {"swap_red_blue": True}, "needs 3 channels"),
        ((1, 640), {}, r"shape \(1, 640\), which is not NCHW or NHWC"),
    ],
)
def test_bad_arguments(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        quantizer(shape).with_pixel_input(**arguments)


@pytest.mark.parametrize(("name", "value"), [("mean", "imagenet"), ("divisor", "255")])
def test_arguments_that_are_no_numbers(name, value):
    with pytest.raises(TypeError, match=f"{name} must be .*number"):
        quantizer((1, 3, 8, 8)).with_pixel_input(**{name: value})


def test_pixels_are_not_normalized_twice(classifier):
    with pytest.raises(ValueError, match="takes plain uint8 already"):
        classifier.with_pixel_input().with_pixel_input()
