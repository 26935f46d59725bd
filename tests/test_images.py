"""Images of every common mode read as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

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
        (GREY * np.int32(257), "a.pgm"),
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


def tiff(tmp_path, data, bits, photometric=1, **others):
    """Write one row of two pixels, in forms that Pillow does not save."""
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 8, 278: 1, 279: len(data)}
    tags |= {{"samples": 277, "planar": 284, "kind": 339}[key]: n for key, n in others.items()}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    start = struct.pack("<4sI16sH", b"II*", 24, data, len(tags))
    (tmp_path / "a.tif").write_bytes(start + entries + bytes(4))
    return tmp_path / "a.tif"


def png(tmp_path, data, bits, colour_type, transparent):
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", 2, 1, bits, colour_type),
        b"tRNS" + transparent,
        b"IDAT" + zlib.compress(b"\0" + data),
        b"IEND",
    )
    body = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return tmp_path / "a.png"


@pytest.mark.parametrize(
    ("write", "arguments"),
    [
        (tiff, (b"\xff\xf5\x55", 12)),
        (tiff, (b"\0\0\xaa\xaa", 16, 0)),
        (tiff, (b"\0\xaa", 8, 0)),
        (png, (b"\x90", 2, 0, b"\0\2")),
        (png, (b"\x35", 4, 0, b"\0\3")),
        (png, (b"\x55\x54\x55\x55", 16, 0, b"\x55\x54")),
    ],
)
def test_white_and_dark_grey_at_every_depth(tmp_path, write, arguments):
    assert read_image(write(tmp_path, *arguments), channels=1).ravel().tolist() == [255, 0x55]


@pytest.mark.parametrize(
    ("write", "arguments", "tags", "message"),
    [
        (tiff, (bytes(8), 32), {}, "no known range"),
        (tiff, (bytes(4), 16), {"kind": 2}, "no known range"),
        (tiff, (bytes(12), 16, 2), {"samples": 3, "planar": 2}, "only if it is compressed"),
        (png, (bytes(12), 16, 2, bytes(6)), {}, "transparent 16-bit colour"),
    ],
)
def test_what_pillow_would_misread_is_refused(tmp_path, write, arguments, tags, message):
    with pytest.raises(ValueError, match=message):
        read_image(write(tmp_path, *arguments, **tags))


def test_rotation_beside_a_tag_of_the_wrong_type(tmp_path):
    tags = struct.pack("<HHIIHHI4s", 274, 3, 1, 6, 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert read_image(saved(tmp_path, RGB, "a.jpg", exif=exif)).shape == (20, 12, 3)


def test_colour_profiles(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    pixels = read_image(saved(tmp_path, RGB, icc_profile=swapped))
    np.testing.assert_allclose(pixels, RGB[..., ::-1].astype(int), atol=1)
    for harmless in (srgb, b"damaged"):
        np.testing.assert_array_equal(read_image(saved(tmp_path, RGB, icc_profile=harmless)), RGB)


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
    with pytest.raises(ValueError, match=r"a\.tif .* no known range"):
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
