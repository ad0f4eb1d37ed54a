"""From flags and TOML files to checked settings."""

from __future__ import annotations

import argparse
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from es.core.errors import InputError, check_choice
from es.core.files import read_text
from es.core.readers import integer
from es.core.settings.base import Setting, Settings, Table

FORMAT = 1
_MAX_FILE_BYTES = 2**20
S = TypeVar("S", bound=Settings)


def add_flags(parser: argparse.ArgumentParser, settings_class: type[Settings]) -> None:
    for setting in settings_class.declared():
        if setting.name == "task":
            parser.add_argument("task", metavar=setting.metavar, nargs="?", help=setting.help)
        elif setting.has_flag:
            action = "append" if setting.repeated else "store"
            parser.add_argument(setting.flag, metavar=setting.metavar, action=action, help=setting.help)


def from_flags(flags: argparse.Namespace, settings_class: type[S]) -> S:
    values = {}
    for setting in settings_class.declared():
        if setting.has_flag and (value := getattr(flags, setting.name)) is not None:
            values[setting.name] = _read(setting, setting.flag, value, Path.cwd())
    return settings_class(**values)


def read_table(path: Path) -> Table:
    try:
        return tomllib.loads(read_text(path, _MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def from_file(path: Path, settings_class: type[S], strict: bool = True) -> S:
    """Unless `strict`, keys of other settings are skipped."""
    table = read_table(path)
    if not strict:
        table = {key: value for key, value in table.items() if key in ("format", *settings_class.names())}
    try:
        return settings_class(**checked_values(table, settings_class.declared(), path.parent))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def checked_values(table: Table, settings: Iterable[Setting], folder: Path) -> dict[str, Any]:
    """By field. The table's keys are the flags' names, with - or _, and its paths are relative to `folder`."""
    version = integer(1)("format", table.get("format", FORMAT))
    if version > FORMAT:
        raise InputError(f"format {version} is from a later Seedwise: upgrade to read it")
    known = {setting.name: setting for setting in settings}
    values = {}
    for key, value in table.items():
        if key == "format":
            continue
        name = check_choice("key", key.replace("-", "_"), known)
        if name in values:
            raise InputError(f"{name} is set twice")
        values[name] = _read(known[name], key, value, folder)
    return values


def _read(setting: Setting, spelling: str, value: Any, folder: Path) -> Any:
    checked = setting.read(spelling, value)
    anchor = setting.anchor or setting.anchor_each
    if anchor is None:
        return checked
    if isinstance(checked, tuple):
        return tuple(anchor(item, folder) for item in checked)
    return anchor(checked, folder)
