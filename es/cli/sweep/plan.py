"""From a sweep's TOML file to its runs. All that can be checked without the data is checked here."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from backprop_baseline import settings as baseline
from backprop_baseline.options import SCHEME_OPTIONS, Options
from es.core.errors import InputError, check_choice
from es.core.readers import switch
from es.core.settings.base import Setting, Table, flag_of
from es.core.settings.common import BUDGET, RunSettings
from es.core.settings.paths import portable_table
from es.core.settings.tables import checked_values, read_table
from es.run import presets as defaults
from es.run.kinds import with_task_settings
from es.run.settings import SHARING, EsSettings
from es.strategies.methods import work_of

PRESETS = ("quick", "full")
MAX_RUNS = 20_000  # trials included
_TRIAL_SEED = 1000
_WEAK = Setting("weak", "ON", switch, "")


@dataclass(frozen=True)
class Run:
    package: str
    label: str  # its method or scheme
    work: str  # the setting that its workers share out
    settings: RunSettings
    older: Run | None = None  # the same run as it was planned before a default changed
    unnamed: tuple[str, ...] = ()  # settings that did not exist when its folder was named
    named: frozenset[str] = frozenset()  # the settings that the plan gives it

    @cached_property
    def digest(self) -> str:
        """Of its settings, but for the folder of its data. Finished runs still count when the plan is changed."""
        settings = self.settings
        incidental = [setting.name for setting in settings.declared() if setting.incidental]
        return _digest(json.dumps(settings.without(*incidental, *self.unnamed).table(), sort_keys=True).encode())

    @property
    def ending(self) -> str:
        """Of its folder's name."""
        if self.settings.data is None:
            return self.digest
        return f"{self.digest}-{_digest(os.fsencode(self.settings.data))}"

    @property
    def identity(self) -> tuple[str, int | None, int, str]:
        """Among thousands of runs, two digests may be equal."""
        return self.label, self.settings.workers, self.settings.seed, self.ending

    def seen_from(self, folder: Path) -> Run:
        """With relative paths, so that its digest stays the same when a sweep is moved with its data."""
        own, portable = self.settings.table(), portable_table(self.settings, folder)
        paths = {name: path for name, path in portable.items() if path != own[name]}
        return dataclasses.replace(self, settings=self.settings | type(self.settings)(**paths))

    def arguments(self) -> list[str]:
        flags = []
        for name, value in self.settings.without("task").table().items():
            items = value if isinstance(value, list) else [value]
            flags += [f"{flag_of(name)}={item}" for item in items]
        return ["-P", "-m", self.package, "train", self.settings.task, *flags]

    def weakly_scaled(self) -> Run:
        work = getattr(self.settings, self.work)
        if work is None:
            raise InputError(f"weak multiplies the {self.work} by the workers, so set that too")
        settings = dataclasses.replace(self.settings, **{self.work: work * self.settings.workers})
        return dataclasses.replace(self, settings=settings, older=self.older and self.older.weakly_scaled())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _es_run(given: EsSettings) -> Run:
    settings = defaults.with_defaults(given)
    run = Run("es", settings.method, work_of(settings.method), settings)
    if settings.method != "activity" or "estimator" in given.given:
        return run
    full = defaults.with_defaults(given | EsSettings(estimator="full"))
    return dataclasses.replace(run, older=dataclasses.replace(run, settings=full, unnamed=("estimator",)))


def _baseline_run(given: baseline.BaselineSettings) -> Run:
    settings = baseline.with_defaults(given)
    Options(**settings.without("offload").trainer_keywords())  # refuses what cannot work together
    if settings.workers == 1:  # All schemes are then the same plain loop, which is run once.
        settings = settings.without(*SCHEME_OPTIONS) | baseline.BaselineSettings(parallel="ddp")
    return Run("backprop_baseline", settings.parallel, work_of(None), settings)


class _Trainer(NamedTuple):
    settings_class: type[RunSettings]
    make_run: Callable[[Any], Run]


_TRAINERS = {
    "es": _Trainer(with_task_settings(EsSettings), _es_run),
    "baseline": _Trainer(baseline.settings_class(), _baseline_run),
}


class Choice(NamedTuple):
    """A run, and the trial that speaks for it. Of several choices, the one with the best trial is run."""

    run: Run
    trial: Run | None


def plan(source: str, overrides: Table) -> list[list[Choice]]:
    """`source` is a file or a preset, and `overrides` replace settings at its top. Seed by seed, so all take turns."""
    path = Path(__file__).with_name(f"{source}.toml") if source in PRESETS else Path(source)
    if not path.exists() and not path.suffix:
        check_choice("preset", source, PRESETS)
    top = read_table(path)
    try:
        tables = [(name, table) for name in _TRAINERS for table in _tables(name, top.pop(name, []))]
        if misplaced := [key for key, value in top.items() if key != "tune" and _has_table(value)]:
            check_choice("table", misplaced[0], _TRAINERS)
        if not tables:
            raise InputError("it names no trainer: add an [[es]] or a [[baseline]] table")
        merged = [(name, _for_trainer(name, _spelt(top) | overrides) | _spelt(table)) for name, table in tables]
        if (count := sum(_size(table) * (1 + _size(_tuning(table))) for _, table in merged)) > 2 * MAX_RUNS:
            raise InputError(f"it makes {count // 2:,} runs or more, over the limit of {MAX_RUNS:,}")
        found = [choices for name, table in merged for choices in _expanded(name, table, path.parent)]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    distinct = {tuple(choice.run.identity for choice in choices): choices for choices in found}
    return sorted(distinct.values(), key=lambda choices: choices[0].run.settings.seed)


def _for_trainer(name: str, top: Table) -> Table:
    """How ES shares out its work may be said once for a whole plan. The baseline has no use for it."""
    return top if name == "es" else {key: value for key, value in top.items() if key not in SHARING}


def _has_table(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _tables(name: str, value: Any) -> list[Table]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{name} must be a table: write [[{name}]]")
    return tables


def _spelt(table: Table) -> Table:
    """With _ for -, so that a table's setting replaces the top's however each is written."""
    spelt = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelt) < len(table):
        raise InputError(f"{next(key for key in table if '-' in key and key.replace('-', '_') in table)} is set twice")
    return spelt


def _tuning(table: Table) -> Table:
    if not isinstance(tune := table.get("tune", {}), dict):
        raise InputError("tune must be a table, as in tune = { lr = [0.001, 0.01] }")
    if tune and not any(_is_axis(key, value) for key, value in tune.items()):
        raise InputError("tune has no list of values to choose from")
    return _spelt(tune)


def _is_axis(key: str, value: Any) -> bool:
    """`freeze` and `ignore` are lists in themselves, so their axes are lists of lists."""
    if not isinstance(value, list):
        return False
    return key not in ("freeze", "ignore") or any(isinstance(item, list) for item in value)


def _size(table: Table) -> int:
    return math.prod(len(value) for key, value in table.items() if _is_axis(key, value))


def _grid(table: Table) -> Iterator[Table]:
    axes = {key: value if _is_axis(key, value) else [value] for key, value in table.items() if key != "tune"}
    if empty := [key for key, values in axes.items() if not values]:
        raise InputError(f"{empty[0]} is an empty list")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _expanded(name: str, table: Table, folder: Path) -> Iterator[list[Choice]]:
    tune = _tuning(table)
    for point in _grid(table):
        choices = []
        for trial in _grid(tune):
            run = _run(name, point | {key: trial[key] for key in tune if _is_axis(key, tune[key])}, folder)
            unbudgeted = {key: value for key, value in point.items() if key not in BUDGET}
            before = unbudgeted if BUDGET & trial.keys() else point
            choices.append(Choice(run, _run(name, before | {"seed": _TRIAL_SEED} | trial, folder) if tune else None))
        yield choices


def _run(name: str, point: Table, folder: Path) -> Run:
    trainer = _TRAINERS[name]
    # A sweep gives a run its settings as flags.
    flagged = [setting for setting in trainer.settings_class.declared() if setting.has_flag]
    try:
        values = checked_values({"workers": 1} | point, [*flagged, _WEAK], folder)
        weak = values.pop("weak", False)
        run = trainer.make_run(trainer.settings_class(**values))
        named = frozenset({*values, run.work} if weak else values)
        run = dataclasses.replace(run, named=named, older=run.older and dataclasses.replace(run.older, named=named))
        return run.weakly_scaled() if weak else run
    except InputError as error:
        raise InputError(f"for [[{name}]]: {error}") from None
