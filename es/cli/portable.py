"""A run's settings on their way to a volunteer. They show no path of the host's, and reach none of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from es.core.errors import InputError
from es.core.settings import tables
from es.core.settings.base import Table
from es.core.settings.paths import is_reference, with_paths
from es.run.kinds import kind_of, with_task_settings
from es.run.settings import EsSettings

_OF_THE_MACHINE = ("listen", "advertise", "workers", "device", "tensorboard", "timeout", "share_update", "audit")
_STAND_IN = re.compile(r"/file-\d+/[^/]*")  # for a path
_GYM = "gym:"
_SETTINGS = with_task_settings(EsSettings)


def to_travel(settings: EsSettings) -> Table:
    paths: dict[str, str] = {}

    def stand_in(path: str) -> str:
        return paths.setdefault(path, f"/file-{len(paths)}/{Path(path).name}")

    return with_paths(settings.without(*_OF_THE_MACHINE).table(), _SETTINGS, stand_in)


def on_arrival(table: Table, own: Sequence[Path], packages: Sequence[str]) -> EsSettings:
    """With the volunteer's `own` files and FILE.py:NAME in place of the host's. Only those and `packages` are used."""
    settings = _read(table).without(*_OF_THE_MACHINE)
    needed: dict[str, None] = {}

    def note(path: str) -> str:
        if not _STAND_IN.fullmatch(path):
            raise InputError("the host names a file of this machine's, which no Seedwise does: do not trust it")
        needed[path] = None
        return path

    with_paths(settings.table(), _SETTINGS, note)
    model = settings.model or ""
    if kind_of(settings.task).fine_tunes and model not in needed and os.path.lexists(model):
        raise InputError(f"the run's model {model!r} is also the name of a file here: join from another folder")
    package, colon, _ = settings.task.removeprefix(_GYM).partition(":")
    if settings.task.startswith(_GYM) and colon and not is_reference(settings.task) and package not in packages:
        raise InputError(f"the run's environment is in the package {package!r}: to let it run here, add --package")
    return _read(with_paths(settings.table(), _SETTINGS, _matched(list(needed), own).__getitem__))


def _read(table: Table) -> EsSettings:
    """This makes every path absolute, so one that the host has left relative is then seen as well."""
    return _SETTINGS(**tables.checked_values(table, _SETTINGS.declared(), Path("/")))


def _matched(needed: list[str], own: Sequence[Path]) -> dict[str, str]:
    """By name, in order. What is then left is matched by its suffix, or else as a folder.

    Code is matched only with a FILE.py:NAME, so the host never chooses what is called.
    """
    left, copies = list(own), {}
    tests: list[Callable[[Path, Path], bool]] = [
        lambda theirs, ours: theirs.name == ours.name,
        lambda theirs, ours: theirs.suffix.lower() == ours.suffix.lower() and not ours.is_dir(),
        lambda theirs, ours: is_reference(theirs.name) and is_reference(ours.name),
        lambda theirs, ours: not is_reference(theirs.name) and ours.is_dir(),
    ]
    for fits in tests:
        for path in needed:
            if path not in copies and (copy := next((ours for ours in left if fits(Path(path), ours)), None)):
                copies[path] = str(copy.resolve())
                left.remove(copy)
    if missing := [repr(Path(path).name) for path in needed if path not in copies]:
        raise InputError(f"the run reads {' and '.join(missing)}: name your own copy with --data, once for each")
    if left:
        raise InputError(f"the run reads nothing like {left[0]}: drop that --data")
    return copies
