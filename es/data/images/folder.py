"""A folder of images as examples. They are kept in memory while there is room."""

from __future__ import annotations

import hashlib
import itertools
import statistics
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from es.core import stages
from es.core.batches import fingerprint
from es.core.errors import InputError
from es.core.files import first_bytes
from es.data.examples import MIN_EXAMPLES, Examples, Inputs, Recipe, split
from es.data.images import pixels
from es.data.images.listing import images_under, list_classes

_USUAL_SIDE = 32
_CHECKED_BYTES = 2**16  # of each file
_NAMED = 3  # files, in a note
_PREDICTED_AT_ONCE = 256

Levels = dict[str, list[float]]  # black and white, by depth


class _Store:
    """All images are decoded once, and the first are held. The others are decoded whenever they are asked for."""

    def __init__(self, paths: list[Path], depths: list[str | None], shape: list[int], megabytes: float) -> None:
        self._paths = paths
        self._depths = depths
        self._shape = shape
        dtype = np.dtype(np.float32 if any(depths) else np.uint8)
        room = int(megabytes * 1e6 // (np.prod(shape) * dtype.itemsize))
        self._held = np.empty((min(len(paths), room), *shape), dtype)
        self.is_streamed = len(self._held) < len(paths)
        self.is_sound = np.ones(len(paths), bool)
        self.unreadable: dict[Path, str] = {}  # and why
        self.digests = np.zeros(len(paths), np.uint64)
        self._extremes = np.zeros((len(paths), 2))
        self.levels: Levels = {}
        for number in stages.counted("reading the images", range(len(paths))):
            self._take_in(number)

    def _take_in(self, number: int) -> None:
        try:
            image = self._decoded(number)
        except InputError as error:
            self.is_sound[number] = False
            self.unreadable[self._paths[number]] = str(error)
            return
        self.digests[number] = int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=8).digest())
        self._extremes[number] = image.min(), image.max()
        if number < len(self._held):
            self._held[number] = image

    def _decoded(self, number: int) -> np.ndarray:
        reader = pixels.read_deep if self._depths[number] else pixels.read
        return reader(self._paths[number], self._shape)

    def measure_levels(self, splits: Iterable[np.ndarray]) -> None:
        """Each depth gets the range that it has in the first split that holds it."""
        depths = np.array(self._depths)
        for numbers, depth in itertools.product(splits, pixels.USUAL_WHITE):
            extremes = self._extremes[numbers[depths[numbers] == depth]]
            if extremes.size:
                self.levels.setdefault(depth, [float(extremes.min()), float(extremes.max())])

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        if not self.is_streamed and not self.levels:
            return self._held[numbers]
        return np.stack([self._one(number) for number in numbers], dtype=self._held.dtype)

    def _one(self, number: int) -> np.ndarray:
        image = self._held[number] if number < len(self._held) else self._decoded(number)
        depth = self._depths[number]
        return _scaled(image, *self.levels[depth]) if depth else image


def _scaled(image: np.ndarray, black: float, white: float) -> np.ndarray:
    """To 0 and 255. It is not rounded, so a few extreme pixels cost the others no detail."""
    return ((image.astype(np.float64) - black) * (255 / (white - black or 1))).astype(np.float32)


def read(root: Path, side: int | None, megabytes: float, is_measured: bool = True) -> Examples:
    """Unless it `is_measured`, the recipe has no levels, and the split goes by the files' order alone."""
    listing = list_classes(root)
    classes = sorted(listing.splits["train"])
    numbers = {name: number for number, name in enumerate(classes)}
    counts = dict.fromkeys(("train", "test", "validation"), 0)
    listed = [
        (part, numbers[name], path)
        for part in counts
        for name, images in listing.splits.get(part, {}).items()
        for path in images
    ]

    paths, y, outlines = [], [], []
    unreadable: dict[Path, str] = {}
    checksum = 0
    for part, number, path in stages.counted("looking at the images", listed):
        try:
            outlines.append(pixels.outline(path))
        except InputError as error:
            unreadable[path] = str(error)
            continue
        paths.append(path)
        y.append(number)
        counts[part] += 1
        checksum = zlib.crc32(path.stat().st_size.to_bytes(8) + first_bytes(path, _CHECKED_BYTES), checksum)
    _check_count(root, counts["train"], unreadable)

    shape = _shape(outlines[: counts["train"]], side)
    store = _Store(paths, [outline.depth if is_measured else None for outline in outlines], shape, megabytes)
    unreadable |= store.unreadable
    _check_count(root, int(store.is_sound[: counts["train"]].sum()), unreadable)
    splits = _split(store, list(counts.values()), is_measured)
    store.measure_levels(splits.values())
    unused = np.setdiff1d(np.flatnonzero(store.is_sound), np.concatenate(list(splits.values())))

    notes = [f"{shape[2]} x {shape[1]} pixels, {'grey' if shape[0] == 1 else 'in colour'}"]
    notes += ["read from disk as they are needed"] * store.is_streamed
    notes += _left_out("cannot be read", list(unreadable), root)
    notes += _left_out("are in two splits", [paths[number] for number in unused], root)
    notes += _left_out("are not images of a class", listing.strays, root)
    labels = np.array(y, np.int64)
    checksum = fingerprint((checksum, labels, classes, counts))
    recipe = Recipe("images", shape, classes, levels=store.levels if is_measured else None)
    return Examples(store, labels, splits, recipe, checksum, notes)


def _check_count(root: Path, count: int, unreadable: dict[Path, str]) -> None:
    if count < MIN_EXAMPLES:
        cause = f"; {next(iter(unreadable.values()))}" if unreadable else ""
        raise InputError(f"{root} has {count} images that can be read, and training needs {MIN_EXAMPLES}{cause}")


def _split(store: _Store, counts: list[int], is_measured: bool) -> dict[str, np.ndarray]:
    """Of the sound images. `counts` are of all that were given for training, for the test and for validation."""
    if not is_measured:
        return {part: rows[store.is_sound[rows]] for part, rows in split(counts[0], counts[1], counts[2]).items()}
    sound = np.flatnonzero(store.is_sound)
    train, test, validation = (int(part.sum()) for part in np.split(store.is_sound, np.cumsum(counts[:2])))
    return {part: sound[rows] for part, rows in split(train, test, validation, store.digests[sound]).items()}


def _shape(outlines: list[pixels.Outline], side: int | None) -> list[int]:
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


def inputs(path: Path, shape: list[int], levels: Levels | None = None) -> Iterator[Inputs]:
    """Of one image, or of all under a folder."""
    root = path if path.is_dir() else path.parent
    paths = images_under(path, []) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path} holds no images")
    for start in stages.counted("predicting", range(0, len(paths), _PREDICTED_AT_ONCE)):
        some = paths[start : start + _PREDICTED_AT_ONCE]
        names = [one.relative_to(root).as_posix() for one in some]
        yield Inputs(np.stack([_as_trained(one, shape, levels) for one in some]), [("file", names)])


def _as_trained(path: Path, shape: list[int], levels: Levels | None) -> np.ndarray:
    if levels is None or (depth := pixels.outline(path).depth) is None:
        return pixels.read(path, shape)
    image = pixels.read_deep(path, shape)
    usual = pixels.USUAL_WHITE[depth]
    if depth not in levels and np.abs(image).max() > 2 * usual:
        raise InputError(
            f"{path} has {depth} pixels far outside 0 to {usual}, and the run saw no such image to take a range from: "
            "convert it to the form of the training images"
        )
    return _scaled(image, *levels.get(depth, (0, usual)))
