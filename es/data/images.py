"""Folders of images, with a sub-folder for each class: listing them, decoding them, and holding them in memory."""

from __future__ import annotations

import hashlib
import os
import statistics
import struct
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from es.core import stages
from es.core.batches import fingerprint
from es.core.errors import InputError, first_line
from es.core.files import first_bytes
from es.data.examples import MIN_EXAMPLES, Examples, Inputs, Recipe, split

_SPLITS = {"train": ("train", "training"), "test": ("test", "testing"), "validation": ("val", "valid", "validation")}
_USUAL_SIDE = 32
_CHECKED_BYTES = 2**16  # of each file
_NAMED = 3  # files, in a note
_PREDICTED_AT_ONCE = 256
_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_USUAL_WHITE = {"integer": 65_535, "float": 1}  # by depth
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


def read_folder(root: Path, side: int | None, megabytes: float, by_content: bool = True) -> Examples:
    """All images are decoded once, and as many as fit are held. The others are decoded whenever they are asked for.

    Unless they are split `by_content`, the split follows the files' order alone, and the recipe has no levels.
    """
    strays: list[Path] = []
    unreadable: dict[Path, InputError] = {}
    listed = _list_images(root, strays)
    classes = sorted({name for _, name in listed.values()})

    def readable(stage: str, paths: list[Path], read: Callable[[int], Any]) -> Iterator[tuple[int, Any]]:
        for number in stages.counted(stage, range(len(paths))):
            try:
                yield number, read(number)
            except InputError as error:
                unreadable[paths[number]] = error
        if (count := sum(listed[path][0] == "train" and path not in unreadable for path in paths)) < MIN_EXAMPLES:
            cause = f"; {next(iter(unreadable.values()))}" if unreadable else ""
            raise InputError(f"{root} has {count} images that can be read, and training needs {MIN_EXAMPLES}{cause}")

    paths = list(listed)
    outlines = [found for _, found in readable("looking at the images", paths, lambda number: outline(paths[number]))]
    paths = [path for path in paths if path not in unreadable]
    parts, names = zip(*map(listed.__getitem__, paths), strict=True)
    counts = {part: parts.count(part) for part in _SPLITS}
    shape = _shape(outlines[: counts["train"]], side)
    depths = [found.depth if by_content else None for found in outlines]

    def decoded(number: int) -> np.ndarray:
        return (read_deep if depths[number] else read)(paths[number], shape)

    dtype = np.dtype(np.float32 if any(depths) else np.uint8)
    held = np.empty((min(len(paths), int(megabytes * 1e6 // (np.prod(shape) * dtype.itemsize))), *shape), dtype)
    keys, extremes = np.zeros(len(paths), np.uint64), np.zeros((len(paths), 2))
    for number, image in readable("reading the images", paths, decoded):
        keys[number] = int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=8).digest())
        extremes[number] = image.min(), image.max()
        held[number : number + 1] = image

    sound = np.flatnonzero([path not in unreadable for path in paths])
    splits = _split(parts, sound, keys if by_content else None)
    levels = _levels(splits, depths, extremes)

    def one(number: int) -> np.ndarray:
        image = held[number] if number < len(held) else decoded(number)
        return _scaled(image, *levels[depth]) if (depth := depths[number]) else image

    def images(numbers: np.ndarray) -> np.ndarray:
        return np.stack(list(map(one, numbers)), dtype=dtype) if levels or len(held) < len(paths) else held[numbers]

    copies = [paths[number] for number in np.setdiff1d(sound, np.concatenate(list(splits.values())))]
    notes = [f"{shape[2]} x {shape[1]} pixels, {'grey' if shape[0] == 1 else 'in colour'}"]
    notes += ["read from disk as they are needed"] * (len(held) < len(paths))
    notes += _left_out("cannot be read", list(unreadable), root) + _left_out("are in two splits", copies, root)
    notes += _left_out("are not images of a class", strays, root)
    y, checksum = np.searchsorted(classes, names).astype(np.int64), 0
    for path in paths:
        checksum = zlib.crc32(path.stat().st_size.to_bytes(8) + first_bytes(path, _CHECKED_BYTES), checksum)
    recipe = Recipe("images", shape, classes, levels=levels if by_content else None)
    return Examples(
        images, y, splits, recipe, fingerprint((checksum, y, classes, counts)), notes, len(held) < len(paths)
    )


def _split(parts: Sequence[str], sound: np.ndarray, keys: np.ndarray | None) -> dict[str, np.ndarray]:
    """Of the `sound` images. `parts` names each image's given split. With no `keys`, damaged ones keep a place."""
    counted = np.arange(len(parts)) if keys is None else sound
    train, test, validation = (sum(parts[number] == part for number in counted.tolist()) for part in _SPLITS)
    splits = split(train, test, validation, None if keys is None else keys[sound])
    return {part: counted[rows][np.isin(counted[rows], sound)] for part, rows in splits.items()}


def _levels(splits: dict[str, np.ndarray], depths: list[str | None], extremes: np.ndarray) -> dict[str, list[float]]:
    """Black and white for each depth: the range that it has in the first split that holds it."""
    levels: dict[str, list[float]] = {}
    for rows, depth in product(splits.values(), _USUAL_WHITE):
        if (own := extremes[[row for row in rows if depths[row] == depth]]).size:
            levels.setdefault(depth, [float(own.min()), float(own.max())])
    return levels


def _shape(outlines: list[Outline], side: int | None) -> list[int]:
    """The median image's proportions. `side` is the longer one."""
    height = statistics.median(outline.height for outline in outlines)
    width = statistics.median(outline.width for outline in outlines)
    longer = max(height, width)
    factor = (side or min(longer, _USUAL_SIDE)) / longer
    channels = 1 if all(outline.is_grey for outline in outlines) else 3
    return [channels, max(1, round(height * factor)), max(1, round(width * factor))]


def _left_out(why: str, paths: Sequence[Path], root: Path) -> list[str]:
    names = ", ".join(repr(str(path.relative_to(root))) for path in paths[:_NAMED])
    rest = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return [f"left out, as they {why}: {names}{rest}"] if paths else []


def inputs(path: Path, shape: list[int], levels: dict[str, list[float]] | None) -> Iterator[Inputs]:
    """Of one image, or of all under a folder."""
    root = path if path.is_dir() else path.parent
    paths = _images_under(path, []) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path} holds no images")
    for start in stages.counted("predicting", range(0, len(paths), _PREDICTED_AT_ONCE)):
        some = paths[start : start + _PREDICTED_AT_ONCE]
        names = [one.relative_to(root).as_posix() for one in some]
        yield Inputs(np.stack([_as_trained(one, shape, levels) for one in some]), [("file", names)])


def _as_trained(path: Path, shape: list[int], levels: dict[str, list[float]] | None) -> np.ndarray:
    if levels is None or (depth := outline(path).depth) is None:
        return read(path, shape)
    image = read_deep(path, shape)
    usual = _USUAL_WHITE[depth]
    if depth not in levels and np.abs(image).max() > 2 * usual:
        raise InputError(
            f"{path} has {depth} pixels far outside 0 to {usual}, and the run saw no such image to take a range from: "
            "convert it to the form of the training images"
        )
    return _scaled(image, *levels.get(depth, (0, usual)))


def _scaled(image: np.ndarray, black: float, white: float) -> np.ndarray:
    """To 0 and 255. It is not rounded, so a few extreme pixels cost the others no detail."""
    return ((image.astype(np.float64) - black) * (255 / (white - black or 1))).astype(np.float32)


def _list_images(root: Path, strays: list[Path]) -> dict[Path, tuple[str, str]]:
    """Each image's split and class, in the order of `_SPLITS`. Other files are added to `strays`."""
    children = {path.name.lower(): path for path in _children(root) if path.is_dir()}
    folders = {part: children[name] for part, names in _SPLITS.items() for name in names if name in children}
    # A class may be called "train" too, and then holds no folders.
    if "train" in folders and any(path.is_dir() for path in _children(folders["train"])):
        strays += [path for path in _children(root) if path not in folders.values()]
    else:
        folders = {"train": root}
    listed: dict[Path, tuple[str, str]] = {}
    for part, folder in folders.items():
        for path in _children(folder):
            images = _images_under(path, strays, frozenset({folder.resolve()})) if path.is_dir() else []
            listed |= dict.fromkeys(images, (part, _name(path)))
            strays += [] if images else [path]

    classes = sorted({name for part, name in listed.values() if part == "train"})
    if len(classes) < 2:
        found = f"only {classes[0]!r}" if classes else "none"
        raise InputError(f"{folders['train']} needs a sub-folder of images for each class, and has {found}")
    if all(any(name.lower() in names for names in _SPLITS.values()) for name in classes):
        raise InputError(f"{folders['train']}: each of {', '.join(classes)} needs a sub-folder for each class")
    for part, name in dict.fromkeys(listed.values()):
        if name not in classes:
            raise InputError(
                f"{folders[part]} has the class {name!r}, which {folders['train']} lacks, so it cannot be learnt: "
                "name the classes alike in both, or remove it"
            )
    return listed


def _name(path: Path) -> str:
    """The same on a Mac as elsewhere."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))), key=_name)
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from None


def _images_under(folder: Path, strays: list[Path], above: frozenset[Path] = frozenset()) -> list[Path]:
    """At any depth. Other files are added to `strays`."""
    real = folder.resolve()
    found = []
    for path in [] if real in above else _children(folder):  # A link may lead back up.
        if path.is_dir():
            found += _images_under(path, strays, above | {real})
        elif path.suffix.lower() in _SUFFIXES and path.is_file():
            found.append(path)
        else:
            strays.append(path)
    return found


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
            levels = np.asarray(image, np.float32) * (255 / _USUAL_WHITE[_DEPTHS[image.mode]])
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
    colours, alpha = samples[..., :3], samples[..., 3:] / _USUAL_WHITE["integer"]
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
