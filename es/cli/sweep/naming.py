"""The values in which a sweep's runs differ. They name the runs' folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from es.cli.sweep.plan import Run
from es.core.settings.base import Table
from es.core.settings.paths import is_path

_IN_THE_LABEL = ("method", "parallel")
_LONGEST = 150  # characters of a name, before its digest


def differing(runs: Iterable[Run]) -> set[str]:
    """The settings that the plan gives several values, or gives to only some runs of a method."""
    runs = list(runs)
    named = {name for run in runs for name in run.named} - set(_IN_THE_LABEL)
    values: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for run in runs:
        for name in named:
            value = repr(getattr(run.settings, name, None))
            values[name, run.label].add(value if name in run.named else "")
            if name in run.named:
                values[name, None].add(value)
    return {name for (name, _), seen in values.items() if len(seen) > 1}


def values_of(run: Run, names: Collection[str]) -> Table:
    """Of a path, only its end."""
    chosen = {name: value for name, value in run.settings.table().items() if name in names and name in run.named}
    return {name: Path(value).name if is_path(str(value)) else value for name, value in chosen.items()}


def folder_name(run: Run, names: Collection[str]) -> str:
    words = [run.label, *(f"{name}={value}" for name, value in values_of(run, names).items())]
    safe = re.sub(r"[^A-Za-z0-9._=]+", "-", "-".join(words))
    return f"{safe[:_LONGEST].rstrip('-')}-{run.ending}"
