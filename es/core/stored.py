"""Which files are checkpoints, and what those and files of weights say of themselves. This needs no torch."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors

from es.core.files import first_bytes

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")
_SHARD_FOLDER = re.compile(r"shards-\d{6}")
_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}")  # safetensors writes to such a file, and then renames it
_MAX_HEADER_BYTES = 10**8  # the limit of safetensors
REMARKS = "seedwise"
PARTIAL = ".checkpoint-*.safetensors.partial"


def name_of(number: int) -> str:
    return f"checkpoint-{number:06d}.safetensors"


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The files that are named like checkpoints, the newest first."""
    found = [(_NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*") if path.is_file()]
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def checkpoints(folder: Path) -> list[Path]:
    """Those that have both our name and a checksum, the newest first. Only these may be deleted."""
    return [path for number, path in numbered(folder) if path.name == name_of(number) and _has_checksum(path)]


def _has_checksum(path: Path) -> bool:
    size = int.from_bytes(first_bytes(path, 8), "little")
    return size < _MAX_HEADER_BYTES and b'"~crc"' in first_bytes(path, 8 + size)


def outline(path: Path) -> dict[str, Any] | None:
    """A checkpoint's top level, with its values still packed. None if that is damaged. No weights are read."""
    try:
        with safetensors.safe_open(path, "np") as file:
            state = json.loads(file.get_tensor("state").tobytes())["state"]
        return dict(state.get("dict", ())) if isinstance(state, dict) else {}
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
        return None


def part(path: Path, key: str) -> dict[str, Any]:
    """The dict that a checkpoint holds under `key`. Empty if there is none."""
    packed = (outline(path) or {}).get(key)
    return dict(packed.get("dict", ())) if isinstance(packed, dict) else {}


def remarks(path: Path) -> dict[str, Any]:
    """What a file of weights says of itself, under one key of its metadata. Empty if there is no such file or key."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return dict(json.loads(file.metadata()[REMARKS]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return {}


def temporary_files(folder: Path) -> list[Path]:
    """What safetensors has left of writes that were killed. It sets a file's length first, so that may be all zeros."""
    named = [path for path in folder.glob(".tmp*") if _TEMPORARY.fullmatch(path.name) and path.is_file()]
    starts = {path: first_bytes(path, 10) for path in named}
    return [path for path, start in starts.items() if start[8:] == b'{"' or not any(start)]


def remove_unfinished(folder: Path) -> None:
    """Remove what killed writes of checkpoints have left."""
    for path in [*temporary_files(folder), *folder.glob(PARTIAL)]:
        path.unlink()


def remove_unlisted_shards(folder: Path) -> None:
    """Remove the baseline's files that no checkpoint lists. Their folders go too, unless they hold something else."""
    listed = {Path(name).parent.name for _, path in numbered(folder) for name in part(path, "files")}
    for place in list(folder.glob("shards-*")):
        if _SHARD_FOLDER.fullmatch(place.name) and place.name not in listed and not place.is_symlink():
            shards = [path for path in place.glob("shard-*") if _SHARD.fullmatch(path.name)]
            for path in shards + temporary_files(place):
                path.unlink()
            with contextlib.suppress(OSError):
                place.rmdir()
