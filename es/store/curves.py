"""Live curves for TensorBoard."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from es.errors import InputError

_FLUSH_SECONDS = 5


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that package: install the extra seedwise[tensorboard]")


class Curves:
    """Mirrors the rows of metrics from `first_step` on. Those that an earlier job wrote from there are hidden."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=_FLUSH_SECONDS, max_queue=1000)

    def add(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            parts = {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
            for tag, number in parts.items():
                if tag != "step" and number is not None:
                    self._writer.add_scalar(tag, number, row["step"])

    def close(self) -> None:
        self._writer.close()
