"""A run's settings, as a report needs them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from es.core.errors import AUTO, InputError
from es.core.settings import anchor_path, read_table, relative_path, with_paths
from es.run import migrate
from es.run.config import ES
from es.run.manifest import CONFIG
from es.strategies.methods import MODULE_METHODS, work_of

_SCHEMES = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A report takes runs of both trainers, and with settings that this version lacks, so it checks little."""

    task: str
    model: str | None
    data: str | None
    seed: int | None
    target: float | None
    workers: int
    threads: int
    method: str | None  # None for the baseline
    method_name: str  # for the reader
    work: int | None  # of a step: the value of the setting `work_name`
    stored: Mapping[str, object]  # every key of the file, only to tell runs apart and to say how they differ

    @property
    def work_name(self) -> str:
        return work_of(self.method)


def read_setup(folder: Path, seen_from: Path) -> Setup:
    """Its paths are relative to the folder that it is `seen_from`."""

    def rebased(path: str) -> str:
        return relative_path(anchor_path(path, folder), seen_from)

    table = with_paths(migrate.config(read_table(folder / CONFIG), folder), ES.settings, rebased)

    def value(key: str, *types: type) -> Any:
        return table[key] if type(table.get(key)) in types else None

    if None in (value("task", str), value("format", int), value("workers", int)):
        raise InputError(f"{folder / CONFIG} is damaged: it needs a format, a task and a number of workers")
    method = None
    if "method" in table:
        method = str(table["method"])
        table |= {name: AUTO for name in ("sigma", "lr") if name in (value("measured", list) or ())}
    return Setup(
        task=table["task"],
        model=value("model", str),
        data=value("data", str),
        seed=value("seed", int),
        target=value("target", int, float),
        workers=table["workers"],
        threads=value("threads", int) or 1,
        method=method,
        method_name=_scheme_name(table) if method is None else MODULE_METHODS.get(method, method),
        work=value(work_of(method), int),
        stored=table,
    )


def _scheme_name(table: Mapping[str, object]) -> str:
    scheme = str(table.get("parallel", "ddp"))
    if table["workers"] == 1:
        return "backprop"
    if scheme == "pipeline":
        return f"pipeline {table.get('pipeline_schedule', '1f1b')}"
    if "powersgd" in table:
        return "PowerSGD"
    if "local_steps" in table:
        return "local SGD"
    return _SCHEMES.get(scheme, scheme)
