"""One image file, as numbers."""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from es.core.errors import InputError, first_line

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
USUAL_WHITE = {"integer": 65_535, "float": 1}  # by depth
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # Pillow would run a program for some others.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)  # as Pillow reports it
_UNKNOWN = "it is not one, or its pixels are of a type that Pillow lacks, such as float64 or floats in colour"
_DEPTHS = {"I;16": "integer", "I;16B": "integer", "I;16L": "integer", "I": "integer", "F": "float"}
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}
_PLANES = "RGB;16, in separate planes"
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height
# libtiff hands over samples in this machine's byte order, and Pillow allows for that only in unsigned ones.
_AS_DECOMPRESSED = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}


class Outline(NamedTuple):
    height: int
    width: int
    is_grey: bool
    depth: str | None  # "integer" or "float", if a sample has more than 8 bits


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        cause = _UNKNOWN if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise InputError(f"cannot read {path} as an image: {cause}") from None


def _orientation(image: Image.Image) -> int:
    try:
        # The method of a PNG would decode all of it, in case the orientation comes after the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:  # The pixels may well be sound.
        return 1


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if _orientation(image) == 1:
        return image
    for name in ("exif", "Raw profile type exif"):  # Pillow would write them anew, and fail on a tag of an odd type.
        image.info.pop(name, None)
    return ImageOps.exif_transpose(image)


def _layout(image: ImageFile) -> str:
    """How the samples of a PNG or a TIFF are stored, such as "RGB;16B"."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PlanarConfiguration) == 2 and tags.get(ExifTags.Base.BitsPerSample, ())[:3] == (16,) * 3:
        return _PLANES
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _set_layout(image: ImageFile, layout: str) -> None:
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout) for tile in image.tile
    ]


def outline(path: Path) -> Outline:
    """From the file's header."""
    with _opened(path) as image:
        width, height = image.size
        if _orientation(image) in _SIDEWAYS:
            width, height = height, width
        has_deep_colour = _layout(image).startswith(("RGB;16", "RGBA;16", "RGBX;16"))
        depth = "integer" if has_deep_colour else _DEPTHS.get(image.mode)
        return Outline(height, width, image.mode in ("1", "L", "LA", *_DEPTHS), depth)


def read(path: Path, shape: Sequence[int]) -> np.ndarray:
    """uint8 [channels, height, width], as a viewer shows it: upright, on white, and stretched to the shape."""
    channels, height, width = shape
    with _opened(path) as stored:
        stored.draft(None, (2 * max(height, width),) * 2)  # A large JPEG is decoded at a fraction of its size.
        image = _upright(stored)
        if image.mode in _DEPTHS:
            levels = np.asarray(image, np.float32) * (255 / USUAL_WHITE[_DEPTHS[image.mode]])
            image = Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def read_deep(path: Path, shape: Sequence[int]) -> np.ndarray:
    """float32 [channels, height, width], of an image that has a depth, in the file's own units.

    What is NaN becomes as dark as the image's darkest sample, and what is transparent as bright as its brightest.
    """
    channels, height, width = shape
    with _opened(path) as image:
        if (layout := _layout(image)) in _AS_DECOMPRESSED and image.tile[0].codec_name == "libtiff":
            _set_layout(image, _AS_DECOMPRESSED[layout])
        samples = np.atleast_3d(np.asarray(_upright(image), np.float32))
    if samples.shape[2] > 1:
        samples = 256 * samples + _low_bytes(path)
    colours, alpha = samples[..., :3], samples[..., 3:] / USUAL_WHITE["integer"]
    finite = colours[np.isfinite(colours)]
    darkest, brightest = (finite.min(), finite.max()) if finite.size else (0, 0)
    colours = np.nan_to_num(colours, nan=darkest, neginf=darkest, posinf=brightest)
    if alpha.size:
        colours += (1 - alpha) * (brightest - colours)
    if colours.shape[2] > channels:
        colours = colours @ _LUMA
    planes = [Image.fromarray(plane) for plane in colours.transpose(2, 0, 1)]
    return np.broadcast_to([plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes], shape)


def _low_bytes(path: Path) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps only the high bytes. Told the other byte order, it keeps only the low ones."""
    with _opened(path) as image:
        if (layout := _layout(image)) == _PLANES:
            raise ValueError("Pillow misreads 16-bit colours in separate planes, so save them interleaved")
        _set_layout(image, layout[:-4] + _OTHER_BYTE[layout[-4:]])
        return np.asarray(_upright(image))
