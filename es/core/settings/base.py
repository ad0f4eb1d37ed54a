"""How settings are declared, and how layers of them combine.

A setting is one field, made by `setting`, of a frozen dataclass. The same class holds what a user gave, a layer of
defaults, and the result. None means that a setting is not set, and such a setting is never stored.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

Table = dict[str, Any]  # as TOML and JSON hold it
Other = TypeVar("Other", bound="Settings")


@dataclass(frozen=True)
class Setting:
    """What a field says of itself."""

    name: str
    metavar: str
    read: Callable[[str, Any], Any]  # one of `readers`
    help: str
    fixed: bool = True  # it cannot change on resume
    incidental: bool = False  # it has no bearing on a run's result
    repeated: bool = False  # its flag may be given many times
    has_flag: bool = True
    anchor: Callable[[str, Path], str] | None = None  # makes a path absolute, given the folder that it is relative to
    anchor_each: Callable[[str, Path], str] | None = None  # likewise, where the value is one text or several
    when_absent: Any = None  # its value for the run folders that were written before it existed

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(metavar: str, read: Callable[[str, Any], Any], help: str, default: Any = None, **traits: Any) -> Any:
    """A field. The `default` is the general one, under all layers. The `traits` are those of `Setting`."""
    return dataclasses.field(default=default, metadata={"setting": Setting("", metavar, read, help, **traits)})


class Settings:
    """The base of the dataclasses. An instance knows which of its fields were given, and only those count as a layer.

    `dataclasses.replace` gives every field, so use it only on settings whose defaults have been filled in.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    given: frozenset[str]

    def __new__(cls, **values: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "given", frozenset(name for name, value in values.items() if value is not None))
        return self

    @classmethod
    def declared(cls) -> list[Setting]:
        kind: type = cls  # mypy does not take a `type[Settings]` for hashable
        return list(_declared(kind))

    @classmethod
    def names(cls) -> list[str]:
        return [one.name for one in cls.declared()]

    def keywords(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of `names` that were given, to be passed to a function that has defaults for the others."""
        return {name: getattr(self, name) for name in names if name in self.given}

    def _values(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in self.declared() if one.name in self.given}

    def __or__(self, changes: Settings) -> Self:
        return type(self)(**self._values() | changes._values())

    def over(self, *layers: Settings) -> Self:
        """These settings, with defaults for the rest. A later layer beats an earlier, and all beat the general ones."""
        values = {field.name: field.default for field in dataclasses.fields(self)}
        for layer in layers:
            values |= layer._values()
        return type(self)(**values | self._values())

    def without(self, *names: str) -> Self:
        return type(self)(**self.keywords(self.given - set(names)))

    def seen_as(self, other: type[Other]) -> Other:
        """The settings that the `other` class has too."""
        return other(**self.keywords(other.names()))

    def table(self) -> Table:
        """What was given, as a file holds it."""
        return {name: _stored(value) for name, value in self._values().items()}


@cache
def _declared(kind: type) -> list[Setting]:
    """A sweep asks for them many thousand times."""
    return [dataclasses.replace(field.metadata["setting"], name=field.name) for field in dataclasses.fields(kind)]


def _stored(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return list(value)
    return value
