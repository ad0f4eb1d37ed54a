"""How a setting is declared, and read from a flag or a TOML file.

Each component, such as the strategy or a kind of task, has a frozen dataclass whose fields are made by `setting`.
A run's *config* is one flat table of all their values, as `config.toml` holds it. A setting that is not set has no key
there, and is None in its dataclass. In memory a path is absolute, and in a file it is relative to that file's folder.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from es.core.errors import InputError, check_choice
from es.core.files import read_text
from es.core.migrate import FORMAT, check_format
from es.core.readers import integer

Table = dict[str, Any]
_MAX_FILE_BYTES = 2**20
_PATH = re.compile(r"(gym:)?(\.{0,2}/.*?)(/?)", re.DOTALL)  # what comes before it, the path, and a last slash


@dataclass(frozen=True)
class Setting:
    """What a field says of itself."""

    name: str
    metavar: str
    read: Callable[[str, Any], Any]  # one of `es.core.readers`
    help: str
    default: Any = None
    usually: str | None = None  # the default in words, where a preset or a library's argument gives it
    fixed: bool = True  # it cannot change on resume
    incidental: bool = False  # it has no bearing on a run's result
    repeated: bool = False  # its flag may be given many times
    has_flag: bool = True
    anchor: Callable[[str, Path], str] | None = None  # makes a path absolute, given the folder that it is relative to

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def add_flag(self, parser: argparse._ActionsContainer) -> None:
        default = self.usually or as_stored(self.default)
        words = self.help if default is None else f"{self.help} (default: {default})"
        parser.add_argument(self.flag, metavar=self.metavar, action="append" if self.repeated else "store", help=words)

    def checked(self, spelling: str, value: Any, folder: Path) -> Any:
        """A flag's text or a file's value, as it is kept in memory. Errors call the setting by its `spelling`."""
        value = self.read(spelling, value)
        if self.anchor is None:
            return value
        if isinstance(value, tuple):
            return tuple(self.anchor(item, folder) for item in value)
        return self.anchor(value, folder)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(metavar: str, read: Callable[[str, Any], Any], help: str, default: Any = None, **traits: Any) -> Any:
    """A field of a component's dataclass. The `traits` are those of `Setting`."""
    return dataclasses.field(default=default, metadata={"setting": Setting("", metavar, read, help, default, **traits)})


class Settings:
    """The base of the components' dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    title: ClassVar[str]  # of its flags in --help

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        fields = (field for field in dataclasses.fields(cls) if "setting" in field.metadata)
        return {field.name: dataclasses.replace(field.metadata["setting"], name=field.name) for field in fields}

    @classmethod
    def keywords(cls, config: Table) -> Table:
        """The part of a config that is this component's."""
        return {name: value for name, value in config.items() if name in cls.__dataclass_fields__}

    @classmethod
    def of(cls, config: Table) -> Self:
        return cls(**cls.keywords(config))


def without(table: Table, *names: str) -> Table:
    return {name: value for name, value in table.items() if name not in names}


def as_stored(value: Any) -> Any:
    """A value as a file or a flag has it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return list(value) if isinstance(value, tuple) else value


def from_flags(flags: argparse.Namespace, settings: Iterable[Setting]) -> Table:
    given = ((one, getattr(flags, one.name)) for one in settings if one.has_flag)
    return {one.name: one.checked(one.flag, value, Path.cwd()) for one, value in given if value is not None}


def read_table(path: Path) -> Table:
    try:
        table = tomllib.loads(read_text(path, _MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    check_format(path, integer(1)(f"{path}: format", table.get("format", FORMAT)))
    return table


def from_table(table: Table, settings: dict[str, Setting], folder: Path) -> Table:
    """Checked values. The table's keys are the flags' names, with - or _, and its paths are relative to `folder`."""
    values = {}
    for key, value in without(table, "format").items():
        name = check_choice("key", key.replace("-", "_"), settings)
        if name in values:
            raise InputError(f"{name} is set twice")
        values[name] = settings[name].checked(key, value, folder)
    return values


def is_reference(text: str) -> bool:
    """Whether this has the form FILE.py:NAME."""
    file, _, name = text.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def anchor_path(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def anchor_reference(text: str, folder: Path) -> str:
    """Anything but FILE.py:NAME is a name, and stays as it is."""
    return anchor_path(text, folder) if is_reference(text) else text


def is_path(text: str) -> bool:
    """Whether it is written as `anchor_path` or `relative_path` gives it, and so is no name."""
    return text.startswith(("/", "./", "../"))


def relative_path(path: str, folder: Path) -> str:
    """The inverse of `anchor_path`. It begins with a dot, so that it is not taken for a name."""
    relative = os.path.relpath(path, folder.resolve())
    return relative if relative.startswith("../") else f"./{relative}"


def with_paths(table: Table, settings: dict[str, Setting], change: Callable[[str], str]) -> Table:
    """The table as a file holds it, with `change` applied to each path. A reference keeps its :NAME for that."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        match = _PATH.fullmatch(value) if isinstance(value, str) else None
        return value if match is None else (match[1] or "") + change(match[2]) + match[3]

    has_paths = {name for name, one in settings.items() if one.anchor}
    return {name: changed(as_stored(value)) if name in has_paths else as_stored(value) for name, value in table.items()}
