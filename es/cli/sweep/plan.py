"""From a sweep's TOML file to its runs. All that can be checked without the data is checked here."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from backprop_baseline import cli as baseline
from backprop_baseline.options import NAMES, SCHEME_OPTIONS, Options
from es.cli import settings
from es.errors import InputError, check_choice
from es.settings import config as configs
from es.settings.config import INCIDENTAL, Config, Setting

PRESETS = ("quick", "full")
MAX_RUNS = 20_000  # trials included
_TRIAL_SEED = 1000
_WEAK = Setting("weak", "ON", configs.switch, "")


class _Trainer(NamedTuple):
    package: str
    settings: Sequence[Setting]
    with_defaults: Callable[[Config], Config]


def _plannable(own: Sequence[Setting]) -> list[Setting]:
    """A sweep gives a run its settings as flags."""
    return [*(setting for setting in own if setting.has_flag), _WEAK]


_TRAINERS = {
    "es": _Trainer("es", _plannable(settings.SETTINGS), settings.with_defaults),
    "baseline": _Trainer("backprop_baseline", _plannable(baseline.SETTINGS), baseline.with_defaults),
}


@dataclass(frozen=True)
class Run:
    package: str
    config: Config

    @property
    def name(self) -> str:
        """Its folder. It follows from the settings alone: finished runs still count when the file is changed."""
        if "data" not in self.config:
            return self.stem
        return f"{self.stem}-{hashlib.sha256(os.fsencode(self.config['data'])).hexdigest()[:8]}"

    @property
    def stem(self) -> str:
        """The start of its name, which does not depend on the folder of its data."""
        config = self.config
        essence = json.dumps({key: value for key, value in config.items() if key not in INCIDENTAL}, sort_keys=True)
        words = [config.get("method") or config["parallel"], Path(config.get("model") or config["task"]).name[:40]]
        words += [
            f"workers{config['workers']}",
            f"seed{config['seed']}",
            hashlib.sha256(essence.encode()).hexdigest()[:8],
        ]
        return re.sub(r"[^A-Za-z0-9]+", "-", "-".join(words))

    def arguments(self) -> list[str]:
        flags = [
            f"--{key.replace('_', '-')}={item}"
            for key, value in self.config.items()
            if key != "task"
            for item in (value if isinstance(value, list) else [value])
        ]
        return ["-P", "-m", self.package, "train", self.config["task"], *flags]


class Choice(NamedTuple):
    """A run, and the trial that speaks for it. Of several choices, the one with the best trial is run."""

    run: Run
    trial: Run | None


def plan(source: str, overrides: dict[str, Any]) -> list[list[Choice]]:
    """`source` is a file or a preset, and `overrides` replace settings at its top. Seed by seed, so all take turns."""
    path = Path(__file__).with_name(f"{source}.toml") if source in PRESETS else Path(source)
    if not path.exists() and not path.suffix:
        check_choice("preset", source, PRESETS)
    top = configs.read_table(path)
    try:
        tables = [(name, table) for name in _TRAINERS for table in _tables(name, top.pop(name, []))]
        if misplaced := [key for key, value in top.items() if key != "tune" and _has_table(value)]:
            check_choice("table", misplaced[0], _TRAINERS)
        if not tables:
            raise InputError("it names no trainer: add an [[es]] or a [[baseline]] table")
        merged = [(name, _spelt(top) | overrides | _spelt(table)) for name, table in tables]
        if (count := sum(_size(table) * (1 + _size(_tuning(table))) for _, table in merged)) > 2 * MAX_RUNS:
            raise InputError(f"it makes {count // 2:,} runs or more, over the limit of {MAX_RUNS:,}")
        found = [choices for name, table in merged for choices in _expanded(name, table, path.parent)]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    distinct = {tuple(choice.run.name for choice in choices): choices for choices in found}
    return sorted(distinct.values(), key=lambda choices: choices[0].run.config["seed"])


def _has_table(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _tables(name: str, value: Any) -> list[dict[str, Any]]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{name} must be a table: write [[{name}]]")
    return tables


def _spelt(table: dict[str, Any]) -> dict[str, Any]:
    """With _ for -, so that a table's setting replaces the top's however each is written."""
    spelt = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelt) < len(table):
        raise InputError(f"{next(key for key in table if '-' in key and key.replace('-', '_') in table)} is set twice")
    return spelt


def _tuning(table: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tune := table.get("tune", {}), dict):
        raise InputError("tune must be a table, as in tune = { lr = [0.001, 0.01] }")
    if tune and not any(_is_axis(key, value) for key, value in tune.items()):
        raise InputError("tune has no list of values to choose from")
    return _spelt(tune)


def _is_axis(key: str, value: Any) -> bool:
    """`freeze` is a list in itself, so its axis is a list of lists."""
    return isinstance(value, list) and (key != "freeze" or any(isinstance(item, list) for item in value))


def _size(table: dict[str, Any]) -> int:
    return math.prod(len(value) for key, value in table.items() if _is_axis(key, value))


def _grid(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = {key: value if _is_axis(key, value) else [value] for key, value in table.items() if key != "tune"}
    if empty := [key for key, values in axes.items() if not values]:
        raise InputError(f"{empty[0]} is an empty list")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _expanded(name: str, table: dict[str, Any], folder: Path) -> Iterator[list[Choice]]:
    tune = _tuning(table)
    for point in _grid(table):
        choices = []
        for trial in _grid(tune):
            run = _run(name, point | {key: trial[key] for key in tune if _is_axis(key, tune[key])}, folder)
            unbudgeted = {key: value for key, value in point.items() if key not in configs.BUDGET}
            before = unbudgeted if configs.BUDGET & trial.keys() else point
            choices.append(Choice(run, _run(name, before | {"seed": _TRIAL_SEED} | trial, folder) if tune else None))
        yield choices


def _run(name: str, point: dict[str, Any], folder: Path) -> Run:
    trainer = _TRAINERS[name]
    try:
        given = {"workers": 1} | configs.from_table(point, trainer.settings, folder)
        weak, config = given.pop("weak", "off") == "on", trainer.with_defaults(given)
        if name == "baseline":
            ignored = {"steps"} if config["optimizer"] != "learned" else set()
            Options(**{key: config[key] for key in NAMES if key in config.keys() - ignored - {"offload"}})
            if config["workers"] == 1:  # All schemes are then the same plain loop, which is run once.
                config = {key: config[key] for key in config if key not in SCHEME_OPTIONS} | {"parallel": "ddp"}
        if weak:
            work = configs.work_of(config)
            if work not in config:
                raise InputError(f"weak multiplies the {work} by the workers, so set that too")
            config[work] *= config["workers"]
    except InputError as error:
        raise InputError(f"for [[{name}]]: {error}") from None
    return Run(trainer.package, config)
