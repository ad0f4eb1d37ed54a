"""The settings that a run folder holds. This needs no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

from es.core.errors import AUTO, InputError
from es.core.settings import tables
from es.core.settings.common import BUDGET, RunSettings
from es.data.settings import TableSettings
from es.run import manifest as ownership
from es.run import provenance
from es.run import weights as remarks
from es.run.kinds import implied, with_task_settings
from es.run.places import BEST, CONFIG, MODEL, START
from es.run.settings import EsSettings

_WRITERS = {"method": "es", "parallel": "backprop-baseline"}  # by the key that only its runs have
S = TypeVar("S", bound=RunSettings)


def read(folder: Path, settings_class: type[S]) -> S:
    if writer := _other_writer(folder, settings_class):
        raise InputError(f"{folder} was written by {writer}: use that")
    return _read(folder, settings_class, strict=True)


def read_either(folder: Path, settings_class: type[RunSettings]) -> RunSettings:
    """Of the other trainer's run, only the common settings and the task's are read."""
    if _other_writer(folder, settings_class):
        return _read(folder, with_task_settings(RunSettings, needs_gradient=True), strict=False)
    return _read(folder, settings_class, strict=True)


def read_unedited(folder: Path, settings_class: type[S]) -> S:
    """For a command that takes the run's steps further, or takes them again."""
    saved = read(folder, settings_class)
    if change := provenance.settings_change(folder, saved):
        raise InputError(f"{change}: put that back, or start a new run")
    return saved


def resumed(folder: Path, given: S) -> S:
    """The saved settings with the changes that a resumed run allows. A new budget replaces the old one whole."""
    if (folder / CONFIG).is_file():
        ownership.check_resumable(folder)
    saved = read_unedited(folder, type(given))
    given = given.without(*(name for name in ("sigma", "lr") if getattr(given, name, None) == AUTO))
    old = saved.table()
    new = given.table()
    for setting in given.declared():
        name = setting.name
        if setting.fixed and name in new and new[name] != old.get(name):
            raise InputError(f"cannot resume with another {name}: it was {old.get(name)!r} and is now {new[name]!r}")
    if BUDGET & given.given:
        saved = saved.without(*BUDGET)
    return saved | given


def _other_writer(folder: Path, settings_class: type[RunSettings]) -> str | None:
    """The program that wrote the run, unless that is the one with these settings."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}")
    table = tables.read_table(folder / CONFIG)
    marks = [key for key in _WRITERS if key in table]
    if not marks or any(mark in settings_class.names() for mark in marks):
        return None
    return _WRITERS[marks[0]]


def _read(folder: Path, settings_class: type[S], strict: bool) -> S:
    saved = tables.from_file(folder / CONFIG, settings_class, strict)
    if isinstance(saved, EsSettings) and saved.method == "activity" and saved.estimator is None:
        saved |= EsSettings(estimator="full")  # The run is older than this setting.
    return _with_recipe(folder, implied(settings_class, saved.task) | saved)


def _with_recipe(folder: Path, settings: S) -> S:
    """A table that was split by position is read as the run's weights say, since its columns were judged otherwise."""
    if settings.seen_as(TableSettings).splits_by_content:
        return settings
    recipes = (remarks.read(folder / name).get("recipe") for name in (START, MODEL, BEST))
    recipe = next((recipe for recipe in recipes if recipe and recipe["table"]), None)
    return settings | TableSettings(recipe=json.dumps(recipe)) if recipe else settings
