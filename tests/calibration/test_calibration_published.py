"""Published float models quantize in one call, into native steps that ONNX Runtime can run too."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import qnn
from tests.support.arrays import bytes_
from tests.support.float_graphs import decibels
from tests.support.onnx_models import LEVELS, run_onnxruntime

pytestmark = pytest.mark.published


def scenes(count, height, width):
    """Yield RGB images from 0 to 1: a word on a smooth ground of random colours."""
    for seed in range(count):
        image = Image.fromarray(bytes_(3, 3, 3, seed=seed) // 2).resize((width, height))
        ImageDraw.Draw(image).text((2, height // 3), "Quantum", "white", font_size=height // 4)
        yield np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255


@pytest.mark.parametrize(
    ("name", "size", "prepare", "least"),
    [
        ("mnist.onnx", (28, 28), lambda x: x[:, :1], 35),
        ("pretrainedResnet.tflite", (32, 32), lambda x: x.transpose(0, 2, 3, 1) * 255, 18),
        ("super_resolution.onnx", (224, 224), lambda x: x[:, :1], 40),
        ("text_detection_ch_ppocrv3_2023may.onnx", (96, 128), lambda x: 4 * x - 2, 5),
        (
            "ultraface_version-RFB-320_without_postprocessing.onnx",
            (240, 320),
            lambda x: x - 0.5,
            22,
        ),
    ],
)
def test_float_model(name, size, prepare, least, tmp_path):
    if not (folder := os.environ.get("QNN_TEST_MODELS")) or not Path(folder).is_dir():
        pytest.skip("QNN_TEST_MODELS does not name the folder of published models")
    source, samples = qnn.load(Path(folder, "float", name)), list(map(prepare, scenes(2, *size)))
    model = qnn.quantize_model(source, samples)
    assert model.fallbacks == {}
    model.save(path := tmp_path / "quantized.onnx")
    feeds = {source.inputs[0].name: np.ascontiguousarray(samples[0])}
    exact, ours = source.run(feeds), model.run(feeds)
    theirs = run_onnxruntime(path, feeds, LEVELS.ORT_ENABLE_ALL)
    for output, y in exact.items():
        assert min(decibels(y, ours[output]), decibels(y, theirs[output])) > least
