"""Settings that several kinds of task have, about their data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from es.core.errors import InputError
from es.core.readers import choice, number, switch, text, texts
from es.core.settings.base import setting
from es.core.settings.common import RunSettings

_CACHE_MB = 1024


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(text(name, value))
    except LookupError:
        raise InputError(f"{name} must name an encoding, such as utf-8 or cp1251, not {value!r}") from None
    return str(value)


@dataclass(frozen=True, kw_only=True)
class EncodingSettings(RunSettings):
    encoding: str | None = setting("NAME", _encoding, "for tables, texts and prompts: the file's, such as cp1251")


@dataclass(frozen=True, kw_only=True)
class SplitSettings(RunSettings):
    split_by: str | None = setting(
        "WHAT", choice(("content", "position")), "how examples are held out", has_flag=False, when_absent="position"
    )

    @property
    def splits_by_content(self) -> bool:
        """Whether equal inputs stay in one split. A stored run keeps the split that it began with."""
        return self.split_by != "position"


BY_CONTENT = SplitSettings(split_by="content")  # what a new run records


@dataclass(frozen=True, kw_only=True)
class LabelSettings(RunSettings):
    kind: str | None = setting(
        "KIND", choice(("classes", "regression")), "for tables and .npz: what the labels are, classes or regression"
    )


@dataclass(frozen=True, kw_only=True)
class CurriculumSettings(RunSettings):
    curriculum: bool | None = setting("ON", switch, "on: images begin at a low resolution, and augmentation grows")


@dataclass(frozen=True, kw_only=True)
class CacheSettings(RunSettings):
    cache_mb: float | None = setting(
        "MB", number(zero=True), "each worker's room for decoded images, or for what the frozen blocks make of prompts"
    )

    @property
    def megabytes(self) -> float:
        return _CACHE_MB if self.cache_mb is None else self.cache_mb


@dataclass(frozen=True, kw_only=True)
class NotationSettings(EncodingSettings):
    decimal: str | None = setting(
        "MARK", choice(("point", "comma")), "for tables that leave it in doubt: point or comma"
    )
    dates: str | None = setting(
        "ORDER", choice(("day-first", "month-first")), "for tables that leave it in doubt: day-first or month-first"
    )


@dataclass(frozen=True, kw_only=True)
class TableSettings(NotationSettings, SplitSettings, LabelSettings):
    label: str | None = setting("COLUMN", text, "for tables: the column to predict")
    ignore: tuple[str, ...] | None = setting("COLUMN", texts, "for tables: do not use this column", repeated=True)
    # A run that splits by position reads its table as its weights say, and does not judge the columns anew.
    recipe: str | None = setting("JSON", text, "the recipe of the run's weights", has_flag=False, fixed=False)
