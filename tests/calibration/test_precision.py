"""What stays in float, each layer's precision, and the accuracy that a model states."""

import numpy as np
import pytest

import qnn
from qnn.calibration import noise, quantize
from qnn.runtime import settings
from tests.support.arrays import floats
from tests.support.float_graphs import (
    accuracy,
    batches,
    conv,
    decibels,
    fastest,
    float_model,
    quantized_layers,
    residual_classifier,
    rounded_tensors,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error")

F = np.float32
IMAGE = (1, 8, 12, 12)
SAMPLES, FRESH = batches(*IMAGE, count=20), batches(*IMAGE, seed=1)


def test_a_score_survives_beside_box_coordinates_at_any_depth():
    def level(add, x, seed):
        boxes = add("Mul", add("Sigmoid", add("Linear", x, weights(4, 8, seed=seed))), F(640))
        return add("Concat", boxes, add("Sigmoid", add("Linear", x, weights(1, 8))), axis=1)

    def build(add, x):
        return add("Relu", add("Concat", level(add, x, 1), level(add, x, 2), axis=0))

    source, x = float_model(build, x=("n", 8)), floats(200, 8)
    model = qnn.quantize_model(source, [x])
    assert rounded_tensors(model) == ["x"]
    np.testing.assert_allclose(model(x)[:, 4], source(x)[:, 4], atol=0.02)


def test_parts_of_unlike_size_are_not_forced_onto_one_scale_between_layers():
    def build(add, x):
        large = add("Mul", add("Tanh", conv(add, x, "large")), F(1000))
        both = add("Concat", large, add("Tanh", conv(add, x, "small")), axis=1)
        return add("Conv", both, weights(8, 16, 1, 1) / F([1000] * 8 + [1] * 8)[:, None, None])

    source = float_model(build, x=IMAGE)
    assert accuracy(source, qnn.quantize_model(source, SAMPLES), FRESH) > 25


@pytest.mark.parametrize("value", [-np.inf, -1e9])
def test_a_pad_that_never_wins_the_maximum_is_not_rounded(value):
    def build(add, x):
        padded = add("Pad", conv(add, x, "first"), np.array([0] * 6 + [1, 1]), F(value))
        return conv(add, add("MaxPool", padded, kernel_shape=(3, 3), strides=(2, 2)), "second")

    source = float_model(build, x=IMAGE)
    model = qnn.quantize_model(source, SAMPLES)
    assert len(quantized_layers(model)) == 2
    assert accuracy(source, model, FRESH) > 32


def test_samples_may_hold_a_mask_of_minus_infinity():
    def build(add, x, mask):
        scores = add("Add", add("Linear", x, weights(8, 8), name="scores"), mask)
        return add("Linear", add("Softmax", scores), weights(32, 8), name="last")

    source, mask = (
        float_model(build, x=(8, 8), mask=(8, 8)),
        np.triu(np.full((8, 8), -np.inf, F), 1),
    )
    model = qnn.quantize_model(source, [(x, mask) for x in batches(8, 8, count=20)])
    assert quantized_layers(model) == {"scores": "Linear", "last": "DynamicLinear"}
    np.testing.assert_allclose(model(floats(8, 8), mask), source(floats(8, 8), mask), atol=0.02)


@pytest.mark.parametrize(
    "samples", [None, batches(64, 64)], ids=["without samples", "with samples"]
)
def test_a_layer_that_would_be_slower_in_8_bits_stays_in_float(samples):
    def build(add, x):
        hidden = add("Linear", x, weights(64, 64), name="wide")
        return add("Linear", add("LayerNormalization", hidden, F([1] * 64)), weights(1, 64))

    model = qnn.quantize_model(float_model(build, x=(64, 64)), samples)
    assert list(quantized_layers(model)) == ["wide"]


def with_one_fragile_layer(add, x):
    """The channels before `fragile` differ in size, and no table lets equalization through."""
    gains = np.geomspace(0.002, 1, 8, dtype=F)
    x = add("Relu", conv(add, add("Relu", conv(add, x, "a", 8, 32)), "b", 32, 32))
    x = add("Tanh", conv(add, x, "uneven", 32, gains=gains))
    x = add("Conv", x, weights(8, 1, 3, 3) / gains[:, None, None, None], group=8, name="fragile")
    return conv(add, add("Relu", x), "last")


def test_only_the_noisy_part_gets_more_precision(monkeypatch):
    source = float_model(with_one_fragile_layer, x=IMAGE)
    model = qnn.quantize_model(source, SAMPLES)
    assert {"a", "b", "uneven"} <= set(quantized_layers(model))
    assert "uneven" not in rounded_tensors(model)
    assert accuracy(source, model, FRESH) > 25
    monkeypatch.setattr(quantize, "choose", fastest)
    assert accuracy(source, qnn.quantize_model(source, SAMPLES), FRESH) < 15


def test_the_same_samples_give_the_same_file_on_any_instruction_set(tmp_path, monkeypatch):
    source = float_model(with_one_fragile_layer, x=IMAGE)
    for name, isa in ("a", settings.active), ("b", settings.INSTRUCTION_SETS["portable"]):
        monkeypatch.setattr(settings, "active", isa)
        qnn.quantize_model(source, SAMPLES).save(tmp_path / f"{name}.qnn")
    assert (tmp_path / "a.qnn").read_bytes() == (tmp_path / "b.qnn").read_bytes()


def test_a_floor_is_kept_with_more_float_layers_or_refused():
    source = float_model(with_one_fragile_layer, x=IMAGE)
    plain, better = (qnn.quantize_model(source, SAMPLES, min_db=db) for db in (None, 41))
    assert plain.accuracy["last"] < 41 <= better.accuracy["last"]
    assert accuracy(source, better, FRESH) > 41
    assert 0 < len(quantized_layers(better)) < len(quantized_layers(plain))
    with pytest.raises(ValueError, match=r"'last' keeps only \d\d.\d dB, less than min_db=90"):
        qnn.quantize_model(source, SAMPLES, min_db=90)


def test_noise_is_refused_by_default():
    def build(add, x):
        return add("Sin", add("Mul", conv(add, x, "only"), F(1000)))

    with pytest.raises(ValueError, match=r"less than min_db=15.*Conv node 'only'"):
        qnn.quantize_model(float_model(build, x=IMAGE), SAMPLES)


def test_labels_are_judged_by_the_scores_behind_them():
    def build(add, x):
        return add("Cast", add("ArgMax", conv(add, x, "scores"), axis=1), to=1, name="labels")

    assert qnn.quantize_model(float_model(build, x=IMAGE), SAMPLES).accuracy["labels"] > 30


@pytest.mark.parametrize("suffix", [".qnn", ".onnx"])
def test_a_saved_model_states_its_accuracy(suffix, tmp_path):
    source = float_model(lambda add, x: conv(add, add("Relu", conv(add, x, "a")), "b"), x=IMAGE)
    model = qnn.quantize_model(source, SAMPLES)
    assert model.accuracy == {"b": pytest.approx(accuracy(source, model, FRESH), abs=2)}
    model.save(path := tmp_path / f"model{suffix}")
    assert qnn.load(path).accuracy == model.accuracy
    assert f"b keeps {model.accuracy['b']:.1f} dB" in qnn.load(path).summary()
    assert source.accuracy == {}


def test_a_few_trials_find_the_noisy_part_among_many():
    tried = []

    def trial(parts):
        tried.append(parts)
        return sum(1 if part == 700 else 1e-6 for part in parts)

    found = noise.effects(dict.fromkeys(range(1000), 1), trial, nodes=1000)
    assert len(tried) <= 50
    assert found == pytest.approx({part: 1 if part == 700 else 1e-6 for part in range(1000)})


def encoder(add, x):
    x = add("Gather", floats(500, 32), add("Cast", x, to=7), name="words")
    gains = F([30] + [1] * 31)
    for index in range(2):
        normal = add("LayerNormalization", x, gains)
        hidden = add("Linear", normal, weights(64, 32, seed=index) / gains, name=f"up{index}")
        x = add("Add", x, add("Linear", add("Gelu", hidden), weights(32, 64), name=f"down{index}"))
    return x


TEXTS = [np.abs(x * 100).clip(0, 499) for x in batches(1, 24, count=20)]


@pytest.mark.parametrize("samples", [None, TEXTS], ids=["without samples", "with samples"])
def test_an_encoder_gets_a_range_for_each_row_and_an_8_bit_table(samples):
    source = float_model(encoder, x=("n", "t"))
    model = qnn.quantize_model(source, samples)
    assert list(quantized_layers(model).values()) == ["Gather"] + ["DynamicLinear"] * 4
    assert rounded_tensors(model) == []
    assert bool(model.accuracy) == bool(samples)
    assert accuracy(source, model, TEXTS) > 20


def test_samples_smooth_outlier_channels_that_no_weight_gives_away():
    def build(add, x):
        shift, weight = F([30] + [0] * 63), weights(64, 64)
        uneven = add("Add", add("Tanh", x), shift)
        hidden = add("Linear", uneven, weight, -weight @ shift, name="first")
        return add("Linear", add("Tanh", hidden), weights(64, 64, seed=1))

    source, fresh = float_model(build, x=(16, 64)), batches(16, 64, seed=1)
    plain, smooth = (qnn.quantize_model(source, each) for each in (None, batches(16, 64)))
    assert accuracy(source, smooth, fresh) > accuracy(source, plain, fresh) + 5
    assert qnn.compare(source, plain, fresh)[0].name == "first"


@pytest.mark.parametrize(
    "samples", [None, batches(16, 64)], ids=["without samples", "with samples"]
)
def test_large_weights_for_a_channel_of_small_values_do_not_drown_the_others(samples):
    gains = F([0.01] + [1] * 63)

    def build(add, x):
        return add("Linear", add("LayerNormalization", x, gains), weights(64, 64) / gains)

    source = float_model(build, x=(16, 64))
    assert accuracy(source, qnn.quantize_model(source, samples), batches(16, 64, seed=1)) > 30


def test_what_needs_samples_asks_for_them():
    with pytest.raises(ValueError, match="convolutions, whose ranges come from samples"):
        qnn.quantize_model(float_model(residual_classifier, x=("n", 3, "h", "w")))
    with pytest.raises(ValueError, match="min_db needs samples"):
        qnn.quantize_model(float_model(encoder, x=("n", "t")), min_db=20)


@pytest.mark.parametrize("shape", [(16,), (16, 5), (2, 16, 5)])
def test_a_weight_on_the_left_is_quantized(shape):
    source = float_model(lambda add, x: add("MatMul", weights(8, 16), x, name="left"), x=shape)
    model = qnn.quantize_model(source, batches(*shape, count=40))
    assert list(quantized_layers(model)) == ["left"]
    assert accuracy(source, model, batches(*shape, seed=1)) > 30


def test_a_shared_weight_is_stored_once():
    def build(add, x):
        state, weight = x, add("Identity", weights(32, 32))
        for _ in range(6):
            state = add("Tanh", add("Add", add("MatMul", state, weight), x))
        return state

    source = float_model(build, x=(4, 32))
    model = qnn.quantize_model(source, batches(4, 32, count=20))
    assert [x.dtype for x in model.graph.constants.values() if x.ndim == 2] == [np.int8]
    assert accuracy(source, model, batches(4, 32, seed=1)) > 30


@pytest.mark.parametrize("signs", [(1, -1), (1,)], ids=["both taken", "one never taken"])
def test_layers_are_quantized_in_the_branches_that_samples_take(signs):
    def build(add, x, mode):
        condition = add("Greater", mode, F(0))
        yes, no = (conv(add, add("Relu", conv(add, x, f"{n}1")), f"{n}2") for n in ("yes", "no"))
        return add("If", condition, yes, no)

    source = float_model(build, x=IMAGE, mode=())
    samples = [(x, F(sign)) for x in SAMPLES for sign in signs]
    model = qnn.quantize_model(source, samples)
    assert list(quantized_layers(model)) == ["yes1", "yes2", "no1", "no2"][: 2 * len(signs)]
    for sign in F([1, -1]):
        assert decibels(source(FRESH[0], sign), model(FRESH[0], sign)) > 30
    assert {row.name for row in qnn.compare(source, model, samples)} == set(quantized_layers(model))
