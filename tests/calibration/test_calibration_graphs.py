"""What calibration makes of a graph: folding, the places of rounding, and each gain in accuracy."""

import numpy as np
import pytest

import qnn
from qnn.calibration import fitting, quantize
from qnn.calibration import weights as weight_fitting
from qnn.calibration.ranges import Grid
from tests.support.arrays import floats
from tests.support.float_graphs import (
    accuracy,
    batches,
    conv,
    fastest,
    float_model,
    operations,
    residual_classifier,
    rounded_tensors,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error")

IMAGE = (2, 8, 10, 10)
F = np.float32


@pytest.fixture(autouse=True)
def _everything_on_bytes(monkeypatch):
    monkeypatch.setattr(quantize, "choose", fastest)


def last(add, x, channels=8):
    """A layer for the nodes before it to lie between."""
    return conv(add, x, "last", channels)


def quantized(build, shape=IMAGE, least=32, **options):
    """Return the quantized model, which must be native and close to float on fresh inputs."""
    source = float_model(build, x=shape)
    model = qnn.quantize_model(source, batches(*shape, count=16), **options)
    assert model.fallbacks == {}
    assert accuracy(source, model, batches(*shape, count=2, seed=1)) > least
    return model


def batch_norm(add, x, channels):
    scale, bias, mean, deviation = (floats(channels, seed=seed) for seed in range(4))
    return add("BatchNormalization", x, scale, bias, mean, deviation**2 + 1, epsilon=0.1)


@pytest.mark.parametrize(
    ("op", "shape", "weight", "channels", "attrs"),
    [
        ("Conv", IMAGE, (6, 8, 3, 3), 6, {"strides": (2, 1), "auto_pad": "SAME_UPPER"}),
        ("Conv", IMAGE, (6, 4, 3, 3), 6, {"group": 2, "dilations": (2, 2)}),
        ("Conv", IMAGE, (16, 1, 3, 3), 16, {"group": 8}),
        ("Conv", (2, 8, 30), (6, 8, 5), 6, {}),
        ("Conv", (1, 4, 5, 5, 5), (6, 4, 2, 2, 2), 6, {}),
        ("ConvTranspose", IMAGE, (8, 6, 2, 2), 6, {"strides": (2, 2)}),
        ("ConvTranspose", IMAGE, (8, 3, 3, 3), 6, {"group": 2, "strides": (2, 2)}),
        ("ConvTranspose", IMAGE, (8, 1, 3, 3), 2, {"group": 2}),
        ("ConvTranspose", IMAGE, (8, 1, 4, 4), 8, {"group": 8, "strides": (2, 2)}),
        ("Linear", (16, 8), (6, 8), 6, {}),
    ],
)
def test_batch_norm_folds_into_the_layer_before_it(op, shape, weight, channels, attrs):
    def build(add, x):
        return batch_norm(add, add(op, x, weights(*weight), **attrs), channels)

    assert operations(quantized(build, shape)) == [op]


def test_constant_arithmetic_folds_into_the_layer_before_it():
    def build(add, x):
        factors = add("Exp", add("Reshape", floats(8) / 2, np.array([8, 1, 1])))
        y = add("Sub", F(2), add("Mul", factors, conv(add, x, "conv")))
        return add("Add", add("Div", y, F(3)), floats(1, 8, 1, 1))

    assert operations(quantized(build)) == ["Conv"]


def test_folding_spares_a_shared_weight_and_a_shared_result():
    def build(add, x):
        weight = add("Identity", weights(8, 8, 1, 1))
        shared = add("Conv", batch_norm(add, add("Conv", x, weight), 8), weight)
        return last(add, add("Add", batch_norm(add, shared, 8), shared))

    assert operations(quantized(build, least=28)) == ["Conv"] * 4 + ["Add", "Conv"]


ACTIVATIONS = {
    "hard-swish by clip": lambda add, x: add(
        "Div", add("Mul", x, add("Clip", add("Add", x, F(3)), F(0), F(6))), F(6)
    ),
    "hard-swish by hard-sigmoid": lambda add, x: add("Mul", x, add("HardSigmoid", x, alpha=1 / 6)),
    "silu": lambda add, x: add("Mul", add("Sigmoid", x), x),
    "gelu": lambda add, x: add(
        "Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, F(2**0.5))), F(1))), F(0.5)
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_spelled_out_activation_is_one_table(name):
    def build(add, x):
        return last(add, ACTIVATIONS[name](add, conv(add, x, "conv")))

    assert rounded_tensors(quantized(build, least=30))[:-1] == ["x", "conv"]


def test_nothing_is_rounded_before_a_clamp_or_after_the_last_layer():
    model = quantized(residual_classifier, (2, 3, 10, 10))
    assert {"stem_relu", "second", "pool"} <= set(rounded_tensors(model))
    assert {"stem", "first", "sum", "head"}.isdisjoint(rounded_tensors(model))
    assert not any(step.name == "sum" for step in model.profile(floats(2, 3, 10, 10), repeats=1))


def squeeze_and_excite(add, x):
    y = add("Relu", conv(add, x, "conv"))
    gate = add("Sigmoid", add("Conv", add("GlobalAveragePool", y), weights(8, 8, 1, 1)))
    return conv(add, add("Mul", y, gate), "last")


def pyramid(add, x):
    y = add("Relu", conv(add, x, "conv"))
    small = add("MaxPool", y, kernel_shape=(2, 2), strides=(2, 2))
    large = add("Resize", conv(add, small, "inner"), "", F([1, 1, 2, 2]), mode="linear")
    return conv(add, add("Concat", y, large, axis=1), "last", 16)


def split_and_pad(add, x):
    y = add("PRelu", conv(add, x, "conv"), floats(8, 1, 1) / 4)
    halves = (add("Slice", y, *np.array([[start], [start + 4], [1]])) for start in (0, 4))
    return last(add, add("Pad", add("Sub", *halves), np.array([0, 0, 1, 1] * 2), F(1.5)), 4)


def channels_last(add, x):
    def layer(y, name):
        return add("Transpose", conv(add, add("Transpose", y, perm=(0, 3, 1, 2)), name), perm=to)

    to = (0, 2, 3, 1)
    y = add("Relu", layer(add("Transpose", x, perm=to), "first"))
    return layer(add("Relu", add("Add", y, layer(y, "second"))), "last")


def shaped_at_run_time(add, x):
    y = add("AveragePool", conv(add, x, "conv"), kernel_shape=(5, 5), strides=(5, 5))
    shape = add("Concat", add("Shape", y, end=1), np.array([-1]), axis=0)
    return add("Linear", add("Reshape", y, shape), weights(5, 32))


def normalized_sum(add, x):
    x = add("Relu", conv(add, x, "first"))
    y = add("Div", add("Sub", x, floats(8, 1, 1)), floats(8, 1, 1, seed=1) ** 2 + 1)
    return last(add, add("Sum", conv(add, y, "conv"), y, x))


@pytest.mark.parametrize(
    "build",
    [
        squeeze_and_excite,
        pyramid,
        split_and_pad,
        channels_last,
        shaped_at_run_time,
        normalized_sum,
    ],
)
def test_common_blocks_are_native(build):
    quantized(build, least=27)


def test_a_huge_bias_beside_tiny_weights_survives():
    def build(add, x):
        return add("Linear", x, np.full((2, 8), 1e-12, F), F([5, -3]))

    model = quantized(build, (4, 8))
    np.testing.assert_allclose(model(floats(4, 8)), [[5, -3]] * 4, 1e-6)


def gain(monkeypatch, build, samples, *switch):
    """Return how many decibels are lost on half of the samples when `switch` is patched."""
    source, half = float_model(build, x=None), len(samples) // 2
    with_it = accuracy(source, qnn.quantize_model(source, samples[:half]), samples[half:])
    monkeypatch.setattr(*switch)
    return with_it - accuracy(source, qnn.quantize_model(source, samples[:half]), samples[half:])


def test_equalization_serves_narrow_channels_across_a_residual_stream(monkeypatch):
    gains = F([1, 1, 1, 1, 1, 12, 1, 1])

    def build(add, x):
        y = add("Relu", conv(add, x, "stem", gains=gains))
        y = add("Relu", add("Add", y, conv(add, x, "branch", gains=gains)))
        return add("Conv", y, weights(8, 8, 1, 1) / gains[:, None, None])

    samples = batches(*IMAGE, count=32)
    assert gain(monkeypatch, build, samples, fitting, "equalize", lambda *_: set()) > 6


def test_equalization_leaves_both_parts_of_a_split_right():
    gains = F([1, 1, 1, 1, 1, 4, 1, 1])

    def build(add, x):
        y = add("Relu", conv(add, x, "stem", gains=gains))
        weight = weights(8, 8, 1, 1) / gains[:, None, None]
        top, bottom = add.__self__.add_many("Split", 2, y, name="halves", axis=2)
        return add("Add", add("Conv", top, weight), add("Conv", bottom, -weight))

    quantized(build, least=28)


def test_a_tail_that_the_residual_relu_hides_gets_no_steps():
    def build(add, x):
        shortcut = add("Relu", conv(add, x, "shortcut"))
        branch = add("Conv", x, weights(8, 8, 1, 1), F([0] * 7 + [-1000]))
        return last(add, add("Relu", add("Add", shortcut, branch)))

    quantized(build)


def outlier_weights(add, x):
    """One large weight in each row, on an input that is always zero, coarsens all the others."""
    weight = weights(16, 64)
    weight[:, 0] = 8
    return add("Linear", x, weight)


def test_rounding_errors_cancel_along_correlated_inputs(monkeypatch):
    mixing = weights(6, 64) * (np.arange(64) > 0)
    samples = [x @ mixing for x in batches(256, 6)]
    plain = (weight_fitting.LayerFit, "_round", lambda _, rows, __: np.rint(rows).astype(np.int8))
    assert gain(monkeypatch, outlier_weights, samples, *plain) > 5


def test_the_bias_takes_up_the_mean_error(monkeypatch):
    samples = [(x + 5) * (np.arange(64) > 0) for x in batches(256, 64)]
    never = (weight_fitting, "_FEWEST_FOR_CORRECTION", np.inf)
    assert gain(monkeypatch, outlier_weights, samples, *never) > 8


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_strided_layer_keeps_its_mean(op):
    weight = weights(8, 8, 2, 2)
    weight[range(8), range(8), 0, 0] = 20
    source = float_model(lambda add, x: add("Neg", add(op, x, weight, strides=(2, 2))), x=None)
    x = floats(8, 8, 16, 16) + 5
    error = qnn.quantize_model(source, [x], exclude=["Neg"])(x) - source(x)
    assert np.abs(error.mean((0, 2, 3))).max() < 0.02


def test_percentile_and_least_squares_clip_an_outlier():
    x = floats(100_000, 4)
    x[0, 0] = 40

    def input_scale(method):
        source = float_model(lambda add, x: add("Linear", x, weights(2, 4)), x=("n", 4))
        return qnn.quantize_model(source, [x], method=method).graph.constants["x.scale"]

    assert input_scale("percentile") < 10 / 255 < input_scale("mse") < 44 / 255
    assert input_scale("minmax") > 44 / 255


def test_least_squares_leaves_headroom_after_few_samples():
    source = float_model(lambda add, x: add("Linear", x, weights(2, 4)), x=("n", 4))
    few, fresh = batches(8, 4, count=2), batches(500, 4, count=1)
    tight, roomy = (qnn.quantize_model(source, few, method=name) for name in ("minmax", "mse"))
    assert accuracy(source, roomy, fresh) > accuracy(source, tight, fresh) + 10


@pytest.mark.parametrize("ends", [(0, 0), (1, 2), (-2, -1), (-1e-3, 7), (-0.3, 1), (0, 1e-30)])
def test_a_grid_holds_zero_and_both_ends(ends):
    scale, zero_point = map(float, Grid.covering(*ends))
    assert scale > 0
    assert -zero_point * scale <= ends[0] + scale / 2
    assert (255 - zero_point) * scale >= ends[1] - scale / 2


@pytest.mark.parametrize("pool", ["GlobalMaxPool", "ReduceMax"])
@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_global_maximum_stays_on_integers(pool, activation):
    def build(add, x):
        y = add(activation, conv(add, x, "conv", gains=np.geomspace(0.1, 1, 8)))
        y = add(pool, y, np.array([2, 3])) if pool == "ReduceMax" else add(pool, y)
        return add("Linear", add("Flatten", y), weights(5, 8))

    quantized(build)


def test_a_maximum_over_masked_floats_is_not_rounded():
    def build(add, x):
        masked = add("Where", np.arange(10) < 7, conv(add, x, "conv"), F(-np.inf))
        return add("Linear", add("Flatten", add("GlobalMaxPool", masked)), weights(5, 8))

    source = float_model(build, x=IMAGE)
    model = qnn.quantize_model(source, batches(*IMAGE))
    assert accuracy(source, model, batches(*IMAGE, seed=1)) > 32


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_with_factors_becomes_a_layer(transposed):
    def build(add, x):
        return add("Gemm", x, weights(8, 8), floats(1, 8), alpha=0.5, beta=2.0, transB=transposed)

    assert operations(quantized(build, (16, 8))) == ["Linear"]


def test_a_cast_of_floats_to_float_is_dropped():
    def build(add, x):
        return conv(add, add("Relu", add("Cast", conv(add, x, "first"), to=1)), "second")

    assert operations(quantized(build)) == ["Conv", "Relu", "Conv"]
