"""The scripts in examples/, run as their users run them."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import small_models
from tests.support.arrays import floats

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *arguments, **variables):
    line = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)


def narrow_checkpoint():
    """Random parameters under timm's names for ResNet-18, at an eighth of its width."""
    checkpoint = {"fc.weight": floats(10, 64) / 8, "fc.bias": floats(10)}

    def add(conv, norm, outputs, inputs, size):
        weight = floats(outputs, inputs, size, size, seed=len(checkpoint))
        checkpoint[f"{conv}.weight"] = weight / np.float32(size * inputs**0.5)
        for field, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            checkpoint[f"{norm}.{field}"] = centre + floats(outputs, seed=len(checkpoint)) / 8

    add("conv1", "bn1", channels := 8, 3, 7)
    for stage, index in np.ndindex(4, 2):
        block, width = f"layer{stage + 1}.{index}", 8 << stage
        add(f"{block}.conv1", f"{block}.bn1", width, channels, 3)
        add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
        if width != channels:
            add(f"{block}.downsample.0", f"{block}.downsample.1", width, channels, 1)
        channels = width
    return checkpoint


def test_the_traced_resnet_is_native_and_follows_its_float_original():
    example, checkpoint = runpy.run_path(str(EXAMPLES / "resnet.py")), narrow_checkpoint()
    photos = np.stack([small_models.photo(64, 64, seed) for seed in range(3)])
    model = example["build"](checkpoint, photos)
    x = (photos / 255 - example["MEAN"]) / example["STD"]
    expected = example["resnet18"](example["FloatLayers"](checkpoint), x)
    assert model.exact
    assert np.linalg.norm(model(photos) - expected) < 0.05 * np.linalg.norm(expected)


def test_the_demo_without_a_hub(tmp_path):
    with socket.socket() as deaf:  # Bound but not listening, it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        done = run("resnet.py", HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path), no_proxy="*")
    assert done.returncode == 0, done.stderr
    assert "hub is out of reach" in done.stdout
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) > 95
    assert "latency:" in done.stdout
    assert (EXAMPLES / "digits/resnet.qnn").stat().st_size < 200_000


@pytest.mark.published
@pytest.mark.skipif("QNN_TEST_NETWORKS" not in os.environ, reason="QNN_TEST_NETWORKS is not set")
def test_the_demo_recognizes_the_cat():
    done = run("resnet.py")
    assert done.returncode == 0, done.stderr
    if "out of reach" in done.stdout:
        pytest.skip("the Hugging Face hub is out of reach")
    assert re.search(r"chelsea\.png:\n.*% .* cat\n(.*%.*\n){4}latency: .*\narena: ", done.stdout)


def test_dask_scores_a_folder_as_one_process_does(tmp_path):
    model = small_models.quantized(tmp_path).with_pixel_input(0.5, 0.25)
    model.save(tmp_path / "camera.qnn")
    photos = np.stack([small_models.photo(seed=seed) for seed in range(40)])
    for index, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"{index:02}.png")
    (tmp_path / "broken.jpg").write_text("no image")
    done = run("dask_scoring.py", tmp_path / "camera.qnn", tmp_path)
    assert done.stdout, done.stderr
    *results, broken = map(json.loads, done.stdout.splitlines())
    assert [(r["class"], r["score"]) for r in results] == [
        (y.argmax(), y.max()) for y in model(photos)
    ]
    assert "broken.jpg is not an image" in broken["error"]
    assert done.returncode == 1
