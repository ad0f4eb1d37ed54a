"""The IDX files of MNIST and Fashion-MNIST, zipped or not."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from es.core.errors import InputError, first_line

MAX_BYTES = 2**31


def find(folder: Path, stem: str) -> Path:
    """The file for a stem such as "train-images", under any of its usual spellings."""
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder")
    pattern = re.compile(rf"{stem}[-.]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE)
    for path in sorted(folder.iterdir()):
        if pattern.fullmatch(path.name) and path.is_file():
            return path
    raise InputError(f"{folder} has no {stem}-idx{3 if 'images' in stem else 1}-ubyte, with or without .gz")


def read(path: Path, dimensions: int) -> np.ndarray:
    """An array of unsigned bytes."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} is not an IDX file of bytes with {dimensions} dimensions")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if (size := math.prod(shape)) > MAX_BYTES:
                raise InputError(f"{path} claims the shape {list(shape)}, over the limit of {MAX_BYTES:,} bytes")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if len(data) != size:
        raise InputError(f"{path} is {'cut short' if len(data) < size else 'too long'} for its shape {list(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)
