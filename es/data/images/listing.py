"""Which files of a folder are images, and of which class and split."""

from __future__ import annotations

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from es.core.errors import InputError
from es.data.images.pixels import SUFFIXES

_SPLITS = {"train": ("train", "training"), "test": ("test", "testing"), "validation": ("val", "valid", "validation")}


@dataclass
class Listing:
    """Images by split and by class."""

    splits: dict[str, dict[str, list[Path]]] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _name(path: Path) -> str:
    """The same on a Mac as elsewhere."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not _is_hidden(path.name)), key=_name)
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from None


def images_under(folder: Path, strays: list[Path], above: frozenset[Path] = frozenset()) -> list[Path]:
    """At any depth. Other files are added to `strays`."""
    real = folder.resolve()
    found = []
    for path in [] if real in above else _children(folder):  # A link may lead back up.
        if path.is_dir():
            found += images_under(path, strays, above | {real})
        elif path.suffix.lower() in SUFFIXES and path.is_file():
            found.append(path)
        else:
            strays.append(path)
    return found


def list_classes(root: Path) -> Listing:
    listing = Listing()
    folders = {path.name.lower(): path for path in _children(root) if path.is_dir()}
    named = {split: folders[name] for split, names in _SPLITS.items() for name in names if name in folders}
    # A class may be called "train" too, and then holds no folders.
    if "train" in named and any(path.is_dir() for path in _children(named["train"])):
        listing.strays += [path for path in _children(root) if path not in named.values()]
    else:
        named = {"train": root}
    for split, folder in named.items():
        classes = listing.splits[split] = {}
        for path in _children(folder):
            if path.is_dir() and (images := images_under(path, listing.strays, frozenset({folder.resolve()}))):
                classes.setdefault(_name(path), []).extend(images)
            else:
                listing.strays.append(path)
    _check(listing, named)
    return listing


def _check(listing: Listing, folders: dict[str, Path]) -> None:
    classes = listing.splits["train"]
    if len(classes) < 2:
        found = f"only {next(iter(classes))!r}" if classes else "none"
        raise InputError(f"{folders['train']} needs a sub-folder of images for each class, and has {found}")
    if sum(name.lower() in names for name in classes for names in _SPLITS.values()) == len(classes):
        raise InputError(f"{folders['train']}: each of {', '.join(classes)} needs a sub-folder for each class")
    for split, own in listing.splits.items():
        if unseen := [name for name in own if name not in classes]:
            raise InputError(
                f"{folders[split]} has the class {unseen[0]!r}, which {folders['train']} lacks, so it cannot be "
                "learnt: name the classes alike in both, or remove it"
            )
