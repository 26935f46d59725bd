"""Image files as the uint8 pixels that `Model.with_pixel_input` takes. Reading needs Pillow."""

import functools
import io
import os
from collections.abc import Callable, Sized
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import import_extra

SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Tags of TIFF, which EXIF shares.
_BITS, _COMPRESSION, _PHOTOMETRIC, _ORIENTATION, _PLANAR, _FORMAT = 258, 259, 262, 274, 284, 339
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def _fail(error: OSError) -> None:
    raise error


def files_in(
    folder: str | os.PathLike[str], on_error: Callable[[OSError], None] = _fail
) -> list[Path]:
    """Return the files at any depth, sorted, but for hidden ones such as macOS's ._photo.jpg.

    `on_error` is told of each folder that cannot be listed; unless it raises, the search goes on.
    """
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:  # Links may form a circle.
            folders.clear()
            continue
        visited.add(place)
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=lambda path: path.parts)  # Windows would ignore the case.


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_image(
    path: str | os.PathLike[str],
    size: tuple[int | None, int | None] = (None, None),
    *,
    channels: int = 3,
    crop: bool = True,
) -> Array:
    """Return an image as a viewer shows it: upright, in sRGB, and on white where it is transparent.

    The result is uint8 (height, width, channels), for 1 (grey), 3 (RGB) or 4 (RGBA) channels.
    With a `size`, (height, width), it is the largest centre crop of that shape, resized; or the
    whole image, stretched, if `crop` is false. A side that is None follows the image's shape.
    """
    if channels not in _MODES:
        raise ValueError(f"channels must be 1, 3 or 4, got {channels!r}")
    is_pair = isinstance(size, Sized) and len(size) == 2
    if not is_pair or any(side is not None and side < 1 for side in size):
        raise ValueError(f"size must be (height, width), each positive or None, got {size!r}")
    pillow = _pillow()
    with open(path, "rb") as file:
        try:
            image = _as_shown(pillow.open(file))
        except pillow.UnidentifiedImageError:
            raise ValueError(f"{path} is not an image that Pillow can read") from None
        except Exception as error:  # Decoders answer damage with errors of every type.
            raise ValueError(f"{path} cannot be decoded: {error}") from error
    if image.mode == "RGBA" and channels != 4:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
    image = image.convert(_MODES[channels])
    height, width = size
    zoom = height / image.height if height else width / image.width if width else 1
    box = (width or max(1, round(image.width * zoom)), height or max(1, round(image.height * zoom)))
    image = _pillow("ImageOps").fit(image, box) if crop else image.resize(box)
    return np.atleast_3d(np.array(image))


def _pillow(module: str = "Image") -> ModuleType:
    return import_extra(f"PIL.{module}", "images")


def _as_shown(file: Any) -> Any:
    """Decode an opened file to an upright image of mode L, RGB or RGBA."""
    bits = _sample_bits(file)
    file.load()
    # Pillow's exif_transpose also rewrites the other tags, and fails on those of odd types.
    turn = _TURNS.get(file.getexif().get(_ORIENTATION))
    image, alpha = _colours_and_alpha(file, bits)
    if transform := _to_srgb(file.info.get("icc_profile"), image.mode):
        image = transform.apply(image)
    if alpha or image.mode != "L":
        image = image.convert("RGB")
    if alpha:
        image.putalpha(alpha)
    return image.transpose(_pillow().Transpose[turn]) if turn else image


def _sample_bits(file: Any) -> int:
    """Return the bits of a sample in the file, or refuse samples that Pillow would misread."""
    tags = getattr(file, "tag_v2", {})
    bits: int = tags.get(_BITS, [16 if file.mode.startswith("I") else 8])[0]
    if file.format == "PNG":  # Only the decoder's raw mode tells, as in "L;4" and "RGB;16B".
        bits = int(file.tile[0][3].partition(";")[2].rstrip("B") or bits)
    has_range = file.format in ("PNG", "PPM", "TIFF", "JPEG2000") or file.mode[0] != "I"
    if file.mode == "F" or bits > 16 or set(tags.get(_FORMAT, [1])) != {1} or not has_range:
        raise ValueError("its pixels have no known range: save them as unsigned 8 or 16-bit")
    in_planes = tags.get(_PLANAR) == 2 and (bits != 8 or tags.get(_PHOTOMETRIC) == 0)
    if tags.get(_COMPRESSION, 1) == 1 and (in_planes or tags.get(_PHOTOMETRIC) == 6):
        raise ValueError("Pillow reads this layout of TIFF only if it is compressed")
    if tags.get(_PLANAR) == 2 and file.mode in ("LA", "PA"):
        raise ValueError("Pillow cannot read its separate plane of alpha")
    if file.mode == "RGB" and bits == 16 and "transparency" in file.info:
        raise ValueError("Pillow cannot find its transparent 16-bit colour: save it with alpha")
    return bits


def _colours_and_alpha(file: Any, bits: int) -> tuple[Any, Any]:
    """Return 8-bit colours, and their opacity or None."""
    pillow, transparent = _pillow(), file.info.get("transparency")
    if file.mode == "L" or file.mode.startswith("I"):
        # Pillow would clip deep greys to 255. It scales shallow ones, but not the transparent one.
        values = np.asarray(file)
        grey = (values >> max(bits - 8, 0)).astype(np.uint8)
        if bits > 8 and getattr(file, "tag_v2", {}).get(_PHOTOMETRIC) == 0:  # 0 is white
            grey = ~grey
        if transparent is None:
            return pillow.fromarray(grey), None
        if bits < 8 and transparent < 1 << bits:
            transparent *= 255 // ((1 << bits) - 1)
        return pillow.fromarray(grey), pillow.fromarray(values != transparent).convert("L")
    mode = {"1": "L", "LA": "L", "CMYK": "CMYK"}.get(file.mode, "RGB")
    if not file.has_transparency_data:
        return file.convert(mode), None
    image = file.convert("RGBA")
    return image.convert(mode), image.getchannel("A")


@functools.lru_cache(8)
def _to_srgb(profile: bytes | None, mode: str) -> Any:
    """Return the transform for an ICC profile, or None if it would only add rounding."""
    if not profile:
        return None
    colours = _pillow("ImageCms")
    try:
        transform = colours.buildTransform(
            io.BytesIO(profile), colours.createProfile("sRGB"), mode, "RGB"
        )
    except colours.PyCMSError:  # Viewers ignore a damaged profile, and one for other channels.
        return None
    probe = _pillow().frombytes(mode, (1024, 1), np.random.default_rng(0).bytes(4096))
    change = np.subtract(transform.apply(probe), probe.convert("RGB"), dtype=int)
    return transform if abs(change).max() > 1 else None
