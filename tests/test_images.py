"""Images of every common mode read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

from qnn.images import files_in, read_image
from tests.support.small_models import photo

RGB = photo(12, 20)
GREY = RGB[..., 0]


def saved(tmp_path, image, name="image.png", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(tmp_path / name, **options)
    return tmp_path / name


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.png"), ("RGB", "a.bmp"), ("RGB", "a.ppm"), ("RGBA", "a.png"), ("CMYK", "a.tif")],
)
def test_colour_modes(tmp_path, mode, name):
    path = saved(tmp_path, Image.fromarray(RGB).convert(mode), name)
    np.testing.assert_array_equal(read_image(path), RGB, strict=True)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    path = saved(tmp_path, Image.new("RGB", (8, 8), (200, 40, 90)).convert("CMYK"), "a.jpg")
    np.testing.assert_allclose(read_image(path)[4, 4], (200, 40, 90), atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_palette(tmp_path, name):
    image = Image.fromarray(RGB).quantize(256)
    expected = np.reshape(image.getpalette(), (-1, 3))[np.asarray(image)]
    np.testing.assert_array_equal(read_image(saved(tmp_path, image, name)), expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GREY, "a.png"),
        (np.dstack([GREY, np.full_like(GREY, 255)]), "a.png"),
        (GREY * np.uint16(257), "a.png"),
        (GREY * np.uint16(257), "a.tif"),
        (GREY * np.uint16(257), "a.pgm"),
        ((GREY.astype(np.uint16) << 8).astype(">u2"), "a.tif"),
    ],
)
def test_grey_of_8_and_16_bits(tmp_path, values, name, channels):
    pixels = read_image(saved(tmp_path, values, name), channels=channels)
    np.testing.assert_array_equal(pixels, np.dstack([GREY] * channels), strict=True)


def test_one_bit(tmp_path):
    pixels = read_image(saved(tmp_path, np.array([[True, False]])), channels=1)
    assert pixels.ravel().tolist() == [255, 0]


def test_transparency_shows_white_unless_alpha_is_wanted(tmp_path):
    rgba = np.uint8([[[9, 8, 7, 0], [0, 0, 0, 51], [9, 8, 7, 255]]])
    path = saved(tmp_path, rgba)
    assert read_image(path).tolist() == [[[255] * 3, [204] * 3, [9, 8, 7]]]
    np.testing.assert_array_equal(read_image(path, channels=4), rgba)
    palette = Image.new("P", (1, 1))
    assert read_image(saved(tmp_path, palette, transparency=0)).tolist() == [[[255] * 3]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, np.rot90(RGB, 2)), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
def test_exif_rotation(tmp_path, name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = saved(tmp_path, stored, name, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), RGB)


def test_sizes(tmp_path):
    path = saved(tmp_path, RGB)
    np.testing.assert_array_equal(read_image(path, (12, 12)), RGB[:, 4:16])
    stretched = np.asarray(Image.fromarray(RGB).resize((7, 12)))
    np.testing.assert_array_equal(read_image(path, (12, 7), crop=False), stretched)
    assert read_image(path, (6, None)).shape == read_image(path, (None, 10)).shape == (6, 10, 3)


@pytest.mark.parametrize("size", [224, None, (3,), (0, 5)])
def test_a_bad_size_is_named(tmp_path, size):
    with pytest.raises(ValueError, match=r"size must be \(height, width\)"):
        read_image(saved(tmp_path, RGB), size)


def test_bad_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tif has 32-bit pixels"):
        read_image(saved(tmp_path, GREY.astype(np.float32), "a.tif"))
    path = saved(tmp_path, RGB)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"image\.png cannot be decoded"):
        read_image(path)
    path.write_text("<html>")
    with pytest.raises(ValueError, match=r"image\.png is not an image"):
        read_image(path)


def test_files_in_skips_hidden_files_and_circles(tmp_path):
    for name in ("b.jpg", "a/z.png", "._b.jpg", ".ipynb_checkpoints/b.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/circle").symlink_to(tmp_path)
    assert files_in(tmp_path) == [tmp_path / "a/z.png", tmp_path / "b.jpg"]
