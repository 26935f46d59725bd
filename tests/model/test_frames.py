"""Frames of any size: against Pillow, in files, and back to their coordinates."""

import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

import qnn
from qnn.kernels.resize.frames import FITS
from tests.support import small_models
from tests.support.arrays import bytes_
from tests.support.onnx_models import run_onnxruntime
from tests.support.single_nodes import resizer

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return small_models.quantized(tmp_path_factory.mktemp("frames"))


@pytest.mark.parametrize("frame", [(108, 192), (200, 100), (9, 12)])
@pytest.mark.parametrize("fit", FITS)
def test_pillow_agrees(fit, frame):
    x = bytes_(*frame, 3) // 2 + 64  # Pillow clips between its passes.
    image, side = Image.fromarray(x), min(frame)
    expected = {
        "crop": lambda: ImageOps.fit(image, (side, side)).resize((32, 32)),
        "stretch": lambda: image.resize((32, 32)),
        "letterbox": lambda: ImageOps.pad(image, (32, 32), color=(114,) * 3),
    }
    if fit == "crop":
        image = image.crop((0, 0, frame[1] - (frame[1] - side) % 2, frame[0]))
    found = resizer((32, 32), fit)(x[None])[0]
    np.testing.assert_allclose(found, np.asarray(expected[fit](), int), atol=1)


def test_fine_stripes_do_not_alias():
    x = np.zeros((1, 1080, 1920, 1), np.uint8)
    x[:, :, ::2] = 254
    np.testing.assert_allclose(resizer((224, 224), "crop", 1)(x)[:, :, 2:-2], 127, atol=1)


@pytest.mark.parametrize("fit", FITS)
def test_one_step_gives_the_bytes_of_resizing_first(classifier, fit):
    x, options = bytes_(2, 45, 80, 3), {"mean": MEAN, "std": STD, "swap_red_blue": True}
    plain, camera = (classifier.with_pixel_input(**options, fit=each) for each in (None, fit))
    small = resizer((32, 32), fit)(x)
    np.testing.assert_array_equal(camera(x), plain(small))
    np.testing.assert_array_equal(camera(small), plain(small))
    kernels = [step.kernel for step in camera.profile(x, repeats=1)]
    assert kernels == ["fit_frame", *(step.kernel for step in plain.profile(small, repeats=1)[1:])]


@pytest.mark.parametrize("name", ["a.qnn", "a.onnx", None])
def test_the_fit_is_saved(classifier, tmp_path, name):
    camera, x = (
        classifier.with_pixel_input(MEAN, STD, fit="letterbox", fill=0),
        bytes_(1, 50, 70, 3),
    )
    if name:
        camera.save(tmp_path / name)
    copy = qnn.load(tmp_path / name) if name else pickle.loads(pickle.dumps(camera))
    assert copy.exact
    assert copy.placement(50, 70) == camera.placement(50, 70)
    np.testing.assert_array_equal(copy(x), camera(x))


@pytest.mark.parametrize("fit", FITS)
def test_onnx_runtime_fits_alike(tmp_path, fit):
    (model := resizer((16, 24), fit)).save(tmp_path / "a.onnx")
    for x in (bytes_(2, 45, 81, 3), bytes_(1, 11, 6, 3)):
        found = run_onnxruntime(tmp_path / "a.onnx", {"pixels": x})["x"]
        np.testing.assert_allclose(found, model(x).astype(int), atol=1)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("frame", [(360, 640), (500, 301)])
def test_boxes_map_back_to_the_frame(fit, frame):
    x, model = np.zeros((1, *frame, 1), np.uint8), resizer((128, 160), fit, 1, fill=0)
    x[:, 150:260, 120:200] = 255
    rows, columns = np.nonzero(model(x)[0, ..., 0] > 127)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    placement = model.placement(*frame)
    reach = 0.6 / min(placement.scale)
    np.testing.assert_allclose(placement.to_frame([box]), [[120, 150, 200, 260]], atol=reach)


def test_a_size_settles_free_sides(tmp_path):
    free, x = small_models.quantized(tmp_path, ("n", 3, "h", "w")), bytes_(1, 30, 30, 3)
    with pytest.raises(ValueError, match="give a size"):
        free.with_pixel_input(fit="crop")
    expected = free.with_pixel_input()(resizer((8, 12), "crop")(x))
    np.testing.assert_array_equal(free.with_pixel_input(size=(8, 12))(x), expected)


def test_bad_arguments(classifier):
    with pytest.raises(ValueError, match="fit must be one of"):
        classifier.with_pixel_input(fit="pad")
    with pytest.raises(ValueError, match="from 0 to 255"):
        classifier.with_pixel_input(fit="letterbox", fill=256)
    with pytest.raises(ValueError, match="does not resize"):
        classifier.placement(480, 640)
    with pytest.raises(ValueError, match="no pixels"):
        classifier.with_pixel_input(fit="crop")(bytes_(1, 0, 5, 3))
