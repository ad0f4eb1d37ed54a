"""A run's settings: one table of them gives the flags, the keys of a TOML file, and their checks."""

from __future__ import annotations

import argparse
import math
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from es.errors import InputError, check_choice, check_integer, check_number
from es.files import read_text
from es.settings.schedules import SCHEDULES
from es.tasks import names

FORMAT = 1
_MAX_FILE_BYTES = 2**20
Config = dict[str, Any]
BUDGET = frozenset({"steps", "seconds"})
INCIDENTAL = frozenset({"data", "timeout", "checkpoint_seconds", "tensorboard"})  # to a run's result


@dataclass(frozen=True)
class Setting:
    """`read(name, value)` checks a flag's text or a file's value. A `fixed` setting cannot change on resume."""

    name: str
    metavar: str
    read: Callable[[str, Any], Any]
    help: str
    fixed: bool = True
    repeated: bool = False
    has_flag: bool = True

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def _numeric(value: Any) -> Any:
    """Text as the number that it spells, and a whole float as an int. Anything else is left for the check."""
    for parse in (int, float) if isinstance(value, str) else ():
        try:
            value = parse(value)
            break
        except ValueError:
            continue
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def integer(low: int, high: float = math.inf) -> Callable[[str, Any], int]:
    return lambda name, value: check_integer(name, _numeric(value), low, high)


def number(*, zero: bool = False) -> Callable[[str, Any], float]:
    return lambda name, value: check_number(name, _numeric(value), zero=zero)


def choice(choices: Iterable[str]) -> Callable[[str, Any], str]:
    return partial(check_choice, choices=tuple(choices))


def switch(name: str, value: Any) -> str:
    """On or off, which TOML may also spell as true or false."""
    return ("on" if value else "off") if isinstance(value, bool) else check_choice(name, value, ("on", "off"))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be text, not {value!r}")
    return value


def _texts(name: str, value: Any) -> list[str]:
    return [text(name, item) for item in (value if isinstance(value, list) else [value])]


def any_number(name: str, value: Any) -> float:
    value = _numeric(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _task(name: str, value: Any) -> str:
    names.kind_of(text(name, value))
    return str(value)


TASK = Setting("task", "TASK", _task, names.FORMS)
COMMON = [
    Setting(
        "model", "M", text, "built in and sized, as in mlp:width=512,depth=3, or a language model's name or folder"
    ),
    Setting("data", "DIR", text, "the folder of IDX files for mnist or fashion-mnist", fixed=False),
    Setting("freeze", "PATTERN", _texts, "do not train parameters that match, such as '*.bias'", repeated=True),
    Setting("seed", "N", integer(0, 2**63 - 1), "fixes the start weights, the batches and the noise"),
    Setting("batch_size", "B", integer(1, 2**24), "examples a step, for all workers together"),
    Setting("lr", "R", number(zero=True), "the learning rate, before the schedule"),
    Setting("lr_schedule", "NAME", choice(SCHEDULES), f"{', '.join(SCHEDULES)}; it spans the budget"),
    Setting("weight_decay", "R", number(zero=True), "decoupled weight decay"),
    Setting("steps", "N", integer(1), "stop after N steps in all", fixed=False),
    Setting("seconds", "S", number(), "stop after S seconds of training in all", fixed=False),
    Setting("target", "V", any_number, "stop when the main validation metric is as good as V", fixed=False),
    Setting("validate_every", "N", integer(1), "steps between validations", fixed=False),
    Setting("checkpoint_seconds", "S", number(zero=True), "training time between checkpoints", fixed=False),
    Setting("tensorboard", "ON", switch, "on: write live curves to the run's folder", fixed=False),
    Setting("workers", "N", integer(1, 4096), "start N workers on this host with mpirun", fixed=False),
    Setting("timeout", "S", number(), "how long workers wait for one that has stalled", fixed=False),
    Setting("threads", "N", integer(1, 4096), "threads for each worker", fixed=False),
    Setting("device", "D", text, "auto, cpu, cuda or cuda:N", fixed=False),
    Setting("precision", "P", choice(("float32", "bfloat16")), "of the forward pass; bfloat16 on a GPU by default"),
    Setting("npz_rules", "N", integer(1), "the rules by which the run reads its .npz file", has_flag=False),
]


def add_flags(parser: argparse.ArgumentParser, settings: Iterable[Setting]) -> None:
    for setting in settings:
        if setting.name == TASK.name:
            parser.add_argument("task", metavar="TASK", nargs="?", help=setting.help)
        elif setting.has_flag:
            action = "append" if setting.repeated else "store"
            parser.add_argument(setting.flag, metavar=setting.metavar, action=action, help=setting.help)


def from_flags(flags: argparse.Namespace, settings: Iterable[Setting]) -> Config:
    flagged = [setting for setting in settings if setting.has_flag]
    given = {s.name: s.read(s.flag, value) for s in flagged if (value := getattr(flags, s.name)) is not None}
    return _anchored(given, Path.cwd())


def read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, _MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def from_file(path: Path, settings: Iterable[Setting], strict: bool = True) -> Config:
    """Unless `strict`, keys of other settings are skipped."""
    known = {setting.name: setting for setting in settings}
    table = {key: value for key, value in read_table(path).items() if strict or key in known or key == "format"}
    try:
        return from_table(table, known.values(), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def from_table(table: Mapping[str, Any], settings: Iterable[Setting], folder: Path) -> Config:
    """Keys are the flags' names, with - or _. Paths are relative to `folder`."""
    known = {setting.name: setting for setting in settings}
    if (version := integer(1)("format", table.get("format", FORMAT))) > FORMAT:
        raise InputError(f"format {version} is from a later Seedwise: upgrade to read it")
    config: Config = {}
    for key, value in table.items():
        if key != "format":
            name = check_choice("key", key.replace("-", "_"), known)
            if name in config:
                raise InputError(f"{name} is set twice")
            config[name] = known[name].read(key, value)
    return _anchored(config, folder)


def work_of(config: Config) -> str:
    """The setting that workers share out, and that weak scaling multiplies."""
    return "batch_size" if config.get("method", "activity") == "activity" else "population"


def _anchored(config: Config, folder: Path) -> Config:
    """With absolute paths, so that the run can be resumed and evaluated from anywhere."""

    def anchor(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    task = config.get("task", "")
    if task.startswith(names.GYM):
        if names.is_reference(task):
            config["task"] = names.GYM + anchor(task.removeprefix(names.GYM))
    elif task and task not in names.BUILT_IN:
        config["task"] = anchor(task)
    for name in ("model", "reward"):
        if names.is_reference(config.get(name, "")):
            config[name] = anchor(config[name])
    model = config.get("model", "")  # A name on the Hugging Face hub can look like a path.
    if model and (model.startswith((".", "~")) or (folder / model[:255] / "config.json").is_file()):
        config["model"] = anchor(model)
    for name in {"data", "optimizer_weights"} & config.keys():
        config[name] = anchor(config[name])
    return config


def resumed(saved: Config, given: Mapping[str, Any], settings: Iterable[Setting]) -> Config:
    """The saved settings with the changes that a resumed run allows. A new budget replaces the old one whole."""
    for setting in settings:
        if setting.fixed and setting.name in given and given[setting.name] != saved.get(setting.name):
            raise InputError(
                f"cannot resume with another {setting.name}: it was {saved.get(setting.name)!r} "
                f"and is now {given[setting.name]!r}"
            )
    return {name: value for name, value in saved.items() if not (name in BUDGET and BUDGET & set(given))} | dict(given)
