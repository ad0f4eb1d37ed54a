"""What a file of weights says of itself. It is the only record, so no crash can part the two.

All of it is under one key of the file's metadata, because several would be written in no fixed order.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors

_KEY = "seedwise"


def as_metadata(**remarks: Any) -> dict[str, str]:
    present = {name: value for name, value in remarks.items() if value is not None}
    return {_KEY: json.dumps(present)} if present else {"format": "pt"}


def read(path: Path) -> dict[str, Any]:
    """Empty if there is no such file, or it has none."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return dict(json.loads(file.metadata()[_KEY]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return {}
