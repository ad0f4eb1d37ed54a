"""The user's own table, and `FOLDER` of images."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from es.core.errors import InputError
from es.core.readers import integer
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path
from es.data.builtin import Supervised
from es.data.kinds.kind import FileKind
from es.data.settings import CacheSettings, CurriculumSettings, SplitSettings, TableSettings

if TYPE_CHECKING:
    from es.data.examples import Examples

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


class Table(Supervised[TableSettings], FileKind[TableSettings]):
    form = "FILE.csv"
    settings = TableSettings
    model = "mlp:width=64"
    is_data_file = True
    is_measured = True

    def recognises(self, task: str) -> bool:
        return Path(task).suffix.lower() in TABLE_SUFFIXES

    @property
    def label(self) -> str:
        return "table"

    def check(self, given: TableSettings) -> None:
        super().check(given)
        if given.label is None:
            raise InputError("a table needs --label COLUMN, the column to predict")

    def defaults(self, given: TableSettings) -> list[RunSettings]:
        return [*super().defaults(given), RunSettings(validate_every=20)]

    def examples(self, settings: TableSettings) -> Examples:
        from es.data.tables import learning, stored

        return learning.read(settings) if settings.splits_by_content else stored.examples(settings)


@dataclass(frozen=True, kw_only=True)
class ImageSettings(CurriculumSettings, CacheSettings, SplitSettings):
    image_size: int | None = setting("N", integer(1, 1024), "for images: the longer side, in pixels; 32 by default")


class Images(Supervised[ImageSettings]):
    """A slash is added to its name, by which it is still known when the folder has gone."""

    form = "FOLDER"
    settings = ImageSettings
    is_data_file = True
    is_measured = True

    def recognises(self, task: str) -> bool:
        return task.endswith("/")

    @property
    def label(self) -> str:
        return "image"

    def anchor(self, task: str, folder: Path) -> str:
        return anchor_path(task, folder) + "/"

    def examples(self, settings: ImageSettings) -> Examples:
        from es.data.images import folder

        return folder.read(Path(settings.task), settings.image_size, settings.megabytes, settings.splits_by_content)
