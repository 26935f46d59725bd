"""Small cases that other int8 engines have got wrong, each through an ONNX file. They are NCHW."""

import numpy as np
import onnx
import pytest
from onnx import helper

import qnn
from tests.support.arrays import bytes_
from tests.support.layers import VIEWS
from tests.support.onnx_models import make_model

U8, I8, F32 = np.uint8, np.int8, np.float32


class File:
    """A QDQ model under construction. Every size of its inputs is free."""

    def __init__(self, path):
        self.path, self.nodes, self.constants, self.feeds = path, [], {}, {}

    def add(self, op, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def feed(self, x):
        self.feeds[name := f"x{len(self.feeds)}"] = x
        return name

    def input(self, x, scale=1, zero_point=0):
        return self.add("DequantizeLinear", self.feed(x), F32(scale), x.dtype.type(zero_point))

    def weight(self, values, scale=1, zero_point=0, dtype=I8, axis=0):
        zero_point = np.full(np.shape(scale), zero_point, dtype)
        return self.add("DequantizeLinear", dtype(values), F32(scale), zero_point, axis=axis)

    def ones(self, *shape):
        return self.weight(np.ones(shape))

    def load(self, y, strict=True):
        model = make_model(self.nodes, self.feeds, self.constants, [y])
        for value in model.graph.input:
            for axis, size in enumerate(value.type.tensor_type.shape.dim):
                size.dim_param = f"{value.name}_{axis}"
        onnx.save(model, self.path)
        return qnn.load(self.path, strict=strict)

    def quantized(self, y, scale=1, zero_point=0, dtype=U8):
        return self.add("QuantizeLinear", y, F32(scale), dtype(zero_point))

    def result(self, y, *quantization, strict=True):
        """Quantize `y`, and return what the file gives on integer kernels alone, without 1-axes."""
        model = self.load(self.quantized(y, *quantization), strict)
        return model(*self.feeds.values()).squeeze().tolist()


@pytest.fixture
def f(tmp_path):
    return File(tmp_path / "case.onnx")


def row(*values, dtype=U8):
    return np.array(values, dtype).reshape(1, 1, -1)


def pixel(*values):
    return U8(values).reshape(1, -1, 1, 1)


@pytest.mark.parametrize("order", "CF")
def test_scales_follow_their_axis(f, order):
    x = np.array([[[[2, 4], [6, 8]]]], I8, order=order)
    y = f.add("DequantizeLinear", f.feed(x), F32([0.5, 2]), I8([0, 0]), axis=-1)
    assert f.load(y, strict=False)(x).tolist() == [[[[1, 8], [3, 16]]]]


def test_any_view_equals_its_copy(f):
    x = bytes_(2, 5, 6, 7)
    y = f.add("Conv", f.input(x, 0.1, 128), f.weight(bytes_(4, 5, 3, 3), 0.001), pads=[1] * 4)
    model = f.load(f.quantized(y, 0.1, 128))
    for view in VIEWS.values():
        np.testing.assert_array_equal(model(view(x)), model(view(x).copy()))


def test_nothing_of_an_earlier_input_remains(f):
    x = np.ones((1, 1, 2, 2), U8)
    model = f.load(f.quantized(f.add("Conv", f.input(x), f.ones(1, 1, 3, 3), pads=[1] * 4)))
    results = [model(x), model(x := 2 * x)]
    x[...] = 3
    results += [model(x), model(x.reshape(1, 1, 1, 4))]
    assert [y.ravel().tolist() for y in results] == [[4] * 4, [8] * 4, [12] * 4, [6, 9, 9, 6]]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_scale_and_a_zero_point_that_are_inputs(f, op):
    x, scale, zero_point = pixel(10), np.array(1, F32), np.array(0, U8)
    real = f.add("DequantizeLinear", *map(f.feed, (x, scale, zero_point)))
    model = f.load(f.quantized(f.add(op, real, f.ones(1, 1, 1, 1))), strict=False)
    for scale[...], zero_point[...], expected in [(1, 0, 10), (1, 3, 7), (2, 3, 14), (1, 0, 10)]:
        assert model(x, scale, zero_point).item() == expected


def test_padding_reads_as_the_zero_point(f):
    x = f.input(np.full((1, 1, 5, 5), -127, I8), 1, -128)
    y = f.result(f.add("Conv", x, f.ones(1, 1, 3, 3), dilations=[2, 2], pads=[2] * 4))
    assert (y[0], y[2]) == ([4, 4, 6, 4, 4], [6, 6, 9, 6, 6])


@pytest.mark.parametrize(("value", "expected"), [(0, 5), (1, 13)])
def test_only_a_pad_of_real_zero_merges(f, value, expected):
    x = f.input(np.zeros((1, 1, 1, 1), I8), 1, -5)
    padded = f.quantized(f.add("Pad", x, np.array([0, 0, 1, 1] * 2), F32(value)), 1, -5, I8)
    real = f.add("DequantizeLinear", padded, F32(1), I8(-5))
    assert f.result(f.add("Conv", real, f.ones(1, 1, 3, 3))) == expected


@pytest.mark.parametrize(
    ("mode", "expected"), [("SAME_UPPER", [21, 32, 43, 4]), ("SAME_LOWER", [10, 21, 32, 43])]
)
def test_the_side_of_the_odd_padding(f, mode, expected):
    y = f.add("Conv", f.input(row(1, 2, 3, 4)), f.weight([[[1, 10]]]), auto_pad=mode)
    assert f.result(y) == expected


def test_a_depthwise_kernel_wider_than_the_image(f):
    x = f.input(np.ones((1, 9, 7, 1), U8))
    y = f.add("Conv", x, f.ones(9, 1, 5, 5), group=9, strides=[2, 2], pads=[2] * 4)
    assert f.result(y) == [[3, 5, 5, 3]] * 9
    model = qnn.load(f.path)
    for sizes in np.ndindex(5, 5):
        counts = [np.convolve(np.ones(n + 1), np.ones(5))[2:-2:2] for n in sizes]
        assert (model(np.ones((1, 9, sizes[0] + 1, sizes[1] + 1), U8)) == np.outer(*counts)).all()


def test_groups_use_their_own_scales(f):
    weight = f.weight(np.ones((4, 2, 1, 1)), [1, 2, 3, 4])
    assert f.result(f.add("Conv", f.input(pixel(1, 2, 3, 4)), weight, group=2)) == [3, 6, 21, 28]


def test_depth_multiplier(f):
    weight = f.weight(np.reshape([1, 2, 3, 4], (4, 1, 1, 1)))
    assert f.result(f.add("Conv", f.input(pixel(1, 2)), weight, group=2)) == [1, 2, 6, 8]


def test_transposed_with_output_padding(f):
    x, attrs = f.input(U8([[[[1, 2], [3, 4]]]])), {"pads": [1] * 4, "output_padding": [1, 1]}
    y = f.add("ConvTranspose", x, f.ones(1, 1, 3, 3), strides=[2, 2], **attrs)
    assert f.result(y) == [[1, 3, 2, 2], [4, 10, 6, 6], [3, 7, 4, 4], [3, 7, 4, 4]]


def test_batch_normalization_after_a_grouped_transposed_convolution(f):
    x = F32(pixel(1, 2))
    y = f.add("ConvTranspose", f.feed(x), F32([1, 2, 3, 4]).reshape(2, 2, 1, 1), group=2)
    f.load(f.add("BatchNormalization", y, *F32([[4, 3, 2, 1], [1] * 4, [0] * 4, [1] * 4])), False)
    model = qnn.quantize_model(f.path, [x, 0 * x])
    assert model.exact
    np.testing.assert_allclose(model(x).ravel(), [5, 7, 13, 9], atol=0.1)


@pytest.mark.parametrize(
    ("op", "values", "window", "attrs", "expected"),
    [
        ("AveragePool", [10, 20], (4, 4), {}, 15),
        ("MaxPool", [1, 2, 3, 4], (1, 2), {}, [1, 3]),
        ("MaxPool", [-9, -7], (2, 2), {"pads": [1, 1]}, [-9, -7]),
        ("AveragePool", [12] * 4, (3, 2), {"pads": [1, 1], "count_include_pad": 1}, [8, 12, 6]),
    ],
)
def test_windows_in_ceil_mode(f, op, values, window, attrs, expected):
    x = f.input(row(*values, dtype=I8))
    y = f.add(op, x, kernel_shape=window[:1], strides=window[1:], ceil_mode=1, **attrs)
    assert f.result(y, 1, 0, I8) == expected


@pytest.mark.parametrize(("attrs", "expected"), [({"count_include_pad": 1}, 116), ({}, 136)])
def test_padding_does_not_count_by_default(f, attrs, expected):
    x = f.input(np.full((1, 1, 2, 2), 136, U8), 1, 100)
    y = f.add("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, **attrs)
    assert f.result(y, 1, 100) == [[expected] * 2] * 2


@pytest.mark.parametrize("size", [17, 513])
def test_a_global_average_does_not_wrap(f, size):
    assert (
        f.result(f.add("GlobalAveragePool", f.input(np.full((1, 1, size, size), 255, U8)))) == 255
    )


@pytest.mark.parametrize(
    ("weight_scale", "output", "expected"),
    [
        (1, (0.25, 0), [0, 4, 252, 255]),
        (1, (2**-20, 0), [0, 255, 255, 255]),
        (1e-30, (1, 7), [7] * 4),
    ],
)
def test_extreme_multipliers(f, weight_scale, output, expected):
    y = f.add("Conv", f.input(row(0, 1, 63, 64)), f.weight([[[1]]], weight_scale))
    assert f.result(y, *output) == expected


@pytest.mark.parametrize("scale", [0, np.nan, np.inf])
def test_an_output_scale_that_means_nothing_is_refused(f, scale):
    y = f.quantized(f.add("Conv", f.input(row(1)), f.ones(1, 1, 1)), scale)
    with pytest.raises(qnn.ModelError, match=f"scale.*{scale}"):
        f.load(y, strict=False)


def test_a_float_bias_beyond_int32(f):
    weight = f.weight(np.full((2, 1, 1), 127), 1e-9)
    y = f.add("Conv", f.input(row(9), 0.5), weight, F32([5, -3]))
    assert f.result(y, 1, 0, I8) == [5, -3]


def test_the_sum_with_the_bias_does_not_wrap(f, isa):
    bias = f.weight([-2147483647], dtype=np.int32)
    y = f.add("Conv", f.input(row(255)), f.weight([[[-127]]]), bias)
    assert f.result(y, 2**25, 128) == 64


def test_quantizing_extremes_and_ties_at_every_position(f, isa):
    model = f.load(f.quantized(f.feed(F32([0])), 1, 11))
    values = F32([1e10, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5, -0.5, -1.5])
    expected = [255, 255, 0, 11, 11, 13, 13, 11, 9]
    for length, shift in np.ndindex(68, 9):
        x, y = (np.resize(np.roll(each, shift), length) for each in (values, expected))
        assert model(x).tolist() == y.tolist()


def test_pairs_do_not_saturate(f, isa):
    assert (
        f.result(f.add("MatMul", f.input(U8([[255, 255]])), f.weight([[127], [127]])), 512) == 127
    )


def test_ties_round_to_even(f, isa):
    y = f.add("Conv", f.input(row(1, 2, 5, 6, 10)), f.ones(1, 1, 1))
    assert f.result(y, 4) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_add_on_all_pairs(f, isa, fused):
    a, b = np.indices((256, 256), U8).reshape(2, 1, 1, -1)
    first = f.input(a, 0.04)
    if fused:
        copy = f.quantized(f.add("Conv", first, f.ones(1, 1, 1)), 0.04)
        first = f.add("DequantizeLinear", copy, F32(0.04), U8(0))
    y = np.array(f.result(f.add("Add", first, f.input(b, 0.09)), 0.1))
    assert np.abs(y - np.minimum(0.4 * a + 0.9 * b, 255)).max() < 0.51
    add = qnn.ops.Add(output_scale=0.1, output_zero_point=0)
    assert (y == add(qnn.QTensor(a, 0.04, 0), qnn.QTensor(b, 0.09, 0)).values).all()


def test_relu_before_an_int8_output_is_not_dropped(f):
    y = f.add("Conv", f.input(row(-5, 5, dtype=I8)), f.ones(1, 1, 1))
    assert f.result(f.add("Relu", y), 1, 0, I8) == [0, 5]


def test_concat_rescales_each_input(f):
    y = f.add("Concat", f.input(pixel(10), 0.1), f.input(pixel(10)), axis=1)
    assert f.result(y, 0.5) == [2, 20]


@pytest.mark.parametrize("x_dtype", [U8, I8])
@pytest.mark.parametrize("weight_dtype", [U8, I8])
def test_a_zero_point_for_each_channel(f, x_dtype, weight_dtype):
    weight = f.weight([[[10]], [[10]]], [1, 1], [2, 7], weight_dtype)
    assert f.result(f.add("Conv", f.input(row(3, dtype=x_dtype)), weight)) == [24, 9]


def test_empty_batches(f):
    x = np.ones((2, 3, 8, 8), U8)
    features = f.quantized(f.add("Conv", f.input(x), f.ones(4, 3, 3, 3)))
    assert f.load(features)(x[:0]).shape == (0, 4, 6, 6)
    rows = f.add("Flatten", f.add("DequantizeLinear", features, F32(1), U8(0)))
    model = f.load(f.quantized(f.add("Gemm", rows, f.ones(144, 5)), 144))
    for batch in (0, 2, 0):
        np.testing.assert_array_equal(model(x[:batch]), np.full((batch, 5), 27, U8), strict=True)


def test_a_shift_along_a_large_batch(f):
    x = bytes_(64, 16, 32, 32)
    pooled = f.quantized(f.add("MaxPool", f.input(x), kernel_shape=[1, 1]))
    shifted = f.add("Pad", pooled, np.array([1, 0, 0, 0, -1, 0, 0, 0]))
    y = f.load(shifted, strict=False)(x)
    assert not y[0].any() and np.array_equal(y[1:], x[:-1])


def test_floats_cannot_be_dequantized(f):
    y = f.add("DequantizeLinear", f.input(row(1), 2), F32(3))
    with pytest.raises(qnn.ModelError, match="real numbers already"):
        f.result(y, strict=False)
