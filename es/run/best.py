"""Which step a run's best model is from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from es.run import weights as remarks
from es.run.places import BEST


class Best(NamedTuple):
    step: int
    validation: dict[str, float]


def read(folder: Path) -> Best | None:
    """None if there is no such file, or no run wrote it."""
    try:
        return Best(**remarks.read(folder / BEST)["best"])
    except (KeyError, TypeError):
        return None


def is_taken(folder: Path) -> bool:
    """Whether something else has the name, as it may in a folder that is older than this file."""
    return os.path.lexists(folder / BEST) and read(folder) is None
