"""`FILE.txt`: byte-level language modelling."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from es.data.kinds.kind import FileKind
from es.data.settings import EncodingSettings

if TYPE_CHECKING:
    from es.data.task import Built


@dataclass(frozen=True, kw_only=True)
class TextSettings(EncodingSettings):
    pass


class Text(FileKind[TextSettings]):
    form = "FILE.txt"
    settings = TextSettings
    main_metrics = MappingProxyType({"loss": False})
    model: str = "transformer"
    tuned_as = "txt"
    is_data_file = True

    def load(self, settings: TextSettings) -> Built:
        from es.data import text
        from es.data.task import Built

        return Built(
            *text.make_task(Path(settings.task), settings.model or self.model, settings.seed, settings.encoding)
        )
