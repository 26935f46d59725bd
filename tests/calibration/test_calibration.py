"""`quantize_model` as users call it: samples, options, errors and memory."""

import io
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import qnn
from qnn.calibration.ranges import METHODS
from qnn.calibration.samples import spooled
from tests.support.arrays import floats
from tests.support.float_graphs import (
    accuracy,
    batches,
    conv,
    decibels,
    float_model,
    quantized_layers,
    residual_classifier,
    weights,
)
from tests.support.small_models import write_float_onnx

pytestmark = pytest.mark.filterwarnings("error")

SAMPLES, FRESH = batches(1, 3, 12, 12), batches(1, 3, 12, 12, seed=1)


@pytest.fixture(scope="module")
def source():
    return float_model(residual_classifier, x=("n", 3, "h", "w"))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_a_native_model_close_to_float(source, method):
    model = qnn.quantize_model(source, SAMPLES, method=method, threads=1)
    assert (model.exact, model.threads, model.inputs) == (True, 1, source.inputs)
    assert accuracy(source, model, FRESH) > 40


def test_a_file_and_its_model_quantize_alike_and_stay_unchanged(tmp_path):
    path, samples = write_float_onnx(tmp_path / "float.onnx"), batches(1, 3, 32, 32, count=3)
    source = qnn.load(path)
    before = source(samples[0])
    first, second = (qnn.quantize_model(each, samples) for each in (str(path), source))
    np.testing.assert_array_equal(first(samples[0]), second(samples[0]))
    np.testing.assert_array_equal(qnn.Model(source.graph)(samples[0]), before)
    np.testing.assert_array_equal(samples, batches(1, 3, 32, 32, count=3))


def refilling_one_buffer():
    buffer = np.empty_like(SAMPLES[0])
    for x in SAMPLES:
        buffer[...] = x
        yield buffer


@pytest.mark.parametrize(
    "samples",
    [
        refilling_one_buffer,
        lambda: np.concatenate(SAMPLES),
        lambda: np.stack(SAMPLES),
        lambda: [{"x": x} for x in SAMPLES],
        lambda: [[x] for x in SAMPLES],
        lambda: [x.astype(np.float64) for x in SAMPLES],
    ],
    ids=["generator", "one batch", "stack", "dicts", "lists", "float64"],
)
def test_the_form_of_the_samples_changes_nothing(source, samples):
    expected = qnn.quantize_model(source, SAMPLES)(FRESH[0])
    np.testing.assert_array_equal(qnn.quantize_model(source, samples())(FRESH[0]), expected)


def test_samples_may_differ_in_shape(source):
    shapes = [(1, 3, 9, 20), (3, 3, 14, 5), (2, 3, 1, 1), (1, 3, 16, 16)]
    model = qnn.quantize_model(source, [floats(*shape) for shape in shapes])
    assert accuracy(source, model, FRESH) > 35


def test_several_inputs_and_outputs():
    def build(add, a, b):
        hidden = add("Linear", a, weights(6, 4))
        return hidden, add("Mul", hidden, b)

    source = float_model(build, a=("n", 4), b=("n", 6))
    samples = [(floats(64, 4), floats(64, 6)), {"b": floats(8, 6), "a": floats(8, 4)}]
    model = qnn.quantize_model(source, samples)
    assert quantized_layers(model) == {"Linear": "Linear"}
    assert min(map(decibels, source(*samples[0]), model(*samples[0]))) > 30


def with_value(value):
    x = SAMPLES[0].copy()
    x[0, 1, 2, 3] = value
    return x


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([], ValueError, "samples is empty"),
        (iter(()), ValueError, "samples is empty"),
        (3, TypeError, "samples is a int"),
        ("photos/", TypeError, "samples is a str"),
        ([SAMPLES[0], with_value(np.nan)], ValueError, "sample 1: input 'x' holds NaN"),
        ([with_value(np.inf)], ValueError, "sample 0: .*infinity"),
        ([with_value(-np.inf)], ValueError, "sample 0 makes the tensor"),
        ([SAMPLES[0][0]], ValueError, r"sample 0: .*got \(3, 12, 12\).*x\[None\]"),
        ([floats(1, 12, 12, 3)], ValueError, "sample 0: .*NHWC"),
        ([floats(0, 3, 12, 12)], ValueError, "empty shape"),
        ([np.ones((1, 3, 12, 12), np.uint8)], TypeError, "sample 0: .*uint8"),
        ([(SAMPLES[0], np.array([7]))], ValueError, "no labels"),
        ([{"image": SAMPLES[0]}], ValueError, r"the inputs are \['x'\]"),
        ([np.full((1, 3, 12, 12), 3e38, np.float32)], ValueError, "sample 0 makes the tensor"),
    ],
)
def test_bad_samples_are_explained(source, samples, error, message):
    with pytest.raises(error, match=message):
        qnn.quantize_model(source, samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "entropy"}, "'entropy'; use one of 'minmax'"),
        ({"exclude": ["secnod"]}, "'secnod', which names no node.*'second'"),
        ({"min_db": np.nan}, "min_db is nan"),
        ({"min_db": "25"}, "min_db is '25'"),
        ({"threads": -1}, "threads"),
    ],
)
def test_bad_options_are_refused_before_a_sample_is_read(source, options, message):
    samples = iter(SAMPLES)
    with pytest.raises(ValueError, match=message):
        qnn.quantize_model(source, samples, **options)
    assert len(list(samples)) == len(SAMPLES)


def test_bad_sources_are_explained(source):
    with pytest.raises(ValueError, match="already quantized"):
        qnn.quantize_model(qnn.quantize_model(source, SAMPLES), SAMPLES)
    with pytest.raises(TypeError, match="from_torch"):
        qnn.quantize_model(object(), SAMPLES)
    with pytest.raises(ValueError, match="nothing to quantize"):
        qnn.quantize_model(float_model(lambda add, x: add("Hardmax", x), x=None), SAMPLES)


@pytest.mark.parametrize("name", ["stem", "second", "head"])
def test_an_excluded_node_stays_in_float(source, name):
    model = qnn.quantize_model(source, SAMPLES, exclude=[name])
    assert set(quantized_layers(model)) == {"stem", "first", "second", "head"} - {name}
    assert accuracy(source, model, FRESH) > 40


def test_a_nan_weight_is_explained():
    source = float_model(lambda add, x: add("Linear", x, np.full((2, 8), np.nan, "f")), x=None)
    with pytest.raises(ValueError, match="makes the tensor 'Linear' NaN"):
        qnn.quantize_model(source, batches(4, 8))


@pytest.mark.parametrize("method", METHODS)
def test_all_zero_tensors_and_channels_get_usable_scales(method):
    def build(add, x):
        live = add("Relu", conv(add, x, "half", 3, gains=[0, 1] * 4))
        dead = add("Relu", conv(add, x, "none", 3, gains=0))
        return conv(add, add("Add", live, dead), "last")

    source = float_model(build, x=(1, 3, 12, 12))
    assert accuracy(source, qnn.quantize_model(source, SAMPLES, method=method), SAMPLES) > 35
    zeros = [np.zeros_like(SAMPLES[0])]
    model = qnn.quantize_model(source, zeros, method=method)
    assert model.exact
    assert accuracy(source, model, zeros) > 30


PEAKS = """
import re, sys, numpy as np, qnn
for count in 10, 1000:
    random = np.random.default_rng(0)
    qnn.quantize_model(sys.argv[1], (random.random((1, 3, 40, 40), "f") for _ in range(count)))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_the_samples(tmp_path):
    source = float_model(lambda add, x: add("Relu", conv(add, x, "only", 3)), x=None)
    source.save(path := tmp_path / "float.qnn")
    few, many = map(int, subprocess.check_output([sys.executable, "-c", PEAKS, path]).split())
    assert many < 1.1 * few


def test_one_large_batch_is_cut_into_its_examples(source):
    whole, cut = (qnn.quantize_model(source, s) for s in ([np.concatenate(SAMPLES)], SAMPLES))
    np.testing.assert_array_equal(whole(FRESH[0]), cut(FRESH[0]))


def test_a_first_axis_that_counts_steps_is_not_cut():
    def build(add, x):
        return add("Linear", add("CumSum", x, np.array(0)), weights(4, 8))

    source = float_model(build, x=("steps", 8))
    with spooled([floats(100, 8)], source.graph) as samples:
        assert [sample.examples for sample in samples] == [100]


def test_inputs_that_hardly_vary_quantize():
    source = float_model(lambda add, x: add("Linear", x, weights(8, 16)), x=("n", 16))
    pressures = 1e5 * np.linspace(0.5, 1, 16, dtype=np.float32) + floats(5000, 16)
    assert accuracy(source, qnn.quantize_model(source, [pressures]), [pressures]) > 35


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(source, monkeypatch, is_terminal):
    pytest.importorskip("tqdm")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    qnn.quantize_model(source, SAMPLES)
    assert ("Measuring ranges" in stream.getvalue()) if is_terminal else not stream.getvalue()


@pytest.mark.torch
def test_a_pytorch_module_calibrates_on_a_data_loader():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, images = torch.nn, torch.randn(16, 3, 12, 12)
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(8, 4)),
    ).eval()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images), batch_size=5)
    model = qnn.quantize_model(qnn.from_torch(module, images[:2]), loader)
    assert model.exact
    assert decibels(module(images).detach().numpy(), model(images)) > 40


def test_a_pytorch_module_or_program_needs_no_import():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, rows = torch.nn.Linear(32, 32).eval(), list(torch.randn(10, 4, 32))
    program = torch.export.export(module, (rows[0],))
    for arguments in (module, iter(rows)), (program, rows), (program,):
        model = qnn.quantize_model(*arguments)
        assert 30 < decibels(module(rows[0]).detach().numpy(), model(rows[0])) < 60


def test_one_array_is_cut_to_the_batch_size_that_the_model_fixes():
    source, examples = float_model(residual_classifier, x=(4, 3, 12, 12)), np.concatenate(SAMPLES)
    whole, cut = (qnn.quantize_model(source, each) for each in (examples, np.split(examples, 2)))
    np.testing.assert_array_equal(whole(examples[:4]), cut(examples[:4]))
    with pytest.raises(ValueError, match="holds 6 examples, and the model takes 4 at a time"):
        qnn.quantize_model(source, examples[:6])


@pytest.mark.parametrize("loaded", [False, True])
def test_exclude_takes_all_the_nodes_of_a_part_of_the_file(loaded, tmp_path):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[n, 4] x) => (float[n, 4] y) {
            [body] a = MatMul(x, w)
            [head_constant] k = Constant<value = float[4] {1, 2, 3, 4}>()
            [head_folded] bias = Neg(k)
            [head_dropout] b = Dropout(a)
            [head_product] c = MatMul(b, w)
            [head_sum] y = Add(c, bias)
        }
    """)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights(4, 4), "w"))
    onnx.save(proto, path := tmp_path / "net.onnx")
    head = [node.name for node in proto.graph.node if node.name.startswith("head")]
    for exclude in [head] if loaded else [head, ["c"]]:
        source = qnn.load(path) if loaded else path
        model = qnn.quantize_model(source, batches(8, 4), exclude=exclude)
        assert list(quantized_layers(model)) == ["body"]
    with pytest.raises(TypeError, match="exclude is None; pass a list"):
        qnn.quantize_model(path, batches(8, 4), exclude=None)


def test_one_image_in_place_of_samples_is_told_to_add_the_batch_axis(source):
    with pytest.raises(ValueError, match=r"got \(3, 12, 12\); the batch axis is missing"):
        qnn.quantize_model(source, SAMPLES[0][0])
