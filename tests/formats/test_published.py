"""Published models, and pretrained ResNets, against ONNX Runtime and LiteRT.

QNN_TEST_MODELS names a folder with .onnx and .tflite files in its subfolders "quantized" and
"float". QNN_TEST_NETWORKS names the folder of the benchmarks' networks.
"""

import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

import qnn
from tests.support.layer_by_layer import decibels, steps_apart
from tests.support.onnx_models import LEVELS, run_onnxruntime
from tests.support.tflite_files import invoke, litert

pytestmark = pytest.mark.published


def each(variable, *patterns):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        skip = pytest.mark.skip(reason=f"{variable} does not name a folder of models")
        return pytest.mark.parametrize("path", [pytest.param(None, marks=skip)])
    found = (path for pattern in patterns for path in Path(folder).glob(pattern))
    paths = sorted(p for p in found if p.suffix in (".onnx", ".tflite"))
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


ALL = each("QNN_TEST_MODELS", "quantized/*", "float/*")
QUANTIZED = each("QNN_TEST_MODELS", "quantized/*")
FLOAT = each("QNN_TEST_MODELS", "float/*")
RESNETS = each("QNN_TEST_NETWORKS", "resnet*.qdq.onnx")

load = functools.cache(qnn.load)


def sample(path, turn=0):
    """Return a batch of one: a photograph for a model of colour images, and otherwise noise."""
    (info,) = load(path).inputs
    shape = (1, *(size if isinstance(size, int) else 96 for size in info.shape[1:]))
    photo = Image.fromarray(data.astronaut()).rotate(7 * turn)
    if shape[3:] == (3,):
        pixels = np.asarray(photo.resize(shape[2:0:-1]), np.int32)[None]
    elif shape[1] == 3:
        pixels = np.asarray(photo.resize(shape[:1:-1])).transpose(2, 0, 1)[None]
    else:
        pixels = np.random.default_rng(turn).normal(128, 20, shape).clip(0, 255)
    if path.suffix == ".onnx":
        pixels = (pixels - 128.0) / 64
    return {info.name: (pixels - 128 * (info.dtype == np.int8)).astype(info.dtype, order="C")}


def outputs(model, feeds):
    return list(model.run(feeds).values())


def references(path, feeds):
    """Return the outputs of the file's own runtime: on its plain path, then on optimized ones."""
    if path.suffix == ".onnx":
        levels = LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL
        return [list(run_onnxruntime(path, feeds, level).values()) for level in levels]
    kernels = "BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"
    return [invoke(litert(path, kind), *feeds.values()) for kind in kernels]


def distance(first, second):
    """The mean absolute difference, of the output that differs most; for labels, the share."""
    return max(
        (a != b).mean() if a.dtype == np.int64 else np.abs(a.astype(float) - b).mean()
        for a, b in zip(first, second, strict=True)
    )


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@FLOAT
def test_float_models_agree(path):
    feeds = sample(path)
    for y, expected in zip(outputs(load(path), feeds), references(path, feeds)[0], strict=True):
        np.testing.assert_allclose(y, expected, 1e-4, 1e-4, strict=True)


@QUANTIZED
def test_each_layer_is_within_one_step_given_the_same_input(path):
    steps = steps_apart(path, sample(path))
    assert len(steps) >= sum(node.op in ("Conv", "Linear") for node in load(path).graph.nodes)
    assert {name: count for name, count in steps.items() if count > 1} == {}


@QUANTIZED
def test_outputs_are_about_as_near_as_the_runtime_is_to_itself(path):
    feeds = sample(path)
    ours, (plain, *optimized) = outputs(load(path), feeds), references(path, feeds)
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in plain]
    spread = max(distance(plain, other) for other in optimized)
    if spread:
        assert min(distance(ours, other) for other in (plain, *optimized)) <= 1.5 * spread
    else:  # The runtime's paths are one and the same, so only the last rounding may differ.
        graph = load(path).graph
        last = graph.producers()[graph.outputs[0].name]
        step = graph.constants[last.inputs[1]] if last.op == "DequantizeLinear" else 1
        assert np.rint(np.abs(ours[0].astype(float) - plain[0]) / step).max() <= 1


@QUANTIZED
def test_every_step_is_native(path):
    load(path).run(sample(path))
    assert load(path).fallbacks == {}


@each("QNN_TEST_MODELS", "quantized/*.tflite")
def test_a_file_made_for_one_sample_takes_a_batch(path):
    samples = [sample(path, turn) for turn in range(2)]
    apart = zip(*(outputs(load(path), feeds) for feeds in samples), strict=True)
    batch = {name: np.concatenate([feeds[name] for feeds in samples]) for name in samples[0]}
    assert_identical(outputs(load(path), batch), map(np.concatenate, apart))


@ALL
def test_saved_and_pickled_copies_give_the_same_bytes(path, tmp_path):
    model, feeds = load(path), sample(path)
    model.save(tmp_path / "copy.qnn")
    expected = outputs(model, feeds)
    for copy in (qnn.load(tmp_path / "copy.qnn"), pickle.loads(pickle.dumps(model))):
        assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
        assert_identical(outputs(copy, feeds), expected)
        assert copy.fallbacks.keys() == model.fallbacks.keys()


@RESNETS
def test_resnets_agree_at_every_batch_size(path):
    model, photos = qnn.load(path, strict=True), np.load(path.with_name("photos.npy"))
    (expected,) = run_onnxruntime(path, {"x": photos}, LEVELS.ORT_ENABLE_ALL).values()
    logits = model(photos)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    assert min(map(decibels, logits, expected)) >= 35
    for chosen in ([2], [3, 1], [0, 1, 2, 3, 2, 1, 0]):
        np.testing.assert_array_equal(model(photos[chosen]), logits[chosen])


@RESNETS
def test_each_resnet_layer_is_within_one_step(path):
    steps = steps_apart(path, {"x": np.load(path.with_name("photos.npy"))[:1]})
    assert len(steps) > 20
    assert max(steps.values()) <= 1
