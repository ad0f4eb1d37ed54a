"""Live curves for TensorBoard."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from es.core.errors import InputError


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that package: install the extra seedwise[tensorboard]")


class Curves:
    """Mirrors the rows of metrics from `first_step` on. Those that an earlier job wrote from there are hidden.

    TensorBoard's own writers would put the machine's name into the file's.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        folder.mkdir(exist_ok=True)
        self._event = Event
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def add(self, row: Mapping[str, Any]) -> None:
        values = []
        for name, value in row.items():
            parts = {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
            for tag, number in parts.items():
                if tag != "step" and number is not None:
                    values.append({"tag": tag, "simple_value": number})
        self._write(step=row["step"], summary={"value": values})

    def close(self) -> None:
        self._records.close()
