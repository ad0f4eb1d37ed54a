"""What the file of a run's best model says of itself. The file is the only record, so no crash can part the two."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

import safetensors

from es.store.places import BEST

_KEY = "seedwise_best"


class Best(NamedTuple):
    step: int
    validation: dict[str, float]

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}


def read(folder: Path) -> Best | None:
    """None if there is no such file, or no run wrote it."""
    try:
        with safetensors.safe_open(folder / BEST, "numpy") as file:
            return Best(**json.loads(file.metadata()[_KEY]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None


def is_taken(folder: Path) -> bool:
    """Whether something else has the name, as it may in a folder that is older than this file."""
    return os.path.lexists(folder / BEST) and read(folder) is None
